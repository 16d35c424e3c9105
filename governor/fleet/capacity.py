"""What the pool can take, from what it has and how it has been doing."""

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from governor.app import private
from governor.fleet.attempt import Attempt
from governor.fleet.events import Load
from governor.model.rates import SECOND
from governor.store.clock import Clock
from governor.store.records import Offer

QUICK = 0.01  # seconds; tasks that end so soon may queue for a place, while others each get an idle one
BRISK = 0.05  # a pool that clears its queue in this many seconds counts as free
AHEAD, QUEUED = 0.25, 4  # seconds of quick tasks that it takes, where one that queues for a place counts as several
SLOW_HOOKS = 0.01
CROWDED = 0.5  # a pool that other tasks keep full for this long takes turns late, rather than never
SPARE = 0.3  # of the pool's time
MARGIN = 2  # over the slow cases seen, since the next may be slower
NEGLIGIBLE, LONGEST_LEAD = 0.004, 2.0
BATCH = 24  # turns that are worth a call, while tasks are queued
MOST_TURNS, MOST_LATE, MOST_ENDS = 256, 16, 32


class Capacity:
    def __init__(self, consumer: Any, clock: Clock) -> None:
        self._consumer, self._clock = consumer, clock
        self.lead = 0.0
        """How long a task takes from here to the gate: slow hooks, a new process, a busy machine."""
        self._leads: deque[tuple[float, float]] = deque(maxlen=12)
        self._hooks: dict[str, float] = {}
        self._runtime = math.inf
        self._accepted, self._brisk, self._idle_at, self._turn_at = (time.monotonic(), 0), False, 0.0, 0.0

    def has_slow_hooks(self, task: str) -> bool:
        return self._hooks.get(task, 0.0) > SLOW_HOOKS

    def note_lead(self, seconds: float) -> None:
        """A task that is early sleeps at the gate. So cover the slow cases only as far as the pool has time to spare,
        and never a single stall."""
        now = time.monotonic()
        self._leads.append((now, seconds))
        leads = sorted(lead for _, lead in self._leads)
        spare = SPARE * private.pool_size(self._consumer) * (now - self._leads[0][0]) / len(leads)
        usual = min(leads[len(leads) * 2 // 3], max(lead for _, lead in list(self._leads)[-4:]))
        lead = max(usual, min(MARGIN * leads[-2:][0], spare))
        self.lead = min(lead, LONGEST_LEAD) if lead > NEGLIGIBLE else 0.0

    def note_run(self, task: str, hooks: float, runtime: float) -> None:
        self._hooks[task] = (min(self._hooks.get(task, 0.0), 2 * SLOW_HOOKS) * 3 + hooks) / 4
        before = 0 if self._runtime == math.inf else min(self._runtime, 0.1)
        self._runtime = max(runtime, 0.8 * before + 0.2 * runtime)

    def load(self, attempts: Sequence[Attempt]) -> Load:
        now, size, reserved = time.monotonic(), private.pool_size(self._consumer), private.count_reserved()
        coming = own = late = ending = 0
        for attempt in attempts:
            if start := attempt.start:
                if start.verdict:  # it fails at once, so its place counts as free
                    ending, reserved = ending + 1, reserved - attempt.in_pool
                    continue
                self._turn_at = now
                coming += not attempt.in_pool
                own += attempt.in_pool and start.ticket is not None
                late += start.at is None and not attempt.at_gate
        if reserved < size:
            self._idle_at = now
        trip = self._clock.round_trip
        free, gap, lead = size - reserved - coming, 0.0, self.lead + 2 * trip
        quick = self._runtime < QUICK
        lasting = private.count_running_since(BRISK + trip + self.lead) if quick or reserved >= size else 0
        if quick:
            flowing = reserved - own <= size or self._is_brisk(now, size, reserved)
            places = size - lasting if flowing else 0
            if places > 0:
                gap = (self._runtime + trip + 0.001) / places
                free = int(min(MOST_TURNS, (AHEAD + lead) / gap) - coming - QUEUED * max(0, own - size))
                free *= free >= BATCH or own <= size
        crowded = free <= 0 and not gap and reserved > own and now > self._idle_at + CROWDED
        offer = Offer(
            free=max(0, min(free, MOST_TURNS)),
            late=max(0, min(size, MOST_LATE) - late) * crowded,
            gap=int(gap * SECOND),
            lead=int(lead * SECOND) if lead > NEGLIGIBLE else 0,
        )
        # A large purge must leave places for the turns of other keys.
        most_ends = max(1, size // 2) if self._turn_at > now - 2 else MOST_ENDS
        return Load(
            offer,
            ends=max(0, most_ends - ending) if reserved < size or crowded or gap else 0,
            full=reserved >= size and not gap,
            stragglers=any(not attempt.start and attempt.is_open for attempt in attempts),
            stuck=lasting >= size,
        )

    def _is_brisk(self, now: float, size: int, reserved: int) -> bool:
        (then, before), count = self._accepted, private.count_accepted()
        if now - then > BRISK:
            self._accepted = (now, count)
            self._brisk = count - before > 2 * size and reserved * (now - then) < BRISK * (count - before)
        return self._brisk
