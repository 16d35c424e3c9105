"""Starts that are promised in advance, and charged later."""

import random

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
from governor.store.records import encode
from governor.store.store import nonce
from lab.fleet import peak
from tests.store.bench import EPOCH, URGENT, Bench, S


def advance(bench, wanted=1000, closed=(), unused=(), **arguments):
    name, demand = nonce(), bench.demand(**arguments)
    rows = [(name, demand.text, demand.lane("qq"), wanted)] if wanted else []
    return name, sum(
        bench.store.run(
            "advance", "busy", encode(closed), encode(rows), encode([(one, demand.text) for one in unused])
        )[1:]
    )


@pytest.mark.parametrize("limit", [TokenBucket, FixedWindow, SlidingWindowLog, SlidingWindowCounter])
def test_others_leave_room_for_an_advance_and_get_what_it_did_not_use(shared_redis, limit):
    bench = Bench(shared_redis, limit("160/d"))
    name, count = advance(bench)
    assert (count, bench.admitted(160)) == (20, 140)
    advance(bench, 0, unused=[name])
    for _ in range(2):
        advance(bench.at(1), 0, [(name, 7)])
    advance(bench.at(2), 0, unused=[name])
    assert bench.admitted(20) == 15
    assert int(bench.redis.hget(bench.store.prefix + "policy:api", "admitted")) == 160
    assert not {"advances", "promised"} & bench.stored()


def test_a_dead_workers_advance_counts_as_used(shared_redis):
    bench = Bench(shared_redis, FixedWindow("160/d", key="k"))
    name, _ = advance(bench, k=1)
    bench.at(7).sync()
    assert "advances" not in bench.stored()
    advance(bench, 0, [(name, 0)], k=1)
    assert (bench.admitted(160, k=1), bench.admitted(160, k=2)) == (140, 160)


@pytest.mark.parametrize(
    ("limits", "options"),
    [
        ([TokenBucket("100/s")], {}),
        ([LeakyBucket("5000/s")], {}),
        ([LeakyBucket("1000000/s", warmup=1)], {}),
        ([TokenBucket("1000/s"), Concurrency(1000)], {}),
        ([TokenBucket("1000/s", cost="n")], {}),
        ([TokenBucket("1000/s")], {"shadow": True}),
        ([TokenBucket("1000/s")], {"reserve": 0.9}),
    ],
)
def test_none_is_given_near_a_limit_or_where_each_start_must_be_seen(shared_redis, limits, options):
    assert advance(Bench(shared_redis, *limits, **options), n=1)[1] == 0


def test_none_is_given_in_a_pause_or_past_a_waiting_task(shared_redis):
    bench = Bench(shared_redis, TokenBucket("1000/s"))
    assert advance(bench)[1] == 125
    bench.overrides.pause(None, 1)
    assert advance(bench)[1] == 0
    bench.park("t")
    assert advance(bench.at(2))[1] == 0
    assert bench.work(0.2) == ["t"]
    assert advance(bench)[1] > 0


def test_it_is_within_every_policy_and_spares_the_reserve(shared_redis):
    bench = Bench(shared_redis, FixedWindow("1000/d"))
    bench.deploy(*bench.policies, Policy("other", FixedWindow("400/d"), reserve=0.5))
    assert advance(bench)[1] == 24
    assert (bench.admitted(400), bench.admitted(400, level=URGENT + "1")) == (176, 200)


@pytest.mark.parametrize(
    ("limit", "window", "most"),
    [(SlidingWindowLog("200/s"), 1, 200), (TokenBucket("200/s"), 0.5, 300), (LeakyBucket("20000/s"), 0.001, 220)],
)
def test_the_limit_holds_whenever_promised_starts_come(shared_redis, limit, window, most):
    """Starts are put off to the last moment of each advance, and others then take all that they can."""
    bench, dice, starts = Bench(shared_redis, limit), random.Random(1), []
    for _ in range(6):
        bench.now += dice.choice([S // 3, S, 2 * S])
        advances = [advance(bench) for _ in range(4)]
        bench.now += S // 5
        starts += [(bench.now - EPOCH) / S] * (bench.admitted(210) + sum(count for _, count in advances))
        advance(bench, 0, advances)
        starts += [(bench.now - EPOCH) / S] * bench.admitted(20)
    assert 0.6 * most < peak(starts, window - 1e-6) <= most


@pytest.mark.parametrize("change", ["set", "pause", "hold"])
def test_a_change_rings_those_who_have_one(shared_redis, change):
    bench = Bench(shared_redis, TokenBucket("1000/s"))
    advance(bench)
    assert "bell:busy" not in bench.stored()
    if change == "hold":
        bench.ask()
        bench.grant.hold(RetryAfter(1))
    else:
        bench.overrides.set("5/s", None) if change == "set" else bench.overrides.pause(None, 1)
    assert "bell:busy" in bench.stored()
