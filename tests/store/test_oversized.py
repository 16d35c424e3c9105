"""Costs that fit the defined limit, but not the rule in force."""

import pytest

from governor import FixedWindow, LeakyBucket, Policy, SlidingWindowCounter, SlidingWindowLog, TokenBucket
from governor.store.declarer import Declarer
from governor.store.records import Ruling
from tests.store.bench import Bench
from tests.store.test_line import assert_nothing_is_left, fill

ALGORITHMS = [LeakyBucket, TokenBucket, FixedWindow, SlidingWindowLog, SlidingWindowCounter]


def get_names(prefix, count):
    return [f"{prefix}{index}" for index in range(count)]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_oversized_entry_blocks_only_its_key_until_the_override_ends(shared_redis, algorithm):
    bench = Bench(shared_redis, algorithm("1000/s", cost="cost", name="n"), fair_by="k")
    bench.park("large", k="a", cost=400)
    bench.park("follower", k="a", cost=10)
    fill(bench, "other", 20, k="b", cost=30)
    bench.overrides.set("300/s")
    assert bench.work(2.5) == get_names("other", 20)
    assert bench.work(3) == []
    bench.overrides.unset()
    assert bench.work(0.6) == ["large", "follower"]
    assert_nothing_is_left(bench)


def test_oversized_entries_without_a_key_leave_the_rate_to_the_others(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("1000/s", cost="cost"))
    bench.overrides.set("300/s")
    for index in range(4):
        bench.park(f"large{index}", cost=500 - index)
        bench.park(f"small{index}", cost=50)
    assert bench.work(1) == get_names("small", 4)
    bench.overrides.unset()
    bench.park("last", cost=50)
    assert bench.work(3) == [*get_names("large", 4), "last"]
    assert_nothing_is_left(bench)


def test_a_partial_increase_starts_the_keys_that_fit(shared_redis):
    bench = Bench(shared_redis, TokenBucket("1000/s", cost="cost"), fair_by="k")
    bench.overrides.set("100/s")
    for cost in (900, 200, 800, 300):
        bench.park(str(cost), k=cost, cost=cost)
    assert bench.work(1) == []
    bench.overrides.set("500/s")
    assert bench.work(2) == ["200", "300"]


def test_the_end_of_an_override_of_one_key_wakes_that_key(shared_redis):
    bench = Bench(shared_redis, TokenBucket("1000/s", cost="cost", key="k"))
    bench.overrides.set("100/s", key="a")
    bench.park("a", k="a", cost=400)
    bench.park("b", k="b", cost=400)
    assert bench.work(1) == ["b"]
    bench.overrides.unset(key="a")
    assert bench.work(0.3) == ["a"]


@pytest.mark.parametrize(
    ("reserve", "cost", "expected"),
    [
        (None, 300, Ruling.OK),
        (None, 1000, Ruling.WAIT),
        (None, 1001, Ruling.NEVER),
        (0.2, 240, Ruling.OK),
        (0.2, 241, Ruling.WAIT),
        (0.2, 800, Ruling.WAIT),
        (0.2, 801, Ruling.NEVER),
    ],
)
@pytest.mark.parametrize("cause", ["override", "second definition"])
def test_only_a_cost_above_every_rule_is_rejected(shared_redis, cause, reserve, cost, expected):
    options = {"reserve": reserve} if reserve else {}
    bench = Bench(shared_redis, FixedWindow("1000/m", cost="cost", name="n"), **options)
    if cause == "override":
        bench.overrides.set("300/m")
    else:
        bench.deploy(Policy("api", FixedWindow("300/m", cost="cost", name="n"), **options))
    assert bench.ask(cost=cost).outcome is expected


def test_a_second_live_definition_blocks_only_the_oversized_key(shared_redis):
    bench = Bench(shared_redis, TokenBucket("1000/s", cost="cost", name="n"), fair_by="k")
    Declarer(bench.store, "worker").declare([Policy("api", TokenBucket("300/s", cost="cost", name="n"), fair_by="k")])
    bench.park("large", k="a", cost=400)
    fill(bench, "other", 5, k="b", cost=100)
    assert bench.work(1) == get_names("other", 5)
    assert bench.ask(k="c", cost=1).outcome is Ruling.OK
    for seconds in (4, 8, 12):  # only the first definition is renewed
        bench.at(seconds).declarer.declare(bench.policies, settled=True)
    assert bench.work(0.5) == ["large"]
