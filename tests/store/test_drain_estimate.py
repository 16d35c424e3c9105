"""`binding`, `eligible` and `time_to_drain`, on the injected clock. An estimate is judged by the last task's start."""

import pytest

from governor import (
    Concurrency,
    FixedWindow,
    LeakyBucket,
    Policy,
    RetryAfter,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from governor.operate import status
from governor.operate.dashboard.reasons import reason_of
from governor.operate.find import find
from tests.store.bench import EPOCH, Bench, S
from tests.store.test_find import calls, send

HOUR = 3600


def get_status(bench, key=None):
    bench.declarer.declare(bench.policies)
    state = status.state(bench.store, "api")
    return state.status(state.names.read(key))


def assert_drains_as_estimated(bench, expected_binding):
    estimate, asked_at = get_status(bench), bench.now
    bench.work(estimate["time_to_drain"] * 1.2 + 1)
    assert get_status(bench)["waiting"] == 0
    assert estimate["time_to_drain"] == pytest.approx((bench.started[-1] - asked_at) / S, rel=0.1)
    assert estimate["binding"] == expected_binding


@pytest.mark.parametrize(
    ("limits", "expected_binding"),
    [
        ([LeakyBucket("20/s")], "rate"),
        ([TokenBucket("10/s", burst=30)], "rate"),
        ([TokenBucket("25/4s", refill="interval")], "rate"),
        ([FixedWindow("25/4s")], "rate"),
        ([SlidingWindowLog("25/4s")], "rate"),
        ([SlidingWindowCounter("10/s", slots=4)], "rate"),
        ([TokenBucket("0.005/s", cost="dollars")], "dollars"),
        ([FixedWindow("0.005/s", cost="dollars")], "dollars"),
        ([LeakyBucket("100/s"), LeakyBucket("8/s", key="tenant", name="own")], "own"),
        ([LeakyBucket("10/s"), LeakyBucket("20/s", key="tenant", name="own")], "rate"),
        # After the reset, the other limit spaces the tasks that were blocked.
        ([LeakyBucket("20/s"), FixedWindow("50/6s", name="quota")], "rate"),
        ([LeakyBucket("20/s"), FixedWindow("32/5s", key="tenant", name="quota")], "rate"),
    ],
)
def test_the_wait_queue_drains_as_estimated(shared_redis, limits, expected_binding):
    bench = Bench(shared_redis, *limits, fair_by="tenant")
    send(bench, calls("a", 60, tenant="a", dollars=0.0004) + calls("b", 30, tenant="b", dollars=0.0004))
    bench.work(1)
    assert_drains_as_estimated(bench, expected_binding)


@pytest.mark.parametrize("key", [None, "a"])
def test_a_pause_comes_before_the_rate(shared_redis, key):
    bench = Bench(shared_redis, LeakyBucket("20/s"), fair_by="tenant")
    bench.overrides.pause(key, 4)
    send(bench, calls("a", 60, tenant="a") + calls("b", 30, tenant="b"))
    bench.work(0.5)
    assert get_status(bench)["eligible"] == (get_status(bench, "b")["waiting"] if key else 0)
    assert get_status(bench, "b")["binding"] == ("rate" if key else "hold")
    assert_drains_as_estimated(bench, "hold")


@pytest.mark.parametrize("limit", [LeakyBucket("10/s", key="tenant"), Concurrency(2, key="tenant")])
def test_a_hold_of_hours(shared_redis, limit):
    bench = Bench(shared_redis, limit)
    bench.ask(tenant=7)
    bench.grant.hold(RetryAfter(19 * HOUR))
    send(bench, calls("a", 20, tenant=7))
    bench.work(0.2)
    for key in (None, 7):
        assert get_status(bench, key)["time_to_drain"] == pytest.approx(19 * HOUR, abs=3)
    bench.overrides.pause(7)
    assert get_status(bench)["time_to_drain"] is get_status(bench, 7)["time_to_drain"] is None


def test_a_window_that_resets_soon(shared_redis):
    bench = Bench(shared_redis, FixedWindow("50/h")).at(HOUR - 600)
    send(bench, calls("a", 74))
    assert len(bench.work(1)) == 50
    assert get_status(bench)["time_to_drain"] == pytest.approx(599, abs=1)


def test_a_tenant_whose_quota_is_spent(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("20/s", name="shared"), FixedWindow("5/d", key="tenant", name="daily"))
    send(bench, calls("spent", 8, tenant="spent"))
    bench.work(1)
    send(bench, [(f"t{index}", {"tenant": index % 20}) for index in range(60)])
    bench.work(1)
    reset_seconds = 86_400 - (bench.now % (86_400 * S)) / S
    policy, spent, other = get_status(bench), get_status(bench, "spent"), get_status(bench, 3)
    assert [one["binding"] for one in (policy, spent, other)] == ["shared", "daily", "shared"]
    assert (policy["eligible"], spent["eligible"]) == (policy["waiting"] - 3, 0)
    assert policy["time_to_drain"] == spent["time_to_drain"] == pytest.approx(reset_seconds, abs=1)
    assert other["time_to_drain"] == pytest.approx(1.5, abs=0.6)
    assert find(bench.store, "spent7").eta == pytest.approx(spent["time_to_drain"])

    bench.work(8)
    policy = get_status(bench)
    assert (policy["waiting"], policy["eligible"], policy["binding"]) == (3, 0, "daily")
    assert reason_of(policy).word == reason_of(get_status(bench, "spent")).word == "Quota spent"


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"fair_by": "user"}, marks=pytest.mark.chaos)], ids=["one key name", "two key names"]
)
def test_one_spent_key_among_more_than_are_read(shared_redis, options):
    limits = LeakyBucket("200/s", name="shared"), SlidingWindowLog("3/h", key="tenant", name="hourly")
    bench = Bench(shared_redis, *limits, **options)
    assert (
        bench.admitted(1, tenant="spent", user=0)
        + bench.at(1).admitted(1, tenant="spent", user=0)
        + bench.at(2).admitted(1, tenant="spent", user=0)
        == 3
    )
    send(bench, [(f"t{index}", {"tenant": index % 400, "user": index % 400}) for index in range(1200)])
    bench.work(0.2)
    estimate = get_status(bench)
    assert estimate["time_to_drain"] == pytest.approx(estimate["waiting"] / 198, rel=0.05)
    send(bench, calls("spent", 1, tenant="spent", user="spent"))
    assert get_status(bench)["time_to_drain"] == pytest.approx(HOUR, abs=3)
    send(bench, [(f"new{index}", {"tenant": f"new{index}", "user": 0}) for index in range(10)])
    bench.work(3.5)
    estimate = get_status(bench)
    assert estimate["time_to_drain"] == pytest.approx(HOUR - (bench.now - EPOCH) / S, abs=1)
    assert (estimate["binding"], estimate["eligible"]) == ("shared", estimate["waiting"] - 1)


def test_a_cost_above_an_override_has_no_estimate(shared_redis):
    bench = Bench(shared_redis, TokenBucket("1000/s", cost="tokens"))
    bench.overrides.set("300/s")
    send(bench, calls("a", 5, tokens=400))
    bench.work(0.3)
    estimate = get_status(bench)
    assert (estimate["binding"], estimate["eligible"], estimate["time_to_drain"]) == ("tokens", 0, None)
    assert (find(bench.store, "a3").blocked_by, find(bench.store, "a3").eta) == ("tokens", None)


def test_another_policys_limit_counts(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("100/s"))
    bench.deploy(*bench.policies, Policy("slow", LeakyBucket("10/s")))
    send(bench, calls("a", 50))
    bench.work(1)
    assert_drains_as_estimated(bench, None)


def test_tasks_that_no_worker_serves_are_eligible(shared_redis):
    bench = Bench(shared_redis, FixedWindow("10/h"))
    send(bench, calls("a", 5))
    estimate = get_status(bench)
    assert (estimate["binding"], estimate["eligible"], estimate["time_to_drain"]) == (None, 5, None)
