"""Who goes first: levels, the reserve, and weighted shares."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from governor import (
    Concurrency,
    FixedWindow,
    LeakyBucket,
    Policy,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from governor.admit.places import CALLERS, level_of
from tests.store.bench import URGENT, Bench
from tests.store.test_line import assert_nothing_is_left, fill, share

WEIGHTED = {"fair_by": "k", "weight": "w"}


def percents(names, costs=None):
    had = Counter()
    for name in names:
        had[name[0]] += costs[name[0]] if costs else 1
    return {key: 100 * had[key] / had.total() for key in had}


def near(**shares):
    return pytest.approx(shares, abs=3)


@pytest.mark.parametrize("level", [URGENT, level_of(-1)])
@pytest.mark.parametrize("keeper", [None, "worker"])
def test_a_higher_level_passes_many_keys_from_any_queue(shared_redis, level, keeper):
    bench = Bench(shared_redis, LeakyBucket("20/s"), LeakyBucket("5/s", key="k"))
    for n in range(200):
        bench.park(f"t{n}", k=n, keeper=keeper)
    bench.work(1)
    bench.park("reset", "r", k="new", level=level, keeper=keeper)
    assert "reset" in bench.work(0.06, ["q", "r"])


@pytest.mark.parametrize("limit", [LeakyBucket("50/s"), TokenBucket("50/s"), FixedWindow("4/100ms"), Concurrency(1)])
@pytest.mark.parametrize("free", [1, 256])
def test_levels_go_in_order_whatever_holds_them_up(shared_redis, limit, free):
    bench = Bench(shared_redis, limit, fair_by="k")
    bench.overrides.pause(None, None)
    for name, level in {"d": level_of(3), "c": "", "a": URGENT, "b": level_of(-2)}.items():
        for n in range(4):
            bench.park(f"{name}{n}", k=n % 2, level=level)
    bench.work(0.2)
    bench.overrides.resume(None)
    assert "".join(name[0] for name in bench.work(3, free=free)) == "aaaabbbbccccdddd"
    assert_nothing_is_left(bench)


def test_levels_go_in_order_within_a_key(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("2/s", key="k"))
    fill(bench, "low", 3, k=1)
    bench.work(0.1)
    fill(bench, "high", 2, k=1, level=level_of(-1))
    assert bench.work(2.2) == ["high0", "high1", "low1", "low2"]


def test_a_level_that_waits_for_its_own_key_holds_up_no_lower_one(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("20/s"), LeakyBucket("1/m", key="k"))
    fill(bench, "high", 3, k="high", level=URGENT)
    for n in range(30):
        bench.park(f"t{n}", k=n)
    assert len(bench.work(1)) == 20


def test_policies_take_turns_at_a_full_pool(shared_redis):
    bench, policies = Bench(shared_redis, LeakyBucket("1000/s")), [Policy(name, TokenBucket("999/s")) for name in "ab"]
    bench.deploy(*policies)
    for policy in policies:
        fill(bench, policy.name, 30, policies=[policy])
    assert percents(bench.work(2, free=1)) == near(a=50, b=50)


def test_an_urgent_call_passes_the_line_when_the_limit_has_room(shared_redis):
    bench = Bench(shared_redis, TokenBucket("10/m", cost="n"))
    bench.ask(n=7)
    bench.park("big", n=10)
    bench.work(0.2)
    assert bench.ask(n=1).outcome == "queue"
    assert bench.admitted(5, n=1, level=URGENT) == 3


@pytest.mark.parametrize("limit", [TokenBucket, FixedWindow, SlidingWindowLog, SlidingWindowCounter])
@pytest.mark.parametrize("key", [None, "k"])
def test_only_urgent_work_gets_the_reserve(shared_redis, limit, key):
    bench = Bench(shared_redis, limit("100/d", key=key), reserve=0.1)
    assert bench.ask(k=1).remaining == 89
    assert bench.admitted(79, k=1) == 79
    fill(bench, "t", 20, k=1)
    assert len(bench.work(1)) == 10
    fill(bench, "u", 4, k=1, level=URGENT)
    assert bench.work(1) == ["u0", "u1", "u2", "u3"]
    assert bench.admitted(9, k=1, level=level_of(-5)) == 0
    assert bench.admitted(9, k=1, level=URGENT) == 6


def test_slots_are_reserved_and_a_leaky_bucket_is_not(shared_redis):
    bench = Bench(shared_redis, Concurrency(5), reserve=0.2)
    assert [bench.ask(f"s{n}").outcome for n in range(5)] == ["ok"] * 4 + ["wait"]
    assert [bench.ask(f"u{n}", level=URGENT).outcome for n in range(2)] == ["ok", "wait"]
    bench = Bench(shared_redis, LeakyBucket("20/s"), reserve=0.5)
    fill(bench, "t", 30)
    assert len(bench.work(1)) == 20


def test_urgency_under_one_policy_opens_no_other_ones_reserve(shared_redis):
    bench = Bench(shared_redis, FixedWindow("10/d"), reserve=0.5)
    bench.deploy(*bench.policies, Policy("other", FixedWindow("10/d"), reserve=0.2))
    assert bench.admitted(10, level=level_of(0, [True, False])) == 8


def test_a_low_override_leaves_room_for_an_ordinary_task(shared_redis):
    bench = Bench(shared_redis, FixedWindow("100/d"), reserve=0.5)
    bench.overrides.set("1/d", None)
    assert [bench.ask().outcome for _ in range(2)] == ["ok", "wait"]


@pytest.mark.parametrize(
    "limits",
    [
        [LeakyBucket("2000/s", cost="n")],
        [FixedWindow("2000/s", cost="n")],
        [LeakyBucket("80/s"), TokenBucket("2000/s", burst=400, cost="n"), TokenBucket("9000/s", key="k", cost="n")],
        [LeakyBucket("2000/s", cost="n", key="endpoint")],
    ],
)
@pytest.mark.parametrize("keeper", [None, "worker"])
def test_keys_share_the_cost_by_weight(shared_redis, limits, keeper):
    bench, costs = Bench(shared_redis, *limits, **WEIGHTED), {"a": 20, "b": 200, "c": 100}
    for key, weight, count in (("a", 1, 160), ("b", 1, 20), ("c", 3, 100)):
        fill(bench, key, count, k=key, w=weight, n=costs[key], endpoint=1, keeper=keeper)
    names = bench.work(6)
    assert percents(names, costs) == near(a=20, b=20, c=60)
    assert sum(costs[name[0]] for name in names) >= 0.96 * 12_000


def test_shares_are_of_the_limit_that_binds(shared_redis):
    bench = Bench(shared_redis, TokenBucket("1000000/d", cost="n"), LeakyBucket("20/s"), fair_by="k")
    fill(bench, "a", 60, k="a", n=1)
    fill(bench, "b", 60, k="b", n=500)
    assert percents(bench.work(4)) == near(a=50, b=50)


def test_a_key_has_one_share_over_its_queues_callers_and_policies(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("40/s"), **WEIGHTED)
    own, more = bench.policies, Policy("other", TokenBucket("1000/s"))
    bench.deploy(*own, more)
    fill(bench, "aq", 40, policies=own, k="a", w=1)
    fill(bench, "ar", 40, queue="r", policies=own, k="a", w=1)
    fill(bench, "ax", 40, k="a", w=1)
    fill(bench, "b", 100, queue=CALLERS, keeper="worker", policies=own, k="b", w=2)
    fill(bench, "c", 60, k="c", w=1)
    names = bench.work(4, ["q", "r"])
    assert percents(names) == near(a=25, b=50, c=25)
    assert min(share(names, prefix) for prefix in ("aq", "ar", "ax")) >= 10


def test_an_idle_key_saves_nothing_and_its_share_goes_to_the_others(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("40/s"), **WEIGHTED)
    fill(bench, "a", 200, k="a", w=1)
    bench.park("b", k="b", w=1)
    assert len(bench.work(3)) >= 118
    fill(bench, "b", 60, k="b", w=1)
    assert abs(share(bench.work(1), "b") - 20) <= 2


def test_a_stream_of_new_keys_starves_no_old_one(shared_redis):
    bench, names = Bench(shared_redis, LeakyBucket("20/s"), fair_by="k"), []
    fill(bench, "a", 20, k="a")
    for step in range(30):
        for n in range(3):
            bench.park(f"n{step}.{n}", k=(step, n))
        names += bench.work(0.1)
    assert share(names, "a") >= 4


def test_keys_with_one_task_each_go_in_order_of_arrival(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("50/s"), fair_by="k")
    for n in range(40):
        bench.park(f"t{n}", k=n)
    assert bench.work(1) == [f"t{n}" for n in range(40)]


@pytest.mark.parametrize("true", [{"a": 100, "b": 20}, {"a": 300, "b": 100}])
def test_a_settled_cost_corrects_the_share(shared_redis, true):
    bench = Bench(shared_redis, TokenBucket("2000/s", burst=400, cost="n"), fair_by="k")
    fill(bench, "a", 100, k="a", n=100)
    fill(bench, "b", 400, k="b", n=100)

    def settle(name, grant):
        grant.settle(n=true[name[0]])

    bench.work(1, on_start=settle)
    assert percents(bench.work(6, on_start=settle), true) == pytest.approx({"a": 50, "b": 50}, abs=4)


def fluid(backlogs, weights, served):
    """The model: what each key has had when `served` has been poured, in proportion, into all that want more."""
    had, wanting = dict.fromkeys(backlogs, 0.0), set(backlogs)
    while served > 1e-9 and wanting:
        total = sum(weights[key] for key in wanting)
        level = min(served / total, *((backlogs[key] - had[key]) / weights[key] for key in wanting))
        for key in wanting:
            had[key] += level * weights[key]
        served, wanting = served - level * total, {key for key in wanting if backlogs[key] - had[key] > 1e-9}
    return had


@settings(max_examples=max(8, settings().max_examples // 4))
@given(
    tenants=st.lists(
        st.tuples(st.sampled_from([0.5, 1, 2, 3, 10]), st.lists(st.integers(1, 200), min_size=1, max_size=25)),
        min_size=2,
        max_size=5,
    ),
    limit=st.sampled_from([LeakyBucket, TokenBucket, FixedWindow, SlidingWindowLog]),
)
def test_no_key_lags_weighted_fair_queueing_by_more_than_the_bound(shared_redis, tenants, limit):
    """The bound is that of docs/order.md: one of the largest tasks, and its share of one more for each other key."""
    bench, tasks = Bench(shared_redis, limit("2000/s", cost="n"), **WEIGHTED), {}
    weights = {key: weight for key, (weight, _) in enumerate(tenants)}
    for key, (weight, costs) in enumerate(tenants):
        for n, cost in enumerate(costs):
            tasks[f"{key}.{n}"] = key, cost
            bench.park(f"{key}.{n}", k=key, w=weight, n=cost)
    backlogs = {key: sum(costs) for key, (_, costs) in enumerate(tenants)}
    names = bench.work(1.2 * sum(backlogs.values()) / 2000 + 1.5)
    assert sorted(names) == sorted(tasks)
    had, largest = Counter(), max(cost for _, cost in tasks.values())
    for name in names:
        had[tasks[name][0]] += tasks[name][1]
        ideal = fluid(backlogs, weights, had.total())
        wanting = [key for key in backlogs if had[key] < backlogs[key]]
        for key in wanting:
            bound = largest * (1 + (len(backlogs) - 1) * weights[key] / sum(weights[other] for other in wanting))
            assert ideal[key] - had[key] <= bound
