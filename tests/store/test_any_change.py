"""Random changes of rule, against a model that knows only each algorithm's promise and the starts on record."""

from fractions import Fraction
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from governor import FixedWindow, LeakyBucket, Policy, SlidingWindowCounter, SlidingWindowLog, TokenBucket
from lab.servers import Redis
from tests.store.ageing import Ageing
from tests.store.bench import S
from tests.support import sample

KINDS = {
    "leaky": LeakyBucket,
    "smooth": TokenBucket,
    "interval": lambda rate, **options: TokenBucket(rate, refill="interval", **options),
    "fixed": FixedWindow,
    "log": SlidingWindowLog,
    "counter": SlidingWindowCounter,
}
LONGEST, KEPT = 60, 4.5  # seconds; an idle key is on record for the longest period and 5 s


class Rule(NamedTuple):
    kind: str
    n: int
    seconds: int

    def allows(self, past, t, cost, costs):
        period = self.seconds * S

        def used(since):
            return sum(spent for at, spent in past if at >= since)

        if self.kind == "leaky":
            return self.spaced(past, t) if not costs else used(t - period + 1) + cost <= self.n
        if self.kind == "smooth":
            return self.level(past, t, lambda a, b: Fraction(b - a, period)) >= cost
        if self.kind == "interval":  # the promise leaves open when in the period the refill comes
            phases = {at + shift for at, _ in [*past, (t, 0)] for shift in (0, 1)}
            return any(
                self.level(past, t, lambda a, b, p=p: (b - p) // period - (a - p) // period) >= cost for p in phases
            )
        if self.kind == "log":
            return used(t - period + 1) + cost <= self.n
        start = t - t % period
        leaving = (used(start - period) - used(start)) * (1 - Fraction(t - start, period))
        return used(start) + (int(leaving) if self.kind == "counter" else 0) + cost <= self.n

    def spaced(self, past, t):
        return not past or t - past[-1][0] >= self.seconds * S / self.n - 25_000

    def level(self, past, t, periods):
        level, then = self.n, past[0][0] if past else t
        for at, spent in [*past, (t, 0)]:
            level, then = max(0, min(self.n, level + self.n * periods(then, at)) - spent), at
        return level


class World:
    def __init__(self, redis, rule, keyed, costs):
        self.keyed, self.costs = keyed, costs
        self.bench = Ageing(redis, self.limit(rule))
        self.definitions, self.overrides, self.stopped_at = [rule], {}, 0
        self.ever, self.record = {}, {}

    def limit(self, rule):
        options = {"name": "x", "key": "k" if self.keyed else None, "cost": "n" if self.costs else 1}
        return KINDS[rule.kind](f"{rule.n}/{rule.seconds}s", **options)

    def binding(self, key):
        rate = self.overrides.get(key) or self.overrides.get(None)
        return [Rule(rule.kind, *rate) if rate else rule for rule in self.definitions]

    def call(self, key, count, cost):
        key, cost, now = key if self.keyed else "a", cost if self.costs else 1, self.bench.now
        ever, record, rules = self.ever.setdefault(key, []), self.record.setdefault(key, []), self.binding(key)
        for admitted in range(count):
            if self.bench.ask(k=key, n=cost).outcome != "ok":
                return admitted
            assert [rule for rule in rules if not rule.allows(record, now, cost, self.costs)] == []
            if len(rules) == 1 and rules[0].kind == "leaky" and not self.costs and now > self.stopped_at + 12 * S:
                assert rules[0].spaced(ever, now)  # even from a start that was forgotten
            ever.append((now, cost))
            record.append((now, cost))
        return count

    def trickle(self, key, cost):
        for _ in range(12):
            self.call(key, 2, cost)
            self.sleep(1.1)

    def sleep(self, seconds):
        self.bench.sleep(seconds)
        for key, record in self.record.items():
            rates = [*self.definitions, *(self.overrides.get(one, [0]) for one in (key, None))]
            if self.keyed and record and self.bench.now > record[-1][0] + (max(rate[-1] for rate in rates) + KEPT) * S:
                record.clear()

    def set(self, key, rate):
        key = key if self.keyed else None
        self.bench.overrides.set("{}/{}s".format(*rate), key=key)
        self.overrides[key] = rate

    def unset(self, key):
        key = key if self.keyed else None
        self.bench.overrides.unset(key=key)
        self.overrides.pop(key, None)

    def deploy(self, rule):
        self.bench.deploy(Policy("api", self.limit(rule)))
        self.definitions.append(rule)

    def stop_the_oldest(self):
        if len(self.definitions) > 1:
            del self.definitions[0], self.bench.workers[0]
            self.stopped_at = self.bench.now

    def replace(self, rule):
        self.deploy(rule)
        while len(self.definitions) > 1:
            self.stop_the_oldest()

    def newcomer(self):
        """Whatever has just changed, a key that was never used has its whole quota."""
        key = f"new {len(self.ever)}"
        rules = self.binding(key)
        if self.keyed and self.bench.now > self.stopped_at + 12 * S and all(rule.kind != "leaky" for rule in rules):
            assert self.call(key, 30, 1) == min(rule.n for rule in rules)


rates = st.tuples(st.sampled_from([3, 5, 12, 25]), st.sampled_from([1, 4, 12, LONGEST]))
rules = st.builds(lambda kind, rate: Rule(kind, *rate), st.sampled_from(list(KINDS)), rates)
keys, costs = st.sampled_from("ab"), st.integers(1, 3)
gaps = st.sampled_from([0, 0.01, 0.3, 0.9, 1.5, 3, 5, 7, 10, 20, 70])
changes = st.one_of(
    st.tuples(st.just("set"), st.none() | keys, rates),
    st.tuples(st.just("unset"), st.none() | keys),
    st.tuples(st.sampled_from(["deploy", "replace"]), rules),
    st.tuples(st.sampled_from(["stop_the_oldest", "newcomer"])),
    st.tuples(st.just("trickle"), keys, costs),
)
rounds = st.lists(st.tuples(keys, st.integers(1, 30), costs, gaps, changes, gaps), min_size=4, max_size=12)


@pytest.mark.parametrize(("keyed", "costs"), sample((False, True), (True, False), chaos=[(False, False), (True, True)]))
@given(first=rules, rounds=rounds)
def test_no_change_grants_a_burst_or_takes_an_idle_keys_quota(own_redis, keyed, costs, first, rounds):
    own_redis.client.flushall()
    world = World(own_redis, first, keyed, costs)
    for key, count, cost, before, (change, *arguments), after in rounds:
        world.call(key, count, cost)
        world.sleep(before)
        getattr(world, change)(*arguments)
        world.sleep(after)
        world.call(key, count, cost)
    world.sleep(2 * LONGEST + 12)
    for key in "ab" if keyed else "a":
        quota = min(1 if rule.kind == "leaky" else rule.n for rule in world.binding(key))
        assert world.call(key, quota, 1) == quota


@pytest.fixture(scope="module")
def own_redis(tmp_path_factory):
    """A sweep walks the whole database, so other tests' keys would slow it."""
    with Redis(tmp_path_factory.mktemp("changes")) as server:
        yield server
