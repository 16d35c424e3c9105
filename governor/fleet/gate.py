"""The gate: runs in the pool, and decides whether a task's body starts.

It stands outside Celery's tracer, so that a deferred task fires no hook and stores no state, and no subclass
can get round it. It looks once more just before the body, in case the hooks in between were slow.
"""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, lru_cache, partial, wraps
from typing import Any, NamedTuple, Protocol

from celery import states
from celery.app.task import Context
from celery.exceptions import Ignore

from governor.admit.admission import Admission
from governor.admit.blocking import drive
from governor.admit.caller import Caller
from governor.admit.grant import Grant, begin_task, end_task
from governor.app import private
from governor.app.settings import store_of
from governor.errors import DemandError, GovernorError, Overflow, Purged, StoreError, TooManyRefusals
from governor.fleet.events import Cause
from governor.fleet.health import Health
from governor.fleet.throttling import can_run_again, log_other_errors
from governor.model.demand import Demand
from governor.model.exception_groups import find_retry_afters
from governor.model.retry_after import MAX_REFUSALS, RetryAfter
from governor.store.clock import Offset
from governor.store.records import Answer, Predecessors, Ruling, Ticket
from governor.store.store import Store

BACK_OFF = 1.0


Item = tuple[str, float, str] | DemandError
"""One call of a `map` or `starmap`: its demand, weight and level."""


Promise = tuple[int, float, str]
"""An admission by the main process: when it was made, until when the task may start, and the id of its advance.
With no id, the task has a charge of its own."""


Fields = tuple[Any, ...]
"""An `Order` as a plain tuple, which pickles faster."""


class Order(NamedTuple):
    """All that the gate needs, worked out by the main process: a pool process need know no policy."""

    task: str
    """For `map` and `starmap`, the task that they call."""
    lease: str
    port: int = 0
    """Where the main process listens to hear that the body starts, if it waits for that to acknowledge."""
    demand: str = ""
    promise: Promise | None = None
    alone: bool = False
    """Its process runs one task at a time."""
    refusals: int = 0
    allow: bool = False
    lane: str = ""
    patience: float = 0.0
    offset: tuple[float, float] = (0.0, 0.0)
    slow_hooks: bool = False
    """Charge only when the hooks are through."""
    expires: float | None = None
    ticket: Ticket | None = None
    at: float | None = None
    """When its turn is."""
    unasked: bool = False
    error: GovernorError | None = None
    predecessors: Predecessors | None = None
    items: list[Item] | None = None


class Deferral(NamedTuple):
    cause: Cause
    delay: float = 0.0
    trouble: StoreError | None = None
    unused: str = ""
    counts: bool = False
    """Toward the task's refusals."""


class Local(Protocol):
    """An attempt, as a pool that runs in the main process sees it."""

    predecessors: Predecessors | None

    def claim(self) -> bool: ...
    def promise(self) -> Promise | None: ...
    def note_start(self) -> None: ...
    def note_crash(self) -> None: ...


class _Leave(Ignore):
    """Ends an attempt without a trace, and gets past `autoretry_for`."""


