"""The exact order in which the scheduler starts one backlog, when several workers share it."""

import pytest

from governor import LeakyBucket, TokenBucket
from governor.store.records import Outcome, Ruling
from tests.store.bench import Bench

WORKERS = ("first", "second")


def run_workers(bench, seconds, free):
    """Each of `WORKERS` reports `free` pool slots. Returns the task numbers in the order of their admission."""
    started, pending = [], []
    for step in range(round(seconds / 0.05)):
        now = bench.at(1 + step * 0.05).now / 1e6
        for turn in [turn for turn in pending if turn.at <= now + 0.001]:
            response = bench.enter(turn, ahead=50_000)
            assert response.outcome is Ruling.OK
            started.append(int(bench.names[turn.ticket]))
            bench.finish([turn], Outcome.ENDED)
            pending.remove(turn)
        for worker in WORKERS:
            pending += bench.sync(holder=worker, free=free).turns
        pending.sort(key=lambda turn: turn.at)
    return started


@pytest.mark.parametrize("free", [2, 8])
@pytest.mark.parametrize(
    "keepers", [(None,), WORKERS, ("first",) * 7 + ("second",) * 5], ids=["parked", "kept", "runs"]
)
def test_two_workers_start_a_backlog_in_exact_order(shared_redis, keepers, free):
    bench = Bench(shared_redis, LeakyBucket("10/s"))
    for worker in WORKERS:
        bench.sync(holder=worker, free=free)
    for number in range(24):
        bench.park(str(number), keeper=keepers[number % len(keepers)])
    assert run_workers(bench, 2.8, free) == list(range(24))


def test_a_burst_starts_in_exact_order_by_priority(shared_redis):
    bench = Bench(shared_redis, TokenBucket("1000/s"))
    for number in (*range(40, 80), *range(40)):
        bench.park(str(number), rank=6 * (number >= 40), level="!6!" * (number >= 40))
    assert bench.work(0.5, free=16) + bench.work(1) == [str(number) for number in range(80)]


def test_a_returned_start_is_scheduled_before_the_rest_of_the_backlog(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("20/s"))
    for number in range(12):
        bench.park(str(number))
    bench.finish(reversed(bench.sync().turns), Outcome.RETURNED)
    assert bench.work(1) == [str(number) for number in range(12)]
