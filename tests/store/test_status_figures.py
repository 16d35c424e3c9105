"""The figures of `status` that need no estimate, on the injected clock."""

import pytest

from governor import FixedWindow, LeakyBucket, RetryAfter, SlidingWindowCounter, SlidingWindowLog, TokenBucket
from governor.model.keys import digest
from governor.operate.throughput import get_current_rate, get_sustained_rate
from tests.store.bench import Bench
from tests.store.test_drain_estimate import get_status
from tests.store.test_find import calls, send


def get_usage(bench, key=None):
    [limit] = get_status(bench, key)["limits"]
    return limit["used"], limit["remaining"]


@pytest.mark.parametrize(
    ("latest_counts", "expected_rate"),
    [
        ([20, *[0, 1] * 7], 0.5),
        ([20, 0, 1, 0, 1], 0.5),
        ([20, *[0, 0, 0, 0, 1] * 3], 0.2),
        ([20, *[0] * 9, 1, *[0] * 4], 0.1),
        ([1, 0, 0, 0, 0] * 3, 0.2),
        ([1, 0] * 30, 0.5),
        ([7] * 60, 7),
        ([60, *[0] * 9] * 3, 6),
        ([60, *[0] * 9] * 3 + [0] * 5, 0),
        ([18, 2, *[0] * 8], 0),
        ([], 0),
    ],
)
def test_rate(latest_counts, expected_rate):
    history = [0] * (60 - len(latest_counts)) + latest_counts
    assert get_current_rate(history) == pytest.approx(expected_rate, rel=0.35)


@pytest.mark.parametrize(
    ("latest_counts", "backlog_seconds", "expected_rate"),
    [
        ([5] * 40, 100, 5),
        ([2, *[5] * 9], 12, 5),
        ([*[9] * 10, 0, 0, 0, 2, *[5] * 9], 100, 5),
        ([6, 6, 0] * 10, 100, 4),
        ([5] * 40, 3, None),
        ([5] * 40, -60, None),
        ([*[2] * 27, 20, 20, 20], 100, None),
    ],
)
def test_a_sustained_rate_excludes_pauses(latest_counts, backlog_seconds, expected_rate):
    assert get_sustained_rate([0] * (60 - len(latest_counts)) + latest_counts, backlog_seconds) == expected_rate


@pytest.mark.parametrize("key", [None, 7])
@pytest.mark.parametrize("kind", [FixedWindow, SlidingWindowLog, SlidingWindowCounter, TokenBucket])
def test_used_after_a_limit_is_lowered_and_raised(shared_redis, kind, key):
    bench = Bench(shared_redis, kind("100/d", key=key and "tenant"))
    assert bench.admitted(27, tenant=7) == 27
    bench.overrides.set("20/d", key=key)
    assert get_usage(bench, key) == (27, 0)
    bench.overrides.set("500/d", key=key)
    assert get_usage(bench, key)[0] == 27
    bench.overrides.unset(key=key)
    assert get_usage(bench, key) == (27, 73)


def test_used_after_a_leaky_bucket_is_lowered(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("100/m"))
    assert sum(bench.at(second).admitted(1) for second in range(27)) == 27
    bench.overrides.set("20/m")
    assert get_usage(bench) == (27, 0)


@pytest.mark.parametrize("kind", [FixedWindow, SlidingWindowLog])
def test_used_counts_fractions_and_overruns(shared_redis, kind):
    bench = Bench(shared_redis, kind("0.50/d", cost="dollars"))
    assert bench.admitted(3, dollars=0.000042001) == 3
    assert get_usage(bench) == (0.000126003, 0.499873997)
    bench.grant.settle(dollars=0.7)
    assert get_usage(bench) == (0.700084002, 0)


def test_an_override_of_a_cost_keeps_its_fraction(shared_redis):
    bench = Bench(shared_redis, FixedWindow("5/month", cost="dollars"))
    for rate in (0.0005, 0.25):
        bench.overrides.set(rate, own_period=True)
        assert get_status(bench)["limits"][0]["in_force"] == f"{rate}/month"


@pytest.mark.parametrize(
    ("options", "tenant", "expected_key"),
    [
        ({}, "acme", "tenant=acme"),
        ({"fair_by": "user"}, "a, b", "tenant=a, b"),
        ({}, "sk-live", "tenant=***" + digest("sk-live")[:6]),
    ],
)
def test_a_key_that_retry_after_holds_is_named(shared_redis, options, tenant, expected_key):
    bench = Bench(shared_redis, LeakyBucket("10/s", key="tenant"), **options)
    bench.ask(tenant=tenant, user=1)
    bench.grant.hold(RetryAfter(60))
    send(bench, calls("a", 1, tenant=tenant, user=1))
    [hold] = get_status(bench)["holds"]
    assert hold["key"] == expected_key
    bench.overrides.resume({"tenant": tenant})
    assert not [field for field in bench.redis.hkeys(bench.store.prefix + "policy:api") if field.startswith(b"label:")]
