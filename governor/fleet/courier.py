"""The courier: a thread with a broker connection of its own, so that a slow broker holds up neither loop nor line.

It publishes copies. On Redis and SQS it also acknowledges and releases kept messages, and keeps them hidden.
Each queue and kind of operation fails and backs off separately, so one that always fails holds up no other.
"""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from typing import NamedTuple

from governor.admit.alarm import Alarm
from governor.app.brokers.base import BrokerAdapter, MessageHandle, VisibilityAdapter
from governor.app.message import Parcel
from governor.fleet import headers
from governor.fleet.events import Confirmed, Disposal, Event, Expiring, Publish, Published
from governor.fleet.health import Health

MIN_EXTENSION_SECONDS = 6.0
MAX_PUBLISH_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 30.0, 5.0
GIVE_UP_SECONDS = 600.0  # of failures in a row; the broker then redelivers the messages, as it would for Celery
STINT = 0.1  # seconds of errands, after which visibility extensions that are due get their turn
logger = logging.getLogger("governor")


class Errand(NamedTuple):
    how: Disposal
    queue: str
    handle: MessageHandle
    job: str
    confirm: str = ""


@dataclass
class _Backoff:
    retry_at: float = 0.0
    seconds: float = 0.0
    failing_since: float = math.inf

    def record_failure(self, min_seconds: float, max_seconds: float) -> None:
        now, delay = time.monotonic(), max(self.seconds, min_seconds)
        self.retry_at, self.failing_since = now + delay, min(self.failing_since, now)
        self.seconds = min(2 * delay + 1, max_seconds)


@dataclass(slots=True)
class _HiddenMessage:
    handle: MessageHandle
    job: str
    extended_until: float = 0.0


@dataclass
class _Queue:
    hidden: dict[str, _HiddenMessage] = field(default_factory=dict)
    """The kept messages, by delivery tag."""
    due: deque[str] = field(default_factory=deque)
    due_at: float = math.inf
    sweep_at: float = math.inf
    refreshed_at: float = field(default_factory=time.monotonic)


