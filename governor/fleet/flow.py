"""How much the broker delivers. Messages that wait must not use up the prefetch that other tasks need.

It runs on the loop.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from governor.app import private, transports
from governor.app.brokers.base import MAX_UNACKED_BYTES, AckModel, BrokerAdapter
from governor.app.subscriptions import SubscriptionTracker
from governor.fleet.loop import Loop
from governor.store.declarer import BEAT

WIDENING = 16  # arrivals for each step of extra prefetch on RabbitMQ, which fills it at once and so blurs the order
KEEP_IF_TIGHT = 32
FLOOD = 500  # arrivals in a row; reading in batches blurs the order between workers, so it is kept for these
REVIEW = 0.25  # seconds
logger = logging.getLogger("governor")


@dataclass
class _Queue:
    kept: int = 0
    size: int = 0
    in_prefetch_count: int = 0
    """Waiting messages that are not among `kept`, since the queue has a `restriction`."""
    policies: set[str] = field(default_factory=set)
    used: int = 0
    """How many of the current subscription's messages were kept."""
    window: int = 0
    """The extra prefetch that the current subscription has."""
    full: bool = False
    paused: bool = False
    full_at: float = -math.inf
    """When it last had room again."""
    warned: bool = False


class Flow:
    def __init__(self, consumer: Any, broker: BrokerAdapter, loop: Loop, resumed: Callable[[], int]) -> None:
        """`resumed` counts the pool's requests that have waited, and so use none of the prefetch."""
        self._consumer, self._broker, self._loop, self._resumed = consumer, broker, loop, resumed
        self._queues: dict[str, _Queue] = {}
        self._is_on_channel = broker.ack_model is AckModel.CHANNEL
        self._open = self._shared = self._tight = self._reviewing = False
        self._window = self._arrivals = self._extra = self._streak = 0
        self._arrived_at, self._prefetch_count = 0.0, 0
        self._tracker: SubscriptionTracker | None = None
        self._latest: tuple[str | None, bool] = None, False
        self._prefetches = not consumer.app.conf.get("worker_disable_prefetch")

    def open(self) -> None:
        """On a new connection."""
        consumer = self._consumer
        self._open, self._window, self._extra = True, 0, 0
        self._shared = not self._is_on_channel or private.has_shared_prefetch(consumer)
        for queue in self._queues.values():
            queue.used, queue.window, queue.paused = 0, 0, False
        self._prefetch_count, self._tracker = consumer.qos.value, None
        if not self._shared:
            channel = consumer.task_consumer.channel
            self._tracker = SubscriptionTracker(channel, lambda: self._prefetch_count, self._apply_if_pending)
        if self._broker.max_extra_prefetch:
            consumer.qos.callback = lambda prefetch_count: self._set_prefetch(prefetch_count)

    def close(self) -> None:
        self._open = False

    def kept(self, queue: str) -> int:
        return self._queues[queue].kept if queue in self._queues else 0

    def is_full(self, queue: str) -> bool:
        return queue in self._queues and self._queues[queue].full

    def unseen(self) -> list[tuple[str, str]]:
        """From any thread: policies, and queues that may have more of their tasks than the line knows of."""
        return [
            (policy, name)
            for name, queue in self._queues.copy().items()
            if queue.full
            or queue.full_at > time.monotonic() - BEAT
            or queue.in_prefetch_count
            or (queue.kept and self._broker.is_fifo(name))
            for policy in queue.policies.copy()
        ]

    def latest(self) -> tuple[str | None, bool]:
        """The queue of the message that has just come, if more may be read with it, and whether that is a flood."""
        (name, waits), self._latest = self._latest, (None, False)
        wanted = self._window and self._streak >= FLOOD if waits else self._prefetches
        return name if self._open and wanted else None, waits

    def note_passing(self, name: str) -> None:
        """A governed message is going to the pool."""
        self._latest = name, False

    def note_arrival(self, name: str, policies: tuple[str, ...], *, is_at_risk: bool = False) -> None:
        """A message is going to the line. While that goes on, the prefetch grows.

        One that `is_at_risk` has used some of its deliveries, so a crash must find no more of those than Celery has.
        """
        self._queue(name).policies.update(policies)
        if is_at_risk or self._broker.get_traits(name).restriction:
            self._window = self._arrivals = self._streak = 0
            if not self._apply():
                self._review_soon()
            return
        self._latest, self._streak = (name, True), self._streak + 1
        self._arrivals, self._arrived_at = self._arrivals + 1, time.monotonic()
        widest = 0 if self._tight else self._broker.max_extra_prefetch
        if self._is_on_channel:
            widest = min(widest, 8 + self._streak // WIDENING)
        if self._window < widest and self._arrivals >= self._allowance // 2:
            self._window, self._arrivals = min(widest, max(2 * self._window, 8)), 0
            self._apply()
        self._review_soon()

    def note_kept(self, name: str, size: int, *, uses_prefetch: bool) -> None:
        queue = self._queue(name)
        if uses_prefetch:
            queue.in_prefetch_count += 1
            return
        queue.kept, queue.size, queue.used = queue.kept + 1, queue.size + size, queue.used + 1
        if not self._has_room(queue, 1):
            self._stop_taking(name, queue)
        elif queue.used >= self._allowance // 2:
            self._apply()
        self._review_soon()

    def note_gone(self, name: str, size: int, *, uses_prefetch: bool) -> None:
        queue = self._queues[name]
        if uses_prefetch:
            queue.in_prefetch_count -= 1
            return
        queue.kept, queue.size = queue.kept - 1, queue.size - size
        self._review_soon()

    def note_tight(self, tight: bool) -> None:
        self._tight, self._window = tight, 0
        self._review_soon()

    @property
    def _allowance(self) -> int:
        return int(self._consumer.qos.value + self._window)

    def _queue(self, name: str) -> _Queue:
        return self._queues.get(name) or self._queues.setdefault(name, _Queue())

    def _has_room(self, queue: _Queue, share: float) -> bool:
        most = min(self._broker.max_unacked, KEEP_IF_TIGHT) if self._tight else self._broker.max_unacked
        if not self._broker.max_extra_prefetch:
            most = self._consumer.qos.value or most
        return queue.kept < share * most and queue.size < share * MAX_UNACKED_BYTES

    def _stop_taking(self, name: str, queue: _Queue) -> None:
        queue.full = True
        self._update_pause(name, queue)
        if not queue.warned:
            queue.warned = True
            remedy = "Redis is nearly full: raise its maxmemory"
            if not self._tight:
                remedy = "Set governor_park = True, raise governor_keep, or give limited tasks a queue of their own"
            logger.warning(
                "This worker keeps the most that it can of the queue %r (%d waiting tasks), so other tasks in it "
                "wait behind them. %s.",
                name,
                queue.kept,
                remedy,
            )

    def _update_pause(self, name: str, queue: _Queue) -> None:
        """A queue with a prefetch of its own stops by itself. A full one is still read if it can spill."""
        can_pause = self._shared and self._broker.max_extra_prefetch > 0
        paused = queue.full and can_pause and not self._broker.must_spill(name, True)
        if paused != queue.paused and (declared := self._declared(name)):
            queue.paused, consumer = paused, self._consumer
            with suppress(*consumer.connection_errors):
                if paused:
                    transports.pause(consumer.task_consumer, declared, lambda: self._set_prefetch(consumer.qos.value))
                else:
                    transports.resume(consumer.task_consumer, declared)

    def _declared(self, name: str) -> Any:
        queues = self._consumer.task_consumer.queues if self._open else ()
        return next((queue for queue in queues if queue.name == name), None)

    def _review_soon(self) -> None:
        if not self._reviewing:
            self._reviewing = True
            self._loop.at(time.monotonic() + REVIEW, self._review)

    def _review(self) -> None:
        self._reviewing = False
        if time.monotonic() > self._arrived_at + REVIEW:
            self._window = self._arrivals = self._streak = 0
        for name, queue in self._queues.items():
            if queue.full and self._has_room(queue, 0.9):
                queue.full, queue.full_at = False, time.monotonic()
            self._update_pause(name, queue)
        if not self._apply() or self._window or any(queue.full for queue in self._queues.values()):
            self._review_soon()

    def _apply(self) -> bool:
        """Returns False if some of it has to wait."""
        consumer = self._consumer
        if not (self._open and self._broker.max_extra_prefetch):
            return True
        # A worker that has all the work that Celery would give it must not hoard more, nor hurry to take in a flood.
        spare = consumer.qos.value + private.pool_size(consumer) - private.count_reserved()
        sated = spare <= 0 and spare + self._resumed() <= 0
        self._window *= spare > 0
        extra = self._window
        if self._shared and self._is_on_channel:
            extra += sum(min(queue.kept, 2 * self._broker.max_unacked) for queue in self._queues.values())
        with suppress(*consumer.connection_errors):  # Celery meets the error too, and reconnects
            if extra != self._extra:
                self._extra = extra
                self._set_prefetch(consumer.qos.value)
            for name, queue in self._queues.items():
                traits = self._broker.get_traits(name)
                if self._shared or not consumer.qos.value or traits.restriction:
                    queue.used = queue.window = 0
                elif queue.full:
                    continue
                elif queue.window > self._window or (not sated and (queue.used or queue.window < self._window)):
                    if traits.counts_deliveries and self._tracker and not self._tracker.is_quiet(name):
                        continue
                    queue.used, queue.window = 0, self._window
                    if declared := self._declared(name):
                        transports.resubscribe(consumer.task_consumer, declared)
        return not self._is_pending()

    def _is_pending(self) -> bool:
        return any(queue.used or queue.window > self._window for queue in self._queues.values())

    def _apply_if_pending(self) -> None:
        """From Celery's consumer."""
        with self._loop.lock:
            if self._is_pending():
                self._apply()

    def _set_prefetch(self, count: int) -> None:
        """Celery's own count stays as it is, since it overwrites that after a lost connection. 0 is no limit."""
        self._prefetch_count = count and count + self._extra
        if self._consumer.task_consumer:
            transports.set_prefetch(self._consumer.task_consumer.channel, self._prefetch_count, self._shared)
