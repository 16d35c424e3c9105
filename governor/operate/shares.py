"""How much goes ahead of one ticket, if the lanes that wait now take turns as the plan has them. It does no I/O."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from governor.model.rates import UNIT


class Supply(NamedTuple):
    """A bucket. Amounts are thousandths."""

    policy: str
    limit: str
    keyed: bool
    rate: float
    """In a second; 0 for slots."""
    size: float
    left: float
    booked: float
    """The cost of the turns that are out."""
    turns: int
    unreserved: float
    """`left`, less the reserve for urgent work."""
    is_paced: bool
    """It spaces its starts, so `left` does not tell what fits."""


@dataclass
class Lane:
    id: str
    home: str
    policies: list[str]
    level: int
    size: float
    earlier: int
    """Its tickets that come before ours, by priority and arrival."""
    weight: float
    mates: float
    """The lanes that divide its home's share."""
    lead: float | Literal[False]
    """How far its tag is before ours, if the two stand in one order."""
    held: float
    served: bool
    """Some worker can start it."""
    keeper: str
    """Empty if it is parked."""
    costs: dict[str, float]
    """A ticket's mean cost in each of its buckets."""
    demand: str
    """That of its first ticket."""
    holder: str
    """The policy whose hold ends last."""
    delay: float
    """Seconds until every rate admits its first ticket."""
    blocker: str
    """The bucket that admits that ticket last; empty if all do now."""
    waited: float = 0.0
    """Seconds, by its first ticket."""
    lacks_workers: bool = False
    key_counts: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """For each policy: its keys' digests, and how many tasks with those keys wait in all lanes."""
    copies: float = 1.0
    """How many lanes it stands for, in a sample."""


def tickets_ahead(own: Lane, lanes: Sequence[Lane], supplies: Mapping[str, Supply], measure: str) -> list[float]:
    """For each lane. `measure` is the limit, as POLICY:LIMIT, in whose cost the keys share."""
    fair = _fair(own, lanes, measure)
    counts, seconds = fair, math.inf
    # What holds other lanes back leaves more for ours, which shortens the time that they have.
    for _ in range(10):
        costs = costs_ahead(own, lanes, counts)
        waits = [(cost - supplies[b].left) / supplies[b].rate for b, cost in costs.items() if supplies[b].rate]
        longer, seconds = seconds, own.held + max([0.0, *waits])
        if seconds > 0.99 * longer:
            break
        counts = _within(own, lanes, supplies, fair, seconds if waits else math.inf)
    return counts


def costs_ahead(own: Lane, lanes: Sequence[Lane], counts: Sequence[float]) -> dict[str, float]:
    pairs = list(zip(lanes, counts, strict=True))
    return {b: sum(lane.copies * count * lane.costs.get(b, 0) for lane, count in pairs) for b in own.costs}


def _fair(own: Lane, lanes: Sequence[Lane], measure: str) -> list[float]:
    def cost(lane: Lane) -> float:
        return next((cost for bucket, cost in lane.costs.items() if bucket.rpartition(":")[0] == measure), UNIT)

    turn = cost(own) / own.weight
    reach = sum(lane.earlier * cost(lane) for lane in lanes if lane.home == own.home) / own.weight

    def count(lane: Lane) -> float:
        if lane.home == own.home:
            return lane.earlier
        if lane.level != own.level:
            return lane.size * (lane.level < own.level)
        if not (length := cost(lane) / lane.weight):
            return lane.size
        if lane.lead is False:
            turns = reach / length + 0.5
        else:
            most = max(turn, length)
            turns = max(0, math.ceil((reach + max(-most, min(most, lane.lead))) / length))
        return min(lane.size, turns / lane.mates)

    return [count(lane) for lane in lanes]


def _within(
    own: Lane, lanes: Sequence[Lane], supplies: Mapping[str, Supply], fair: Sequence[float], seconds: float
) -> list[float]:
    """No more than each lane's other limits, its holds and its workers allow in that time."""
    asked: dict[str, float] = Counter()  # type: ignore[assignment]
    for lane, count in zip(lanes, fair, strict=True):
        for bucket, cost in lane.costs.items():
            if bucket not in own.costs and supplies[bucket].rate:
                asked[bucket] += count * cost * (1 if supplies[bucket].keyed else lane.copies)
    running = seconds - own.held
    parts = {b: (supplies[b].left + supplies[b].rate * running) / cost for b, cost in asked.items() if cost}

    def part(lane: Lane) -> float:
        if lane.held > own.held + min(running, 1e9) + 1 or own.served > lane.served:
            return 0.0
        return min([1.0, *[parts[bucket] for bucket in lane.costs if bucket in parts]])

    return [count * (lane.home == own.home or part(lane)) for lane, count in zip(lanes, fair, strict=True)]
