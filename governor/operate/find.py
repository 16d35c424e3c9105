"""Where a task stands, what it waits for, and when it will start if other tasks go on arriving as they do now."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote

from governor.operate import roster
from governor.operate.arrivals import ArrivalRate, add_arrivals, estimate_arrival_rate
from governor.operate.completion import (
    BLOCKED_SECONDS,
    Workload,
    estimate_completions,
    estimate_slot_seconds,
    get_utilization,
    lacks_slots,
)
from governor.operate.reading import PolicyReading, read_policies
from governor.operate.results import Found
from governor.operate.shares import Lane, tickets_ahead
from governor.operate.subqueues import NEVER, EntryGone, SubqueueReader
from governor.operate.throughput import MIN_UTILIZATION
from governor.store.store import Store

LANES, TICKETS = 250, 100  # a longer line is sampled: by lane, and by ticket so as not to miss the long lanes
_TOLERANCE = 1.02  # the ratio of the bounds at which the search for a wait ends


class _Wait(NamedTuple):
    seconds: float
    ahead: float
    cause: str | None
    policy: str | None


def find(store: Store, task_id: str) -> Found | None:
    for _ in range(3):
        if (row := roster.locate(store, task_id)) is None:
            return None
        task, wait = replace(row.waiting(), id=task_id), _Wait(math.inf if row.state == "ended" else 0.0, 0, None, None)
        with suppress(EntryGone):
            wait = _Survey(store, row.ticket, row.policies).wait() if row.state == "line" else wait
            break
    eta = round(wait.seconds, 3) if wait.seconds < NEVER else None
    return Found(**task, ahead=round(wait.ahead), eta=eta, blocked_by=wait.cause, blocking_policy=wait.policy)


def estimate_last_start(store: Store, lane: Lane) -> float:
    """Seconds until the last task of `lane` starts."""
    for ticket in store.link.call("ZRANGE", f"{store.prefix}lane:{lane.id}", -1, -1):
        with suppress(EntryGone):
            return _Survey(store, ticket.decode(), lane.policies).wait().seconds
    return 0.0


class _Survey:
    def __init__(self, store: Store, ticket: str, policies: Sequence[str]) -> None:
        self._store, self._policies, self._reader = store, policies, SubqueueReader(store, ticket)
        self._place, self._supplies = self._reader.run_action("place"), self._reader.supplies
        self._readings: dict[str, PolicyReading] = {}
        self._arrivals = self._read_arrivals()
        self._own, self._lanes = self._sample()
        self._reader.prefer_lane(self._own)

    def wait(self) -> _Wait:
        """Arrivals lengthen the wait, and a longer wait sees more of them, so this searches for the fixed point."""
        initial = self._estimate_wait(self._lanes)
        if not (0 < initial.seconds < NEVER and (rates := self._estimate_arrival_rates())):
            return initial

        def estimate_after(seconds: float) -> _Wait:
            return self._estimate_wait(add_arrivals(self._own, self._lanes, rates, self._supplies, seconds))

        lower, upper = initial.seconds, estimate_after(math.inf)
        while lower * _TOLERANCE < upper.seconds < NEVER:
            middle = math.sqrt(lower * upper.seconds)
            if (wait := estimate_after(middle)).seconds > middle:
                lower = wait.seconds
            else:
                upper = wait
        return upper._replace(ahead=initial.ahead)

    def _estimate_wait(self, lanes: Sequence[Lane]) -> _Wait:
        own, supplies = self._own, self._supplies
        counts = tickets_ahead(own, lanes, supplies, self._place["measure"])
        counted = [(lane, lane.copies * count) for lane, count in zip(lanes, counts, strict=True)]
        release_seconds = max(own.held, own.delay if own.delay > BLOCKED_SECONDS else 0)
        workloads = [
            Workload(lane, count, own.held, release_seconds if own.blocker in lane.costs else own.held)
            for lane, count in counted
        ]
        completions = estimate_completions(self._reader, workloads, self._place["costs"])
        waits = []
        for bucket in own.costs:
            supply = supplies[bucket]
            ahead = supply.turns + sum(count for lane, count in counted if bucket in lane.costs)
            if supply.rate:
                seconds = completions[bucket].alone_seconds if bucket in completions else 0.0
            else:
                seconds = self._slot_wait(bucket, ahead)
            waits.append(_Wait(seconds, ahead, unquote(supply.limit), supply.policy))
        policy = self._policies[0]
        everyone = sum(count for lane, count in counted if policy in lane.policies)
        workers = _Wait(math.inf, everyone, "workers", None)
        wait = max(waits, default=workers._replace(seconds=0.0), key=lambda wait: (wait.seconds, wait.ahead))
        wait = wait._replace(seconds=max([wait.seconds, own.delay, *(one.seconds for one in completions.values())]))
        if bottleneck := max(completions, key=lambda bucket: completions[bucket].alone_seconds, default=None):
            supply = supplies[bottleneck]
            utilization = get_utilization(bottleneck, own, supply, self._read_policy(supply.policy))
            wait = wait._replace(seconds=max(wait.seconds, completions[bottleneck].alone_seconds / utilization))
            if utilization < MIN_UTILIZATION and wait.cause == unquote(supply.limit):
                wait = wait._replace(cause="workers", policy=None)
        if not own.served:
            wait = wait._replace(seconds=math.inf, cause="workers", policy=None)
        elif self._place["crowded"] and not release_seconds:
            seconds = self._pool_wait(policy, everyone, lanes) or (math.inf if wait.seconds < 1 else 0.0)
            wait = workers._replace(seconds=seconds) if seconds > 1.15 * wait.seconds else wait
        if hold := self._place["hold"]:
            return _Wait(max(wait.seconds, own.held), wait.ahead, *hold)
        return wait

    def _pool_wait(self, policy: str, ahead: float, lanes: Sequence[Lane]) -> float | None:
        """A worker starts the tasks that it keeps. Others borrow them only once they have none of their own."""
        reading, keeper = self._read_policy(policy), self._own.keeper
        if not (pace := reading.backlog_rate):
            return None
        if not (keeper and (running := self._place["running"].get(policy))):
            return (ahead + 1) / pace
        lanes = [lane for lane in lanes if policy in lane.policies]
        kept = [replace(lane, mates=1) for lane in lanes if lane.keeper == keeper]
        counts = tickets_ahead(self._own, kept, self._supplies, self._place["measure"])
        ahead = 1 + sum(lane.copies * count for lane, count in zip(kept, counts, strict=True))
        elsewhere = sum(lane.copies * lane.size for lane in lanes if lane.keeper != keeper)
        return float(min(ahead * max(1, reading.reply.running / running), ahead + elsewhere) / pace)

    def _slot_wait(self, bucket: str, ahead: float) -> float:
        supply = self._supplies[bucket]
        reading = self._read_policy(supply.policy)
        if not lacks_slots(supply, reading.last_blocker):
            return 0.0
        seconds = estimate_slot_seconds(bucket, ahead + 1, self._lanes, self._supplies, reading.backlog_rate)
        return self._own.held + seconds

    def _read_policy(self, policy: str) -> PolicyReading:
        if policy not in self._readings:
            [self._readings[policy]] = read_policies(self._store, [policy])
        return self._readings[policy]

    def _read_arrivals(self) -> list[tuple[Lane, list[int], float]]:
        """Each flow that is receiving tasks, with its samples and their age. A flow may be under several policies."""
        records = {}
        for policy in self._policies:
            rows, supplies, histories = self._reader.run_action("arrivals", policy=policy, ticket=False)
            for lane, (record_id, samples, age) in zip(
                self._reader.parse_lanes(rows, supplies), histories, strict=True
            ):
                records[record_id] = (lane, samples, age)
        return list(records.values())

    def _estimate_arrival_rates(self) -> list[ArrivalRate]:
        rates = []
        for lane, samples, age_seconds in self._arrivals:
            start_rate = self._read_policy(self._policies[0]).backlog_rate
            limits = [
                self._supplies[bucket].rate / cost
                for bucket, cost in lane.costs.items()
                if cost and self._supplies[bucket].rate and not self._supplies[bucket].keyed
            ]
            lane = replace(lane, home=self._get_contest_home(self._own, lane))
            rates.append(estimate_arrival_rate(lane, samples, age_seconds, max(start_rate, min(limits, default=0))))
        return [rate for rate in rates if rate]

    def _sample(self) -> tuple[Lane, list[Lane]]:
        call, prefix, near = self._store.link.call, self._store.prefix, self._place["near"]
        exact = {*near, *(lane.id for lane, _, _ in self._arrivals)}
        wanted, chances, each = set(exact), {}, LANES // len(self._policies) + 1
        for policy in self._policies:
            wanted.update(lane.decode() for lane in call("ZRANDMEMBER", f"{prefix}heads:{policy}", each))
            chances[policy] = min(1.0, each / max(1, call("ZCARD", f"{prefix}heads:{policy}")))
        whole = min(chances.values()) == 1
        tickets = [] if whole else [one.decode() for one in call("HRANDFIELD", f"{prefix}tickets", TICKETS)]
        lanes = self._reader.read_lanes(sorted(wanted), tickets)
        if (own := lanes.get(near[0])) is None:
            raise EntryGone
        rivals = [lane for lane in lanes.values() if chances.keys() & set(lane.policies)]
        for lane in rivals:
            lane.home = self._get_contest_home(own, lane)
        if whole:
            sizes: dict[str, float] = defaultdict(float)
            for lane in rivals:
                sizes[lane.home] += lane.size
            return own, [replace(lane, mates=sizes[lane.home] / lane.size) for lane in rivals]
        total = max(1, call("HLEN", f"{prefix}tickets"))
        for lane in rivals:
            missed = math.prod(1 - chances.get(policy, 0) for policy in lane.policies)
            missed *= max(0, 1 - lane.size / total) ** len(tickets)
            lane.copies = 1 if lane.id in exact else 1 / (1 - missed)
        return own, self._match_rank(own, rivals)

    def _get_contest_home(self, own: Lane, lane: Lane) -> str:
        """Lanes of one home keep their order only where they meet in a bucket."""
        contested = {bucket for bucket in own.costs if bucket.rpartition(":")[0] == self._place["measure"]}
        return lane.home + str(sorted(lane.costs.keys() & contested))

    def _match_rank(self, own: Lane, lanes: list[Lane]) -> list[Lane]:
        """Redis knows exactly how many stand before ours in this round, which a sample of many tells badly."""
        before = [lane for lane in lanes if lane.lead > 0]
        guessed = [lane for lane in before if lane.copies > 2]
        rest = max(0, self._place["rank"] - sum(lane.copies / lane.mates for lane in before if lane.copies <= 2))
        if not guessed:
            shared = {bucket: cost for bucket, cost in own.costs.items() if not self._supplies[bucket].keyed}
            return [*lanes, replace(own, home="", size=1, mates=1, lead=math.inf, costs=shared, copies=rest)]
        scale = rest / sum(lane.copies / lane.mates for lane in guessed)
        for lane in guessed:
            lane.copies *= scale
        return lanes
