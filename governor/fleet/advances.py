"""Starts that Redis has promised this worker, so that a busy task far below its limits needs no call of its own.

`lib/advances.lua` says why the limit still holds.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from governor.admit.admission import FRESH
from governor.errors import GovernorError
from governor.fleet.gate import Promise
from governor.model.demand import Demand
from governor.store.records import encode
from governor.store.store import Store, nonce

LIFE, RENEWAL = 0.2, 0.15  # seconds that an advance lasts, and after which the next is fetched
SPAN = 0.25  # seconds over which tasks are counted
BUSY, BUSY_IF_FAR = 25, 5  # tasks with one demand in a span, from which an advance saves calls
FAR = 0.005  # seconds of a round trip to Redis
REST = 1.0  # after Redis promised nothing
MOST = 32  # demands at once


@dataclass(slots=True)
class _Advance:
    id: str
    lane: str
    policies: frozenset[str]
    size: int
    made: int
    """On Redis's clock."""
    ends: float
    began: float
    renew_at: float
    used: int = 0


class Advances:
    """`take`, `hand_back` and `note_miss` are for any thread, and the rest for the release thread."""

    def __init__(self, store: Store, holder: str, wake: Callable[[], None]) -> None:
        self._store, self._holder, self._wake = store, holder, wake
        self.open: dict[str, _Advance] = {}
        self._lock = threading.Lock()
        self._misses: dict[str, int] = {}
        self._wanted: dict[str, str] = {}
        self._closed: list[tuple[str, int, str]] = []
        self._unused: deque[tuple[str, str]] = deque()
        self._resting: dict[str, float] = {}
        self._busy, self._span_began = BUSY, 0.0

    def take(self, demand: str) -> Promise | None:
        with self._lock:
            advance, now = self.open.get(demand), time.monotonic()
            if not advance or now > advance.ends or advance.used == advance.size:
                return None
            advance.used += 1
        if advance.used == advance.size * 3 // 4:
            advance.renew_at = 0.0
            self._wake()
        return advance.made, min(advance.ends, now + FRESH), advance.id

    def hand_back(self, advance: str, demand: str) -> None:
        """A task was too late for the start that it took."""
        self._unused.append((advance, demand))

    def note_miss(self, demand: str, lane: str) -> None:
        self._misses[demand] = misses = self._misses.get(demand, 0) + 1
        if misses == self._busy and demand not in self._resting:
            self._wanted[demand] = lane
            self._wake()

    def renew(self) -> None:
        """Redis rings when a pause, a hold or a rule changes."""
        for advance in self.open.values():
            advance.renew_at = 0.0

    def recall(self, policies: Sequence[str] | None = None) -> None:
        """Ends the advances under any of these policies, or all."""
        for demand, advance in list(self.open.items()):
            if policies is None or not advance.policies.isdisjoint(policies):
                self._close(demand)

    def wake_at(self) -> float:
        return min((advance.renew_at for advance in self.open.values()), default=math.inf)

    def serve(self, now: float, *, asking: bool) -> None:
        """Calls Redis, if there is anything to account for or to ask for."""
        if not asking:
            self.recall()
        due = self._due(now)
        if now > self._span_began + SPAN:
            self._busy = BUSY_IF_FAR if self._store.clock.round_trip > FAR else BUSY
            self._misses, self._span_began = {}, now
            self._resting = {demand: until for demand, until in self._resting.items() if until > now}
        # What is closed can wait for the next renewal, if there will be one.
        if (due and asking) or ((self._closed or self._unused) and not self.open):
            self._call(due if asking else [], now)

    def _due(self, now: float) -> list[tuple[str, str, int]]:
        """Demands, with their lanes and the starts to ask for."""
        due, wanted, self._wanted = [], self._wanted, {}
        for demand, advance in list(self.open.items()):
            if now >= advance.renew_at:
                pace = advance.used / max(now - advance.began, 0.01)
                if pace * SPAN >= self._busy / 2:
                    due.append((demand, advance.lane, math.ceil(1.5 * pace * LIFE)))
                else:
                    self._close(demand)
        fresh = [(demand, lane, 4 * self._busy) for demand, lane in wanted.copy().items() if demand not in self.open]
        return due + fresh[: MOST - len(self.open)]

    def _call(self, due: list[tuple[str, str, int]], now: float) -> None:
        """An advance stays in use until its successor has come, and is accounted for in the call after."""
        closed, self._closed = self._closed, []
        asked = [(nonce(), *row) for row in due]
        unused = [self._unused.popleft() for _ in range(len(self._unused))]  # if the call fails, they stay charged
        try:
            made, *sizes = self._store.run("advance", self._holder, *map(encode, (closed, asked, unused)), repeat=False)
        except GovernorError:  # the gate meets the trouble too, and reports it
            self.recall()
            self._closed = [*self._closed, *closed, *((row[0], 0, row[1]) for row in asked)][: 4 * MOST]
            return
        trip, began = self._store.clock.round_trip, time.monotonic()
        for (name, demand, lane, _), size in zip(asked, sizes, strict=True):
            if demand in self.open:
                self._close(demand)
            if size:
                ends, policies = now + LIFE + 2 * trip, frozenset(Demand.parse(demand).policies)
                self.open[demand] = _Advance(name, lane, policies, size, made, ends, began, now + RENEWAL + trip)
            else:
                self._resting[demand] = now + REST

    def _close(self, demand: str) -> None:
        with self._lock:
            advance = self.open.pop(demand)
        self._closed.append((advance.id, advance.used, demand))
