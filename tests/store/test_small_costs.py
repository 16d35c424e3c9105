"""Costs and budgets with up to nine decimal places."""

from decimal import Decimal
from functools import partial
from operator import itemgetter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from governor import (
    ConfigurationError,
    FixedWindow,
    LeakyBucket,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from governor.model.amounts import parse_cost
from governor.model.policy_file import load_policies
from governor.model.rates import Rate
from governor.operate import status
from tests.store.ageing import Ageing
from tests.store.bench import URGENT, Bench, S

BURSTING = {
    "smooth": TokenBucket,
    "interval": partial(TokenBucket, refill="interval"),
    "fixed": FixedWindow,
    "log": SlidingWindowLog,
    "counter": partial(SlidingWindowCounter, slots=3),
}
each_algorithm = pytest.mark.parametrize("limit", BURSTING.values(), ids=BURSTING)


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        (0.00042, 0.42),
        ("1e-9", 1e-6),
        (1e-30, 1e-6),
        (1.5e-9, 2e-6),
        (0.1 + 0.2, 300),
        (Decimal("2.5"), 2500),
        (0.0, 0),
    ],
)
def test_cost_rounds_up_to_nine_decimal_places(cost, expected):
    assert repr(parse_cost(cost)) == repr(expected)


@pytest.mark.parametrize("rate", ["0.5/month", "0.0042/d", "0.000000001/s", "12.3456/h"])
def test_limit_with_cost_keeps_count_and_period(rate, tmp_path):
    path = tmp_path / "policies.toml"
    path.write_text(f'[policy.api]\nlimits = [{{ algorithm = "fixed_window", rate = "{rate}", cost = "usd" }}]')
    limit = load_policies(path)[0].limits["usd"]
    assert str(limit.parsed) == str(Rate.of_rule(limit.rule)) == str(Rate.from_stored(limit.parsed.stored)) == rate


def test_amount_below_resolution_is_rejected():
    with pytest.raises(ConfigurationError, match="at least 1e-9"):
        FixedWindow("1e-10/s", cost="usd")
    with pytest.raises(ConfigurationError, match=r"from 0\.001"):
        TokenBucket("1/s", burst=0.0001, cost="usd")


@each_algorithm
@pytest.mark.parametrize(
    ("budget", "cost", "expected_count"),
    [("0.021", 0.00042, 50), ("0.02", 0.0001, 200), ("0.0042", 0.00042, 10), ("3e-8", 1e-9, 30), ("0.50", 0.1, 5)],
)
def test_budget_admits_exactly_what_it_pays_for(shared_redis, limit, budget, cost, expected_count):
    bench = Bench(shared_redis, limit(f"{budget}/month", cost="usd"))
    assert bench.admitted(expected_count + 2, usd=cost) == expected_count


@each_algorithm
@pytest.mark.parametrize(
    ("budget", "remainder", "cost"),
    [(1, "1e-8", 1e-9), (1000, "1e-8", 1e-9), (10**6, "1.05e-6", 1e-7), (10**9, "0.0044", 0.00042), (10**12, "10", 1)],
)
def test_small_cost_counts_at_end_of_large_budget(shared_redis, limit, budget, remainder, cost):
    bench = Bench(shared_redis, limit(f"{budget}/month", cost="usd"))
    assert bench.admitted(1, usd=budget - Decimal(remainder)) == 1
    assert bench.admitted(12, usd=cost) == 10


@each_algorithm
def test_cost_below_resolution_of_large_budget_is_not_free(shared_redis, limit):
    bench = Bench(shared_redis, limit("1e12/month", cost="usd"))
    assert (bench.admitted(1, usd=10**12), bench.admitted(1, usd=1e-9)) == (1, 0)


@given(
    kind=st.sampled_from(list(BURSTING)),
    budget=st.integers(1, 10**12),
    calls=st.lists(st.tuples(*[st.floats(0, 0.3)] * 3), max_size=8),
)
def test_settle_and_spend_match_integer_arithmetic(shared_redis, kind, budget, calls):
    """`budget` and the model's amounts are billionths."""
    bench, remaining = Bench(shared_redis, BURSTING[kind](f"{budget}e-9/d", cost="usd")), budget
    for shares in calls:
        estimate, actual, extra = (int(share * remaining) for share in shares)
        assert bench.admitted(1, usd=estimate / 1e9) == 1
        bench.grant.spend(usd=extra / 1e9)
        bench.grant.settle(usd=actual / 1e9)
        remaining -= actual
    assert [bench.admitted(1, usd=amount / 1e9) for amount in (remaining + 1, remaining, 1)] == [0, 1, 0]


