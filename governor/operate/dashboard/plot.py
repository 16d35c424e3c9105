"""Starts against the limit, as the geometry of an SVG that is 100 high and has a unit of width for each bar."""

import math
from itertools import groupby
from typing import NamedTuple

from governor.operate.binding import per_second
from governor.operate.dashboard.reasons import is_quota
from governor.operate.results import LimitStatus, PolicyStatus

_BAR_SECONDS = (1, 2, 3, 5, 6, 10, 15, 20, 30)  # each divides the minute of history


class Plot(NamedTuple):
    seconds: int
    """That each bar covers."""
    counts: list[int]
    top: float
    limit: LimitStatus | None
    allowed: float
    """What `limit` allows in one bar's time, on average."""

    def y(self, count: float) -> float:
        return round(100 - 100 * count / self.top, 1)

    @property
    def bars(self) -> str:
        return "".join(f"M{x}.1 100V{self.y(count):g}h.8V100" for x, count in enumerate(self.counts) if count)

    @property
    def outline(self) -> str:
        """The bars with no gaps, for a plot too small to show those."""
        return (
            "M0 100" + "".join(f"V{self.y(count):g}h{len(list(run))}" for count, run in groupby(self.counts)) + "V100"
        )


def of(policy: PolicyStatus) -> Plot:
    limit, history = _ceiling(policy), policy["history"]
    pace = per_second(limit) if limit else 0
    # Under 12/m one start in a second would tower over the line, so bars widen until a whole start fits beneath it.
    seconds = next((n for n in _BAR_SECONDS if n * pace >= 1), 1) if limit and not is_quota(limit) else 1
    counts = [sum(history[at : at + seconds]) for at in range(0, len(history), seconds)]
    return Plot(seconds, counts, _round_up(max(*counts, pace * seconds, 1) * 1.1), limit, pace * seconds)


def _ceiling(policy: PolicyStatus) -> LimitStatus | None:
    """The limit to draw. Only one that all tasks share, and that counts tasks, is in the units of the bars."""
    # A daily quota may be spent in an hour, so its average is no ceiling if another limit sets the pace.
    return min(
        (limit for limit in policy["limits"] if per_second(limit) and not limit["keyed"] and not limit["costs"]),
        key=lambda limit: (is_quota(limit), limit["name"] != policy["binding"], per_second(limit)),
        default=None,
    )


def _round_up(value: float) -> float:
    """To a top whose half is a round number too."""
    scale = 10.0 ** math.floor(math.log10(value))
    return next(top for step in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10) if (top := step * scale) >= max(value, 2))
