"""A backlog against a vendor whose quota shrinks and comes back: the real scripts, with the time passed in."""

import heapq
import math
import random
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

from governor import Policy, RetryAfter
from governor.admit.grant import Grant
from governor.admit.hearing import Hearing
from governor.model.demand import Demand
from governor.model.rates import SECOND
from governor.store.connection import Address
from governor.store.declarer import Declarer
from governor.store.records import Answer, Ask, Ruling
from governor.store.store import Store, nonce
from worker.quotas import Quota, report

EPOCH = 1_800_000_000
LOOK = 0.25  # seconds; the line looks again at least this often


@dataclass
class Scene:
    """From `shrinks` until `returns`, we get only `share` of the quota. Times are seconds from the start."""

    quota: Quota
    style: str = ""
    """Of the headers, if there are any."""
    share: float = 0.5
    rival: str = ""
    """Another client takes the rest, with "even" or "random" calls. Otherwise the quota itself is cut."""
    replies: tuple[float, float] = (0.01, 0.05)
    refusals: tuple[float, float] = (0.01, 0.05)
    retry_after: str = "seconds"
    """Or "exact", or "none"."""
    costs: tuple[int, ...] = (1,)
    """Where they differ, the quota is in tokens."""
    overestimate: float = 1
    shrinks: float = 10
    returns: float = 130
    ends: float = 130
    seed: int = 0
    stray_times: tuple[float, ...] = ()
    """The first call after each is throttled although the quota has room."""


class Call(NamedTuple):
    at: float
    cost: float
    served: bool


class Simulation:
    def __init__(self, port: int, policy: Policy, scene: Scene) -> None:
        self.policy, self.scene, self.now = policy, scene, 0.0
        self.calls: list[Call] = []
        self.rival_calls: list[Call] = []
        self._stray_times = sorted(scene.stray_times, reverse=True)
        self._dice, self._order = random.Random(scene.seed), count()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._start = EPOCH + self._dice.uniform(0, 60)
        address = Address(nodes=(("127.0.0.1", port),))
        self._store = Store(address, uuid.uuid4().hex, clock=lambda: round((self._start + self.now) * SECOND))
        Declarer(self._store, "worker").declare([policy])

    def run(self) -> Simulation:
        scene = self.scene
        self._after(0, partial(self._ask, scene.costs[0]))
        self._after(scene.shrinks, self._rival if scene.rival else partial(self._cut, scene.share))
        self._after(scene.returns, partial(self._cut, 1))
        with patch("governor.model.vendor.time", SimpleNamespace(time=lambda: self._start + self.now)):
            while self.now < scene.ends:
                self.now, _, event = heapq.heappop(self._events)
                event()
        return self

    def refused(self, start: float, end: float) -> float:
        """As a share of our calls."""
        calls = [call for call in self.calls if start <= call.at < end]
        return sum(not call.served for call in calls) / max(1, len(calls))

    def used(self, start: float, end: float) -> float:
        """As a share of what the quota had for us in that time."""
        scene = self.scene
        ours, theirs = (
            sum(call.cost for call in calls if call.served and start <= call.at < end)
            for calls in (self.calls, self.rival_calls)
        )
        share = scene.share if scene.shrinks <= start < scene.returns and not scene.rival else 1
        return ours / (share * scene.quota.count / scene.quota.period * (end - start) - theirs)

    def _after(self, seconds: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event))

    def _cut(self, share: float) -> None:
        self.scene.quota.take(self._start + self.now, 0)
        self.scene.quota.share = share

    def _spend(self, cost: float, calls: list[Call]) -> bool:
        quota, now = self.scene.quota, self._start + self.now
        if served := quota.left(now) >= cost:
            quota.take(now, cost)
        calls.append(Call(self.now, cost, served))
        return served

    def _rival(self) -> None:
        scene = self.scene
        self._spend(cost := self._dice.choice(scene.costs), self.rival_calls)
        gap = cost * scene.quota.period / scene.quota.count / (1 - scene.share)
        if self.now < scene.returns:
            self._after(self._dice.expovariate(1 / gap) if scene.rival == "random" else gap, self._rival)

    def _ask(self, cost: int) -> None:
        demand = Demand.of([self.policy], {"tokens": cost * self.scene.overestimate})
        answer = self._store.gate(Ask(demand.text, nonce()))
        if answer.outcome is not Ruling.OK:
            late = self._dice.uniform(1e-5, 0.003)
            return self._after(min(LOOK, answer.wait / SECOND) + late, partial(self._ask, cost))
        self._after(self._dice.uniform(0.001, 0.008), partial(self._arrive, demand, answer, cost))
        return self._after(0.001, partial(self._ask, self._dice.choice(self.scene.costs)))

    def _arrive(self, demand: Demand, answer: Answer, cost: int) -> None:
        scene, now = self.scene, self._start + self.now
        if is_stray := bool(self._stray_times) and self._stray_times[-1] <= self.now:
            self._stray_times.pop()
            self.calls.append(Call(self.now, cost, False))
        served = not is_stray and self._spend(cost, self.calls)
        name = "tokens" if len(scene.costs) > 1 else "requests"
        headers = report(scene.style, name, scene.quota, now) if scene.style else {}
        if not served and scene.retry_after != "none":
            wait = 1 if is_stray else scene.quota.wait(now, cost)
            headers["Retry-After"] = str(wait if scene.retry_after == "exact" else math.ceil(wait))

        def reply() -> None:
            hearing = Hearing(self._store, demand.entries, answer)
            if not served:
                hearing.hold(RetryAfter(headers))
            elif headers:
                hearing.observe(headers)
            if served and scene.overestimate != 1:
                Grant(self._store, demand.text, answer).settle(tokens=cost)

        self._after(self._dice.uniform(*(scene.replies if served else scene.refusals)), reply)