class Courier:
    def __init__(self, broker: BrokerAdapter, health: Health, post: Callable[[Event], None]) -> None:
        self._broker, self._health, self._post = broker, health, post
        self._inbox: deque[Errand] = deque()
        self._copies: deque[Publish] = deque()
        self._pending: dict[tuple[str, Disposal], deque[Errand]] = {}
        self._backoffs: dict[tuple[str, object], _Backoff] = defaultdict(_Backoff)
        self._queues: dict[str, _Queue] = {}
        self._alarm = Alarm()
        self.completed_count = 0
        """Of the errands and copies that the broker has taken."""

    @property
    def is_idle(self) -> bool:
        return not (self._inbox or self._pending or self._copies)

    def send(self, errands: list[Errand]) -> None:
        self._inbox.extend(errands)
        self._alarm.ring()

    def publish(self, copy: Publish) -> None:
        self._copies.append(copy)
        self._alarm.ring()

    def watch_queue(self, name: str) -> None:
        """From any thread: has the traits of the queue `name` refreshed from now on."""
        self._queues.setdefault(name, _Queue())
        self._alarm.ring()

    def serve(self, stopped: threading.Event) -> None:
        while not stopped.is_set():
            self._alarm.wait(min(60, self._get_wake_time() - time.monotonic()))
            self._publish_copies()
            self._sort_inbox()
            self._run_errands()
            for name, queue in self._queues.copy().items():
                if time.monotonic() >= self._get_refresh_time(name, queue):
                    self._broker.refresh_traits(name)
                    queue.refreshed_at = time.monotonic()
                if time.monotonic() >= min(queue.due_at, queue.sweep_at):
                    self._try_operation((name, Disposal.KEEP), partial(self._extend, name, queue))

    def _get_wake_time(self) -> float:
        times = [self._backoffs[key].retry_at for key in self._pending]
        for name, queue in self._queues.copy().items():
            retry_at = self._backoffs[name, Disposal.KEEP].retry_at
            times += (max(retry_at, min(queue.due_at, queue.sweep_at)), self._get_refresh_time(name, queue))
        return 0.0 if self._inbox or self._copies else min(times, default=math.inf)

    def _get_refresh_time(self, name: str, queue: _Queue) -> float:
        return queue.refreshed_at + self._broker.get_refresh_interval(name, len(queue.hidden))

    def _try_operation(self, key: tuple[str, object], operation: Callable[[], None]) -> bool:
        """Returns whether `operation` ran and succeeded. It does not run while `key` is backing off."""
        if time.monotonic() < self._backoffs[key].retry_at:
            return False
        try:
            operation()
        except Exception as error:
            if key[1] is Publish:  # one that times out may still arrive, so copies must not pile up
                self._health.complain(error, "Waiting tasks stay in this worker, as the broker took none back")
                self._backoffs[key].record_failure(0, MAX_PUBLISH_BACKOFF_SECONDS)
            else:
                self._health.complain(error, "The broker did not answer about waiting tasks; trying again")
                self._backoffs[key].record_failure(0.5, MAX_BACKOFF_SECONDS)
            return False
        del self._backoffs[key]
        return True

    def _publish_copies(self) -> None:
        copies = list(islice(self._copies.copy(), self._broker.batch_size))
        groups = defaultdict[tuple[str, bool], list[tuple[str, Parcel]]](list)
        for copy in copies:
            parcel = _create_parcel(copy)
            groups[parcel.queue, copy.is_spill].append((copy.job, parcel))
        for (name, is_spill), group in groups.items():
            publish = partial(self._broker.publish, [parcel for _, parcel in group], is_spill=is_spill)
            confirmed = self._try_operation((name, Publish), publish)
            self.completed_count += confirmed * len(group)
            for job, _ in group:
                self._post(Published(job, confirmed))
        for _ in copies:
            self._copies.popleft()

    def _sort_inbox(self) -> None:
        """An errand leaves the inbox only when it is elsewhere, for `is_idle`."""
        while self._inbox:
            how, name, handle, job, _ = errand = self._inbox[0]
            queue = self._queues.get(name) or self._queues.setdefault(name, _Queue())
            if how is Disposal.KEEP:
                queue.hidden[handle.tag] = _HiddenMessage(handle, job)
                queue.due.append(handle.tag)
                timeout = self._get_visibility_adapter().get_visibility_timeout(name)
                queue.due_at = min(queue.due_at, time.monotonic() + min(1, timeout / 4))
            elif how in (Disposal.ABANDON, Disposal.LEAVE_UNSETTLED):
                self._stop_hiding(errand)
            else:
                self._pending.setdefault((name, how), deque()).append(errand)
            self._inbox.popleft()

    def _run_errands(self) -> None:
        """One batch of each queue and kind in turn."""
        ends = time.monotonic() + STINT
        for key in list(self._pending):
            if time.monotonic() > ends:
                return
            errands = list(islice(self._pending[key], self._broker.batch_size))
            if self._try_operation(key, partial(self._carry_out, errands)):
                self.completed_count += len(errands)
            elif time.monotonic() > self._backoffs[key].failing_since + GIVE_UP_SECONDS:
                logger.error("Gave up on %s for %d messages of the queue %r.", key[1].name, len(errands), key[0])
            else:
                errands = []
            for errand in errands:
                self._stop_hiding(errand)
                self._pending[key].popleft()
            if rest := self._pending[key]:  # to the back, without a moment in which `is_idle` is true
                self._pending = {other: one for other, one in self._pending.items() if other != key} | {key: rest}
            else:
                del self._pending[key]

    def _carry_out(self, errands: list[Errand]) -> None:
        broker = self._get_visibility_adapter()
        actions = {
            Disposal.ACKNOWLEDGE: broker.acknowledge,
            Disposal.REJECT: broker.reject,
            Disposal.REQUEUE: broker.requeue,
            Disposal.RELEASE: broker.release,
            Disposal.REDELIVER: broker.redeliver,
        }
        actions[errands[0].how](errands[0].queue, [errand.handle for errand in errands])
        if tickets := [errand.confirm for errand in errands if errand.confirm]:
            self._post(Confirmed(tickets))

    def _stop_hiding(self, errand: Errand) -> None:
        hidden = self._queues[errand.queue].hidden
        if (message := hidden.get(errand.handle.tag)) and message.job == errand.job:
            del hidden[errand.handle.tag]  # on Redis a second delivery has the same tag, and another job

    def _extend(self, name: str, queue: _Queue) -> None:
        """One batch at a time, so that errands get in between."""
        now, broker = time.monotonic(), self._get_visibility_adapter()
        if now >= queue.sweep_at and not queue.due:
            queue.due, queue.due_at, queue.sweep_at = deque(queue.hidden), now, math.inf
        # A task starts with all of the queue's timeout ahead of it. The more are kept, the rarer the sweeps.
        timeout = broker.get_visibility_timeout(name)
        span = max(timeout or 60, MIN_EXTENSION_SECONDS, len(queue.hidden) / broker.batch_size / 5)
        tags = list(islice(queue.due, broker.batch_size))
        if messages := {tag: queue.hidden[tag] for tag in tags if tag in queue.hidden}:
            refused = broker.extend_visibility(name, [message.handle for message in messages.values()], span * 4 / 3)
            for message in map(messages.pop, refused):
                visible_at = max(message.extended_until, message.handle.received_at + timeout)
                self._post(Expiring([message.job], visible_at - min(timeout / 2, 60)))
                del queue.hidden[message.handle.tag]
            for message in messages.values():
                message.extended_until = now + span * 4 / 3
            queue.sweep_at = min(queue.sweep_at, now + span / 3)
        for _ in tags:
            queue.due.popleft()
        if not queue.due:
            queue.due_at = math.inf

    def _get_visibility_adapter(self) -> VisibilityAdapter:
        assert isinstance(self._broker, VisibilityAdapter), "only such a broker's messages are sent here"
        return self._broker


def _create_parcel(copy: Publish) -> Parcel:
    parcel = Parcel.read(copy.message)
    if copy.history:
        headers.write_history(parcel, copy.history)
    if copy.marks:
        headers.mark(parcel, copy.marks)
    if copy.delay:
        parcel.headers["eta"] = (datetime.now(UTC) + timedelta(seconds=copy.delay)).isoformat()
    return parcel
