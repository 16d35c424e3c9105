"""Concurrency, 429 feedback and true costs, on real workers."""

import time

import pytest

from governor import Governor, LeakyBucket, Policy
from lab.fleet import peak
from lab.process import until
from tests.support import (
    SLACK,
    assert_held,
    assert_ran_once,
    await_waiting,
    failure,
    one_task,
    overlap,
    quickly_only,
    status,
)

WORK = 'record(n); time.sleep(cost); record(n, "end")'


@quickly_only("parked")
def test_concurrency_holds_across_the_fleet(either_fleet):
    fleet = either_fleet
    fleet.define(one_task('Concurrency(2), TokenBucket("100/s")', body=WORK))
    fleet.start(3)
    fleet.send("call", [(n, "", 0.1) for n in range(24)])
    fleet.wait(24, "end")
    assert overlap(fleet) == 2


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_slot_is_freed_on_every_way_out(fleet, pool):
    body = """record(n)
    if n == "fail": raise ValueError
    if n == "retry" and not self.request.retries: raise self.retry(countdown=99)
    if n == "die": os._exit(1)
    if n in ("limit", "revoke"): time.sleep(99)"""
    fleet.define(one_task("Concurrency(1)", body=body))
    fleet.start(1, "-P", pool)
    for way in ("fail", "retry", "limit", "revoke", *["die"] * (pool == "prefork")):
        [result] = fleet.send("call", [way], time_limit=1 if way == "limit" else None)
        until(lambda way=way: way in fleet.seen(), 14, way)  # a lease that lapsed by itself would take 15 s
        if way == "revoke":
            result.revoke(terminate=True)
    fleet.send("call", ["last"])
    until(lambda: "last" in fleet.seen(), 14)


@pytest.mark.chaos
def test_a_slot_is_kept_while_its_task_runs_and_comes_back_when_its_worker_is_killed(fleet):
    fleet.define(one_task("Concurrency(1)", body=WORK))
    [holder] = fleet.start(1, "-P", "solo", "-Q", "first")
    fleet.start(1)
    fleet.send("call", [("long", "", 99)], queue="first")
    fleet.wait(1)
    fleet.send("call", [("next", "", 0)])
    time.sleep(17)
    assert (fleet.seen(), status(fleet)["running"]) == (["long"], 1)
    holder.kill()
    fleet.wait(2, seconds=30)


def test_retry_after_holds_the_fleet_and_spends_no_retry(either_fleet):
    fleet = either_fleet
    body = """record(f"{n} {self.request.retries}", "try")
    if n == 5 and not os.path.exists("refused"):
        open("refused", "w"); record(n, "refused")
        raise RetryAfter("2")
    record(n)"""
    fleet.define(one_task('LeakyBucket("10/s")', "autoretry_for=(Exception,), max_retries=0", body))
    fleet.start()
    fleet.send("call", range(25))
    assert_held(fleet, 25, 10)
    [refused] = fleet.times("refused")
    assert [at for at in fleet.times() if refused + 0.5 < at < refused + 2] == []
    assert "5" in [record.n for record in fleet.records() if record.at > refused + 2][:2]
    assert fleet.seen("try").count("5 0") == 2
    assert "ERROR" not in fleet.log()


@pytest.mark.parametrize(
    "policy", ['TokenBucket("999/s")', 'TokenBucket("999/s"), shadow=True'], ids=["real", "shadow"]
)
def test_a_task_that_is_refused_for_ever_fails(either_fleet, policy):
    fleet = either_fleet
    fleet.define(one_task(policy, body="record(n); raise RetryAfter(0.02)"))
    fleet.start(1)
    [result] = fleet.send("call", [0], ignore_result=False)
    assert type(failure(result)).__name__ == "TooManyRefusals"
    assert len(fleet.seen()) == 21


def test_settle_lets_waiting_tasks_through(fleet):
    fleet.define(one_task('SlidingWindowLog("100/h", cost="cost", name="tokens")', body="record(n); settle(tokens=5)"))
    fleet.start()
    fleet.send("call", [(n, "", 50) for n in range(14)])
    fleet.wait(11)
    await_waiting(fleet, 3)
    assert_ran_once(fleet, 11)  # 11 * 5 settled tokens leave 45 of 100, which is less than the next cost of 50


def test_acquire_shares_the_budget_and_is_not_starved(fleet):
    fleet.define(one_task('LeakyBucket("20/s")'))
    fleet.start()
    fleet.send("call", range(400))
    until(lambda: status(fleet)["waiting"] > 250)
    governor, policy, times = Governor(fleet.app), Policy("api", LeakyBucket("20/s")), []
    assert not governor.try_acquire(policy).allowed
    for _ in range(8):
        with governor.acquire(policy, timeout=10):
            times.append(time.time())
    assert status(fleet)["waiting"] > 100
    assert peak(times + fleet.times(), 1 - SLACK) <= 20


def test_acquire_inside_a_task(fleet):
    body = """for part in range(5):
        with Governor(app).acquire(inner, {"n": 2}):
            record(f"{n}.{part}"); settle(n=1)"""
    fleet.define(
        one_task('TokenBucket("99/s")', body=body) + 'inner = Policy("inner", SlidingWindowLog("10/s", cost="n"))'
    )
    fleet.start()
    fleet.send("call", range(4))
    assert_held(fleet, 20, 10)


def test_shadow_counts_and_delays_nothing(fleet):
    fleet.define(one_task('FixedWindow("3/300d"), shadow=True'))
    fleet.start(1)
    fleet.send("call", range(10))
    fleet.wait(10)
    assert (status(fleet)["would_have_waited"], status(fleet)["deferred"]) == (7, 0)
