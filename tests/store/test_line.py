"""The line and the plan, with a simulated worker."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from governor import (
    Concurrency,
    FixedWindow,
    LeakyBucket,
    Policy,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from governor.store.records import Finish
from lab.fleet import peak
from tests.store.bench import Bench, S

LASTING = ("clock", "controls", "policies", "vouched", "holders", "policy:")
PASSING = (
    "arrivals:",
    "state:",
    "receipt:",
    "seen:",
    "offer:",
    "workers:",
    "takers:",
    "late:",
    "bell:",
    "lapsed:",
    "nothing",
    "holds:",
    "revoked",
    "shar",
)


def fill(bench, prefix, count, **arguments):
    for n in range(count):
        bench.park(f"{prefix}{n}", **arguments)


def share(names, prefix):
    return sum(name.startswith(prefix) for name in names)


def assert_nothing_is_left(bench):
    assert [key for key in bench.stored() if not key.startswith(LASTING + PASSING)] == []
    assert int(bench.redis.hget(bench.store.prefix + "policy:api", "waiting")) == 0


@pytest.mark.parametrize("limit", [LeakyBucket, TokenBucket, FixedWindow, SlidingWindowLog, SlidingWindowCounter])
def test_a_backlog_leaves_in_order_at_the_rate(shared_redis, limit):
    bench = Bench(shared_redis, limit("20/s"))
    fill(bench, "t", 100)
    assert bench.work(5.1) == [f"t{n}" for n in range(100)]
    assert_nothing_is_left(bench)


def test_priorities_go_first(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("10/s"))
    fill(bench, "low", 3, rank=9)
    fill(bench, "high", 2, rank=0)
    assert bench.work(1) == ["high0", "high1", "low0", "low1", "low2"]


@pytest.mark.parametrize(
    ("limits", "options"),
    [([LeakyBucket("40/s")], {"fair_by": "k"}), ([LeakyBucket("40/s"), LeakyBucket("30/s", key="k")], {})],
)
def test_a_late_tenant_gets_half(shared_redis, limits, options):
    bench = Bench(shared_redis, *limits, **options)
    fill(bench, "a", 300, k="a")
    bench.work(1)
    fill(bench, "b", 60, k="b")
    names = bench.work(2)
    assert len(names) >= 78
    assert abs(share(names, "a") - share(names, "b")) <= 12


def test_a_tenant_gains_nothing_by_having_many_keys(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("20/s"), TokenBucket("100/s", key="user"), fair_by="k")
    for n in range(60):
        bench.park(f"a{n}", k="a", user=n)
    fill(bench, "b", 30, k="b", user="b")
    assert share(bench.work(2), "b") >= 18


def test_a_blocked_key_holds_up_no_other(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("50/s"), LeakyBucket("1/m", key="k"))
    fill(bench, "a", 20, k="a")
    for n in range(40):
        bench.park(f"b{n}", k=n)
    assert len(bench.work(1)) == 41
    assert bench.ask(k="new").outcome == "ok"


@pytest.mark.parametrize("limit", [TokenBucket, SlidingWindowLog])
def test_cheap_tasks_and_newcomers_do_not_starve_a_costly_one(shared_redis, limit):
    bench = Bench(shared_redis, limit("20/s", cost="n"), fair_by="k")
    fill(bench, "cheap", 200, k="a", n=1)
    bench.work(1)
    bench.park("costly", k="b", n=20)
    names = []
    for _ in range(6):
        names += bench.work(0.45)
        assert bench.ask(k="c", n=1).outcome != "ok"
    assert "costly" in names


@pytest.mark.parametrize("key", [None, "k"])
def test_mixes_of_policies_take_turns_on_the_limit_that_they_share(shared_redis, key):
    bench = Bench(shared_redis, LeakyBucket("20/s", key=key))
    shared, other = bench.policies[0], Policy("other", TokenBucket("1000/s"))
    bench.deploy(shared, other)
    fill(bench, "a", 60, policies=[shared], k=1)
    fill(bench, "b", 60, policies=[shared, other], k=1)
    names = bench.work(2)
    assert len(names) >= 39
    assert abs(share(names, "a") - share(names, "b")) <= 2


def test_a_queue_that_nobody_consumes_blocks_nothing_and_loses_nothing(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("20/s"))
    fill(bench, "dead", 10, queue="dead")
    fill(bench, "live", 19)
    assert len(bench.work(1)) == 19
    assert len(bench.work(2, queues=["dead"])) == 10


def test_a_busy_pool_does_not_drain_the_line(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("20/s"))
    fill(bench, "t", 100)
    for step in range(50):
        assert bench.at(0.1 + step / 10).sync(free=0).turns == []
    assert bench.redis.zcard(bench.store.prefix + "out") == 0
    assert len(bench.work(6)) == 100
    assert peak(bench.started, S) == 20


def test_an_unused_claim_is_taken_over_and_only_one_copy_runs(shared_redis):
    bench = Bench(shared_redis, TokenBucket("10/s"))
    bench.park("t")
    [lost] = bench.sync().turns
    [again] = bench.at(6).sync().turns
    outcomes = [bench.enter(turn).outcome for turn in (lost, again)]
    assert outcomes == ["ok", "gone"]


@pytest.mark.parametrize(("rerun", "runs_again"), [(False, []), (True, ["t"])])
def test_a_dead_workers_running_task_comes_back_only_with_acks_late(shared_redis, rerun, runs_again):
    bench = Bench(shared_redis, TokenBucket("10/s"))
    bench.park("t")
    [turn] = bench.sync().turns
    bench.enter(turn, rerun=rerun)
    assert bench.at(16).work(1) == runs_again
    assert_nothing_is_left(bench)


def test_a_redelivered_copy_takes_no_second_place_even_after_the_task_ran(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("10/s"))
    bench.park("t")
    assert bench.park("t", extra={"redelivered": True}) == "gone"
    assert bench.park("t") == "clash"
    assert bench.work(1) == ["t"]
    assert bench.park("t", extra={"redelivered": True}) == "gone"


def test_a_freed_slot_goes_out_in_the_same_call(shared_redis):
    bench = Bench(shared_redis, Concurrency(1))
    bench.ask("first")
    bench.park("next")
    assert bench.sync().turns == []
    [turn] = bench.sync(finishes=[Finish(lease="first", demand=bench.demand().text)]).turns
    assert round(turn.at * S) == bench.now


@pytest.mark.parametrize("key", [None, "k"])
def test_a_refund_and_a_new_rate_wake_the_line(shared_redis, key):
    bench = Bench(shared_redis, TokenBucket("10/h", cost="n", key=key))
    bench.ask(n=10, k=1)
    fill(bench, "t", 2, n=5, k=1)
    assert bench.work(1) == []
    bench.grant.settle(n=5)
    assert bench.work(0.2) == ["t0"]
    bench.overrides.set("100/s")
    assert bench.work(0.8) == ["t1"]


@pytest.mark.parametrize("key", [None, "a"])
def test_pause_and_resume(shared_redis, key):
    bench = Bench(shared_redis, LeakyBucket("50/s"), fair_by="k")
    bench.overrides.pause(key)
    bench.park("a", k="a")
    bench.park("b", k="b")
    assert bench.work(2) == (["b"] if key else [])
    bench.overrides.resume(key)
    assert bench.work(0.2) == (["a"] if key else ["a", "b"])


def test_bounds_refuse_at_once_what_surely_overflows(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("1/s", key="k"), max_waiting=3)
    assert [bench.park(f"a{n}", k="a") for n in range(4)][-2:] == ["in_line", "overflow max_waiting api"]
    assert bench.park("b", k="b") == "in_line"
    bench = Bench(shared_redis, LeakyBucket("1/s"), max_wait=2.5)
    assert [bench.park(f"a{n}") for n in range(4)][-2:] == ["in_line", "overflow max_wait api"]


def test_a_deadline_ends_a_task_whose_turn_never_comes(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("1/s"), max_wait=2)
    bench.overrides.pause()
    bench.park("t")
    assert bench.work(3) == ["t max_wait api"]
    assert_nothing_is_left(bench)


def test_revoked_tasks_spend_no_turns(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("1/m"))
    fill(bench, "t", 4)
    bench.store.revoke([""], [f"t{n}".ljust(16, "_") for n in range(3)])
    assert sorted(bench.work(1)) == ["t0 revoked", "t1 revoked", "t2 revoked", "t3"]


def test_a_purge_gets_past_a_newer_ticket_of_higher_priority(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("10/s"))
    fill(bench, "old", 3, rank=9)
    batches = bench.store.recall("api", "", [""], "purged api")
    assert next(batches) == (0, [])
    bench.park("new", rank=0)
    assert [turn.message for _, turns in batches for turn in turns] == [b"old0", b"old1", b"old2"]
    assert bench.work(1) == ["new"]


def test_the_work_of_a_release_does_not_grow_with_the_keys_that_wait(redis):
    def commands_for_each_start(keys):
        redis.client.flushall()
        bench = Bench(redis, LeakyBucket("50/s"), TokenBucket("40/s", burst=1), LeakyBucket("30/s", key="k"))
        for n in range(1500):
            bench.park(f"t{n}", k=n % keys)
        before = redis.client.info()["total_commands_processed"]
        started = len(bench.work(2))
        return (redis.client.info()["total_commands_processed"] - before) / started

    assert commands_for_each_start(1500) < 1.2 * commands_for_each_start(10)


steps = st.one_of(
    st.tuples(
        st.sampled_from(["park", "keep"]),
        st.sampled_from("qr"),
        st.integers(0, 2),
        st.integers(0, 2),
        st.integers(1, 5),
        st.booleans(),
    ),
    st.tuples(st.sampled_from(["work", "lose", "sleep", "pause", "set"]), st.integers(0, 2)),
)


@given(steps=st.lists(steps, min_size=10, max_size=50))
def test_whatever_happens_every_task_starts_once_and_nothing_is_left(shared_redis, steps):
    limits = [
        SlidingWindowLog("20/s", cost="n"),
        LeakyBucket("8/s", key="a"),
        TokenBucket("5/s", key="b"),
        Concurrency(3),
    ]
    bench, parked, names = Bench(shared_redis, *limits), [], []
    mixes = [bench.policies, (*bench.policies, Policy("other", LeakyBucket("9/s", key="b")))]
    bench.deploy(*mixes[1])
    bench.park("t", a=0, b=0, n=1)
    for action, *values in steps:
        if action in ("park", "keep"):
            queue, a, b, n, mix = values
            parked.append(f"t{len(parked)}")
            keeper = "worker" if action == "keep" else None
            bench.park(parked[-1], queue, rank=n % 2, policies=mixes[mix], keeper=keeper, a=a, b=b, n=n)
        elif action == "work":
            names += bench.work(0.3, [["q", "r"], ["q"], ["r"]][values[0]])
        elif action == "lose":
            bench.sync(["q", "r"])
        elif action == "sleep":
            bench.now += values[0] * S
        elif action == "pause":
            bench.overrides.pause({"a": values[0]} if values[0] else None, 0.7)
        else:
            bench.overrides.set(f"{values[0] + 4}/s", "rate-per-a")
    names += bench.work(7 + len(parked) / 3, ["q", "r"])
    assert sorted(names) == sorted(["t", *parked])
    assert_nothing_is_left(bench)


@pytest.mark.parametrize(
    "evicted",
    ["tickets", "messages", "lanes", "lane:", "pen:", "ready:", "offer:", "takers:", "out", "turns:", "groups"],
)
def test_an_evicted_key_does_not_jam_the_line(shared_redis, evicted):
    bench = Bench(shared_redis, LeakyBucket("20/s"), LeakyBucket("5/s", key="k"), max_wait=5)
    fill(bench, "old", 20, k="old")
    bench.work(0.45)
    bench.sync(free=2)
    bench.park("fresh", k="fresh")
    bench.redis.delete(*(bench.store.prefix + key for key in bench.stored() if key.startswith(evicted)))
    fill(bench, "new", 5, k="new")
    assert share(bench.work(7), "new") == 5


def test_a_holder_learns_that_redis_lacks_its_tickets(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("1/s"))
    bench.sync()
    assert [bench.sync(kept=count).lacking for count in (0, 1)] == [False, True]
