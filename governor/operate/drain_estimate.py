"""What a policy's waiting tasks wait for, and when the last will start. No call to Redis grows with their number."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote

from governor.operate import find
from governor.operate.completion import (
    BLOCKED_SECONDS,
    Workload,
    estimate_completions,
    estimate_slot_seconds,
    get_utilization,
    lacks_slots,
)
from governor.operate.reading import PolicyReading
from governor.operate.roster import Roster
from governor.operate.shares import Lane, Supply
from governor.operate.subqueues import NEVER, SubqueueReader
from governor.store.store import Store

_MAX_KEY_LANES = 40
_MIN_SHARED_SAMPLES = 4  # a keyed bucket that this many sampled subqueues use has as many more as a shared bucket has
_SCHEDULING_SECONDS = 0.3  # a bucket with less room than this much of its rate is in full use


class DrainEstimate(NamedTuple):
    bottleneck: str | None
    """The limit that the most tasks wait for, or "hold"; None if they wait for workers or for another policy."""
    eligible_count: int
    """Tasks that no hold, spent limit or lack of slots keeps from starting."""
    seconds: float | None
    """Until the last task starts, if workers keep up; None if that is unknown."""


def estimate_drain(store: Store, reading: PolicyReading, waiting_count: int, key: str = "") -> DrainEstimate:
    """`waiting_count` is that of `key`, as `Names.member` spells it; or of the policy, if `key` is empty."""
    if not waiting_count:
        return DrainEstimate(None, 0, 0.0)
    reader = SubqueueReader(store)
    key_lane_ids = Roster(store, reading.name, key).list_lanes(_MAX_KEY_LANES) if key else []
    key_lanes = list(reader.read_lanes(key_lane_ids).values())
    lanes, is_complete = _sample_lanes(reader, reading, key_lanes)
    if not (selected := key_lanes if key else lanes):  # every task has its scheduled start
        blocker = reading.last_blocker
        return DrainEstimate(unquote(blocker) if blocker and blocker != "@hold" else None, waiting_count, 0.0)

    supplies = reader.supplies
    alone_seconds, seconds = _estimate_buckets(reader, reading, lanes)
    causes: dict[str | None, float] = defaultdict(float)
    for lane in selected:
        causes[_find_cause(lane, supplies, alone_seconds, reading)] += lane.size * lane.copies
    listed_count = sum(causes.values())
    blocked_count = sum(lane.size * lane.copies for lane in selected if _is_blocked(lane, supplies))
    if not is_complete or len(key_lane_ids) >= _MAX_KEY_LANES:
        blocked_count *= waiting_count / listed_count

    bounds = [max(lane.held, lane.delay) if lane.served else math.inf for lane in selected]
    # Under fair queueing one key does not wait for all of a shared bucket's work, so `find` says how much.
    bounds += [seconds.get(b, 0) for lane in selected for b in lane.costs if supplies[b].keyed or not key]
    if key:
        bounds.append(find.estimate_last_start(store, max(selected, key=lambda lane: lane.size)))
    drain_seconds = round(max(bounds), 3) if max(bounds) < NEVER else None
    return DrainEstimate(
        max(causes, key=causes.__getitem__), max(0, waiting_count - round(blocked_count)), drain_seconds
    )


def _sample_lanes(reader: SubqueueReader, reading: PolicyReading, extra: Sequence[Lane]) -> tuple[list[Lane], bool]:
    """The policy's subqueues, and whether those are all. In a sample, each stands for all tasks that have its keys."""
    chosen_ids, random_ids = map(list, reader.run_action("sample", policy=reading.name))
    found = reader.read_lanes(list(dict.fromkeys(chosen_ids + random_ids))) | {lane.id: lane for lane in extra}
    lanes = [lane for lane in found.values() if reading.name in lane.policies]
    if not random_ids:
        return lanes, True
    exact_ids = {*chosen_ids, *(lane.id for lane in extra)}
    by_keys: dict[str, Lane] = {}
    for lane in sorted(lanes, key=lambda lane: (lane.id in exact_ids, not lane.served, lane.size)):
        keys, task_count = lane.key_counts[reading.name]
        by_keys[keys] = replace(lane, size=max(lane.size, task_count))
    sampled = [lane for lane in by_keys.values() if lane.id not in exact_ids]
    unlisted_count = int(reading.fields.get("waiting", 0)) - sum(lane.size for lane in by_keys.values())
    sampled_count = sum(lane.size for lane in sampled)
    for lane in sampled:
        lane.copies = 1 + max(0, unlisted_count) / sampled_count
    return list(by_keys.values()), False


