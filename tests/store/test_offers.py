"""Turns go where they can be used."""

from collections import Counter

import pytest

from governor import Concurrency, LeakyBucket, Policy, TokenBucket
from governor.errors import StoreError
from governor.store.declarer import Declarer
from governor.store.records import Finish, Offer, Outcome, Report
from tests.store.bench import Bench, S


@pytest.fixture
def bench(shared_redis):
    return Bench(shared_redis, TokenBucket("100/s"))


def names(reply):
    return [turn.message.decode() for turn in reply.turns]


def test_turns_go_only_to_a_worker_with_a_place(bench):
    bench.sync(holder="idle", free=2)
    for name in "abc":
        bench.park(name)
    assert names(bench.sync(holder="full", free=0)) == []
    assert bench.store.await_bell("idle", 0.01)
    assert names(bench.sync(holder="idle", free=2)) == ["a", "b"]
    assert names(bench.sync(holder="full", free=1)) == ["c"]


def test_a_late_place_is_used_only_when_no_worker_has_a_free_one(bench):
    bench.sync(holder="idle", free=1)
    bench.park("a")
    bench.park("b")
    [turn] = bench.sync(holder="crowded", free=0, late=5).turns
    assert (turn.message, turn.late) == (b"b", True)


def test_one_place_offered_to_four_queues_gives_one_turn(bench):
    queues = ["q", "r", "s", "t"]
    bench.sync(queues, free=1)
    for queue in queues:
        bench.park(queue, queue)
    bench.sync((), holder="planner", free=0)
    assert len(bench.sync(queues, free=1).turns) == 1
    assert bench.redis.zcard(bench.store.prefix + "out") == 1


def test_a_stalled_workers_turns_are_passed_on(bench):
    bench.sync(holder="stalled", free=9)
    bench.park("a")
    bench.sync(holder="other", free=0)
    assert names(bench.at(0.1).sync(holder="other")) == []
    bench.at(0.2).park("b")
    assert names(bench.sync(holder="other", free=0)) == []
    assert names(bench.sync(holder="other")) == ["a", "b"]
    assert names(bench.sync(holder="stalled")) == []


def test_a_kept_ticket_waits_for_a_place_at_its_keeper(bench):
    bench.park("t", keeper="keeper")
    assert bench.sync(holder="keeper", free=0).turns == bench.sync(holder="other").turns == []
    assert [turn.ticket[0] for turn in bench.sync(holder="keeper", free=1).turns] == ["t"]


def test_a_turn_that_lies_ahead_delays_no_task_that_may_start_now(bench):
    quick, slow = bench.policies[0], Policy("slow", LeakyBucket("5/s"))
    bench.deploy(quick, slow)
    bench.ask(policies=[slow])
    bench.park("slow", policies=[slow])
    assert names(bench.sync()) == ["slow"]
    bench.park("quick", policies=[quick])
    assert [round(turn.at * S) for turn in bench.sync().turns] == [bench.now]


def test_an_overtaken_call_changes_nothing(bench):
    bench.park("t")
    [turn] = bench.sync(number=1001).turns

    def dump():
        return {key: bench.redis.dump(bench.store.prefix + key) for key in bench.stored()}

    before, finish = dump(), Finish(ticket=turn.ticket, owner=turn.owner, outcome=Outcome.RETURNED)
    with pytest.raises(StoreError, match="overtaken"):
        bench.sync(number=1000, free=3, finishes=[finish])
    assert dump() == before


def test_a_report_with_no_holder_plans_for_others(bench):
    bench.sync(holder="idle")
    bench.park("t")
    assert bench.store.sync(Report()).turns == []
    assert bench.store.await_bell("idle", 0.01)


def test_one_of_a_crowd_declares_for_all_but_not_for_another_definition(redis):
    bench = Bench(redis, LeakyBucket("5/s"))
    policies = {"same": bench.policies, "other": [Policy("api", LeakyBucket("6/s"))]}
    crowd = {name: Declarer(bench.store, "worker") for name in policies}
    for name, declarer in crowd.items():
        assert not declarer.is_spared(policies[name])
        declarer.declare(policies[name])
    assert not bench.declarer.is_spared(bench.policies)
    redis.client.persist(*redis.client.keys("*declared:*"))
    assert [declarer.is_spared(policies[name]) for name, declarer in crowd.items()] == [True, False]


def test_a_long_lead_neither_spins_the_plan_nor_outlasts_its_need(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("10/s"))
    for n in range(40):
        bench.park(f"t{n}")
    slow = Report("slow", 1, ["q"], offer=Offer(lead=2 * S), beat=True)
    assert not bench.store.sync(slow).more
    bench.store.sync(Report("slow", 2, ["q"]))
    assert len(bench.sync().turns) == 3


@pytest.mark.parametrize(
    ("limits", "admitted"),
    [
        ([LeakyBucket("10/s")], True),
        ([LeakyBucket("10/s", key="k")], True),
        ([LeakyBucket("10/s"), TokenBucket("99/s", key="k")], True),
        ([LeakyBucket("10/s", key="k"), TokenBucket("99/s")], False),
    ],
)
def test_a_distant_worker_that_is_a_little_early_is_charged_at_its_time(shared_redis, limits, admitted):
    bench = Bench(shared_redis, *limits)
    for n in range(3):
        bench.park(f"t{n}", k=1)
    first, second, third = bench.sync().turns
    began = bench.enter(first).time
    bench.now = began + 61_000
    assert bench.enter(second, ahead=20_000).outcome == "wait"
    answer = bench.enter(second, ahead=40_000)
    assert (answer.outcome == "ok", answer.wait) == (admitted, pytest.approx(30_000, abs=2))
    if admitted:
        assert answer.time == bench.now + answer.wait
        assert bench.enter(third).wait == pytest.approx(131_000, abs=2)


