"""Intake: sees each request in the worker's main process, and sends it to the pool or to the dispatcher.

It never raises, and leaves calls to Redis to other threads, but for those of `batches.py`.
"""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.utils.time import maybe_iso8601, maybe_make_aware

from governor.app import bulk, private, transports
from governor.app.brokers.base import BrokerAdapter
from governor.app.catalog import MAP_TASK_NAMES, Catalog
from governor.app.message import Parcel
from governor.app.send_times import add_send_time
from governor.errors import DemandError, GovernorError, error_of
from governor.fleet import events as e
from governor.fleet import headers
from governor.fleet.attempt import Attempt
from governor.fleet.batches import Batches
from governor.fleet.deliveries import Deliveries
from governor.fleet.describe import Describer
from governor.fleet.express import Express
from governor.fleet.fifo import Groups
from governor.fleet.flow import Flow
from governor.fleet.gate import Deferral, Item
from governor.fleet.health import Health
from governor.fleet.job import Work
from governor.fleet.loop import Loop
from governor.fleet.mailbox import Mailbox
from governor.fleet.purging import Purging
from governor.fleet.runner import Runner
from governor.model.demand import Demand
from governor.model.rates import SECOND
from governor.store.liveness import create_lease_id
from governor.store.records import Outcome
from governor.store.store import Store

logger = logging.getLogger("governor")
DOUBT = 8  # after a deferral, this many tasks under the same policies must pass before they go straight to the gate
_ARRIVED_AT = "governor_arrived_at"


