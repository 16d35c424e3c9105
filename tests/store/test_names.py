"""Tenant 7 and endpoint 7 are different keys."""

from itertools import product

import pytest

from governor import ConfigurationError, LeakyBucket, Policy, RetryAfter, TokenBucket
from governor.operate import status
from governor.store.names import Typed
from governor.store.overrides import Overrides
from tests.store.bench import Bench

CALLS = [dict(zip(("tenant", "endpoint", "user"), values, strict=True)) for values in product((7, 8), repeat=3)]
every_name = pytest.mark.parametrize("name", CALLS[0])


@pytest.fixture
def bench(shared_redis):
    limits = TokenBucket("99/s", key="tenant"), TokenBucket("99/s", key="endpoint", name="per endpoint")
    return Bench(shared_redis, *limits, fair_by="user", max_waiting=1)


def waiting(bench):
    return [call for call in CALLS if bench.ask(**call).outcome != "ok"]


def vouch_as_the_first_release(bench):
    bench.now += 1000
    bench.redis.zadd(bench.store.prefix + "vouched", {"api": bench.now})
    bench.redis.hset(bench.store.prefix + "policy:api", "vouched", bench.now)


@every_name
def test_pause_and_resume(bench, name):
    bench.overrides.pause({name: 7})
    assert waiting(bench) == [call for call in CALLS if call[name] == 7]
    assert status.read(bench.store, "api")["holds"][0]["key"] == f"{name}=7"
    for other in CALLS[0].keys() - {name}:
        bench.overrides.resume({other: 7})
    assert len(waiting(bench)) == 4
    bench.overrides.resume(Typed(f"{name}=7"))
    assert waiting(bench) == []


@every_name
def test_purge_and_max_waiting(bench, name):
    assert [bench.park(str(n), **call) for n, call in enumerate(CALLS)] == ["in_line"] * len(CALLS)
    batches = bench.store.recall("api", bench.overrides.stored_key({name: 7}), ["q"], "purged api")
    purged = sorted(int(turn.message) for _, turns in batches for turn in turns)
    assert purged == [n for n, call in enumerate(CALLS) if call[name] == 7]


def test_a_task_from_before_fair_by_is_not_purged_by_its_name(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("1/s", key="endpoint"))
    bench.park("old", endpoint=7)
    bench.deploy(Policy("api", LeakyBucket("1/s", key="endpoint"), fair_by="tenant"))
    batches = bench.store.recall("api", bench.overrides.stored_key({"tenant": 7}), ["q"], "purged api")
    assert [turn for _, turns in batches for turn in turns] == []


@pytest.mark.parametrize(
    ("limit", "held"),
    [
        (None, lambda call: call["tenant"] == 7 or call["endpoint"] == 8),
        ("typo", lambda call: call["tenant"] == 7 or call["endpoint"] == 8),
        ("rate-per-tenant", lambda call: call["tenant"] == 7),
        ("per endpoint", lambda call: call["endpoint"] == 8),
    ],
)
def test_a_refusal_holds_its_own_keys(bench, caplog, limit, held):
    bench.ask(tenant=7, endpoint=8, user=7)
    bench.grant.hold(RetryAfter(5, limit=limit))
    assert waiting(bench) == list(filter(held, CALLS))
    assert ("unknown limit 'typo'" in caplog.text) == (limit == "typo")


def test_set_and_unset(bench):
    assert bench.overrides.set("2/h", key={"endpoint": 7}) == "per endpoint"
    assert bench.overrides.set("3/h", "rate-per-tenant", 7) == "rate-per-tenant"
    bench.overrides.unset(key={"tenant": 7})
    assert status.read(bench.store, "api")["overrides"] == [
        {"limit": "per endpoint", "key": "endpoint=7", "rate": "2/h"}
    ]
    assert (bench.admitted(9, tenant=7, endpoint=8, user=1), bench.admitted(9, tenant=8, endpoint=7, user=1)) == (9, 2)


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda o: o.pause(7), "endpoint=VALUE or tenant=VALUE or user=VALUE"),
        (lambda o: o.resume(Typed("7")), "say which key"),
        (lambda o: o.stored_key(7), "say which key"),
        (lambda o: o.unset(key=7), "endpoint=VALUE or tenant=VALUE;"),
        (lambda o: o.pause(Typed("tenat=7")), "did you mean 'tenant'"),
        (lambda o: o.pause("tenant=7"), "{'tenant': VALUE}"),
        (lambda o: o.pause({"tenant": 7, "user": 1}), "give one key"),
        (lambda o: o.set("1/s", key={"user": 7}), "no limit is keyed by 'user'"),
        (lambda o: o.set("1/s", "per endpoint", {"tenant": 7}), "is not keyed by 'tenant'"),
    ],
)
def test_an_unclear_key_is_refused(bench, act, words):
    with pytest.raises(ConfigurationError, match=words):
        act(bench.overrides)


@pytest.mark.parametrize("value", ["YQ==", "https://a.example/?b=c", ""])
def test_with_one_name_a_value_is_enough(shared_redis, value):
    bench = Bench(shared_redis, TokenBucket("9/s", key="k"), fair_by="k")
    bench.overrides.pause(Typed(value))
    assert bench.ask(k=value).outcome == "wait"
    bench.overrides.resume(Typed(f"k={value}"))
    assert bench.ask(k=value).outcome == "ok"


def test_how_keys_are_named_and_masked(shared_redis):
    def site(arguments):
        return "a"

    limits = [LeakyBucket(1, key=key) for key in ("order.shop", site, "api_key")]
    bench = Bench(shared_redis, *limits, LeakyBucket(1, key=lambda a: "b", name="tokens"), fair_by=lambda a: "c")
    [label] = bench.demand(order={"shop": 1}, api_key="hunter2").labels
    assert label.startswith("order.shop=1, site=a, api_key=***") and label.endswith(", tokens=b, fair_by=c")
    Overrides(bench.store, "api").pause({"api_key": "hunter2"})
    assert "hunter2" not in str(status.read(bench.store, "api"))


def test_while_the_first_release_runs_holds_are_bare_and_named_pauses_refused(bench):
    vouch_as_the_first_release(bench)
    bench.at(1).declarer.declare(bench.policies)
    with pytest.raises(ConfigurationError, match="upgrade it first"):
        bench.overrides.pause({"tenant": 7})
    bench.ask(tenant=7, endpoint=7, user=7)
    bench.grant.hold(RetryAfter(5))
    assert waiting(bench) == [call for call in CALLS if 7 in call.values()]
    bench.at(9).declarer.declare(bench.policies)
    bench.overrides.pause({"tenant": 7})
    assert len(waiting(bench)) == 4
