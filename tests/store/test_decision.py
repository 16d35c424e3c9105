import itertools

import pytest

from governor import (
    Concurrency,
    FixedWindow,
    LeakyBucket,
    Policy,
    RetryAfter,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from governor.store.records import Finish, Renewal
from lab.fleet import peak
from tests.store.bench import Bench, S

RATE_LIMITS = [LeakyBucket, TokenBucket, FixedWindow, SlidingWindowLog, SlidingWindowCounter]


def test_limits_of_several_policies_are_charged_all_or_none(shared_redis):
    bench = Bench(shared_redis, FixedWindow("5/h"))
    wide, narrow = bench.policies[0], Policy("narrow", FixedWindow("9/h"), FixedWindow("2/h", key="k"))
    bench.deploy(wide, narrow)
    assert bench.admitted(10, k="a") == 2
    assert bench.admitted(10, policies=[wide]) == 3
    assert bench.admitted(10, k="b") == 0
    assert bench.admitted(10, policies=[narrow], k="b") == 2


def test_odd_keys_are_distinct(shared_redis):
    bench = Bench(shared_redis, FixedWindow("1/h", key="k"))
    keys = [0, "", None, "None", "{a}", "}{", "안녕", "x" * 5000, "x" * 5001, "\ud800", ("a", "b"), "a:b"]
    assert [bench.admitted(2, k=key) for key in keys] == [1] * len(keys)
    assert bench.admitted(1, k="0") == 0


@pytest.mark.parametrize("limit", RATE_LIMITS)
def test_a_huge_cost_is_one_small_record_that_expires(shared_redis, limit):
    bench = Bench(shared_redis, limit("1e12/s", cost="n", key="k"))
    assert bench.ask(n=10**11, k=1).outcome == "ok"
    [key] = [bench.store.prefix + key for key in bench.stored() if key.startswith("state:")]
    assert bench.redis.strlen(key) < 300
    assert 5000 < bench.redis.pttl(key) <= 7000


def test_keys_carry_the_format_and_one_hash_tag(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("1/s", key="k"), namespace="a{b}")
    bench.ask(k="{c}")
    assert bench.store.prefix == "{a%7Bb%7D}:1:"
    assert any(key.startswith("state:api:rate-per-k:") for key in bench.stored())


def test_a_cost_above_the_capacity_can_never_fit(shared_redis):
    assert Bench(shared_redis, TokenBucket("100/s", burst=5, cost="n")).ask(n=6).outcome == "never"


def test_a_repeated_call_is_charged_once(shared_redis):
    bench = Bench(shared_redis, FixedWindow("2/h"))
    answers = {bench.store.run("ask", bench.demand().text, "lane", "receipt", "", "") for _ in range(5)}
    assert len(answers) == 1
    assert bench.admitted(5) == 1


def test_shadow_counts_and_delays_nothing(shared_redis):
    bench = Bench(shared_redis, FixedWindow("2/h"), shadow=True)
    assert bench.admitted(5) == 5
    assert bench.redis.hmget(bench.store.prefix + "policy:api", "admitted", "shadowed") == [b"5", b"3"]


def test_slots_are_leases(shared_redis):
    bench = Bench(shared_redis, Concurrency(2))
    text = bench.demand().text
    assert [bench.ask(holder).outcome for holder in "abc"] == ["ok", "ok", "wait"]
    bench.sync(finishes=[Finish(lease="a", demand=text)])
    assert bench.ask("c").outcome == "ok"
    bench.at(10).sync(renewals=[Renewal(lease="b", demand=text)])
    assert [bench.at(20).ask(holder).outcome for holder in "de"] == ["ok", "wait"]


def test_a_shorter_hold_never_cuts_a_longer_one(shared_redis):
    bench = Bench(shared_redis, TokenBucket("100/s"))
    bench.ask()
    for seconds in (30, 2):
        bench.grant.hold(RetryAfter(seconds))
    assert bench.ask().wait == 30 * S


@pytest.mark.parametrize(("everyone", "other"), [(False, "ok"), (True, "wait")])
def test_a_hold_is_for_the_key_unless_everyone(shared_redis, everyone, other):
    bench = Bench(shared_redis, TokenBucket("100/s"), TokenBucket("10/s", key="k"))
    bench.ask(k="a")
    bench.grant.hold(RetryAfter(5, everyone=everyone))
    assert (bench.ask(k="a").outcome, bench.ask(k="b").outcome) == ("wait", other)


@pytest.mark.parametrize("limit", RATE_LIMITS)
def test_setting_and_unsetting_a_rate_grants_no_burst(shared_redis, limit):
    bench = Bench(shared_redis, limit("10/m"))
    bench.admitted(20)
    for rate in ("10/m", "5/m", "10/2m", "1/s"):
        bench.overrides.set(rate)
        assert bench.admitted(20) == 0
        bench.overrides.unset()
        assert bench.admitted(20) == 0


def test_a_raised_token_rate_counts_only_from_the_change(shared_redis):
    bench = Bench(shared_redis, TokenBucket("1/h"))
    bench.ask()
    bench.at(600).overrides.set("100/s")
    assert bench.admitted(50) == 0
    assert bench.at(600.1).admitted(50) == 10


def test_an_override_for_one_key(shared_redis):
    bench = Bench(shared_redis, SlidingWindowLog("2/m", key="k"))
    bench.overrides.set("5/m", key="42")
    assert (bench.admitted(9, k=42), bench.admitted(9, k=43)) == (5, 2)


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations([LeakyBucket, SlidingWindowLog], 2)))
def test_old_and_new_workers_share_one_budget(shared_redis, old, new):
    bench, starts = Bench(shared_redis, old("10/s")), []
    definitions, declarers = [bench.policies], [bench.declarer]
    for step in range(600):
        bench.at(step / 100)
        if step == 250:
            bench.deploy(Policy("api", new("8/s")))
            definitions, declarers = [*definitions, bench.policies], [*declarers, bench.declarer]
        for policies, declarer in zip(definitions, declarers, strict=True):
            if step % 100 == 0:
                declarer.declare(policies)
            starts += [bench.now] * bench.admitted(1, policies=policies)
    assert peak(starts, S) == 10
    assert peak(starts[-16:], S) == 8


