"""Redis's clock, as this machine reckons it from the calls that it makes."""

import math
import time
from typing import NamedTuple

from governor.model.rates import SECOND

MEMORY = 5.0  # seconds; older calls count for as long again and are then forgotten, since clocks drift


class Offset(NamedTuple):
    """Bounds on Redis's time less ours, in seconds. The gap between them is the quickest round trip."""

    least: float = -math.inf
    most: float = math.inf

    def within(self, other: Offset) -> Offset:
        return Offset(max(self.least, other.least), min(self.most, other.most))


class Clock:
    def __init__(self) -> None:
        guess = time.time() - time.monotonic()
        self.offset = Offset(guess, guess)
        self._recent, self._forget_at = Offset(), 0.0

    def now(self) -> int:
        return int((time.monotonic() + self.offset.least) * SECOND)

    @property
    def round_trip(self) -> float:
        return self.offset.most - self.offset.least

    def send_time(self, moment: int) -> float:
        """When to send a call so that it reaches Redis at this moment, and not before."""
        return moment / SECOND - self.offset.most

    def note(self, moment: int, sent: float, received: float) -> None:
        """Redis read its clock between `sent` and `received`."""
        least, most = moment / SECOND - received, moment / SECOND - sent
        recent = self._recent
        if least <= recent.least <= recent.most <= most and received < self._forget_at:
            return
        seen, offset = Offset(least, most), self.offset
        if received >= self._forget_at:
            offset = recent if received < self._forget_at + MEMORY else Offset()
            recent, self._forget_at = Offset(), received + MEMORY
        offset, recent = offset.within(seen), recent.within(seen)
        if offset.least > offset.most:  # a clock stepped
            offset = recent = seen
        # Other threads read `offset` without a lock, so it is assigned once.
        self.offset, self._recent = offset, recent