class _Visit:
    deferral: Deferral | None = None
    throttling_error: BaseException | None = None
    inside = _ended = False
    ready_at = hooks_began = hooks_took = 0.0
    _admission: Admission | None = None

    def __init__(self, task: Any, order: Order, local: Local | None) -> None:
        self.task, self.order, self._local = task, order, local
        self._store: Store = store_of(task.app)
        self._error, self.promised = order.error, order.promise is not None
        self.items: Iterator[Item] | None = None if order.items is None else iter(order.items)

    def admit(self) -> None:
        """Leaves a fresh charge, an error or a deferral."""
        order = self.order
        if self.promised and order.promise and time.monotonic() <= order.promise[1]:
            return
        self.promised = False
        if not self.ready_at:
            self.ready_at = time.monotonic()
        transient_errors: tuple[type[BaseException], ...] = (Exception, *private.get_time_limit_errors())
        try:
            if order.at and order.at > time.monotonic():
                time.sleep(max(0, order.at - time.monotonic()))
            if order.expires and time.time() > order.expires:
                self._error = self._error or _create_expiry_error(order.demand)
            if not (self._error or order.unasked):
                self._charge()
            if self._error and order.ticket and not (self._ended or (self._admission and self._admission.entered)):
                self._end(order.ticket)
        except StoreError as error:
            self._defer(Cause.TROUBLE, BACK_OFF, error)
        except transient_errors as error:  # the task has not run, so it must not end here
            self._defer(Cause.TROUBLE, BACK_OFF, StoreError(f"the gate raised {type(error).__name__}"))

    def _charge(self) -> None:
        order = self.order
        if not (admission := self._admission):
            offset, ticket = Offset(*order.offset), order.ticket
            admission = self._admission = Admission(
                order.demand,
                offset,
                lease=order.lease,
                lane=order.lane,
                ticket=ticket,
                allow=order.allow,
                predecessors=order.predecessors,
            )
            if order.promise and not order.promise[2]:  # or its own stale charge could keep it waiting
                admission.preset(_answer_at(order.promise[0]), 0.0)
        try:
            if admission.is_fresh or drive(admission.steps(order.patience), self._store):
                return
        except DemandError as error:
            self._error = error
            return
        ruling = admission.refusal and admission.refusal.outcome
        if ruling is Ruling.UNDECLARED:
            self._defer(Cause.TROUBLE, BACK_OFF)
        else:
            self._defer(Cause.GONE if ruling is Ruling.GONE else Cause.LIMIT)

    def _end(self, ticket: Ticket) -> None:
        """Another worker may have taken the ticket over, and a task must end only once."""
        ending = Admission("[]", Offset(0, 0), lease=self.order.lease, ticket=ticket._replace(ending=True))
        self._admission, self._ended = ending, True
        if not drive(ending.steps(0), self._store):
            self._defer(Cause.GONE)

    def _defer(self, cause: Cause, delay: float = 0.0, trouble: StoreError | None = None) -> None:
        self.deferral = Deferral(cause, delay, trouble, self._admission.unused if self._admission else "")

    def note_start(self) -> None:
        if self._local:
            self._local.note_start()
        elif self.order.port:
            with suppress(OSError):  # then its message is acknowledged when it ends
                _sender().sendto(self.order.lease.encode(), ("127.0.0.1", self.order.port))

    def run_task(self, body: Callable[[], Any]) -> Any:
        self.hooks_took = time.monotonic() - self.hooks_began
        self.admit()
        if self.deferral:
            raise _Leave
        self.note_start()
        if self._error:
            raise self._error
        admission = self._admission
        if admission and admission.outage:
            _health.complain(admission.outage)
        answer = admission.answer if admission else self.order.promise and _answer_at(self.order.promise[0])
        grant = Grant(self._store, self.order.demand, answer)
        begin_task(grant, alone=self.order.alone)  # until the visit ends, so that `on_success` may settle too
        result, throttling_error = self._attempt(body)
        if throttling_error is None:
            return result
        delay, counts = self._hold(grant, throttling_error, self.order.refusals)
        self.deferral = Deferral(Cause.RETRY_AFTER, delay, counts=counts)
        raise _Leave

    def run_item(self, body: Callable[[], Any], item: Item) -> Any:
        """One call of a `map`. Its message cannot be deferred in part, so this waits in the pool."""
        if isinstance(item, DemandError):
            raise item
        demand, refusals = Demand.parse(item[0], item[1]), 0
        while True:
            caller = Caller(self._store, demand, allow=self.order.allow, vouch=lambda force: None, level=item[2])
            try:
                with caller.admitted(None) as grant:
                    result, throttling_error = self._attempt(body)
                    if throttling_error is None:
                        return result
                    delay, counts = self._hold(grant, throttling_error, refusals)
                    refusals += counts
            except StoreError as error:
                if caller.started:
                    raise
                _health.complain(error)
                delay = BACK_OFF
            time.sleep(delay)

    def _attempt(self, body: Callable[[], Any]) -> tuple[Any, BaseException | None]:
        """Returns the result of `body`, or the exception that it raised if that is or contains a `RetryAfter`."""
        self.inside, self.throttling_error = True, None
        try:
            return body(), None
        except (RetryAfter, BaseExceptionGroup) as error:
            if not find_retry_afters(error):
                raise
            return None, error
        except _Leave:
            return None, self.throttling_error
        finally:
            self.inside = False

    def _hold(self, grant: Grant, error: BaseException, refusals: int) -> tuple[float, bool]:
        """Holds the policies of `grant` for each `RetryAfter` in `error`.

        Returns the seconds that the task must keep away by itself, to let another try or if Redis will not hold it,
        and whether this attempt counts toward MAX_REFUSALS. Raises if the task must not run again.
        """
        delay, counts = 0.0, False
        for retry_after in find_retry_afters(error):
            try:
                held = grant.hold(retry_after)
            except StoreError:
                held = False
            delay, counts = max(delay, retry_after.aside if held else retry_after.seconds), counts or retry_after.counts
        if not can_run_again(error):
            raise error
        if counts and refusals >= MAX_REFUSALS:
            raise TooManyRefusals(f"the task raised RetryAfter {refusals + 1} times") from error
        log_other_errors(self.task.name, error)
        return delay, counts


