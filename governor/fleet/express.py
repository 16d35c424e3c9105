"""The short way to a prefork pool, for a task that an advance or a batch can admit.

Such a task is admitted as it is handed over, so it needs no `Attempt`. It gets one only if neither admits it by then,
or if the gate sends it back after all.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import takewhile
from typing import Any

from celery.exceptions import TaskRevokedError

from governor.app import private
from governor.app.catalog import Catalog
from governor.app.send_times import add_send_time
from governor.fleet import gate, headers
from governor.fleet.acceptance import DelayedAcceptance
from governor.fleet.attempt import Attempt
from governor.fleet.batches import FEWEST, MOST, Batches, Charge
from governor.fleet.describe import Describer
from governor.fleet.events import Cause
from governor.fleet.gate import Deferral, Promise
from governor.fleet.runner import Runner
from governor.model.demand import Demand
from governor.store.records import Unused
from governor.store.store import nonce

_RUNNING = "governor_running"  # on a request that has gone to the pool this way: its demand


class Express:
    def __init__(
        self,
        catalog: Catalog,
        runner: Runner,
        batches: Batches,
        describer: Describer,
        doubt: Mapping[tuple[str, ...], int],
        read: Callable[[Any, str], Attempt],
    ) -> None:
        """`doubt` is true for the policies that are deferring tasks."""
        self.runner, self.advances, self.batches, self.read = runner, runner.advances, batches, read
        self._catalog, self._describer, self._doubt = catalog, describer, doubt
        self._usual_priorities = describer.usual_priorities()
        self.queued: dict[Any, _Trip] = {}
        """By request, until the pool has a place for it. Celery forgets them as it stops."""
        runner.also_running = self._running

    @property
    def is_open(self) -> bool:
        return bool(self.advances.open or self.batches.size())

    def takes(self, request: Any, queue: str) -> bool:
        """If so, the request is ready for the pool."""
        message = request.message
        try:
            binding = self._catalog.binding(request.task, queue)
            if not binding or binding.level or message.properties.get("priority") not in self._usual_priorities:
                return False
            demand = add_send_time(binding.demand(request.args, request.kwargs), request)
        except Exception:  # the ordinary way meets it again, and fails the task
            return False
        marked = headers.COPY in message.headers or headers.REFUSALS in message.headers
        if marked or message.delivery_info.get("redelivered"):
            return False
        if demand.text not in self.advances.open and not self._suits_a_batch(request, demand):
            return False
        trip = self.queued[request] = _Trip(self, queue, demand, binding.allow)
        private.divert_execution(request, trip.execute)
        return True

    def admit_from(self, first: _Trip) -> None:
        """Charges a batch: the trip that has a place in the pool, and those behind it, up to a task of another kind."""
        queued = map(self.queued.get, private.queued(self.runner.consumer, MOST))
        trips = [first, *filter(None, takewhile(bool, queued))]
        stale = _give_up_charges(trips)
        trips = [trip for trip in trips if trip.demand.text not in self.advances.open]
        trips = trips[: self.batches.size()] if len(trips) >= FEWEST and trips[0] is first else []
        wanted = [(trip.demand.text, self._describer.lane(trip.demand, trip.queue)) for trip in trips]
        if wanted or stale:
            for trip, charge in zip(trips, self.batches.admit(wanted, stale), strict=False):
                trip.charge = charge
        for demand, lane in wanted:
            self.advances.note_miss(demand, lane)

    def recall(self) -> None:
        """Gives each task that is still queued for the pool an attempt, by which it can be called off."""
        queued, self.queued = self.queued, {}
        if charged := _give_up_charges(queued.values()):
            self.batches.admit([], charged)  # before another worker can have the messages
        for request, trip in queued.items():
            self.runner.prepare(self.read(request, trip.queue))

    def _suits_a_batch(self, request: Any, demand: Demand) -> bool:
        only_rates = not demand.has_slots and 0 < len(demand.policies) == len(demand.entries)
        slow = self._doubt.get(demand.policies) or self.runner.capacity.has_slow_hooks(request.type)
        return only_rates and not slow and self.batches.size() > 0

    def _running(self) -> list[Demand]:
        return [demand for request in private.reserved() if (demand := vars(request).get(_RUNNING))]


class _Trip:
    """What the request takes for the pool."""

    __slots__ = ("_allow", "_express", "_promised", "charge", "demand", "queue")

    def __init__(self, express: Express, queue: str, demand: Demand, allow: bool) -> None:
        self._express, self.queue, self.demand, self._allow = express, queue, demand, allow
        self.charge: Charge | None = None
        self._promised: Promise | None = None

    def execute(self, request: Any, pool: Any) -> Any:
        express = self._express
        express.queued.pop(request, None)
        if not (promise := self._promise()):
            express.runner.prepare(express.read(request, self.queue))
            return request.execute_using_pool(pool)
        vars(request)[_RUNNING] = self.demand
        self._promised = promise
        try:
            return private.execute(request, self)
        except TaskRevokedError:
            if unused := self.give_up_charge():
                express.batches.hand_back(unused)
            else:
                express.advances.hand_back(promise[2], self.demand.text)
            raise

    def _promise(self) -> Promise | None:
        if not self.charge and (promise := self._express.advances.take(self.demand.text)):
            return promise
        if not self.charge or time.monotonic() > self.charge.fresh_until:
            self._express.admit_from(self)
        return self.charge and (self.charge.made, self.charge.fresh_until, "")

    def give_up_charge(self) -> Unused | None:
        charge, self.charge = self.charge, None
        return charge and Unused(self.demand.text, charge.call, charge.made)

    def apply_async(self, trace: Any, args: tuple[Any, ...], callback: Any, **options: Any) -> Any:
        runner, listener_id, acceptance = self._express.runner, nonce(), DelayedAcceptance()

        def finish(celery_callback: Callable[..., None], *arguments: Any, **details: Any) -> None:
            runner.loop.listeners.pop(listener_id, None)
            acceptance.record_started()
            celery_callback(*arguments, **details)

        def returned(result: list[Any], **details: Any) -> None:
            if result[-1]:
                self._express.advances.hand_back(result[-1], self.demand.text)
            if not isinstance(deferral := result[0], Deferral):
                return finish(callback, result[0], **details)
            runner.loop.listeners.pop(listener_id, None)
            if deferral.cause is Cause.RETRY_AFTER:
                acceptance.record_started()
            acceptance.cancel()
            del vars(request := callback.__self__)[_RUNNING]
            attempt = self._express.read(request, self.queue)
            runner.attempts[attempt.lease] = attempt
            runner.defer(attempt, deferral)

        def timed_out(celery_callback: Callable[..., None], soft: bool, timeout: float) -> None:
            (celery_callback if soft else partial(finish, celery_callback))(soft, timeout)

        # A task that reaches the gate too late for its preallocation is deferred, so it must still be unacknowledged.
        runner.loop.listeners[listener_id] = acceptance.record_started
        options["accept_callback"] = partial(acceptance.record_accepted, options["accept_callback"])
        options["error_callback"] = partial(finish, options["error_callback"])
        options["timeout_callback"] = partial(timed_out, options["timeout_callback"])
        order = (args[0], listener_id, runner.loop.port, self.demand.text, self._promised, True, 0, self._allow)
        return runner.consumer.pool.apply_async(gate.run, args=(order, trace, *args), callback=returned, **options)


def _give_up_charges(trips: Iterable[_Trip]) -> list[Unused]:
    return [unused for trip in trips if (unused := trip.give_up_charge())]