class Intake:
    def __init__(
        self,
        consumer: Any,
        to_pool: Callable[[Any], None],
        catalog: Catalog,
        store: Store,
        broker: BrokerAdapter,
        describer: Describer,
        deliveries: Deliveries,
        flow: Flow,
        groups: Groups,
        runner: Runner,
        loop: Loop,
        mailbox: Mailbox,
        health: Health,
    ) -> None:
        self._consumer, self._to_pool, self._catalog, self._store = consumer, to_pool, catalog, store
        self._broker, self._describer, self._deliveries, self._flow = broker, describer, deliveries, flow
        self._groups, self._runner, self._loop, self._mailbox, self._health = groups, runner, loop, mailbox, health
        self.purging = Purging(consumer.app, store)
        self._doubt: dict[tuple[str, ...], int] = {}
        self._last_arrival, self._key_order = 0, runner.key_order
        self._create_job_id = partial(create_lease_id, describer.holder)  # it is the first attempt's lease too
        batches = Batches(store, health, mailbox.post)
        self.express = Express(
            catalog, runner, batches, describer, self._doubt, lambda *at: self._read(self._create_job_id(), *at)
        )
        # Only a process pool costs enough in the main process for it to pay.
        self._has_express = runner.has_processes and broker.has_cheap_reads

    def receive(self, request: Any) -> None:
        message = request.message
        if resumed := getattr(message, "governor_attempt", None):
            del message.governor_attempt
            with self._loop.lock:
                return self._welcome_back(resumed, request)
        queue = queue_of(message)
        if headers.HISTORY in message.headers:
            headers.remove_history(request)
        if self._has_express and self.express.is_open and self.purging.is_idle and self.express.takes(request, queue):
            vars(request)[_ARRIVED_AT] = self._record_arrival(request)  # for `_read`, if it must wait after all
            self._flow.note_passing(queue)
            self._to_pool(request)
        elif self._broker.is_fifo(queue):
            with self._loop.lock:
                self.route_in_group(self._create_job_id(), request)
        elif request.type not in MAP_TASK_NAMES and self._catalog.is_free(request.type, queue):
            if headers.COPY in message.headers:
                headers.unmark(request)
            self._to_pool(request)
        else:
            self._route(self._read(self._create_job_id(), request, queue), direct=True)

    def intercept_rejection(self, raw_message: Any, queue: str) -> bool:
        """Returns True for a copy that was published only to be rejected, for the broker to count or dead-letter.

        Celery must not see one: if it has expired, Celery would revoke a task that has already ended.
        """
        history = headers.read_history(raw_message.headers or {})
        if not (history and history.rejection):
            return False
        message = raw_message.channel.message_to_python(raw_message)
        if self._broker.get_delivery_count(message):
            return False
        with self._loop.lock:
            job = self._create_job_id()
            self._deliveries.add_message(job, message, queue, message.headers.get("task", ""))
            self._deliveries.set_delivery_count(job, history.delivery_count)
            self._deliveries.dispose([e.Dispose(job, history.rejection)])
        return True

    def route_in_group(self, job: str, request: Any) -> None:
        """On the loop."""
        queue = queue_of(request.message)
        group = (queue, str(request.message.properties.get("MessageGroupId")))
        if self._groups.follows(group, job, request):
            private.unreserve(request)
            self._deliveries.take(job, request, queue)
            return self._deliveries.dispose([e.Dispose(job, e.Disposal.KEEP)])
        private.reserve(self._consumer, request)
        attempt = self._read(job, request, queue)
        if attempt.binding and self._deliveries.take(job, request, queue):
            attempt.leads_group = True
            self._groups.lead(group, job)
        self._route(attempt, direct=False)

    def note_waiting(self, policies: tuple[str, ...]) -> None:
        self._doubt[policies] = DOUBT

    def note_passed(self, policies: tuple[str, ...]) -> None:
        self._doubt[policies] = max(0, self._doubt.get(policies, 0) - 1)

    def defer(self, attempt: Attempt, deferral: Deferral) -> None:
        """On the loop: the gate has sent an attempt back."""
        request, demand = attempt.request, attempt.demand
        slots = demand.text if demand.has_slots or deferral.unused else ""
        if deferral.trouble:
            self._health.complain(deferral.trouble)
        if deferral.counts:
            headers.note_refusal(request)
        self.note_waiting(demand.policies)
        attempt.take_over_expiry()
        if not (attempt.start or request.acknowledged or self._deliveries.take(attempt.job, request, attempt.queue)):
            return self._mailbox.post(e.Ended(attempt.job, attempt.lease, Outcome.LEFT, slots))
        self._deliveries.pop_request(attempt.job)
        if not (work := self._describe(attempt)):
            self._mailbox.post(e.Ended(attempt.job, attempt.lease, Outcome.ENDED, slots))
            failing = Attempt(attempt.job, self._create_job_id(), None, request, attempt.queue, error=attempt.error)
            private.reserve(self._consumer, request)
            return self._runner.submit(failing, direct=False)
        self._note_arrival(work)
        cause, delay, _, unused, _ = deferral
        self._mailbox.post(
            e.Deferred(attempt.job, attempt.lease, work, cause, request.acknowledged, slots, unused, delay)
        )

    def _route(self, attempt: Attempt, *, direct: bool) -> None:
        request, health, policies = attempt.request, self._health, attempt.demand.policies
        if not (attempt.binding or attempt.error):
            return self._to_pool(request) if direct else self._loop.hand_over(self._to_pool, request)
        unsure = attempt.broker_count or attempt.marks
        attempt.unasked = health.outage and attempt.allow and not unsure
        likely_to_wait = not attempt.error and (health.trouble or self._doubt.get(policies))
        if policies and not attempt.unasked and (unsure or likely_to_wait or self._key_order.must_enqueue(attempt)):
            with self._loop.lock:
                if self._send_to_line(attempt):
                    return
        if not self._consumer.hub:
            # Greenlets that acknowledge at once would use up kombu's connections, and delay a body that is admitted.
            with self._loop.lock:
                self._deliveries.take(attempt.job, request, attempt.queue)
        self._flow.note_passing(attempt.queue)
        self._runner.submit(attempt, direct=direct)

    def _describe(self, attempt: Attempt) -> Work | None:
        """Returns None for a message that cannot be read, and sets `attempt.error`."""
        try:
            attempt.expires = attempt.expires or (attempt.request.expires and attempt.request.expires.timestamp())
            kept, is_full = self._flow.kept(attempt.queue), self._flow.is_full(attempt.queue)
            return self._describer.work(attempt, kept, is_full, self.purging.verdict(attempt))
        except Exception as error:
            attempt.error = DemandError(f"the message cannot be read ({type(error).__name__})")
            return None

    def _note_arrival(self, work: Work) -> None:
        self._flow.note_arrival(work.route.queue, work.policies, is_at_risk=work.must_republish and work.redelivered)

    def _send_to_line(self, attempt: Attempt) -> bool:
        request = attempt.request
        if not (work := self._describe(attempt)):
            return False
        private.unreserve(request)
        if self._deliveries.take(attempt.job, request, attempt.queue):
            self._note_arrival(work)
            self._key_order.record_enqueuing(attempt, is_deferred=False)
            self._mailbox.post(e.Arrived(attempt.job, work), wake=not self._mailbox.gathering)
        return True

    def _record_arrival(self, request: Any) -> int:
        # The line keeps order in steps of 100 µs. A batch arrived when it was taken, or others' would mingle with it.
        taken_at = not request.eta and vars(request.message).pop(bulk.TAKEN_AT, None)
        age = int((time.monotonic() - taken_at) * SECOND) if taken_at else 0
        self._last_arrival = max(self._store.now() - age, self._last_arrival + 100)
        return self._last_arrival

    def _read(self, job: str, request: Any, queue: str) -> Attempt:
        arrived_at = vars(request).pop(_ARRIVED_AT, None) or self._record_arrival(request)
        attempt = Attempt(job, job, None, request, queue, arrived_at)
        attempt.delivery_count = attempt.broker_count = self._broker.get_delivery_count(request.message)
        if headers.COPY in request.message.headers:
            attempt.marks = headers.unmark(request)
            attempt.delivery_count = headers.get_delivery_count(request, attempt.broker_count)
        self._read_demand(attempt)
        return attempt

    def _read_demand(self, attempt: Attempt) -> None:
        request = attempt.request
        try:
            if request.type in MAP_TASK_NAMES:
                self._read_map(attempt)
            elif binding := self._catalog.binding(request.task, attempt.queue):
                attempt.binding, attempt.level = binding, self._describer.level(request, binding)
                attempt.demand = add_send_time(binding.demand(request.args, request.kwargs), request)
                if verdict := self.purging.verdict(attempt):
                    attempt.error = error_of(verdict)
        except Exception as error:
            ours = isinstance(error, GovernorError)
            attempt.error = error if ours else DemandError(f"intake raised {type(error).__name__}")  # type: ignore[assignment]

    def _read_map(self, attempt: Attempt) -> None:
        request = attempt.request
        arguments = dict(zip(("task", "it"), request.args, strict=False)) | request.kwargs
        task = request.app.tasks.get(arguments["task"]["task"])
        binding = attempt.binding = task and self._catalog.binding(task, attempt.queue)
        if not binding:
            return
        demands: list[Item] = []
        for item in arguments["it"]:
            try:
                demand = add_send_time(binding.demand([item] if request.type == "celery.map" else item, {}), request)
                demands.append((demand.text, demand.weight, self._describer.level(request, binding)))
            except DemandError as error:
                demands.append(error)
        attempt.items = (task.name, demands)

    def resume(self, attempt: Attempt, start: e.Start) -> None:
        """On the loop: it is time for a job to go to the pool."""
        if not attempt.is_open:
            return
        if request := self._deliveries.pop_request(attempt.job):
            attempt.queue = queue_of(request.message)
            private.reserve(self._consumer, request)
            return self._welcome_back((attempt, start, {}), request)
        try:
            # Celery makes a request of the message, as if the broker had just delivered it, and `receive` gets that.
            parcel = Parcel.read(start.message)
            message, attempt.queue = parcel.message(self._consumer.task_consumer.accept), parcel.queue
            withheld = {name: message.headers.pop(name) for name in ("eta", "expires") if name in message.headers}
            message.governor_attempt = (attempt, start, withheld)
            settle = partial(self._settle, attempt, start)
            private.deliver(self._consumer, message, partial(settle, True), partial(settle, False))
        except Exception as error:  # an unknown task, say: let it meet the fate that Celery has for those
            if self._runner.withdraw(attempt):
                logger.warning("A waiting task goes back to the broker: this worker raised %s.", type(error).__name__)
                self._mailbox.post(e.Unrunnable(attempt.job, start.message))

    def _welcome_back(self, resumed: tuple[Attempt, e.Start, dict[str, Any]], request: Any) -> None:
        attempt, start, withheld = resumed
        request.message.headers.update(withheld)
        request.request_dict.update(withheld)
        if expires := maybe_iso8601(withheld.get("expires")):
            request.expires = maybe_make_aware(expires, request.tzlocal)
        attempt.request, attempt.since, attempt.unasked = request, self._store.now(), start.unasked
        attempt.leads_group = self._broker.is_fifo(attempt.queue)
        if start.delivery_count is not None:
            attempt.delivery_count = start.delivery_count
            self._broker.set_delivery_count(request, attempt.queue, start.delivery_count)
            self._deliveries.set_delivery_count(attempt.job, start.delivery_count)
        attempt.take_over_expiry()
        self._read_demand(attempt)
        if start.demand and not attempt.binding:
            attempt.demand = Demand.parse(start.demand)
        if start.verdict == "revoked":
            private.revoke(request.id)
        elif start.verdict:
            attempt.error = error_of(start.verdict)
        self._runner.submit(attempt, direct=False)

    def _settle(self, attempt: Attempt, start: e.Start, acknowledged: bool, *details: Any) -> None:
        """From any thread: Celery acknowledges or rejects a message that we handed to it."""
        requeue = not acknowledged and details[2]
        attempt.outcome = Outcome.ENDED if acknowledged else Outcome.REQUEUED if requeue else Outcome.REJECTED
        if not attempt.from_line:
            self._deliveries.callbacks(attempt.job)[not acknowledged](*details)
        elif start.lent and acknowledged:
            self._mailbox.post(e.Settled(attempt.job))
        if attempt.is_unsettled and attempt.from_line:  # as after a time limit on gevent
            self._mailbox.post(e.Ended(attempt.job, attempt.lease, attempt.outcome))
        if attempt.request is None:  # Celery ended it on receipt, as it does a revoked task
            self._runner.end(attempt)


def queue_of(message: Any) -> str:
    info = message.delivery_info
    return str(info.get(transports.QUEUE) or info.get("routing_key") or "")
