"""One key's entries keep their order when a deploy changes their policy."""

import pytest

from governor import Concurrency, FixedWindow, LeakyBucket, Policy, TokenBucket
from governor.store.records import Ruling
from tests.store.bench import Bench
from tests.support import sample

SHARED = LeakyBucket("20/s", name="shared")
PER_KEY = LeakyBucket("10/s", key="k", name="per-key")
CHANGES = {
    "keyed limit added": (Policy("api", SHARED), Policy("api", SHARED, PER_KEY)),
    "keyed limit removed": (Policy("api", SHARED, PER_KEY), Policy("api", SHARED)),
    "shared limit added": (Policy("api", PER_KEY), Policy("api", PER_KEY, SHARED)),
    "shared limit removed": (Policy("api", PER_KEY, SHARED), Policy("api", PER_KEY)),
    "keyed limit renamed": (Policy("api", PER_KEY), Policy("api", LeakyBucket("10/s", key="k", name="new"))),
    "shared limit renamed": (Policy("api", SHARED), Policy("api", TokenBucket("20/s", name="new"))),
    "slots added": (Policy("api", PER_KEY), Policy("api", PER_KEY, Concurrency(1, key="k"))),
    "second key added": (Policy("api", PER_KEY), Policy("api", PER_KEY, TokenBucket("99/s", key="other"))),
    "fair_by added": (Policy("api", SHARED), Policy("api", SHARED, fair_by="k")),
    "fair_by removed": (Policy("api", SHARED, fair_by="k"), Policy("api", SHARED)),
    "fair_by changed": (Policy("api", SHARED, fair_by="k"), Policy("api", SHARED, fair_by="other")),
    "fair_by changed beside a key": (Policy("api", PER_KEY, fair_by="other"), Policy("api", PER_KEY, fair_by="k")),
}


def enqueue_tasks(bench, numbers, keeper=None):
    for number in numbers:
        for key in "abc":
            bench.park(f"{key}{number}", keeper=keeper, k=key, other=f"{key}-other")


@pytest.mark.parametrize("keeper", sample(None, chaos=["worker"]))
@pytest.mark.parametrize("change", CHANGES)
def test_each_key_keeps_its_order(shared_redis, change, keeper):
    old_policy, new_policy = CHANGES[change]
    bench = Bench(shared_redis, *old_policy.limits.values(), fair_by=old_policy.fair_by)
    enqueue_tasks(bench, range(6), keeper)
    started = bench.work(0.15)
    bench.deploy(new_policy)
    enqueue_tasks(bench, range(6, 12), keeper)
    started += bench.work(2.5)
    for key in "abc":
        assert [name for name in started if name[0] == key] == [f"{key}{number}" for number in range(12)]
    assert [key for key in bench.stored() if key.startswith("layout")] == []


def test_a_spent_key_of_the_old_definition_blocks_only_itself(shared_redis):
    quota = FixedWindow("1/d", key="k", name="old")
    bench = Bench(shared_redis, quota)
    bench.park("a0", k="a")
    bench.park("a1", k="a")
    assert bench.work(0.5) == ["a0"]
    bench.deploy(Policy("api", FixedWindow("5/d", key="k", name="new")))
    assert bench.ask("lease", k="a").outcome is Ruling.QUEUE
    assert bench.ask("lease", k="b").outcome is Ruling.OK
    bench.park("a2", k="a")
    bench.park("b0", k="b")
    assert bench.work(2) == ["b0"]
    for seconds in (6, 12, 14):  # the old definition expires
        bench.at(seconds).declarer.declare(bench.policies, settled=True)
    assert [turn.message for turn in bench.sync().turns] == [b"a1", b"a2"]


def test_an_entry_with_an_unknown_key_blocks_later_ones_for_a_limited_time(shared_redis):
    bench = Bench(shared_redis, SHARED, FixedWindow("1/d", key="k"))
    assert bench.admitted(1, k="a") == 1
    bench.park("spent", k="a")
    bench.deploy(Policy("api", SHARED))
    bench.park("later")
    assert bench.work(19) == []
    assert bench.work(2) == ["later"]


def test_a_paused_key_of_the_old_definition_blocks_no_other(shared_redis):
    bench = Bench(shared_redis, SHARED, fair_by="k")
    bench.overrides.pause(key="a")
    bench.park("paused", k="a")
    for number in range(5):
        bench.park(f"b{number}", k="b")
    bench.deploy(Policy("api", SHARED, fair_by="other"))
    for number in range(5, 10):
        bench.park(f"b{number}", other="x")
    assert bench.work(1) == [f"b{number}" for number in range(10)]
