"""The five promises, by the same two tests on every broker and pool, parked and not."""

import time
from itertools import product

import pytest

from governor import Governor, Purged
from lab.process import until
from tests.brokers import KINDS
from tests.contract.judge import LOST_IN_A_BREAK, assert_no_worse_than_celery, assert_used, await_rest, kill, stop_all
from tests.support import assert_within, await_waiting, failure, one_task, sample

BIG_POOLS = {"prefork": 4, "threads": 100, "gevent": 500, "eventlet": 500, "solo": 1}


def every_cell(*quick, marks=()):
    """Between them, the two tests' quick cells have every broker and every pool."""
    others = [cell for cell in product(KINDS, ("parked", "held"), BIG_POOLS) if cell not in quick]
    cells = sample(*(pytest.param(*cell, marks=marks) for cell in quick), chaos=others)
    return pytest.mark.parametrize(("broker", "mode", "pool"), cells, indirect=["broker"])


@every_cell(
    ("redis", "parked", "eventlet"),
    ("rabbitmq4", "parked", "solo"),
    ("rabbitmq4-quorum", "held", "prefork"),
    marks=pytest.mark.alone,
)
def test_a_backlog_keeps_to_the_limit_and_its_order_and_holds_up_nobody(fleet, broker, mode, pool):
    backlog, governor = 200, Governor(fleet.app)
    source = one_task('LeakyBucket("20/s"), fair_by="tenant"')
    fleet.define(source, governor_park=mode == "parked", task_store_errors_even_if_ignored=True)
    fleet.start(1, "--pool", pool)  # alone at first, since the order is that of arrival at a worker
    governor.pause("api")
    results = broker.send("call", [(n, "flood") for n in range(backlog)])
    broker.send("plain", range(3))
    fleet.wait(3, "plain")
    await_waiting(fleet, backlog)
    fleet.start(1, "--pool", pool)
    assert fleet.seen() == []

    governor.resume("api")
    fleet.wait(30)
    broker.send("call", [(n, "latecomer") for n in (-1, -2, -3)])
    until(lambda: {"-1", "-2", "-3"} <= set(fleet.seen()), what="the latecomer's tasks")
    fleet.wait(50)
    governor.pause("api")
    time.sleep(1)
    started = [int(n) for n in fleet.seen() if int(n) >= 0]
    assert len(started) < backlog - 20, "the latecomer waited for the flood"
    assert_within(fleet.times(), 20)
    assert_used(fleet.times(), 20)
    if broker.ordered:  # a late start can swap neighbours
        assert max(abs(n - index) for index, n in enumerate(started)) <= 4, started

    await_waiting(fleet, backlog - len(started))
    assert governor.purge("api") == backlog - len(started)
    assert all(isinstance(failure(results[n]), Purged) for n in range(backlog) if n not in started)
    governor.resume("api")
    broker.send("call", [(-4, "flood")])
    until(lambda: "-4" in fleet.seen(), what="a task sent after the purge")
    stop_all(fleet)
    assert sorted(map(int, fleet.seen())) == sorted([-4, -3, -2, -1, *started])
    until(lambda: broker.depth() == 0, what="the purged messages to be acknowledged")


@every_cell(("rabbitmq3", "held", "gevent"), ("sqs-fifo", "held", "threads"))
def test_a_kill_and_a_warm_stop_cost_no_more_than_in_plain_celery(fleet, broker, mode, pool):
    count, options = 120, ("--pool", pool, "--concurrency", str(BIG_POOLS[pool]))
    fleet.define(one_task('LeakyBucket("30/s")'), governor_park=mode == "parked")
    broker.send("call", range(count))
    [first] = fleet.start(1, *options)
    fleet.wait(5)
    killed = kill(first)
    broker.restore()
    leaver, _ = fleet.start(2, *options)
    fleet.wait(40)
    leaver.stop()
    await_rest(broker, count, LOST_IN_A_BREAK)
    assert_no_worse_than_celery(fleet, count, [killed], LOST_IN_A_BREAK)
    assert_within(fleet.times(), 30)
