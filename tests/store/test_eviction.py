"""A server that may evict any key. Each test deletes the keys that eviction would."""

from itertools import pairwise

import pytest

from governor import Concurrency, FixedWindow, LeakyBucket, SlidingWindowCounter, SlidingWindowLog, TokenBucket
from governor.admit.places import arrival
from governor.store.records import Renewal, Ruling
from lab.servers import Redis
from tests.store.bench import Bench, S

QUEUE_KEYS = "tickets held: holders lane: lanes pen: ready: asleep: due groups rivals: out offer: heads: audit"
OTHER_KEYS = "waiting: policy: state: expiry clock"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("cache"), "--maxmemory-policy", "allkeys-lru") as server:
        yield server


@pytest.fixture(scope="module")
def opaque_server(tmp_path_factory):
    config = 'save ""\nrename-command INFO ""\nrename-command CONFIG ""\n'
    with Redis(tmp_path_factory.mktemp("opaque"), config=config) as server:
        yield server


def evict(bench, *prefixes):
    keys = [bench.store.prefix + key for key in bench.stored() if key.startswith(prefixes)]
    return bench.redis.delete(*keys) if keys else 0


@pytest.mark.parametrize("algorithm", [FixedWindow, LeakyBucket, SlidingWindowCounter, SlidingWindowLog, TokenBucket])
def test_an_evicted_state_counts_as_spent_and_a_new_key_does_not(cache, caplog, algorithm):
    bench = Bench(cache, algorithm("1/m", key="tenant"))
    assert bench.at(1).admitted(3, tenant="a") == 1
    assert evict(bench, "state:") == 1
    assert [bench.at(59).admitted(3, tenant=tenant) for tenant in "ab"] == [0, 1]
    bench.declarer.declare(bench.policies)
    assert "has evicted some of the limiter's keys" in caplog.text
    assert bench.at(122).admitted(3, tenant="a") == 1


def test_without_the_index_every_missing_state_counts_as_spent(cache):
    bench = Bench(cache, LeakyBucket("1/10s", key="tenant"))
    assert bench.admitted(3, tenant="a") == 1
    evict(bench, "state:", "expiry")
    assert [bench.at(1).admitted(3, tenant=tenant) for tenant in "ab"] == [0, 0]
    assert [bench.at(11.1).admitted(3, tenant=tenant) for tenant in "ab"] == [1, 1]


def test_a_reset_is_no_eviction(cache):
    bench = Bench(cache, FixedWindow("3/m"))
    assert bench.admitted(9) == 3
    cursor = None
    while cursor != b"0":
        cursor = bench.store.run("reset", "api", cursor or 0)
    assert bench.admitted(9) == 3


@pytest.mark.parametrize("evicted", ["holds:", "policy:"])
def test_a_pause_survives_eviction(cache, evicted):
    bench = Bench(cache, FixedWindow("3/s"))
    bench.overrides.pause()
    assert evict(bench, evicted) == 1
    for second in (1, 10, 20):
        bench.at(second).declarer.declare(bench.policies)
        assert bench.admitted(3) == 0


def test_an_evicted_lease_is_not_given_away(cache):
    bench = Bench(cache, Concurrency(1))
    bench.sync()
    assert bench.admitted(1, lease="running") == 1
    assert evict(bench, "slots:") == 1
    assert bench.at(1).admitted(2, lease="second") == 0
    assert bench.sync().stranger
    bench.sync(restore=True, renewals=[Renewal(lease="running", demand=bench.demand().text)])
    assert bench.at(5).admitted(1, lease="second") == 0


@pytest.mark.parametrize("evicted", [*QUEUE_KEYS.split(), *OTHER_KEYS.split()])
def test_every_unacknowledged_task_starts_on_time_after_any_key_is_evicted(opaque_server, evicted):
    bench, starts = Bench(opaque_server, LeakyBucket("1/s", key="tenant")), {"a": [], "b": []}
    waiting = {}
    for index, tenant in enumerate("ababab"):
        ticket, demand = f"{tenant}{index}".ljust(16, "_"), bench.demand(tenant=tenant)
        waiting[ticket] = arrival(demand, ticket=ticket, owner=ticket, queue="q", dest="worker", since=bench.now)
    enqueued, turns, evicted_count = set(), [], 0
    for step in range(120):
        bench.at(step / 10)
        if step % 20 == 0:
            bench.declarer.declare(bench.policies)
        arrivals = [entry for ticket, entry in waiting.items() if ticket not in enqueued]
        unacked_count = len(enqueued) - len(turns)
        reply = bench.sync(kept=unacked_count, arrivals=arrivals, messages=[b""] * len(arrivals), plan=step > 0)
        turns += reply.turns
        enqueued = {turn.ticket for turn in turns} if reply.lacking else set(waiting)
        if not evicted_count and (step > 0 or evicted == "ready:"):  # scheduling empties that set
            evicted_count = evict(bench, evicted)
        for turn in [turn for turn in turns if turn.at * S <= bench.now]:
            turns.remove(turn)
            enqueued.discard(turn.ticket)
            if bench.enter(turn).outcome is Ruling.OK:
                starts[waiting.pop(turn.ticket)["id"][0]].append(bench.now)
        if not waiting:
            break
    assert evicted_count and not waiting
    assert min(later - earlier for times in starts.values() for earlier, later in pairwise(times)) >= S


def test_damage_that_shows_after_the_last_eviction_is_repaired(new_redis):
    """Subqueues that lost their records stay listed in their old set, and later queue up behind each other there."""
    redis = new_redis("--maxmemory-policy", "allkeys-random")
    bench = Bench(redis, LeakyBucket("1/3s", key="tenant"))
    redis.client.set("cache", "entry", ex=3600)
    redis.client.config_set("maxmemory-policy", "volatile-lru")
    redis.client.config_set("maxmemory", 1)
    redis.client.config_set("maxmemory", 0)
    assert redis.client.info()["evicted_keys"] == 1
    assert bench.admitted(1, tenant="a") == 1
    for queue in "qr":
        bench.park(queue, queue=queue, tenant="a", extra={"group": "shared"})
    assert bench.work(1, ["q", "r"]) == []
    assert evict(bench, "lanes", "asleep:", "audit") == 3
    assert sorted(bench.work(9, ["q", "r"])) == ["q", "r"]
