"""Changes of rule, case by case. `test_any_change.py` has the random ones."""

import msgpack
import pytest

from governor import (
    Concurrency,
    ConfigurationError,
    FixedWindow,
    LeakyBucket,
    Outage,
    Policy,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from governor.operate import status
from governor.store.store import encode
from tests.store.ageing import Ageing
from tests.store.bench import Bench, S

SAVING = [TokenBucket, FixedWindow, SlidingWindowLog, SlidingWindowCounter]


def steady(bench, seconds, **arguments):
    total = 0
    for _ in range(seconds):
        total += bench.admitted(9, **arguments)
        bench.now += S
    return total


@pytest.mark.parametrize("key", [None, "k"])
def test_a_longer_period_counts_the_recent_past(redis, key):
    bench = Ageing(redis, SlidingWindowLog("5/s", key=key))
    assert steady(bench, 8, k=1) == 40
    bench.overrides.set("60/30s")
    assert bench.sleep(15).admitted(99, k=1) == 20


def test_an_emptied_bucket_refills_at_the_new_rate(redis):
    bench = Ageing(redis, TokenBucket("50/s", key="k"))
    bench.admitted(50, k=1)
    bench.sleep(2).overrides.set("10/m")
    assert (bench.sleep(20).admitted(50, k=1), bench.admitted(50, k=2)) == (3, 10)


@pytest.mark.parametrize("limit", SAVING)
def test_an_override_neither_erases_a_quota_nor_runs_it_into_debt(redis, limit):
    bench = Ageing(redis, limit("40/d", key="k"))
    bench.admitted(30, k=1)
    bench.overrides.set("9/s")
    assert steady(bench, 40, k=1) > 120
    bench.sleep(60).overrides.unset()
    assert bench.admitted(9, k=1) == 0
    assert bench.sleep(2 * 86_400).admitted(99, k=1) == 40


@pytest.mark.parametrize("limit", SAVING)
def test_use_under_an_override_is_counted_exactly_beneath_it(redis, limit):
    bench = Ageing(redis, limit("100/d", key="k", cost="n"))
    bench.ask(k=1, n=10)
    bench.overrides.set("50/s", key=1)
    bench.sleep(2).ask(k=1, n=40)
    bench.grant.settle(n=5)
    bench.sleep(60).overrides.unset(key=1)
    assert bench.ask(k=1, n=0).remaining == 85


def test_a_refund_from_an_override_cannot_mint_beneath_it(redis):
    bench = Ageing(redis, TokenBucket("10/d", cost="n"))
    bench.overrides.set("99/s")
    bench.ask(n=50)
    bench.grant.settle(n=20)
    bench.overrides.unset()
    assert bench.ask(n=0).remaining == 0


def test_a_new_rule_counts_settled_costs_and_not_estimates(redis):
    bench = Ageing(redis, TokenBucket("100/s", cost="n"))
    for _ in range(5):
        bench.sleep(1).ask(n=90)
        bench.sleep(1).grant.settle(n=10)
    bench.overrides.set("200/d")
    assert bench.ask(n=0).remaining == 150


def test_a_new_daily_quota_counts_today_and_not_yesterday(redis):
    bench = Bench(redis, LeakyBucket("1/s"))
    midnight = -(bench.now // S) % 86_400
    for minutes in range(-600, 600, 2):
        bench.at(midnight + 60 * minutes).ask()
    bench.deploy(Policy("api", FixedWindow("1000/d")))
    assert bench.admitted(1000) == 700
    assert bench.redis.strlen(bench.store.prefix + "state:api:rate:") < 700


@pytest.mark.parametrize("key", [None, "a"])
@pytest.mark.parametrize(("idle", "wait"), [(1.5, 28.5), (20, 29)], ids=["on record", "forgotten"])
def test_a_slower_leaky_bucket_spaces_the_next_start(redis, key, idle, wait):
    bench = Ageing(redis, LeakyBucket("2/s", key="k"))
    bench.ask(k="a")
    bench.sleep(idle).overrides.set("1/30s", key=key)
    assert bench.ask(k="a").wait == pytest.approx(wait * S, abs=1000)


@pytest.mark.parametrize(("limit", "quota"), [(LeakyBucket, 1), *((limit, 5) for limit in SAVING)])
def test_an_idle_key_keeps_its_days_quota(redis, limit, quota):
    bench = Ageing(redis, limit("2/s", key="k"))
    bench.ask(k="a")
    bench.sleep(20).overrides.set(f"{quota}/d")
    assert bench.admitted(9, k="a") == quota


def test_a_sweep_that_was_cut_short_is_taken_up_by_a_beat(redis):
    name = "a:[b]*"  # neither colons nor glob characters may hide a state from it
    bench = Ageing(redis, LeakyBucket(1), namespace="x[y]")
    bench.deploy(Policy(name, FixedWindow("1/s", key="k", name="n")))
    assert sum(bench.admitted(1, k=k) for k in range(50)) == 50
    bench.store.run("adjust", encode([("set", name, "", "n", True, f"1000 {3600 * S}", "")]))
    bench.at(2).declarer.declare(bench.policies)
    bench.store.run("sweep")
    assert not redis.client.exists(bench.store.prefix + "sweep")
    assert min(redis.client.ttl(key) for key in redis.client.scan_iter("*state:*")) > 3000


@pytest.mark.parametrize("limit", [SlidingWindowLog, Concurrency])
def test_an_old_worker_that_keeps_starting_does_not_bring_back_its_rate(redis, limit):
    old, new = (limit(n if limit is Concurrency else f"{n}/s") for n in (9, 3))
    bench = Ageing(redis, new)
    for attempt in range(3):
        bench.deploy(Policy("api", old))
        del bench.workers[1]
        assert sum(bench.ask(f"{attempt} {n}").outcome == "ok" for n in range(9)) == 3
        bench.sleep(20)


@pytest.mark.parametrize(("seconds", "rule"), [(1, b"log 3000"), (9, b"log 9000")], ids=["alive", "rolled back"])
def test_the_rule_that_the_first_release_writes_as_it_starts_gives_way_at_once(redis, seconds, rule):
    bench = Bench(redis, SlidingWindowLog("3/s"))
    key = bench.store.prefix + "policy:api"
    redis.client.hset(key, "limit:rate", SlidingWindowLog("9/s").rule)
    bench.at(seconds).ask()
    assert redis.client.hget(key, "limit:rate").startswith(rule)


def test_each_of_two_definitions_holds_where_it_is_the_stricter(redis):
    bench = Ageing(redis, SlidingWindowLog("5/s"))
    bench.deploy(Policy("api", SlidingWindowLog("12/m")))
    assert [bench.sleep(1).admitted(9) for _ in range(4)] == [5, 5, 2, 0]
    assert status.read(bench.store, "api")["limits"][0]["also"] == ["5/s"]
    with pytest.raises(ConfigurationError, match="give the period"):
        bench.overrides.set(45, own_period=True)


def test_a_higher_rate_comes_in_when_the_last_old_worker_has_gone(redis):
    bench = Ageing(redis, SlidingWindowLog("3/s", cost="n"))
    bench.replace(SlidingWindowLog("9/s", cost="n"))
    assert (bench.sleep(6).admitted(9, n=1), bench.ask(n=9).outcome) == (3, "wait")
    assert bench.sleep(4).ask(n=9).outcome == "ok"


def test_the_first_back_from_an_outage_does_not_drop_the_others_rule(redis, monkeypatch):
    bench = Bench(redis, SlidingWindowLog("3/s"))
    bench.deploy(Policy("api", SlidingWindowLog("9/s")))

    def away(*arguments):
        raise Outage("away")

    with monkeypatch.context() as patch, pytest.raises(Outage):
        patch.setattr(bench.store, "timed", away)
        bench.declarer.declare(bench.policies)
    bench.at(60).declarer.declare(bench.policies)
    assert bench.admitted(9) == 3


def test_a_state_of_the_first_release_is_counted_without_its_marks(redis):
    bench = Bench(redis, SlidingWindowLog("5/s"))
    steady(bench, 8)
    key = bench.store.prefix + "state:api:rate:"
    state = msgpack.unpackb(redis.client.get(key), raw=True)
    del state[b"marks"]
    redis.client.set(key, msgpack.packb(state, use_bin_type=False))
    bench.overrides.set("60/m")
    assert bench.admitted(99) == 20


@pytest.mark.parametrize(("own_period", "rate"), [(True, "1000/d"), (False, "1000/s")])
def test_a_bare_number(shared_redis, own_period, rate):
    bench = Bench(shared_redis, FixedWindow("40/d"), Concurrency(2))
    with pytest.raises(ConfigurationError, match="several limits"):
        bench.overrides.set("1,000", own_period=own_period)
    bench.overrides.set("1,000", "rate", own_period=own_period)
    assert status.read(bench.store, "api")["limits"][0]["override"] == rate
