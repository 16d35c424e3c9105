"""`find` and `list` on the passed clock. An estimate is judged by when the task then starts."""

import pytest

from governor import (
    Concurrency,
    FixedWindow,
    LeakyBucket,
    Policy,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from governor.admit.places import arrival
from governor.model.keys import digest
from governor.operate import find as finding
from governor.operate import roster, status
from governor.operate.find import find
from governor.store.records import Report
from governor.store.store import nonce
from tests.store.bench import URGENT, Bench, S


def send(bench, calls, keeper=None):
    """Each call is a task's id and its arguments, with perhaps a `level` and `policies`."""
    rows = []
    for name, arguments in calls:
        bench.now += 100
        ticket, fields = digest(name) + nonce()[-8:], dict(arguments)
        level, demand = fields.pop("level", ""), bench.demand(fields.pop("policies", None), **fields)
        where = {"ticket": ticket, "owner": nonce(), "queue": "q", "dest": keeper or "q", "since": bench.now}
        bench.names[ticket] = name
        rows.append((arrival(demand, **where, level=level), b"" if keeper else message(name)))
    for first in range(0, len(rows), 100):
        arrivals, messages = zip(*rows[first : first + 100], strict=True)
        bench.store.sync(Report("intake", next(bench._calls), arrivals=arrivals, messages=messages, plan=False))


def message(name):
    return b'["q","","",{"id":"%b","task":"call"},{},{}]\n' % name.encode()


def calls(prefix, count, **arguments):
    return [(f"{prefix}{n}", arguments) for n in range(count)]


def judge(bench, name, limit, *, warm=1.0, free=256):
    bench.work(warm, free=free)
    found, asked_at, before = find(bench.store, name), bench.now, len(bench.started)
    started = bench.work(found.eta * 1.25 + 1, free=free)
    place = [f'"{name}"' in one for one in started].index(True)
    assert found.eta == pytest.approx((bench.started[before + place] - asked_at) / S, rel=0.1)
    assert found.blocked_by == limit
    return found, place


@pytest.mark.parametrize(
    "limit",
    [
        LeakyBucket("20/s"),
        TokenBucket("20/s", burst=50),
        TokenBucket("40/2s", refill="interval"),
        FixedWindow("60/3s"),
        SlidingWindowLog("60/3s"),
        SlidingWindowCounter("20/s", slots=4),
    ],
    ids=lambda limit: limit.rule.split()[0],
)
def test_keys_take_turns_under_each_algorithm(shared_redis, limit):
    bench = Bench(shared_redis, limit, fair_by="tenant")
    send(bench, calls("a", 300, tenant="a") + calls("b", 30, tenant="b") + calls("c", 100, tenant="c"))
    found, place = judge(bench, "c90", "rate")
    assert found.ahead == pytest.approx(place, abs=3)
    assert (found.key, found.policies, found.task, found.custody) == ("tenant=c", ["api"], "call", "parked")


def test_levels_weights_and_costs(shared_redis):
    limits = LeakyBucket("1000/s", name="requests"), TokenBucket("3000/s", cost="tokens", burst=300)
    bench = Bench(shared_redis, *limits, fair_by="tenant", weight="weight")
    send(bench, calls("heavy", 200, tenant="a", weight=4, tokens=100))
    send(bench, calls("dear", 50, tenant="b", weight=1, tokens=250))
    send(bench, calls("own", 100, tenant="c", weight=1, tokens=50))
    send(bench, calls("low", 100, tenant="d", weight=1, tokens=100, level="!3!"))
    send(bench, calls("urgent", 60, tenant="e", weight=1, tokens=100, level=URGENT))
    found, place = judge(bench, "own50", "tokens")
    assert found.ahead == pytest.approx(place, rel=0.1)


def test_a_keys_own_limit_binds(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("100/s"), LeakyBucket("5/s", key="tenant"))
    send(bench, calls("a", 100, tenant="a") + calls("b", 40, tenant="b"))
    assert judge(bench, "b30", "rate-per-tenant")[0].ahead == pytest.approx(25, abs=1)


def test_keys_that_are_held_back_leave_room(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("20/s"), LeakyBucket("2/s", key="tenant"))
    bench.overrides.set("100/s", key="own")
    bench.overrides.pause("paused")
    send(bench, [call for key in ("a", "b", "c", "paused", "own") for call in calls(key, 100, tenant=key)])
    judge(bench, "own90", "rate")


def test_keys_take_turns_within_one_keyed_bucket(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("20/s", key="account"), fair_by="user")
    send(bench, [call for user in "abc" for call in calls(user, 60, account=1, user=user)])
    send(bench, calls("other", 60, account=2, user="a"))
    judge(bench, "c40", "rate-per-account")


def test_two_policies(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("30/s"), fair_by="tenant")
    bench.deploy(*bench.policies, Policy("slow", LeakyBucket("5/s")))
    send(bench, calls("both", 100, tenant="a") + calls("one", 200, tenant="b", policies=bench.policies[:1]))
    bench.sync(plan=False)
    assert find(bench.store, "both50").blocking_policy == "slow"
    judge(bench, "one150", "rate")


@pytest.mark.parametrize("name", ["k20-0", "k110-0", pytest.param("whale2", marks=pytest.mark.chaos)])
def test_a_line_with_too_many_keys_to_read_is_sampled(shared_redis, monkeypatch, name):
    monkeypatch.setattr(finding, "LANES", 40)
    monkeypatch.setattr(finding, "TICKETS", 40)
    bench = Bench(shared_redis, LeakyBucket("1000/s"), fair_by="tenant")
    send(bench, calls("whale", 120, tenant="w") + [one for k in range(120) for one in calls(f"k{k}-", 2, tenant=k)])
    found = find(bench.store, name)
    order = [f'"{name}"' in one for one in bench.work(found.ahead / 700 + 0.1)]
    assert found.ahead == pytest.approx(order.index(True), rel=0.2)


def test_a_pause_and_no_worker_are_named(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("1/s"), Concurrency(5))
    send(bench, calls("a", 20))
    assert (find(bench.store, "a7").blocked_by, find(bench.store, "a7").eta) == ("workers", None)
    bench.overrides.pause()
    bench.sync()
    found = find(bench.store, "a7")
    assert (found.blocked_by, found.eta, found.ahead) == ("pause", None, 7)
    bench.overrides.resume()
    bench.overrides.pause(duration=100)
    assert find(bench.store, "a7").eta == pytest.approx(107, abs=1)
    assert find(bench.store, "nobody") is None


def test_a_task_is_found_while_it_waits_and_leaves_nothing_behind(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("10/s"), fair_by="tenant")
    send(bench, calls("a", 5, tenant=1) + calls("a", 5, tenant=1))
    send(bench, calls("kept", 3, tenant=1), keeper="worker")
    assert find(bench.store, "kept2").ahead == 12
    bench.work(0.75)
    assert find(bench.store, "a4").state != "failing"
    bench.work(2)
    assert find(bench.store, "a4") is find(bench.store, "kept2") is None
    assert not {"ids", "twins", "keyed"} & bench.stored()


@pytest.mark.parametrize("keys", [1, 7, 300])
def test_pages_give_every_task_once_while_the_line_moves(shared_redis, keys):
    bench = Bench(shared_redis, LeakyBucket("10/s"), fair_by="tenant")
    send(bench, [(f"t{n}", {"tenant": n % keys}) for n in range(650)])
    line, listed, started, place = roster.Roster(bench.store, "api", ""), [], [], None
    while place or not listed:
        ids, place = line.page(120, place and roster.Place.of(place.cursor))
        assert len(ids) == 120 or place is None
        listed += [row.waiting().id for row in line.rows(ids)]
        started += bench.work(0.2)
    missed = {f"t{n}" for n in range(650)} - set(listed)
    assert len(listed) == len(set(listed)) and all(f'"{name}"' in "".join(started) for name in missed)
    if keys < roster.MERGED:
        assert listed == sorted(listed, key=lambda name: int(name[1:]))
    assert (
        len(roster.Roster(bench.store, "api", digest("6")).page(1000)[0])
        in {1: [0], 7: range(85, 93), 300: (2, 3)}[keys]
    )


def test_a_line_that_has_no_index_is_searched(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("10/s"), fair_by="tenant")
    send(bench, calls("a", 5, tenant="a") + calls("b", 5, tenant="b"))
    bench.redis.delete(bench.store.prefix + "ids", bench.store.prefix + "keyed")
    send(bench, calls("kept", 2, tenant="b"), keeper="worker")
    assert find(bench.store, "b3").ahead == 7
    assert len(roster.Roster(bench.store, "api", digest("b")).page(50)[0]) == 7


def test_keys_of_different_names_are_told_apart(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("10/s", key="account"), fair_by="user")
    send(bench, calls("a", 2, account=7, user=1) + calls("b", 3, account=1, user=7) + calls("c", 4, account=7, user=2))
    state = status.state(bench.store, "api")
    for name, count in (("account", 6), ("user", 3)):
        key = state.names.read({name: 7})
        assert len(roster.Roster(bench.store, "api", key.named).page(50)[0]) == state.status(key)["waiting"] == count


@pytest.mark.parametrize("rate", ["2/d", "2/month"])
def test_a_calendar_quota_that_lasts_for_years(shared_redis, rate):
    bench = Bench(shared_redis, FixedWindow(rate, tz="Europe/Paris"), SlidingWindowCounter("9/s"))
    send(bench, calls("a", 102))
    assert len(bench.work(0.5)) == 2
    days = 50 if rate == "2/d" else 50 * 30.44
    assert find(bench.store, "a101").eta / 86_400 == pytest.approx(days, rel=0.02)
    bench.overrides.pause()
    assert (find(bench.store, "a101").eta, find(bench.store, "a101").ahead) == (None, 99)
