"""Refusals that give no time, and long ones."""

from functools import partial

import pytest

from governor import RetryAfter, TokenBucket
from governor.admit.grant import Grant
from governor.store.records import Ask
from governor.store.store import nonce
from tests.store.bench import Bench, S


@pytest.fixture
def bench(shared_redis):
    return Bench(shared_redis, TokenBucket("99/s", key="k"))


def refuse(bench, k=1, after=0.001):
    """Waits out any hold, makes a call and has it refused. Returns the new hold."""
    bench.now += round(after * S)
    if (answer := bench.ask(k=k)).outcome == "wait":
        bench.now += answer.wait
        bench.ask(k=k)
    bench.grant.hold(refusal := RetryAfter())
    assert bench.ask(k=k).wait == refusal.seconds * S
    return refusal.seconds


def test_the_hold_doubles_while_refusals_go_on_for_each_key(bench):
    assert [refuse(bench) for _ in range(11)] == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    assert refuse(bench, k=2) == 1


def test_calls_in_flight_count_as_one_refusal(bench):
    flying = [bench.grant for _ in range(9) if bench.ask(k=1)]
    for n, grant in enumerate(flying):
        bench.at(n / 10)
        grant.hold(RetryAfter())
    assert bench.ask(k=1).wait == 0.2 * S
    assert refuse(bench) == 2


def test_calls_that_go_through_end_the_run_and_mere_silence_does_not(bench):
    assert [refuse(bench, after=30) for _ in range(3)] == [1, 2, 4]
    bench.now += 10 * S
    assert bench.admitted(5, k=1) == 5
    assert refuse(bench) == 1


@pytest.mark.parametrize(("when", "logged"), [("60", False), ("6m0s", True)])
def test_a_long_hold_is_logged_with_its_policy_and_not_its_key(bench, caplog, when, logged):
    bench.ask(k="acme")
    bench.grant.hold(RetryAfter(when))
    assert ("policy 'api' for 360 s" in caplog.text, "RetryAfter" in caplog.text) == (logged, logged)
    assert "acme" not in caplog.text


def refusals_that_count(bench, rounds, between=0, **arguments):
    """One task is refused in each round, after `between` others have got through."""
    counted = 0
    for _ in range(rounds):
        bench.now += 2 * S
        assert bench.admitted(between + 1, **arguments) == between + 1
        bench.grant.hold(refusal := RetryAfter(0.1))
        assert bool(refusal.aside) != refusal.counts
        counted += refusal.counts
    return counted


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize(("waiting", "between", "counted"), [(True, 0, 2), (True, 3, 30), (False, 0, 30)])
def test_a_refusal_counts_unless_all_are_refused_and_others_wait(shared_redis, key, waiting, between, counted):
    bench = Bench(shared_redis, TokenBucket("999/m", key=key))
    bench.ask = partial(ask_past_the_line, bench)
    if waiting:
        bench.park("other", k=1)
    assert refusals_that_count(bench, 30, between, k=1) == counted


def ask_past_the_line(bench, **arguments):
    demand = bench.demand(**arguments)
    answer = bench.store.gate(Ask(demand.text, nonce()))
    bench.grant = Grant(bench.store, demand.text, answer)
    return answer


def test_calls_that_are_all_refused_together_are_not_blamed(shared_redis):
    bench, counted = Bench(shared_redis, TokenBucket("999/m")), 0
    for _ in range(30):
        bench.now += 2 * S
        for grant in [bench.grant for _ in range(4) if bench.ask()]:
            grant.hold(refusal := RetryAfter(0.1))
        counted += refusal.counts
    assert counted == 2
