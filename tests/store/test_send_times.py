"""A key's rate is that of the call that was sent last, in whatever order calls reach Redis."""

from operator import itemgetter

import pytest

from governor import Concurrency, FixedWindow, LeakyBucket, SlidingWindowLog, TokenBucket
from governor.store.records import Ask
from governor.store.store import nonce
from tests.store.ageing import Ageing
from tests.store.bench import EPOCH, Bench, S

PLAN = itemgetter("plan")
OLD, NEW = EPOCH + 1 * S, EPOCH + 2 * S


def create_demand(bench, plan, send_time):
    return bench.demand(k=1, plan=plan).with_send_time(send_time)


def count_admitted(bench, count, plan, send_time):
    demand = create_demand(bench, plan, send_time)
    return sum(bench.store.gate(Ask(demand.text, nonce(), nonce())).outcome == "ok" for _ in range(count))


def enqueue_task(bench, name, plan, send_time):
    return bench.park(name, k=1, plan=plan, extra={"demand": create_demand(bench, plan, send_time).text})


@pytest.mark.parametrize("limit", [TokenBucket, FixedWindow, SlidingWindowLog])
@pytest.mark.parametrize("send_time", [OLD, 0], ids=["earlier", "unknown"])
@pytest.mark.parametrize("idle_seconds", [0, 3600])
def test_old_task_runs_at_new_rate(redis, limit, send_time, idle_seconds):
    bench = Ageing(redis, limit(PLAN, key="k")).at(3)
    assert count_admitted(bench, 1, "3/m", NEW) == 1
    expected_count = 3 if idle_seconds else 2
    assert count_admitted(bench.sleep(idle_seconds), 9, "100/m", send_time) == expected_count


def test_old_task_does_not_undo_concurrency_change(shared_redis):
    bench = Bench(shared_redis, Concurrency(PLAN, key="k")).at(3)
    assert [count_admitted(bench, 1, 2, NEW), count_admitted(bench, 9, 8, OLD)] == [1, 1]
    assert count_admitted(bench, 9, 4, NEW + 1) == 2


def test_old_task_in_batch_runs_at_new_rate(shared_redis):
    bench = Bench(shared_redis, FixedWindow(PLAN, key="k")).at(3)
    count_admitted(bench, 1, "3/m", NEW)
    demand = create_demand(bench, "100/m", OLD)
    assert bench.store.batch([], [(nonce(), demand.text, demand.lane("qq")) for _ in range(9)])[1] == 2


def test_old_task_that_joins_queue_does_not_undo_upgrade(shared_redis):
    bench = Bench(shared_redis, LeakyBucket(PLAN, key="k")).at(3)
    for index in range(3):
        enqueue_task(bench, f"new{index}", "10/s", NEW)
    enqueue_task(bench, "old", "1/h", OLD)
    assert bench.work(1) == ["new0", "new1", "new2", "old"]


def test_late_task_does_not_override_plan_that_later_task_confirmed(shared_redis):
    bench = Bench(shared_redis, FixedWindow(PLAN, key="k")).at(3)
    assert [count_admitted(bench, 1, "3/m", send_time) for send_time in (OLD - 1, NEW)] == [1, 1]
    assert count_admitted(bench, 9, "100/m", OLD) == 1


def test_refused_task_changes_rate_before_it_joins_queue(shared_redis):
    bench = Bench(shared_redis, FixedWindow(PLAN, key="k")).at(3)
    assert (count_admitted(bench, 3, "100/m", OLD), count_admitted(bench, 1, "3/m", NEW)) == (3, 0)
    assert count_admitted(bench, 9, "100/m", OLD) == 0


def test_send_time_in_future_does_not_block_later_changes(shared_redis):
    bench = Bench(shared_redis, FixedWindow(PLAN, key="k")).at(3)
    count_admitted(bench, 1, "100/m", EPOCH + 86_400 * S)
    assert bench.at(4).admitted(9, k=1, plan="3/m") == 2


def test_record_expires_after_one_day_or_32_days_after_change(shared_redis):
    bench = Bench(shared_redis, FixedWindow(PLAN, key="k")).at(3)
    days = []
    for plan in ("3/m", "4/m", "4/m"):
        bench.at(4 + len(days)).ask(k=1, plan=plan)
        [key] = (key for key in bench.stored() if key.startswith("sent:"))
        days.append(round(bench.redis.ttl(bench.store.prefix + key) / 86_400))
    assert days == [1, 32, 32]
