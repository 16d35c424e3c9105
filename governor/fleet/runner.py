"""Takes attempts through the worker's pool with the gate in front, and reports how each ends."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.exceptions import TaskRevokedError

from governor import signals
from governor.admit.admission import BLOCKED, PATIENCE
from governor.app import private
from governor.app.settings import store_of
from governor.errors import Overflow
from governor.fleet import gate, headers
from governor.fleet.acceptance import DelayedAcceptance
from governor.fleet.advances import Advances
from governor.fleet.attempt import Attempt
from governor.fleet.capacity import Capacity
from governor.fleet.describe import Describer
from governor.fleet.events import Cause, Ended
from governor.fleet.fifo import Groups
from governor.fleet.gate import Deferral, Order, Promise
from governor.fleet.key_order import KeyOrder
from governor.fleet.loop import Loop
from governor.fleet.mailbox import Mailbox
from governor.model.demand import Demand
from governor.store.clock import Clock
from governor.store.records import Outcome, Predecessors

NEWCOMER_PATIENCE = 0.01  # a sleep this short is cheaper than the line


class Runner:
    def __init__(
        self,
        consumer: Any,
        to_pool: Callable[[Any], None],
        on_deferral: Callable[[Attempt, Deferral], None],
        loop: Loop,
        mailbox: Mailbox,
        describer: Describer,
        groups: Groups,
        clock: Clock,
    ) -> None:
        self.consumer, self.loop, self.groups = consumer, loop, groups
        self._to_pool, self._on_deferral, self._mailbox = to_pool, on_deferral, mailbox
        self._describer, self._clock = describer, clock
        self.capacity, self.key_order = Capacity(consumer, clock), KeyOrder()
        self.has_processes = private.has_processes(consumer)
        self._alone = private.runs_tasks_singly(consumer)
        self.runs_inline, self.blocked_until = self._alone and not self.has_processes, 0.0
        """The solo pool has no queue: the next task waits for the event loop instead."""
        self.advances = Advances(store_of(consumer.app), describer.holder, mailbox.alarm.ring)
        self.also_running: Callable[[], list[Demand]] = list
        """The demands of running tasks that have no attempt."""
        self.attempts: dict[str, Attempt] = {}
        """By lease, until each has ended or is called off."""

    def submit(self, attempt: Attempt, *, direct: bool) -> None:
        """On the loop; or, if `direct`, where Celery would hand the request to its pool."""
        self.prepare(attempt)
        if direct:
            self._to_pool(attempt.request)
        else:
            self.loop.hand_over(self._to_pool, attempt.request)

    def prepare(self, attempt: Attempt) -> None:
        """Puts the gate in the way of its request."""
        if not attempt.start:  # the others are known from their countdown, and may have been called off since
            self.attempts[attempt.lease] = attempt
        private.divert_execution(attempt.request, _Passage(self, attempt).execute)
        attempt.in_pool = True
        self.key_order.add_to_pool(attempt)

    def withdraw(self, attempt: Attempt) -> bool:
        """From any thread."""
        if claimed := attempt.claim():
            self.attempts.pop(attempt.lease, None)
            self.key_order.record_enqueuing(attempt, is_deferred=True)
        return claimed

    def abandon(self, task_ids: set[str] | None = None) -> None:
        """The pool has dropped these tasks; or, at its end, all."""
        for attempt in list(self.attempts.values()):
            if task_ids is None or (attempt.at_gate and attempt.request.id in task_ids):
                self.end(attempt, Outcome.LOST)

    def running(self) -> tuple[dict[str, str], Counter[str]]:
        """The leases of the attempts that have reached the gate, and their count by policy."""
        running = [attempt for attempt in self.attempts.copy().values() if attempt.at_gate]
        leases = {attempt.lease: attempt.demand.text * attempt.demand.has_slots for attempt in running}
        demands = [*(attempt.demand for attempt in running), *self.also_running()]
        return leases, Counter(entry.policy for demand in demands for entry in demand.entries)

    def count_resumed(self) -> int:
        return sum(attempt.in_pool for attempt in self.attempts.copy().values() if attempt.start)

    def promise(self, attempt: Attempt) -> Promise | None:
        """Admits a newcomer here and now, if Redis has promised a start for its demand."""
        if attempt.start or attempt.level or attempt.error or attempt.items or attempt.unasked:
            return None
        if self.capacity.has_slow_hooks(attempt.request.type):
            return None
        if not (promise := self.advances.take(demand := attempt.demand.text)):
            self.advances.note_miss(demand, self._describer.lane(attempt.demand, attempt.queue))
        return promise

    def order(
        self, attempt: Attempt, port: int, promise: Promise | None, predecessors: Predecessors | None
    ) -> gate.Fields:
        request, start = attempt.request, attempt.start
        if attempt.items:
            return Order(attempt.items[0], attempt.lease, port, allow=attempt.allow, items=attempt.items[1])
        if promise:
            refusals, demand = headers.refusals(request), attempt.demand.text
            fields = (demand, promise, self._alone, refusals, attempt.allow)
            return request.type, attempt.lease, port, *fields  # the first fields of an `Order` pickle fastest
        ticket = start and start.ticket
        if start and ticket and ticket.parked:
            rerun = start.lent or bool(request.task.acks_late or attempt.error)
            ticket = ticket._replace(
                rerun=rerun, inherited=attempt.binding is None, redelivery_timeout=self._describer.redelivery_timeout
            )
        may_wait = attempt.binding is None or attempt.binding.may_wait
        return Order(
            request.type,
            attempt.lease,
            port,
            attempt.demand.text,
            None,
            self._alone,
            headers.refusals(request),
            attempt.allow,
            ("" if ticket else self._describer.lane(attempt.demand, attempt.queue)) + attempt.level,
            PATIENCE if ticket else NEWCOMER_PATIENCE * may_wait,
            (*self._clock.offset,),
            self.capacity.has_slow_hooks(request.type),
            attempt.expires,
            ticket,
            start and start.at,
            attempt.unasked,
            attempt.error,
            predecessors,
        )

    def defer(self, attempt: Attempt, deferral: Deferral) -> None:
        private.unreserve(attempt.request)
        if deferral.cause is Cause.LIMIT:
            self.key_order.record_enqueuing(attempt, is_deferred=True)
        self.key_order.remove(attempt)
        if self.attempts.pop(attempt.lease, None):
            self.loop.call(self._on_deferral, attempt, deferral)

    def end(self, attempt: Attempt, outcome: Outcome | None = None) -> None:
        """From any thread, and more than once. With no `outcome`, what Celery did with the message decides."""
        if not self.attempts.pop(attempt.lease, None):
            return
        self.loop.listeners.pop(attempt.lease, None)
        self.key_order.remove(attempt)
        request, slots = attempt.request, attempt.demand.text * attempt.demand.has_slots
        outcome = attempt.outcome or outcome or _get_outcome(request)
        attempt.is_unsettled = outcome is Outcome.UNSETTLED
        if attempt.start or slots or outcome in (Outcome.LOST, Outcome.UNSETTLED):
            awaited = attempt.from_line and (not request or bool(request.task.acks_late or attempt.error))
            awaited = awaited or (attempt.from_line and outcome is not Outcome.ENDED)
            urgent = bool(slots or awaited or self._mailbox.eager or (attempt.start and attempt.start.lent))
            self._mailbox.post(Ended(attempt.job, attempt.lease, outcome, slots, awaited), wake=urgent)


def _get_outcome(request: Any) -> Outcome:
    if not request or request.acknowledged:
        return Outcome.ENDED
    return Outcome.LOST if private.is_cancelled(request) else Outcome.UNSETTLED


def _extend_time_limits(options: dict[str, Any], sleep_seconds: float) -> None:
    """A task that sleeps until its turn must not lose that time. Errors name the limit, so a small loss is left."""
    for name in ("timeout", "soft_timeout"):
        if options[name] and sleep_seconds > options[name] / 20:
            options[name] += sleep_seconds


class _Passage:
    """What a request takes for the pool. It holds back Celery's acknowledgement until the body starts."""

    def __init__(self, runner: Runner, attempt: Attempt) -> None:
        self._runner, self._attempt = runner, attempt
        self._queued_for = -time.monotonic()
        self._acceptance = DelayedAcceptance()
        self.predecessors: Predecessors | None = None

    def execute(self, request: Any, _pool: object) -> Any:
        if not (self.claim() if self._runner.has_processes else self._attempt.is_open):
            private.give_place_away(request)
        try:
            return private.execute(request, self)
        except TaskRevokedError:
            self._runner.end(self._attempt, Outcome.ENDED)
            raise

    def claim(self) -> bool:
        self._queued_for += time.monotonic()
        self._attempt.at_gate = self._attempt.claim()
        if self._attempt.at_gate:
            self.predecessors = self._runner.key_order.begin_check(self._attempt)
            # Such a start learns of a deferral only after its hooks, when it has made the next ones follow it.
            if (
                self.predecessors
                and self._attempt.start
                and self._runner.capacity.has_slow_hooks(self._attempt.request.type)
            ):
                self.predecessors = ()
            if not self._awaits_start:
                self._acceptance.record_started()
        return self._attempt.at_gate

    @property
    def _awaits_start(self) -> bool:
        """Redis has a parked message until it is admitted, so the acknowledgement of one means nothing."""
        start = self._attempt.start
        return not self._attempt.from_line or bool(start and start.lent)

    def apply_async(self, trace: Any, args: tuple[Any, ...], **options: Any) -> Any:
        runner, attempt, port = self._runner, self._attempt, 0
        promise = self.promise() if runner.has_processes else None
        if not runner.has_processes:
            gate.local_attempts[attempt.lease] = self
        elif self._awaits_start:
            runner.loop.listeners[attempt.lease], port = self.note_start, runner.loop.port
        if attempt.start and attempt.start.at:
            _extend_time_limits(options, attempt.start.at - time.monotonic())
        accept = partial(self._accept, options["accept_callback"])
        options["accept_callback"] = partial(self._acceptance.record_accepted, accept)
        options["callback"] = partial(self._returned, options["callback"])
        options["error_callback"] = partial(self._finish, options["error_callback"])
        options["timeout_callback"] = partial(self._timed_out, options["timeout_callback"])
        return runner.consumer.pool.apply_async(
            gate.run, args=((*runner.order(attempt, port, promise, self.predecessors),), trace, *args), **options
        )

    def promise(self) -> Promise | None:
        return None if self.predecessors == BLOCKED else self._runner.promise(self._attempt)

    def note_start(self) -> None:
        self._runner.key_order.remove(self._attempt)
        self._acceptance.record_started()

    def note_crash(self) -> None:
        self.note_start()
        self._runner.end(self._attempt)

    def _accept(self, callback: Callable[..., None], *args: Any) -> None:
        attempt = self._attempt
        callback(*args)
        if isinstance(attempt.error, Overflow):
            fields = {"task_id": attempt.request.id, "policies": attempt.demand.policies, "exception": attempt.error}
            self._runner.loop.call(partial(signals.task_overflowed.send, attempt.request.task, **fields))
        if attempt.leads_group:
            self._runner.loop.call(self._runner.groups.advance, attempt.job)

    def _returned(self, callback: Callable[..., None], result: Any, **options: Any) -> None:
        runner, attempt = self._runner, self._attempt
        if not attempt.at_gate:  # it was called off
            return private.unreserve(attempt.request)
        if isinstance(result, list):  # else the pool made it up, for a greenlet that it killed
            result, ready_at, hooks, runtime, unused = result
            if unused:
                runner.advances.hand_back(unused, attempt.demand.text)
            if ready_at and attempt.start and attempt.start.at is not None:
                # To hand tasks to a full pool earlier would only make its queue longer.
                runner.capacity.note_lead(ready_at - max(attempt.due, runner.blocked_until) - self._queued_for)
            if runner.runs_inline:
                runner.blocked_until = time.monotonic()
            if hooks and not attempt.error:
                runner.capacity.note_run(attempt.request.type, hooks, runtime)
        if isinstance(result, Deferral):
            runner.loop.listeners.pop(attempt.lease, None)
            if result.cause is Cause.RETRY_AFTER:
                self.note_start()
            self._acceptance.cancel()
            runner.defer(attempt, result)
        else:
            self._finish(callback, result, **options)

    def _timed_out(self, callback: Callable[..., None], soft: bool, timeout: float) -> None:
        if soft:
            callback(soft, timeout)
        else:
            self._finish(callback, soft, timeout)

    def _finish(self, callback: Callable[..., None], *args: Any, **options: Any) -> None:
        try:
            self.note_start()
            callback(*args, **options)
        finally:
            self._runner.end(self._attempt)