@pytest.mark.parametrize("limit", [*BURSTING.values(), LeakyBucket], ids=[*BURSTING, "leaky"])
def test_queued_tasks_start_at_rate_of_fractional_budget(shared_redis, limit):
    bench = Bench(shared_redis, limit("0.0042/s", cost="usd"))
    for index in range(50):
        bench.park(f"task{index}", usd=0.00042)
    start_count = len(bench.work(2.9))
    assert start_count in ((38, 39) if limit is TokenBucket else (29, 30))


def test_smooth_refill_is_not_rounded_at_each_charge(shared_redis):
    bench, admitted_count = Bench(shared_redis, TokenBucket("1e-8/s", cost="usd")), 0
    for _ in range(101):
        admitted_count += bench.admitted(10 if admitted_count == 0 else 1, usd=1e-9)
        bench.now += 60_000
    assert admitted_count in (69, 70)


def test_overrun_is_paid_by_exact_number_of_windows(shared_redis):
    bench = Bench(shared_redis, FixedWindow("0.0001/s", cost="usd"))
    bench.ask(usd=0.0001)
    bench.grant.settle(usd=0.0003)
    assert bench.ask(usd=0.0001).wait == 3 * S
    assert bench.at(3).admitted(11, usd=0.00001) == 10


@each_algorithm
def test_per_key_rate_keeps_period_and_past_use(shared_redis, limit):
    bench = Bench(shared_redis, limit(itemgetter("plan"), key="k", cost="usd"))
    assert bench.admitted(7, k=1, plan="0.50/month", usd=0.1) == 5
    assert bench.admitted(12, k=2, plan="0.0042/month", usd=0.00042) == 10
    expected_count = 0 if limit in (BURSTING["smooth"], BURSTING["interval"]) else 5  # a bucket keeps its level
    assert bench.admitted(12, k=2, plan="0.0063/month", usd=0.00042) == expected_count


@pytest.mark.parametrize("limit", [FixedWindow, SlidingWindowLog, TokenBucket])
def test_change_of_algorithm_keeps_fractional_use(redis, limit):
    bench = Ageing(redis, SlidingWindowCounter("0.0042/month", cost="usd"))
    assert bench.admitted(4, usd=0.00042) == 4
    bench.replace(limit("0.0021/month", cost="usd"))
    assert bench.sleep(20).admitted(4, usd=0.00042) == 1


@each_algorithm
def test_status_and_response_show_fractional_use(shared_redis, limit):
    bench = Bench(shared_redis, limit("0.50/d", cost="usd"))
    assert [bench.ask(usd=cost).remaining for cost in (0.00042, 1e-9)] == [0.49958, 0.499579999]
    [shown] = status.read(bench.store, "api")["limits"]
    assert (shown["rate"], shown["used"], shown["remaining"]) == ("0.5/d", 0.000420001, 0.499579999)


@pytest.mark.parametrize("limit", [FixedWindow, SlidingWindowLog])
@pytest.mark.parametrize("defined", ["5/d", "0.00999/d"])
def test_override_keeps_period_and_fractional_count(shared_redis, limit, defined):
    bench = Bench(shared_redis, limit(defined, cost="usd"))
    for rate, expected_rate, expected_count in [("0.0042", "0.0042/d", 10), ("0.009/d", "0.009/d", 11)]:
        bench.overrides.set(rate, own_period=True)
        [shown] = status.read(bench.store, "api")["limits"]
        assert (shown["in_force"], shown["costs"]) == (expected_rate, True)
        assert bench.admitted(15, usd=0.00042) == expected_count


@each_algorithm
def test_reserve_is_share_of_fractional_budget(shared_redis, limit):
    bench = Bench(shared_redis, limit("0.0042/d", cost="usd"), reserve=0.2)
    assert (bench.admitted(12, usd=0.00042), bench.admitted(12, usd=0.00042, level=URGENT)) == (8, 2)


def test_max_wait_counts_fractional_costs_in_queue(shared_redis):
    bench = Bench(shared_redis, FixedWindow("0.0003/m", cost="usd"), max_wait="90s")
    results = [bench.park(f"task{index}", usd=0.0001) for index in range(7)]
    assert results == ["in_line"] * 6 + ["overflow max_wait api"]


def test_fair_share_follows_fractional_settlements(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("0.004/s", cost="usd"), fair_by="tenant")
    for index in range(80):
        for tenant in "ab":
            bench.park(f"{tenant}{index}", tenant=tenant, usd=0.0001)
    started = bench.work(4, on_start=lambda name, grant: grant.settle(usd=0.0004 if name[0] == "a" else 0.0001))
    counts = [sum(name[0] == tenant for name in started) for tenant in "ab"]
    assert counts[1] >= 2.5 * counts[0] > 0
