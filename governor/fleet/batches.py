"""Admits the next few tasks of a quick prefork pool in one call, where keys or costs leave no room for an advance.

The event loop makes the call itself, as a charge stays fresh for too short a time to pass between threads.
So it does only while Redis is near and well.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from governor.admit.admission import FRESH
from governor.app import private
from governor.errors import GovernorError
from governor.fleet.health import Health
from governor.store.connection import NoReply
from governor.store.records import Unused
from governor.store.store import Store, nonce

REACH = 0.8 * FRESH  # seconds; a batch is what the pool starts in this time
FEWEST, MOST = 2, 16
SPAN = 0.1  # seconds over which starts are counted
NEAR = 0.001  # seconds of a round trip to Redis
REST, REST_AFTER_FAILURE = 0.25, 5.0  # seconds without a batch, after a task had to wait or a call failed


class Charge(NamedTuple):
    call: str
    made: int
    """On Redis's clock."""
    fresh_until: float


class Batches:
    """On the loop."""

    def __init__(self, store: Store, health: Health, hand_back: Callable[[Unused], None]) -> None:
        self._store, self._health, self.hand_back = store, health, hand_back
        self._size, self._accepted, self._counted_at, self._count_at = 0, 0, 0.0, 0.0

    def size(self) -> int:
        """The most tasks to admit at once; 0 if each should ask for itself."""
        if (now := time.monotonic()) > self._count_at:
            accepted = private.count_accepted()
            size = min(int((accepted - self._accepted) * REACH / (now - self._counted_at)), MOST)
            well = self._store.clock.round_trip < NEAR and not self._health.trouble
            self._size = size if well and size >= FEWEST else 0
            self._accepted, self._counted_at, self._count_at = accepted, now, now + SPAN
        return self._size

    def admit(self, wanted: Sequence[tuple[str, str]], stale: Sequence[Unused]) -> list[Charge]:
        """Hands back the `stale`, and charges the first of these demands, with their lanes, that need not wait."""
        asks, sent = [(nonce(), demand, lane) for demand, lane in wanted], time.monotonic()
        try:
            made, count = self._store.batch(stale, asks)
        except GovernorError as error:  # the gate meets the trouble too, and reports it
            unheard = [Unused(demand, call) for call, demand, _ in asks if isinstance(error, NoReply)]
            for unused in (*unheard, *stale):
                self.hand_back(unused)
            self._rest(REST_AFTER_FAILURE)
            return []
        if count < len(asks):
            self._rest(REST)
        return [Charge(call, made, sent + FRESH) for call, _, _ in asks[:count]]

    def _rest(self, seconds: float) -> None:
        self._size, self._count_at = 0, time.monotonic() + seconds
