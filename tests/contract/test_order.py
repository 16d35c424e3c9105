"""Who goes first, on real workers and each broker."""

import threading
import time
from collections import Counter

import pytest

from governor import DemandError, FixedWindow, Governor, LeakyBucket, Policy
from lab.process import until
from tests.brokers import KINDS
from tests.support import assert_within, await_waiting, failure, one_task, status

RESET = """
@app.task(base=GovernedTask, policy="api")
def reset(n, tenant):
    record(n)
"""
every_broker = pytest.mark.parametrize(
    "broker", [pytest.param(kind, marks=() if kind == "redis" else pytest.mark.chaos) for kind in KINDS], indirect=True
)


@every_broker
def test_urgent_work_and_priorities_pass_other_keys(fleet, broker):
    governor, (high, low) = Governor(fleet.app), (0, 9) if broker.kind == "redis" else (9, 0)
    fleet.define(one_task('LeakyBucket("20/s"), fair_by="tenant", urgent="*.reset"') + RESET, task_default_priority=5)
    fleet.start(1, "-c", "1")  # with more, a late start can swap neighbours
    governor.pause("api")
    broker.send("call", [("low", "low")], priority=low)
    broker.send("call", [(n, n) for n in range(20)], priority=5)
    broker.send("call", [("high", "high")], priority=high)
    broker.send("reset", [("urgent", "urgent")], priority=low)
    await_waiting(fleet, 23)
    governor.resume("api")
    fleet.wait(23)
    order = fleet.seen()
    assert order.index("urgent") <= 2 and order.index("high") <= 3 and order.index("low") >= 20, order


@every_broker
def test_tenants_share_the_cost_by_weight(fleet, broker):
    governor, tenants = Governor(fleet.app), {"a": (20, 1, 60), "b": (100, 1, 15), "c": (50, 3, 70)}
    policy = 'LeakyBucket("1500/s", cost="cost"), fair_by="tenant", weight="plan"'
    fleet.define(one_task(policy, body="record(n, tenant); record(n)", parameters="n, tenant, cost, plan"))
    fleet.start(2)
    governor.pause("api")
    for tenant, (cost, plan, count) in tenants.items():
        broker.send("call", [(f"{tenant}{n}", tenant, cost, plan) for n in range(count)])
    [bad] = broker.send("call", [("bad", "d", 1, 0)], ignore_result=False)
    await_waiting(fleet, 145)
    assert isinstance(failure(bad), DemandError)
    governor.resume("api")
    fleet.wait(110)
    had = Counter()
    for name in fleet.seen()[:110]:
        had[name[0]] += tenants[name[0]][0]
    assert [100 * had[tenant] / had.total() for tenant in "abc"] == pytest.approx([20, 20, 60], abs=5)


def test_the_reserve_is_for_urgent_tasks_and_callers(either_fleet):
    fleet, policy = either_fleet, Policy("api", FixedWindow("20/7d"), reserve=0.25, urgent=["rush"])
    fleet.define(one_task('FixedWindow("20/7d"), reserve=0.25, urgent=["rush"]'))
    fleet.start(1, "-Q", "celery,rush")
    fleet.send("call", range(18))
    fleet.wait(15)
    await_waiting(fleet, 3)
    fleet.send("call", ["a", "b"], queue="rush")
    fleet.wait(17)
    governor = Governor(fleet.app, [policy])
    assert not governor.try_acquire("api")
    assert [bool(governor.try_acquire("api", urgent=True)) for _ in range(4)] == [True, True, True, False]
    assert (len(fleet.seen()), status(fleet)["waiting"]) == (17, 3)


def test_urgent_callers_pass_batch_callers_and_tasks(fleet):
    governor, starts = Governor(fleet.app, [Policy("api", LeakyBucket("20/s"))]), []
    fleet.define(one_task('LeakyBucket("20/s")'))
    fleet.start(1)
    fleet.send("call", range(200))

    def call(urgent):
        with governor.acquire("api", urgent=urgent, timeout=30):
            starts.append((time.time(), urgent))

    batch = [threading.Thread(target=call, args=[False], daemon=True) for _ in range(25)]
    rush = [threading.Thread(target=call, args=[True], daemon=True) for _ in range(15)]
    for thread in batch:
        thread.start()
    until(lambda: len(starts) >= 3 and fleet.seen())
    for thread in rush:
        thread.start()
    for thread in (*rush, *batch):
        thread.join()
    first, *_, last = sorted(at for at, urgent in starts if urgent)
    others = [*fleet.times(), *(at for at, urgent in starts if not urgent)]
    assert sum(first < at < last for at in others) <= 6
    assert_within([*fleet.times(), *(at for at, _ in starts)], 20)
