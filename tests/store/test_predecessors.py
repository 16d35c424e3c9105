"""Admission checks of one key that race in a worker's pool."""

import pytest

from governor import Concurrency, FixedWindow, LeakyBucket, TokenBucket
from governor.store.records import Ask, Ruling
from tests.store.bench import Bench


def check_admission(bench, lease, cost=1, after=()):
    """`after` has the lease and the cost of each predecessor."""
    predecessors = tuple((other, bench.demand(k="a", cost=other_cost).text) for other, other_cost in after)
    demand = bench.demand(k="a", cost=cost)
    return bench.store.gate(Ask(demand.text, lease, lease, demand.lane("qq"), predecessors=predecessors))


@pytest.mark.parametrize(
    "limit",
    [Concurrency(1, key="k"), LeakyBucket("5/s", key="k"), TokenBucket("5/s", burst=1), FixedWindow("1/m", key="k")],
    ids=lambda limit: type(limit).__name__,
)
def test_the_last_capacity_goes_to_the_earlier_task(shared_redis, limit):
    bench = Bench(shared_redis, limit)
    response = check_admission(bench, "second", after=[("first", 1)])
    assert (response.outcome, response.limit) == (Ruling.WAIT, "@order")
    assert check_admission(bench, "first").outcome is Ruling.OK


def test_a_task_is_admitted_once_its_predecessor_is(shared_redis):
    bench = Bench(shared_redis, FixedWindow("2/m", key="k"))
    assert check_admission(bench, "second", after=[("first", 1)]).outcome is Ruling.WAIT
    assert check_admission(bench, "first").outcome is Ruling.OK
    assert check_admission(bench, "second", after=[("first", 1)]).outcome is Ruling.OK


@pytest.mark.parametrize(("predecessor_cost", "expected"), [(10, Ruling.OK), (995, Ruling.WAIT)])
def test_a_task_waits_only_if_its_predecessor_could_lack_capacity(shared_redis, predecessor_cost, expected):
    bench = Bench(shared_redis, FixedWindow("1000/m", key="k", cost="cost"))
    assert check_admission(bench, "second", 10, after=[("first", predecessor_cost)]).outcome is expected


def test_a_task_follows_a_deferred_predecessor_into_the_wait_queue(shared_redis):
    bench = Bench(shared_redis, FixedWindow("1000/m", key="k"))
    bench.overrides.pause()
    assert check_admission(bench, "first").outcome is Ruling.WAIT
    bench.overrides.resume()
    assert check_admission(bench, "second", after=[("first", 1)]).outcome is Ruling.QUEUE
    assert check_admission(bench, "unrelated").outcome is Ruling.OK
