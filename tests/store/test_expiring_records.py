"""Records that prevent a duplicate: they outlast the client's retry, and `volatile-*` eviction."""

import pytest

from governor import FixedWindow, LeakyBucket
from governor.store.address import Address
from governor.store.records import Ask, Finish, Outcome, Report
from governor.store.store import Store
from tests.store.bench import Bench, S


@pytest.mark.parametrize(
    ("options", "expected_ttl_seconds"),
    [({}, 5), ({"socket_timeout": 10}, 50), ({"socket_timeout": 2, "socket_connect_timeout": 30}, 66)],
)
def test_idempotency_records_outlast_the_socket_timeouts(shared_redis, options, expected_ttl_seconds):
    bench = Bench(shared_redis, FixedWindow("10/h"), namespace=f"ttl{expected_ttl_seconds}")
    address = Address(nodes=(("127.0.0.1", shared_redis.port),), options=options)
    store, demand = Store(address, f"ttl{expected_ttl_seconds}", clock=lambda: bench.now), bench.demand().text
    store.settle(demand, store.gate(Ask(demand, "call")).time)
    records = [store.prefix + key for key in bench.stored() if key.startswith("receipt:")]
    assert [bench.redis.pttl(key) / 1000 for key in records] == [pytest.approx(expected_ttl_seconds, abs=2)] * 2


def test_records_survive_volatile_eviction_and_then_expire(new_redis):
    redis = new_redis("--maxmemory", "50mb", "--maxmemory-policy", "volatile-lru")
    bench = Bench(redis, LeakyBucket("100/s"))
    bench.park("parked")
    bench.park("unacked", keeper="worker", extra={"owner": "job"})
    left = Finish(ticket="unacked".ljust(16, "_"), owner="job", outcome=Outcome.LEFT)
    [turn] = bench.sync(finishes=[left]).turns
    answer = bench.at(1).enter(turn)
    bench.store.settle(turn.demand, answer.time)
    bench.finish([turn], Outcome.LOST)

    def get_record_kinds():
        kinds = [key.partition(":")[0] for key in bench.stored()]
        return sorted(kind for kind in kinds if kind in ("seen", "place", "lapsed", "receipt"))

    assert get_record_kinds() == ["lapsed", "place", "receipt", "receipt", "seen"]
    redis.client.set("cache", "entry", ex=3600)
    redis.client.config_set("maxmemory", 1)
    redis.client.ping()
    redis.client.config_set("maxmemory", "50mb")
    assert redis.client.info()["evicted_keys"] > 0
    assert get_record_kinds() == ["lapsed", "place", "receipt", "receipt", "seen"]
    bench.now += 2 * 86_400 * S
    bench.declarer.declare(bench.policies)
    assert get_record_kinds() == []


def test_a_confirmed_record_leaves_the_expiry_index(new_redis):
    bench = Bench(new_redis("--maxmemory-policy", "volatile-lru"), LeakyBucket("100/s"))
    bench.park("parked")
    ticket, index = "parked".ljust(16, "_"), bench.store.prefix + "expiry"
    assert bench.redis.zscore(index, f"{bench.store.prefix}seen:{ticket}")
    bench.store.sync(Report("worker", 1, confirm=[ticket], plan=False))
    assert not bench.redis.zscore(index, f"{bench.store.prefix}seen:{ticket}")
