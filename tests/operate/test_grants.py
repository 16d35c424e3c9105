"""`settle`, `spend` and `current_grant`: from threads, greenlets and event loops."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from governor import DemandError, Governor, Policy, SlidingWindowLog, current_grant, observe, settle, spend
from governor.admit.hearing import Hearing
from tests.proxy import Proxy
from tests.support import IMPORTS

TOKENS = Policy("api", SlidingWindowLog("1000/d", cost="tokens", key="k"))


def used(governor, k=0):
    return 1000 - governor.try_acquire(TOKENS, {"tokens": 0, "k": k}).remaining


def test_spend_adds_to_the_total_and_settle_replaces_it(app):
    governor = Governor(app)
    with governor.acquire(TOKENS, {"tokens": 100, "k": 0}) as grant:
        assert current_grant() is grant
        spend(tokens=10)
        assert used(governor) == 110
        settle(tokens=20)
        grant.spend(tokens=" 5 ")
        assert used(governor) == 25
        with pytest.raises(DemandError, match=r"cannot spend: unknown limit 'token'"):
            spend(token=1)
        with pytest.raises(DemandError, match="from 0"):
            spend(tokens=-1)
    governor.try_acquire(TOKENS, {"tokens": 1, "k": 0}).spend(tokens=2)
    assert used(governor) == 28


def test_where_nothing_was_charged_nothing_is_changed(app):
    governor = Governor(app)
    with governor.acquire(TOKENS, {"tokens": 900, "k": 0}):
        pass
    refused = governor.try_acquire(TOKENS, {"tokens": 900, "k": 0})
    for one in (refused, current_grant()):
        one.settle(tokens=1), one.spend(other=1), one.observe(limit="tokens", remaining=0)
    settle(tokens=1), spend(tokens=1), observe({"x-ratelimit-remaining-tokens": "0"})
    assert used(governor) == 900


def test_many_threads_share_a_grant(app):
    governor = Governor(app)
    with governor.acquire(TOKENS, {"tokens": 1, "k": 0}) as grant, ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda _: grant.spend(tokens=2), range(200)))
        assert used(governor) == 401
        list(pool.map(lambda _: grant.settle(tokens=7), range(50)))
    assert used(governor) == 7


def test_on_a_loop_they_return_at_once_keep_their_order_and_outlast_it(app, redis, stack, monkeypatch):
    open_, heard = threading.Event(), []
    app.conf.broker_url = stack.enter_context(Proxy(redis.port, lambda _, forward: open_.wait() and forward())).url
    app.conf.governor_redis_options = {"socket_timeout": 20}
    governor = Governor(app)
    monkeypatch.setattr(Hearing, "observe", lambda self, headers, **_: heard.append((headers, used(governor))))
    open_.set()
    decision = governor.try_acquire(TOKENS, {"tokens": 100, "k": 0})

    async def main():
        open_.clear()
        decision.settle(tokens=50), decision.spend(tokens=5), decision.observe({"a": "1"})
        decision.settle(tokens=10), decision.spend(tokens=1), decision.observe({"b": "2"})
        assert heard == []
        threading.Timer(0.1, open_.set).start()

    asyncio.run(main())
    assert heard == [({"a": "1"}, 55), ({"b": "2"}, 11)]


THREADS = """
import asyncio, threading
from concurrent.futures import ThreadPoolExecutor

pool, go, left = ThreadPoolExecutor(1), threading.Event(), []

def late():
    go.wait()
    settle(tokens=0)

async def on_a_loop():
    settle(tokens=4)

@app.task(base=GovernedTask, policy=Policy("api", SlidingWindowLog("1000/d", cost="tokens", key="k")))
def call(k, tokens=100):
    if k == "thread":
        (thread := threading.Thread(target=settle, kwargs={"tokens": 1})).start(), thread.join()
    elif k.startswith("pool"):
        pool.submit(settle, tokens=2).result()
    elif k == "handed":
        pool.submit(current_grant().spend, tokens=3).result()
    elif k == "loop":
        asyncio.run(on_a_loop())
    elif k.startswith("leaves"):
        go.clear()
        left[:] = [threading.Thread(target=late)]
        left[0].start(), pool.submit(late), k == "leaves more" and pool.submit(late)
    else:
        go.set(), left[0].join()
        pool.submit(spend if k == "after" else dict, tokens=5).result()
"""
OWN_THREADS = {"thread": 1, "pool": 2, "pool again": 2, "handed": 103, "loop": 4}
LEFT_OVER = {"leaves": 100, "after": 105, "leaves more": 100, "after more": 100, "pool at last": 2}


@pytest.mark.parametrize(
    "pool", ["prefork", "solo", *[pytest.param(p, marks=pytest.mark.chaos) for p in ("threads", "gevent")]]
)
def test_a_tasks_threads_reach_its_grant_and_no_later_tasks(fleet, pool):
    fleet.define(IMPORTS + THREADS)
    fleet.start(1, "--pool", pool, "--concurrency", "1")
    wanted = OWN_THREADS | LEFT_OVER if pool in ("prefork", "solo") else {"handed": 103, "loop": 4, "thread": 100}
    for k in wanted:
        fleet.send("call", [k], ignore_result=False)[0].get(30, interval=0.02)
    assert {k: used(Governor(fleet.app), k) for k in wanted} == wanted


def test_observe_reaches_the_block_that_has_the_limit(app):
    governor, inner = Governor(app), Policy("inner", SlidingWindowLog("1000/d"))

    async def main():
        async with governor.acquire(TOKENS, {"tokens": 1, "k": 0}), governor.acquire(inner):
            observe(limit="tokens", remaining=400, reset=600)
            observe({"X-RateLimit-Remaining": "50", "X-RateLimit-Reset": "600"})

    asyncio.run(main())
    assert (used(governor), governor.try_acquire(inner).remaining) == (600, 49)