@pytest.mark.parametrize("new", RATE_LIMITS)
def test_a_new_algorithm_does_not_restart_a_spent_quota(shared_redis, new):
    bench = Bench(shared_redis, FixedWindow("20/h"))
    assert bench.admitted(30) == 20
    bench.at(5).deploy(Policy("api", new("20/h")))
    assert bench.admitted(5) == 0


def test_a_limit_that_a_deploy_removed_is_dropped_once_its_workers_are_gone(shared_redis):
    bench = Bench(shared_redis, FixedWindow("1/h", name="old"))
    old = bench.policies
    bench.deploy(Policy("api", FixedWindow("9/h")))
    assert bench.admitted(3, policies=old) == 1
    bench.at(9).declarer.declare(bench.policies)
    assert bench.ask(policies=old).outcome == "undeclared"


@pytest.mark.parametrize(("on_outage", "admitted"), [("defer", 0), ("allow", 3)])
def test_a_quota_does_not_silently_restart_when_redis_forgets(redis, caplog, on_outage, admitted):
    bench = Bench(redis, FixedWindow("3/d"), on_outage=on_outage)
    bench.admitted(3)
    redis.client.flushall()
    assert bench.at(5).ask().outcome == "undeclared"
    bench.declarer.declare(bench.policies)
    assert "lost the limiter's state" in caplog.text
    assert bench.admitted(5) == admitted
    bench.overrides.resume()
    assert bench.admitted(5) == 3 - admitted


def test_eviction_of_volatile_keys_cannot_restart_a_quota(new_redis):
    redis = new_redis("--maxmemory", "4mb", "--maxmemory-policy", "volatile-lru")
    bench = Bench(redis, FixedWindow("3/h"))
    bench.admitted(3)
    for n in range(400):
        redis.client.set(n, "x" * 50_000, ex=9999)
    assert redis.client.info()["evicted_keys"] > 0
    assert bench.admitted(1) == 0
    bench.at(7202).declarer.declare(bench.policies)
    assert not any(key.startswith("state:") for key in bench.stored())


def test_a_clock_that_steps_back_neither_stalls_nor_refills(shared_redis):
    bench = Bench(shared_redis, SlidingWindowLog("5/s"))
    assert bench.at(3600).admitted(9) == 5
    assert bench.at(0).admitted(9) == 0
    assert bench.at(1).admitted(9) == 5
