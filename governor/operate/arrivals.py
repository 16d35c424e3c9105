"""The tasks that will arrive while one task waits, and compete with it. It does no I/O."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from governor.operate.shares import Lane, Supply

_STEADY_HORIZON = 30  # a rate that has lasted for some time is assumed to last for this many times as long
_MAX_OUTLIER = 3  # times the median: a larger count in one second is a batch, which will not recur
_MIN_MISSED_TASKS = 6  # a flow has stopped if this many of its arrivals are overdue
# While more arrives than can start, the wait queue grows. That seldom lasts, since producers finish or back off.
_MIN_OVERLOAD_SECONDS = 20  # an overload is assumed to last this long, or a quarter as long as it has so far
_MIN_RATE_FACTOR = 2 / 3  # arrivals are then assumed to fall to what can start, but to no less than this share


class ArrivalRate(NamedTuple):
    lane: Lane
    """Describes the tasks that arrive."""
    tasks_per_second: float
    flows_per_second: float
    """0 for one flow; for the pooled record, how often a new flow begins."""
    age_seconds: float
    load: float
    """Its share of what the policy can start; 0 if that is unknown."""


def estimate_arrival_rate(
    lane: Lane, samples: Sequence[int], age_seconds: float, max_tasks_per_second: float
) -> ArrivalRate | None:
    """`samples` is a flat list of (seconds ago, tasks, new flows), oldest first. Returns None if arrivals have stopped.

    A flow that is faster than `max_tasks_per_second` is a batch being sent, and is assumed to be half sent.
    """
    rows = list(zip(samples[::3], samples[1::3], samples[2::3], strict=True))
    # The first sample began the interval, and the current second is incomplete.
    counted = [row for row in rows[1:] if row[0] > 0]
    if not counted:
        return None
    span = rows[0][0] - counted[-1][0]
    max_count = _MAX_OUTLIER * median(tasks for _, tasks, _ in counted)
    task_rate = sum(min(tasks, max_count) for _, tasks, _ in counted) / span
    overdue_seconds = rows[-1][0] - max(before[0] - after[0] for before, after in pairwise(rows))
    if overdue_seconds * task_rate >= _MIN_MISSED_TASKS:
        return None
    flow_rate = min(task_rate, sum(flows for _, _, flows in counted) / span)
    load = task_rate / max_tasks_per_second if max_tasks_per_second else 0.0
    return ArrivalRate(lane, task_rate, flow_rate, age_seconds, load)


def _get_duration(rate: ArrivalRate, seconds: float, total_load: float) -> float:
    """For how much of the next `seconds` a flow is assumed to arrive at its present rate."""
    duration = min(seconds, rate.age_seconds * (_STEADY_HORIZON if 0 < rate.load <= 1 else 1))
    overload_seconds = min(duration, max(_MIN_OVERLOAD_SECONDS, rate.age_seconds / 4))
    return overload_seconds + (duration - overload_seconds) * max(_MIN_RATE_FACTOR, 1 / max(1, total_load))


def add_arrivals(
    own: Lane, lanes: Sequence[Lane], rates: Sequence[ArrivalRate], supplies: Mapping[str, Supply], seconds: float
) -> list[Lane]:
    """`lanes` as they would be if the arrivals of the next `seconds` were already waiting."""
    sizes: dict[str, float] = defaultdict(float)
    for lane in lanes:
        sizes[lane.home] += lane.size
    growth, new_lanes, total_load = {}, [], sum(rate.load for rate in rates)
    for rate in rates:
        lane, duration = rate.lane, _get_duration(rate, seconds, total_load)
        task_count = rate.tasks_per_second * duration
        if rate.flows_per_second:
            # Each has keys of its own, and on average competes for half of the time: hence half of the weight.
            costs = {bucket: cost for bucket, cost in lane.costs.items() if not supplies[bucket].keyed}
            size, copies = rate.tasks_per_second / rate.flows_per_second, rate.flows_per_second * duration
            new_lanes.append(
                replace(lane, home="*", size=size, copies=copies, costs=costs, weight=lane.weight / 2, held=0)
            )
        elif lane.home == own.home:
            continue
        elif sizes[lane.home]:
            growth[lane.home] = 1 + task_count / sizes[lane.home]
        else:
            new_lanes.append(replace(lane, size=task_count))
    grown = [replace(lane, size=lane.size * growth[lane.home]) if lane.home in growth else lane for lane in lanes]
    return grown + new_lanes
