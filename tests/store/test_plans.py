"""Rates and concurrencies that come with the calls."""

from operator import itemgetter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from governor import (
    Concurrency,
    ConfigurationError,
    FixedWindow,
    LeakyBucket,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from governor.admit.places import arrival
from governor.operate import status
from governor.store.records import Outcome
from tests.store.ageing import Ageing
from tests.store.bench import Bench, S
from tests.store.test_any_change import KINDS, Rule, rates
from tests.store.test_calendars import PACIFIC, go, micros, reset

PLAN = itemgetter("plan")
SAVING = [TokenBucket, FixedWindow, SlidingWindowLog, SlidingWindowCounter]


def fill(bench, prefix, count, plan, k=1, **how):
    return [bench.park(f"{prefix}{n}", k=k, plan=plan, **how) for n in range(count)]


@given(
    kind=st.sampled_from(list(KINDS)), calls=st.lists(st.tuples(st.integers(0, 900), st.integers(1, 3)), max_size=15)
)
def test_a_steady_plan_is_a_fixed_rate(shared_redis, kind, calls):
    planned, fixed = (Bench(shared_redis, KINDS[kind](rate, key="k", cost="n")) for rate in (PLAN, "5/2s"))
    for gap, cost in calls:
        planned.now = fixed.now = fixed.now + gap * 1000
        assert planned.ask(k=1, n=cost, plan="5/2s") == fixed.ask(k=1, n=cost)


@settings(max_examples=2 * settings.default.max_examples)
@given(
    kind=st.sampled_from(list(KINDS)),
    rounds=st.lists(st.tuples(rates, st.integers(1, 20), st.sampled_from([0, 0.3, 1.5, 5])), min_size=2, max_size=6),
)
def test_no_change_of_plan_grants_a_burst(shared_redis, kind, rounds):
    bench, past = Bench(shared_redis, KINDS[kind](PLAN, key="k")), []
    for rate, count, gap in rounds:
        bench.now += round(gap * S)
        for _ in range(bench.admitted(count, k=1, plan="{}/{}s".format(*rate))):
            assert Rule(kind, *rate).allows(past, bench.now, 1, False)
            past.append((bench.now, 1))
    assert past


@pytest.mark.parametrize("limit", SAVING)
def test_each_key_has_its_own_rate(shared_redis, limit):
    bench = Bench(shared_redis, limit(PLAN, key="k"))
    assert [bench.admitted(9, k=k, plan=plan) for k, plan in enumerate(["2/m", "7 per hour", 4])] == [2, 7, 4]


def test_an_upgrade_adds_only_the_difference_and_a_downgrade_is_remembered(redis):
    bench = Ageing(redis, SlidingWindowLog(PLAN, key="k"))
    assert [bench.admitted(20, k=1, plan=plan) for plan in ("3/s", "8/s", "3/s", "8/s", "5/h")] == [3, 5, 0, 0, 0]
    assert bench.sleep(600).admitted(9, k=1, plan="5/h") == 0


@pytest.mark.parametrize("keeper", [None, "worker"])
@pytest.mark.parametrize("limit", [LeakyBucket, FixedWindow, SlidingWindowLog])
def test_an_upgrade_wakes_the_tasks_that_wait(shared_redis, limit, keeper):
    bench = Bench(shared_redis, limit(PLAN, key="k"))
    fill(bench, "a", 6, "1/h", keeper=keeper)
    fill(bench, "b", 3, "1/h", k=2, keeper=keeper)
    assert bench.work(2) == ["a0", "b0"]
    bench.park("new", k=1, plan="36000/h", keeper=keeper)
    assert bench.work(1) == ["a1", "a2", "a3", "a4", "a5", "new"]


def test_a_caller_that_is_refused_still_brings_its_plan(shared_redis):
    bench = Bench(shared_redis, LeakyBucket(PLAN, key="k"))
    fill(bench, "a", 4, "1/h")
    bench.work(1)
    assert bench.ask(k=1, plan="10/s").outcome == "queue"
    assert bench.work(1) == ["a1", "a2", "a3"]


def test_a_downgrade_slows_the_tasks_that_wait_even_in_a_long_pause(redis):
    bench = Ageing(redis, LeakyBucket(PLAN, key="k"))
    bench.overrides.pause()
    fill(bench, "a", 9, "100/s")
    bench.park("new", queue="other", k=1, plan="1/s")
    bench.sleep(40 * 86_400).overrides.resume()
    assert len(bench.work(2.5)) == 3


def test_an_older_task_does_not_set_the_plan_back(shared_redis):
    bench = Bench(shared_redis, LeakyBucket(PLAN, key="k", cost="n"))
    early = bench.now
    bench.ask("lease", k=1, n=1, plan="1/h")
    running = bench.grant
    fill(bench, "a", 3, "10/s", n=1)
    running.settle(n=0.5)
    assert bench.ask("lease", k=1, n=1, plan="1/h").outcome != "ok"  # it was slow to reach the gate
    bench.park("slow", k=1, n=1, plan="1/h", extra={"since": early + 50})
    bench.park("refused", k=1, n=1, plan="1/h", extra={"front": True})
    assert len(bench.work(1)) == 5


def test_arrivals_in_one_call_are_planned_under_the_latest(shared_redis):
    bench = Bench(shared_redis, LeakyBucket(PLAN, key="k"), max_wait="1d")
    bench.ask(k=1, plan="1/h")
    rows = [
        arrival(bench.demand(k=1, plan=plan), ticket=f"{n:16}", owner="o", queue="q", dest="q", since=bench.now + n)
        for n, plan in [(100, "1/h"), (200, "10/s")]
    ]
    bench.sync(arrivals=rows, messages=[b"old", b"new"], free=0)
    assert bench.work(1) == ["old", "new"]


def test_a_concurrency_follows_the_latest_task(shared_redis):
    bench = Bench(shared_redis, Concurrency(PLAN, key="k"))

    def start():
        turns = bench.sync().turns
        return [turn for turn in turns if bench.enter(turn).outcome == "ok"]

    assert [bench.ask(f"x{n}", k=2, plan=2).outcome for n in range(3)] == ["ok", "ok", "wait"]
    fill(bench, "a", 8, 1)
    first = start()
    bench.park("up", k=1, plan=4)
    more = start()
    bench.park("down", k=1, plan=2)
    bench.finish(first + more, Outcome.ENDED)
    assert (len(first), len(more), len(start())) == (1, 3, 2)


@pytest.mark.parametrize("key", [None, 1])
def test_an_override_outranks_the_plan_which_goes_on_counting(redis, key):
    bench = Ageing(redis, FixedWindow(PLAN, key="k"))
    assert bench.admitted(9, k=1, plan="2/h") == 2
    with pytest.raises(ConfigurationError, match="give the period"):
        bench.overrides.set(45, key=key and "unknown", own_period=True)
    bench.overrides.set("5/h", key=key)
    assert (bench.admitted(9, k=1, plan="2/h"), bench.admitted(9, k=1, plan="8/h")) == (3, 0)
    assert status.read(bench.store, "api")["limits"][0]["rate"] == "by plan"
    fill(bench, "a", 5, "8/h")
    bench.overrides.unset(key=key)
    assert bench.work(1) == ["a0", "a1", "a2"]


def test_an_override_outranks_a_planned_concurrency(shared_redis):
    bench = Bench(shared_redis, Concurrency(PLAN, key="k"))
    bench.overrides.set(3, key=1, own_period=True)
    assert [sum(bench.ask(f"x{n}", k=k, plan=1).outcome == "ok" for n in range(5)) for k in (1, 2)] == [3, 1]


def test_a_plan_follows_the_limits_calendar(shared_redis):
    bench = go(Bench(shared_redis, FixedWindow(PLAN, PACIFIC, key="k")), "2027-02-10 12:00")
    ends = {"2/day": "2027-02-11", "2/week": "2027-02-15", "2/month": "2027-03-01", "2/3months": "2027-04-01"}
    assert [reset(bench, k=plan, plan=plan) for plan in ends] == [micros(end, PACIFIC) for end in ends.values()]
    assert bench.admitted(9, k="2/month", plan="5/month") == 3


def test_max_wait_is_judged_by_the_new_plan(shared_redis):
    bench = Bench(shared_redis, LeakyBucket(PLAN, key="k"), max_wait=10)
    bench.ask(k=1, plan="1/h")
    assert fill(bench, "a", 1, "1/h") + fill(bench, "b", 1, "1/s") == ["overflow max_wait api", "in_line"]


def test_the_reserve_is_a_share_of_each_plan(shared_redis):
    bench = Bench(shared_redis, SlidingWindowLog(PLAN, key="k"), reserve=0.2)
    assert [bench.admitted(30, k=n, plan=f"{n}/h") for n in (1, 10, 20)] == [1, 8, 16]


def test_after_a_loss_of_redis_plans_come_back_with_their_budgets_spent(redis):
    bench = Bench(redis, SlidingWindowLog(PLAN, key="k"))
    redis.client.flushall()
    bench.at(0.5).declarer.declare(bench.policies)
    assert bench.admitted(9, k=1, plan="3/m") == 0
    assert status.read(bench.store, "api")["state_lost"] is not None
    assert bench.at(61).admitted(9, k=1, plan="3/m") == 3


def test_a_deploy_from_a_fixed_rate_to_plans_and_back(redis):
    bench = Ageing(redis, SlidingWindowLog("4/h", key="k"))
    fill(bench, "a", 6, None)
    fill(bench, "b", 1, None, k=2, queue="later")
    assert len(bench.work(1)) == 4
    bench.replace(SlidingWindowLog(PLAN, key="k"))
    assert [bench.admitted(9, k=plan, plan=plan) for plan in ("2/h", "4/h", "9/h")] == [2, 4, 4]  # both hold
    assert bench.sleep(20).admitted(9, k="9/h", plan="9/h") == 5
    assert bench.work(1, ["q", "later"]) == ["b0"]
    bench.park("new", k=1, plan="6/h")
    assert bench.work(1) == ["a4", "a5"]
    bench.replace(SlidingWindowLog("10/h", key="k"))
    assert bench.sleep(20).admitted(9, k="9/h") == 1


def test_a_plan_is_kept_no_longer_than_tasks_could_need_it(redis):
    bench = Ageing(redis, LeakyBucket(PLAN, key="k"))
    for k in range(20):
        fill(bench, f"{k}-", 2, "10/s", k=k)
    assert len(bench.work(1)) == 40
    bench.now += 100 * S
    bench.park("late", k="late", plan="1/s")
    bench.declarer.declare(bench.policies)
    assert redis.client.hlen(bench.store.prefix + "plans:api") == 1
    bench.work(1)
    assert [key for key in bench.sleep(20).stored() if key.startswith(("plans:", "state:"))] == []


@pytest.mark.parametrize("limit", SAVING)
def test_a_spell_on_a_short_plan_does_not_restart_a_long_one(redis, limit):
    bench = Ageing(redis, limit(PLAN, key="k"))
    assert bench.admitted(9, k=1, plan="5/d") == 5
    bench.sleep(5).ask(k=1, plan="9/s")
    assert bench.sleep(1).admitted(1, k=1, plan="9/s") == 1
    assert bench.sleep(60).admitted(9, k=1, plan="5/d") == 0
