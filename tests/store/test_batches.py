"""Several tasks at the gate in one call."""

import pytest

from governor import FixedWindow, SlidingWindowLog
from governor.store.records import Unused
from governor.store.store import nonce
from tests.store.bench import Bench


def asks(bench, *keys):
    return [(nonce(), (demand := bench.demand(k=key)).text, demand.lane("qq")) for key in keys]


def test_it_stops_at_the_first_that_must_wait(shared_redis):
    bench = Bench(shared_redis, SlidingWindowLog("2/m", key="k"))
    assert bench.store.batch([], asks(bench, 1, 2, 1, 1, 3)) == (bench.now, 3)
    assert [bench.admitted(2, k=key) for key in (1, 2, 3)] == [0, 1, 2]


def test_it_passes_nobody_who_waits(shared_redis):
    bench = Bench(shared_redis, SlidingWindowLog("2/m", key="k"))
    bench.park("first", k=2)
    assert bench.store.batch([], asks(bench, 1, 2))[1] == 1


def test_a_charge_is_handed_back_once_even_after_its_receipt_has_gone(shared_redis):
    bench = Bench(shared_redis, FixedWindow("3/m", key="k"))
    batch = asks(bench, 1, 1, 1)
    made, _ = bench.store.batch([], batch)
    call, demand, _ = batch[2]
    assert bench.redis.delete(f"{bench.store.prefix}receipt:{call}")
    for _ in range(2):
        bench.at(10).store.batch([Unused(demand, call, made)], [])
    assert bench.admitted(3, k=1) == 1


def test_a_call_that_arrives_after_it_was_given_up_charges_nothing(shared_redis):
    bench = Bench(shared_redis, FixedWindow("3/m", key="k"))
    batch = asks(bench, 1, 1)
    bench.store.batch([Unused(demand, call) for call, demand, _ in batch], [])
    assert (bench.store.batch([], batch)[1], bench.admitted(4, k=1)) == (0, 3)


@pytest.mark.parametrize("earlier", [0, 126, 127, 128])
def test_each_gets_its_whole_refund_where_a_long_log_merges_entries(shared_redis, earlier):
    bench = Bench(shared_redis, SlidingWindowLog("1000/d", cost="k"))
    assert bench.admitted(earlier, k=1) == earlier
    batch = asks(bench.at(1), 100, 10, 50, 20)
    made, _ = bench.store.batch([], batch)
    bench.at(2).ask(k=1)
    bench.store.batch([Unused(demand, call, made) for call, demand, _ in reversed(batch)], [])
    assert bench.ask(k=1).remaining == 1000 - earlier - 2
