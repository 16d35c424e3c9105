"""The limiter's Redis loses part of its data, or its address, under real workers."""

import time
from collections import defaultdict
from itertools import pairwise

import pytest

from governor import Governor, Outage
from governor.store.connection import Address, Link
from lab.process import until
from tests.proxy import Proxy
from tests.support import SLACK, await_waiting, one_task


def test_a_daily_quota_and_a_pause_survive_a_restart_from_a_snapshot(fleet, new_redis):
    limiter = new_redis()
    fleet.define(one_task('SlidingWindowLog("20/d")'), governor_redis_url=limiter.url)
    fleet.start()
    limiter.client.save()
    fleet.send("call", range(12))
    fleet.wait(12)
    Governor(fleet.app).pause("api")
    fleet.send("call", range(12, 40))
    await_waiting(fleet, 28)
    limiter.kill()
    limiter.launch()
    until(lambda: "Redis lost recent writes" in fleet.log())
    time.sleep(4)  # longer than admissions wait for the workers to report
    assert len(fleet.seen()) == 12
    Governor(fleet.app).resume("api")
    fleet.wait(20)
    await_waiting(fleet, 20)
    assert len(fleet.seen()) == 20


@pytest.mark.chaos
@pytest.mark.parametrize("eviction", ["allkeys-lru", "allkeys-random", "volatile-lru"])
def test_a_cache_under_pressure_neither_strands_a_task_nor_starts_one_early(fleet, new_redis, eviction):
    limiter = new_redis("--maxmemory", "8mb", "--maxmemory-policy", eviction)
    fleet.define(one_task('LeakyBucket("1/3s", key="tenant")'), governor_redis_url=limiter.url)
    fleet.start()
    fleet.send("call", [(n, n % 10) for n in range(30)])
    for index in range(400):
        limiter.client.set(f"cache:{index}", "x" * 100_000, ex=3600)
        time.sleep(0.02)
    fleet.wait(30, seconds=60)
    start_times = defaultdict(list)
    for start in fleet.records():
        start_times[int(start.n) % 10].append(start.at)
    assert limiter.client.info()["evicted_keys"] > 0 and "maxmemory-policy" in fleet.log()
    assert sorted(map(int, fleet.seen())) == list(range(30))
    assert min(later - earlier for times in start_times.values() for earlier, later in pairwise(times)) > 3 - SLACK


def test_a_cluster_whose_nodes_have_all_moved_is_found_through_its_endpoint(new_redis, stack):
    old, new = nodes = [new_redis("--cluster-enabled", "yes") for _ in range(2)]
    for node in nodes:
        node.client.execute_command("CLUSTER", "ADDSLOTS", *range(16_384))
    until(lambda: all(b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO") for node in nodes))
    endpoint = stack.enter_context(Proxy(old.port, lambda _, forward: forward()))
    link = Link(Address(nodes=(("127.0.0.1", endpoint.port),)))
    assert link.call("INCR", "n") == 1
    old.kill()
    with pytest.raises(Outage):
        link.call("INCR", "n")
    endpoint.target = new.port
    time.sleep(0.6)  # calls fail at once for a while after a slow failure
    assert link.call("INCRBY", "n", 7) == 7
    assert new.client.get("n") == b"7"
