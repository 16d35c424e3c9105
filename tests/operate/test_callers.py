import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import pytest

from governor import (
    AcquireTimeout,
    Concurrency,
    DemandError,
    Governor,
    LeakyBucket,
    Policy,
    RetryAfter,
    SlidingWindowLog,
    TokenBucket,
    settle,
)
from lab.fleet import peak
from lab.process import until
from tests.support import IMPORTS, SLACK, failure, status


def test_try_acquire_says_how_long_and_how_many(app):
    governor = Governor(app, [Policy("api", SlidingWindowLog("3/m", key="k"))])
    decisions = [governor.try_acquire("api", {"k": "a"}) for _ in range(4)]
    assert [(d.allowed, d.remaining) for d in decisions] == [(True, 2), (True, 1), (True, 0), (False, 0)]
    assert 50 < decisions[-1].wait <= 60 and not decisions[-1]
    assert governor.try_acquire("api", {"k": "b"})


def test_under_the_limit_a_decision_is_one_round_trip(app, redis):
    app.conf.broker_url = redis.url
    governor, policy = Governor(app), Policy("api", TokenBucket("999/s"), SlidingWindowLog("999/s", key="k"))
    governor.try_acquire(policy, {"k": 0})
    before = redis.client.info()["total_reads_processed"]
    assert all(governor.try_acquire(policy, {"k": n}) for n in range(200))
    assert redis.client.info()["total_reads_processed"] - before < 220


def test_callers_wait_their_turns_with_no_worker(app):
    governor, policy = Governor(app), Policy("api", LeakyBucket("20/s"))

    def call(_):
        with governor.acquire(policy, timeout=30):
            return time.time()

    with ThreadPoolExecutor(8) as pool:
        assert peak(pool.map(call, range(50)), 1 - SLACK) <= 20
    assert governor.status(policy)["policies"][0]["waiting"] == 0


def test_a_block_holds_its_slot_and_frees_it_on_an_error(app):
    governor, policy = Governor(app), Policy("api", Concurrency(1))
    with pytest.raises(KeyError), governor.acquire(policy):
        assert not governor.try_acquire(policy)
        with pytest.raises(AcquireTimeout, match=r"policy 'api'.*0\.3 s"):
            Context().run(governor.acquire(policy, timeout=0.3).__enter__)  # as another thread would
        raise KeyError
    assert governor.try_acquire(policy) and governor.try_acquire(policy)


def test_slots_are_never_shared(app):
    governor, policy, slots = Governor(app), Policy("api", Concurrency(2)), threading.Semaphore(2)

    def call(_):
        with governor.acquire(policy, timeout=30):
            free = slots.acquire(blocking=False)
            time.sleep(0.02)
            slots.release()
            return free

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(call, range(30)))


def test_every_way_to_settle(app):
    governor = Governor(app)
    policy = Policy("api", TokenBucket("100/d", cost="tokens"), TokenBucket("100/d", cost="tokens", key="k"))
    ask = {"tokens": 30, "k": 1}
    governor.try_acquire(policy, ask).settle(tokens=1)
    with governor.acquire(policy, ask) as grant:
        grant.settle(tokens=2)
    with governor.acquire(policy, ask):
        settle(tokens=40)
        with pytest.raises(DemandError, match="did you mean 'tokens'"):
            settle(token=1)
    assert governor.try_acquire(policy, ask | {"tokens": 0}).remaining == 57
    with pytest.raises(DemandError, match="never fit"):
        governor.try_acquire(policy, ask | {"tokens": 101})


@pytest.mark.parametrize("on_outage", ["defer", "allow"])
def test_an_outage(app, redis, on_outage):
    app.conf.broker_url = redis.url
    redis.kill()
    governor, policy, entered = Governor(app), Policy("api", LeakyBucket("1/s"), on_outage=on_outage), False
    assert governor.try_acquire(policy).allowed == (on_outage == "allow")
    try:
        with governor.acquire(policy, timeout=0.2):
            entered = True
    except AcquireTimeout as error:
        assert "cannot be asked" in str(error)
    assert entered == (on_outage == "allow")


@pytest.mark.parametrize("timeout", [None, 600])
def test_waiting_for_ones_own_slot_is_an_error(app, timeout):
    governor, policy = Governor(app), Policy("api", Concurrency(1, key="k"))
    with (
        governor.acquire(policy, {"k": 1}),
        governor.acquire(policy, {"k": 2}, timeout=timeout),
        pytest.raises(DemandError, match=r"'api'.*already holds"),
        governor.acquire(policy, {"k": 1}, timeout=timeout),
    ):
        pass
    assert governor.try_acquire(policy, {"k": 1})


def test_a_second_slot_is_taken_if_free_and_waited_for_only_with_a_timeout(app):
    governor, policy = Governor(app), Policy("api", Concurrency(2), LeakyBucket("9/s"))
    with governor.acquire(policy):
        with governor.acquire(policy):
            pass
        elsewhere, other = Context(), governor.acquire(policy)
        elsewhere.run(other.__enter__)
        with pytest.raises(DemandError, match="already holds"), governor.acquire(policy):
            pass
        threading.Timer(0.2, elsewhere.run, [other.__exit__, None, None, None]).start()
        with governor.acquire(policy, timeout=30):
            pass


@pytest.mark.parametrize(("limit", "held"), [(None, "inner"), ("tokens", "outer")])
def test_a_refusal_holds_one_blocks_policy(app, limit, held):
    policies = [Policy("outer", TokenBucket("9/s", name="tokens")), Policy("inner", TokenBucket("9/s"))]
    governor = Governor(app, policies)
    with pytest.raises(RetryAfter), governor.acquire("outer"), governor.acquire("inner"):
        raise RetryAfter(30, limit=limit)
    assert [name for name in ("outer", "inner") if not governor.try_acquire(name)] == [held]


INSIDE_A_TASK = """
governor = Governor(app, [Policy("vendor", TokenBucket("99/s"))])

@app.task(base=GovernedTask, policy=Policy("api", Concurrency(1)))
def call(policy):
    record(policy, "try")
    with governor.acquire(policy):
        if not os.path.exists("refused") and open("refused", "w"):
            raise RetryAfter({"Retry-After": "3"})
        record(policy)
"""


def test_blocks_inside_a_task(fleet):
    fleet.define(IMPORTS + INSIDE_A_TASK)
    fleet.start(1)
    assert "already holds" in str(failure(fleet.task("call", "api").delay()))
    fleet.send("call", ["vendor"])
    until(lambda: status(fleet, "vendor")["holds"])
    assert status(fleet)["holds"] == []
    fleet.wait(1)
    assert fleet.seen("try") == ["api", "vendor", "vendor"]