local_attempts: dict[str, Local] = {}
"""By lease. It is empty where the pool has processes of its own."""
_visit: ContextVar[_Visit | None] = ContextVar("governor_visit", default=None)
_health = Health()
_wrapped: set[Any] = set()
_wrapping = threading.Lock()


def run(fields: Fields, trace: Callable[..., Any], *call: Any) -> list[Any]:
    """Takes the place of Celery's trace function in the pool.

    Returns the tracer's result or a `Deferral`; when the gate was reached; how long hooks and tracer took; and, if it
    came too late for a promised start, that advance's id.
    """
    order = Order(*fields)
    local = local_attempts.pop(order.lease, None)
    if local and not local.claim():
        return [None, 0.0, 0.0, 0.0, ""]
    if local:
        order = order._replace(promise=local.promise(), predecessors=local.predecessors)
    try:
        task = private.find_task(order.task, trace)
        if task not in _wrapped:
            _wrap(task, call[2]["hostname"])
        visit = _Visit(task, order, local)
        if order.items is not None:
            visit.note_start()
        elif order.error or not order.slow_hooks:
            visit.admit()
        result = visit.deferral or _trace(visit, trace, call)
    except BaseException:
        if local:  # these pools call no callback then
            local.note_crash()
        raise
    unused = order.promise[2] if order.promise and not visit.promised else ""
    return [visit.deferral or result, visit.ready_at, visit.hooks_took, time.monotonic() - visit.hooks_began, unused]


def _trace(visit: _Visit, trace: Callable[..., Any], call: tuple[Any, ...]) -> Any:
    token, visit.hooks_began, task = _visit.set(visit), time.monotonic(), visit.task
    try:
        result = trace(*call)
    finally:
        _visit.reset(token)
        end_task()
    if visit.deferral and visit.deferral.cause is not Cause.GONE and task.track_started and not task.ignore_result:
        with suppress(Exception):  # a wrong state is better than a lost task
            # Without the request, a backend that keeps the task's name and arguments would blank them.
            task.backend.store_result(call[1], None, states.PENDING, request=Context(call[2]))
    return result


@lru_cache(maxsize=8)
def _answer_at(moment: int) -> Answer:
    return Answer(Ruling.OK, moment, 0, 0, "", "")


@cache
def _sender() -> socket.socket:
    return socket.socket(socket.AF_INET, socket.SOCK_DGRAM)


def _create_expiry_error(demand: str) -> Overflow:
    policy = next((entry.policy for entry in Demand.parse(demand or "[]").entries if not entry.shadow), None)
    return Overflow("the task passed its `expires` while it waited", policy)


def _wrap(task: Any, hostname: str) -> None:
    def gated(body: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(body)
        def run(*args: Any, **kwargs: Any) -> Any:
            visit = _visit.get()
            if visit is None or visit.task is not task or visit.inside:  # a direct, eager or recursive call
                return body(*args, **kwargs)
            if visit.items is None:
                return visit.run_task(partial(body, *args, **kwargs))
            return visit.run_item(partial(body, *args, **kwargs), next(visit.items))

        return run

    def shielded(body: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(body)
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return body(*args, **kwargs)
            except (RetryAfter, BaseExceptionGroup) as error:
                visit = _visit.get()
                if visit is None or visit.task is not task or not (visit.inside and find_retry_afters(error)):
                    raise
                visit.throttling_error = error
                raise _Leave from None

        return run

    with _wrapping:
        if task not in _wrapped:
            throws = (task.throws,) if isinstance(task.throws, type) else task.throws or ()
            # Celery logs these without a traceback, and error trackers such as Sentry skip them.
            task.throws = (*throws, Overflow, Purged)
            private.wrap_body(task, gated, shielded, hostname)
            _wrapped.add(task)