def _estimate_buckets(
    reader: SubqueueReader, reading: PolicyReading, lanes: Sequence[Lane]
) -> tuple[dict[str, float], dict[str, float]]:
    """For each bucket, the seconds until it has admitted all of its tasks: by itself, and with the other limits."""
    supplies, workloads = reader.supplies, []
    sample_counts = Counter(bucket for lane in lanes if lane.copies > 1 for bucket in lane.costs)
    for lane in lanes:
        release_seconds = max(lane.held, lane.delay if lane.delay > BLOCKED_SECONDS else 0)
        workloads.append(Workload(lane, lane.size, lane.held, release_seconds))
        if lane.copies > 1:  # the subqueues that it stands for have other keys
            costs = {
                bucket: cost
                for bucket, cost in lane.costs.items()
                if not supplies[bucket].keyed or sample_counts[bucket] >= _MIN_SHARED_SAMPLES
            }
            workloads.append(
                Workload(replace(lane, costs=costs), lane.size * (lane.copies - 1), lane.held, release_seconds)
            )
    completions = estimate_completions(reader, workloads)
    alone_seconds = {bucket: completion.alone_seconds for bucket, completion in completions.items()}
    seconds = {bucket: completion.seconds for bucket, completion in completions.items()}
    unblocked = [lane for lane in lanes if not _is_blocked(lane, supplies)]
    if oldest := max(unblocked, key=lambda lane: lane.waited, default=None):
        for bucket in oldest.costs.keys() & completions.keys():
            utilization = get_utilization(bucket, oldest, supplies[bucket], reading)
            seconds[bucket] = max(seconds[bucket], alone_seconds[bucket] / utilization)

    slot_users: dict[str, list[Workload]] = defaultdict(list)
    for workload in workloads:
        for bucket in workload.lane.costs:
            if not supplies[bucket].rate and lacks_slots(supplies[bucket], reading.last_blocker):
                slot_users[bucket].append(workload)
    for bucket, users in slot_users.items():
        if task_count := sum(user.task_count for user in users if not user.release_seconds):
            slot_seconds = estimate_slot_seconds(bucket, task_count, lanes, supplies, reading.backlog_rate)
            alone_seconds[bucket] = seconds[bucket] = slot_seconds
    return alone_seconds, seconds


def _is_blocked(lane: Lane, supplies: Mapping[str, Supply]) -> bool:
    has_no_slot = any(not supplies[bucket].rate and supplies[bucket].left <= 0 for bucket in lane.costs)
    return lane.held > 0 or lane.delay > BLOCKED_SECONDS or has_no_slot


def _find_cause(
    lane: Lane, supplies: Mapping[str, Supply], alone_seconds: Mapping[str, float], reading: PolicyReading
) -> str | None:
    """A hold; or else a spent limit; or else, of the limits that are in full use, the one with the longest backlog."""

    def is_saturated(bucket: str) -> bool:
        supply = supplies[bucket]
        min_room = 2 * lane.costs[bucket] + supply.rate * _SCHEDULING_SECONDS
        is_full = not supply.rate or supply.is_paced or supply.unreserved - supply.booked < min_room
        return alone_seconds.get(bucket, 0) > 0 and (is_full or bucket == lane.blocker)

    if lane.held:
        return "hold" if lane.holder == reading.name else None
    if lane.delay > BLOCKED_SECONDS:
        bucket: str | None = lane.blocker
    else:
        bucket = max(filter(is_saturated, lane.costs), key=alone_seconds.__getitem__, default=None)
        # `binding.reconsider` judges a shared limit by the policy's starts, which say nothing of one key's limit.
        if (
            bucket
            and lane.lacks_workers
            and supplies[bucket].keyed
            and supplies[bucket].rate
            and bucket != lane.blocker
        ):
            return None
    return unquote(supplies[bucket].limit) if bucket and supplies[bucket].policy == reading.name else None