@pytest.mark.parametrize(("limit", "ahead"), [(Concurrency(1), 0), (TokenBucket("9/s"), 100_000)])
def test_only_a_turn_under_a_rate_waits_for_the_lead(shared_redis, limit, ahead):
    bench = Bench(shared_redis, limit)
    bench.park("t")
    [turn] = bench.store.sync(Report("far", 1, ["q"], offer=Offer(free=1, lead=100_000), beat=True)).turns
    assert round(turn.at * S) == bench.now + ahead


def wanted(bench):
    reply = bench.sync(holder="keeper", free=0, lend=40, lend_to=["q"])
    return Counter(bench.names[ticket][0] for ticket, _ in reply.wanted)


def test_a_keeper_lends_about_a_second_of_each_policy_however_many_keys_share_it(bench):
    many, few = Policy("many", LeakyBucket("20/s"), fair_by="k"), Policy("few", LeakyBucket("5/s"))
    bench.deploy(many, few)
    for n in range(100):
        bench.park(f"m{n}", policies=[many], keeper="keeper", k=n % 4)
        bench.park(f"f{n}", policies=[few], keeper="keeper")
    bench.sync(holder="borrower", free=1)
    assert wanted(bench) == {"m": 20, "f": 5}


def test_a_keeper_lends_to_a_worker_whose_places_have_only_just_been_taken(bench):
    bench.park("t", keeper="keeper")
    bench.sync(holder="borrower", free=0)
    assert not wanted(bench)
    bench.park("parked")
    assert names(bench.sync(holder="borrower", free=1)) == ["parked"]
    assert wanted(bench) == {"t": 1}


@pytest.mark.parametrize("old", [True, False])
def test_turns_are_given_before_a_process_of_the_first_release_would_plan_them(shared_redis, old):
    """It plans 250 ms ahead, and passes over the tasks of every worker that makes an offer."""
    bench = Bench(shared_redis, LeakyBucket("20/s")).at(1)
    if old:
        bench.redis.zadd(bench.store.prefix + "vouched", {"api": bench.now})
        bench.redis.hset(bench.store.prefix + "policy:api", "vouched", bench.now)
    bench.at(2).declarer.declare(bench.policies)
    for n in range(20):
        bench.park(str(n))
    assert (bench.sync().turns[-1].at - bench.now / S > 0.35) == old


def test_keepers_with_unequal_leads_get_slots_in_the_order_of_their_tasks(shared_redis):
    bench = Bench(shared_redis, Concurrency(1), LeakyBucket("1000/s"))
    bench.park("first", keeper="slow")
    bench.park("second", keeper="quick")
    for holder, lead in (("slow", 20_000), ("quick", 0)):
        bench.store.sync(Report(holder, 1, ["q"], offer=Offer(free=4, lead=lead), plan=False))
    assert bench.sync(holder="quick").turns == []
    assert [bench.names[turn.ticket] for turn in bench.sync(holder="slow").turns] == ["first"]


def turns_of(bench, holders, seconds):
    """Each holder has free places, and starts its turns on time. Returns the names in the order of their starts."""
    started, out = [], []
    for holder in holders:
        bench.sync(holder=holder, plan=False)
    for _ in range(seconds * 20):
        out += [turn for holder in holders for turn in bench.sync(holder=holder).turns]
        ends = bench.now + S // 20
        for turn in sorted((turn for turn in out if turn.at * S <= ends), key=lambda turn: turn.at):
            bench.now = max(bench.now, round(turn.at * S))
            assert bench.enter(turn).outcome == "ok"
            bench.finish([turn], Outcome.ENDED)
            out.remove(turn)
            started.append(bench.names[turn.ticket])
        bench.now = ends
    return started


@pytest.mark.parametrize("limit", [LeakyBucket("5/s", key="k"), Concurrency(1, key="k")], ids=["rate", "slots"])
def test_a_keys_tasks_keep_their_order_whoever_keeps_or_lent_them(shared_redis, limit):
    bench, keepers = Bench(shared_redis, limit), ["~q"] * 6 + ["a"] * 6 + ["b", "a", "a", "b", "b", "b"]
    for n, keeper in enumerate(keepers):
        if keeper == "~q":
            bench.park(str(n), extra={"dest": "~q", "keeper": "a"}, k=1)
        else:
            bench.park(str(n), keeper=keeper, k=1)
    assert turns_of(bench, "ab", 12) == [str(n) for n in range(18)]
    assert not [key for key in bench.stored() if key.startswith("siblings:")]


def test_keeping_one_tenants_order_takes_no_turn_from_another(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("5/s", key="site"), fair_by="tenant")
    for n in range(30):
        bench.park(f"x{n}", keeper="a" if n < 20 else "b", site=1, tenant="x")
    for n in range(30):
        bench.park(f"y{n}", keeper="ab"[n % 2], site=1, tenant="y")
    started = turns_of(bench, "ab", 4)[:20]
    assert 8 <= len(xs := [name for name in started if name[0] == "x"]) <= 12
    assert xs == [f"x{n}" for n in range(len(xs))]


def test_an_earlier_task_that_nobody_can_start_holds_up_no_other_keepers(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("5/s", key="k"))
    for n, keeper in enumerate(["full", "a", "a"]):
        bench.park(str(n), keeper=keeper, k=1)
    bench.sync(holder="full", free=0, plan=False)
    assert turns_of(bench, "a", 2) == ["1", "2"]
