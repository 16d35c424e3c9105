"""When an amount of waiting work will have started, under its holds and all of its limits.

`status` asks this of a whole wait queue, and `find` of the work ahead of one task. Each bucket gives a lower bound:
for any time, the work that cannot start before it must pass through the bucket after it. The estimate is the greatest.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from governor.model.rates import UNIT
from governor.operate.reading import PolicyReading
from governor.operate.shares import Lane, Supply
from governor.operate.subqueues import NEVER, Projection, Query, SubqueueReader

BLOCKED_SECONDS = 1.0  # a subqueue whose first task must wait longer than this for a bucket counts as blocked


class Workload(NamedTuple):
    lane: Lane
    task_count: float
    hold_seconds: float
    release_seconds: float
    """Until its first task can start: past its holds, and past any spent bucket."""


class Completion(NamedTuple):
    alone_seconds: float
    """If the bucket were the only limit."""
    seconds: float


class _Release(NamedTuple):
    """The `share` of a workload that cannot start for `seconds`, because of `bucket` if that is given."""

    seconds: float
    share: float
    bucket: str = ""


def estimate_completions(
    reader: SubqueueReader, workloads: Sequence[Workload], own_costs: Mapping[str, float] | None = None
) -> dict[str, Completion]:
    """For each bucket that has a rate. With `own_costs`: for those buckets, when a task after the workloads starts."""
    members: dict[str, list[int]] = defaultdict(list)
    for index, workload in enumerate(workloads):
        for bucket, cost in workload.lane.costs.items():
            if cost > 0 and reader.supplies[bucket].rate and (own_costs is None or own_costs.get(bucket)):
                members[bucket].append(index)

    def solve(releases: Sequence[Sequence[_Release]]) -> dict[str, Projection]:
        queries = {
            bucket: _build_queries(
                bucket,
                reader.supplies[bucket],
                [(workloads[index], releases[index]) for index in indexes],
                own_costs[bucket] if own_costs else None,
            )
            for bucket, indexes in members.items()
        }
        found = reader.project([query for listed in queries.values() for query in listed])
        return {
            bucket: max(map(found.__getitem__, listed), default=Projection(0, 0)) for bucket, listed in queries.items()
        }

    alone = solve([[_Release(workload.hold_seconds, 1)] for workload in workloads])
    releases = [[_Release(workload.release_seconds, 1)] for workload in workloads]
    for bucket, (seconds, last_window_cost) in solve(releases).items():
        total_cost = sum(workloads[index].task_count * workloads[index].lane.costs[bucket] for index in members[bucket])
        for index in members[bucket] if last_window_cost and total_cost and seconds < NEVER else ():
            own_cost = own_costs[bucket] if own_costs else 0
            releases[index].append(_Release(seconds, min(1, max(0, last_window_cost - own_cost) / total_cost), bucket))
    return {bucket: Completion(alone[bucket].seconds, found.seconds) for bucket, found in solve(releases).items()}


def _build_queries(
    bucket: str, supply: Supply, rows: Sequence[tuple[Workload, Sequence[_Release]]], own_cost: float | None
) -> list[Query]:
    """Queries for the release times that are likely to give the greatest bound; none if all of the work fits now."""
    cost_by_release: dict[float, float] = defaultdict(float)
    for workload, releases in rows:
        counted_share = 0.0
        for seconds, share, cause in sorted(releases, reverse=True):
            if cause != bucket and share > counted_share:
                # No calendar reaches the end of an indefinite pause.
                start_seconds = seconds if seconds < NEVER else 0.0
                cost_by_release[start_seconds] += (
                    (share - counted_share) * workload.task_count * workload.lane.costs[bucket]
                )
                counted_share = share
    task_count = sum(workload.task_count for workload, _ in rows)
    mean_cost = sum(cost_by_release.values()) / task_count if task_count else own_cost or 0
    last_cost, total_cost, queries = own_cost or mean_cost, 0.0, []
    for start_seconds, cost in sorted(cost_by_release.items(), reverse=True):
        total_cost += cost
        cost_ahead = (total_cost if own_cost else max(0, total_cost - last_cost)) + supply.booked * (not start_seconds)
        queries.append(Query(bucket, start_seconds, cost_ahead, last_cost, mean_cost or last_cost))
    if (
        not queries[0].start_seconds
        and not supply.is_paced
        and total_cost + supply.booked + last_cost <= supply.unreserved
    ):
        return []
    likeliest = max(queries, key=lambda query: query.start_seconds + query.cost_ahead / supply.rate)
    return [queries[0], likeliest, queries[-1]]


def get_utilization(bucket: str, lane: Lane, supply: Supply, reading: PolicyReading) -> float:
    """Only a paced bucket that is shared, and counts tasks, can be compared with its policy's starts."""
    is_comparable = (
        supply.is_paced and not supply.keyed and lane.costs[bucket] == UNIT and supply.policy == reading.name
    )
    return reading.get_utilization(supply.rate / UNIT, lane.waited) if is_comparable else 1.0


def lacks_slots(supply: Supply, last_blocker: str | None) -> bool:
    """A few slots that were freed a moment ago do not count, if the scheduler last saw a task wait for one."""
    free_slots = supply.left - supply.booked
    return free_slots <= 0 or (last_blocker == supply.limit and free_slots <= max(UNIT, 0.4 * supply.size))


def estimate_slot_seconds(
    bucket: str, task_count: float, lanes: Collection[Lane], supplies: Mapping[str, Supply], start_rate: float
) -> float:
    """For `task_count` tasks to get a slot. Only `start_rate`, of all keys, tells how long a task holds one."""
    own = supplies[bucket]
    slots = {
        other: supplies[other].size * (lane.copies if own.keyed else 1)
        for lane in lanes
        if not (lane.held or lane.delay > BLOCKED_SECONDS)
        for other in lane.costs
        if supplies[other][:2] == own[:2]
    }
    return task_count * max(1, sum(slots.values()) / own.size) / start_rate if start_rate else math.inf
