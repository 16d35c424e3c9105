"""`async with acquire` and `try_acquire_async`, and both forms of block in the frameworks that people use."""

import asyncio
import gc
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from itertools import count, pairwise
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient

from governor import (
    AcquireTimeout,
    Concurrency,
    DemandError,
    Governor,
    Grant,
    LeakyBucket,
    Policy,
    RetryAfter,
    SlidingWindowLog,
    current_grant,
    settle,
    spend,
)
from governor.admit.grant import NOTHING
from lab.process import until
from tests.proxy import Proxy
from tests.support import IMPORTS, assert_within
from tests.test_docs import blocks

API = Policy("api", SlidingWindowLog("1000/d", cost="tokens"), Concurrency(1000))
ONE = Policy("api", SlidingWindowLog("1000/d", cost="tokens"), Concurrency(1))
TEN = {"tokens": 10}


def left(governor, policy=API):
    """The least of its tokens and its slots, or None if it has no slot to give."""
    decision = governor.try_acquire(policy, {"tokens": 0})
    return decision.remaining if decision else None


def waiting(governor, policy):
    return governor.status(policy)["policies"][0]["waiting"]


async def enter(governor, policy, arguments=None, seconds=0, **how):
    async with governor.acquire(policy, arguments, **how):
        started = time.time()
        await asyncio.sleep(seconds)
        return started


@pytest.fixture
def through(app, redis, stack):
    """A governor whose commands pass through `answer`, as in `Proxy`."""

    def make(answer):
        app.conf.broker_url = stack.enter_context(Proxy(redis.port, answer)).url
        return Governor(app)

    return make


def test_try_acquire_async_decides_and_sees_what_was_just_settled(app):
    governor = Governor(app, [Policy("api", SlidingWindowLog("10/m", cost="tokens"))])

    async def main():
        first = await governor.try_acquire_async("api", TEN)
        refused = await governor.try_acquire_async("api", TEN)
        assert (first.allowed, first.remaining, refused.allowed) == (True, 0, False) and 50 < refused.wait <= 60
        first.settle(tokens=3)
        assert (await governor.try_acquire_async("api", {"tokens": 7})).allowed
        with pytest.raises(DemandError, match="never fit"):
            await governor.try_acquire_async("api", {"tokens": 11})

    asyncio.run(main())


def test_coroutines_and_threads_share_a_rate_on_few_connections(app, redis):
    app.conf.broker_url = redis.url
    governor, policy = Governor(app), Policy("api", LeakyBucket("200/s"))

    def blocking():
        with governor.acquire(policy):
            return time.time()

    async def main():
        threads = [asyncio.to_thread(blocking) for _ in range(20)]
        starts = await asyncio.gather(*threads, *[enter(governor, policy) for _ in range(400)])
        return starts, len(redis.client.client_list())

    starts, connections = asyncio.run(main())
    assert_within(starts, 200)
    assert connections < 25 and waiting(governor, policy) == 0


def test_slots_are_never_shared_and_a_coroutine_waits_for_its_parents(app):
    governor = Governor(app)

    async def main():
        async with governor.acquire(ONE, TEN):
            children = asyncio.gather(*[enter(governor, ONE, TEN, 0.02) for _ in range(5)])
            with pytest.raises(DemandError, match="already holds"):
                await enter(governor, ONE, TEN)
            with pytest.raises(AcquireTimeout, match=r"'api'.*0\.1 s"):
                await asyncio.create_task(enter(governor, ONE, TEN, timeout=0.1))
            freed = time.time()
        starts = sorted(await children)
        assert starts[0] >= freed and all(later - earlier >= 0.019 for earlier, later in pairwise(starts))

    asyncio.run(main())


@pytest.mark.parametrize("again", [False, True], ids=["once", "at every await"])
@pytest.mark.parametrize("form", ["block", "try", "stale"])
def test_a_cancellation_at_any_await_gives_everything_back(app, form, again):
    """Each call is cancelled one turn of the loop later than the last, until some get through."""
    governor, started = Governor(app), []
    policy = Policy("api", SlidingWindowLog("1000/d", cost="tokens"), Concurrency(1))

    async def call():
        if form == "try":
            return started.append(await governor.try_acquire_async(policy, TEN))
        async with governor.acquire(policy, TEN):
            started.append(True)
            await asyncio.sleep(9)

    async def main():
        for turns in count():
            await governor.try_acquire_async(policy, {"tokens": 0})  # so that a connection is open
            task = asyncio.create_task(call())
            for turn in range(turns):
                await asyncio.sleep(0)
                time.sleep(0.03 if form == "stale" and turn == 1 else 0.001)
            while task.cancel() and again:
                await asyncio.sleep(0)
            await asyncio.wait([task])
            if again:
                until(lambda: left(governor, policy) is not None)
            assert left(governor, policy) is not None
            if len(started) == 2:
                return turns

    assert asyncio.run(main()) > 2
    assert governor.try_acquire(policy, {"tokens": 980}) and not governor.try_acquire(policy, {"tokens": 1})


def test_a_call_that_reaches_redis_after_its_cancellation_takes_nothing(through):
    sent, late, done = threading.Event(), threading.Event(), threading.Event()

    def answer(command, forward):
        if sent.is_set() or b",10000]" not in b"".join(command):
            return forward()
        sent.set(), late.wait(), forward(), done.set()

    async def main():
        task = asyncio.create_task(enter(governor, API, TEN))
        await asyncio.to_thread(sent.wait)
        task.cancel()

    governor = through(answer)
    left(governor)
    asyncio.run(main())
    late.set(), done.wait()
    assert left(governor) == 1000


def test_a_cancelled_crowd_leaves_the_line(app):
    governor = Governor(app)

    async def main():
        async with governor.acquire(ONE, TEN):
            crowd = [asyncio.create_task(enter(governor, ONE, TEN)) for _ in range(200)]
            await asyncio.to_thread(until, lambda: waiting(governor, ONE) == 200)
            for task in crowd[:150]:
                task.cancel()
            await asyncio.wait(crowd[:150])
            assert waiting(governor, ONE) == 50
            for task in crowd[151:]:
                task.cancel()
        await crowd[150]

    asyncio.run(main())
    assert governor.try_acquire(ONE, {"tokens": 980})


def test_a_waiter_is_cancelled_while_redis_is_down(app, redis):
    app.conf.broker_url = redis.url
    governor, policy = Governor(app), Policy("api", LeakyBucket("1/h"))

    async def main():
        await enter(governor, policy)
        waiter = asyncio.create_task(enter(governor, policy))
        await asyncio.to_thread(until, lambda: waiting(governor, policy) == 1)
        redis.kill(), waiter.cancel()
        await asyncio.wait([waiter], timeout=30)
        assert waiter.cancelled()

    asyncio.run(main())


def test_a_lost_reply_charges_once(through):
    lost = []

    def answer(command, forward):
        reply = forward()
        return reply if lost or b",10000]" not in b"".join(command) else lost.append(command)

    governor = through(answer)
    left(governor)
    asyncio.run(enter(governor, API, TEN))
    assert lost and left(governor) == 990


def test_a_loop_that_is_always_busy_is_still_admitted(app):
    governor, policy = Governor(app), Policy("api", LeakyBucket("50/s"))

    async def main():
        calls = asyncio.gather(*[enter(governor, policy, timeout=30) for _ in range(3)])
        while not calls.done():
            time.sleep(0.03)
            await asyncio.sleep(0)
        return calls.result()

    assert len(asyncio.run(main())) == 3


def test_after_one_stall_of_the_loop_no_start_uses_its_old_charge(app):
    governor, policy = Governor(app), Policy("short", SlidingWindowLog("8/500ms"))

    async def main():
        await asyncio.gather(*[governor.try_acquire_async(API, TEN) for _ in range(8)])  # opens the connections
        await governor.try_acquire_async(policy)
        await asyncio.sleep(0.5)
        calls = asyncio.gather(*[enter(governor, policy) for _ in range(16)])
        await asyncio.sleep(0)
        time.sleep(0.5)
        return await calls

    assert_within(asyncio.run(main()), 8, 0.5)


@pytest.mark.parametrize("on_outage", ["defer", "allow"])
def test_a_frozen_redis_is_an_outage_after_the_users_timeout_and_the_loop_goes_on(app, redis, on_outage):
    app.conf.update(broker_url=redis.url, governor_redis_options={"socket_timeout": 0.1})
    governor, policy = Governor(app), Policy("api", LeakyBucket("99/s"), on_outage=on_outage)

    async def main():
        await enter(governor, policy)
        redis.signal_all(signal.SIGSTOP)
        decision = asyncio.create_task(governor.try_acquire_async(policy))
        for _ in range(10):
            await asyncio.sleep(0)
        assert not decision.done()
        assert (await decision).allowed == (on_outage == "allow")
        [result] = await asyncio.gather(enter(governor, policy, timeout=0.1), return_exceptions=True)
        assert isinstance(result, float if on_outage == "allow" else AcquireTimeout)
        redis.signal_all(signal.SIGCONT)
        await enter(governor, policy, timeout=30)

    asyncio.run(main())


@pytest.mark.parametrize("grouped", [False, True])
def test_costs_and_a_refusal_are_in_redis_when_the_block_is_left(app, grouped):
    governor = Governor(app)

    async def main():
        async with governor.acquire(API, TEN):
            settle(tokens=100), spend(tokens=5)
        assert left(governor) == 895
        with pytest.raises((RetryAfter, ExceptionGroup)):
            async with governor.acquire(API, TEN):
                raise ExceptionGroup("", [KeyError(), RetryAfter(30)]) if grouped else RetryAfter(30)
        assert 20 < governor.try_acquire(API, TEN).wait <= 30

    asyncio.run(main())


def test_a_block_may_end_on_another_thread_or_loop_and_out_of_order(app):
    governor = Governor(app)
    with ThreadPoolExecutor(1) as one:
        block = governor.acquire(ONE, TEN)
        assert one.submit(block.__enter__).result() is one.submit(current_grant).result()
        block.__exit__(None, None, None)
        assert one.submit(current_grant).result() is NOTHING and left(governor, ONE) == 1
    asyncio.run((block := governor.acquire(ONE, TEN)).__aenter__())
    assert left(governor, ONE) is None
    Context().run(asyncio.run, block.__aexit__(None, None, None))
    with pytest.raises(RuntimeError, match="one block"), block:
        pass
    first, second = governor.acquire(ONE, TEN), governor.acquire(Policy("other", Concurrency(1)))
    grants = first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert current_grant() is grants[1]
    second.__exit__(None, None, None)
    assert current_grant() is NOTHING


def test_each_loop_closes_its_connections(app, redis, caplog):
    app.conf.broker_url = redis.url
    governor = Governor(app)
    gc.collect()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(30):
            asyncio.run(enter(governor, API, {"tokens": 1}), debug=True)
        gc.collect()
    assert [str(one.message) for one in seen] == [] and "losed" not in caplog.text
    until(lambda: len(redis.client.client_list()) <= 4)


@pytest.mark.parametrize("form", ["blocking", "async"])
def test_fastapi_dependencies(app, form):
    governor, web = Governor(app), FastAPI()

    def blocking():
        with governor.acquire(ONE, TEN, timeout=30) as grant:
            yield grant

    async def awaiting():
        async with governor.acquire(ONE, TEN, timeout=30) as grant:
            yield grant

    Admitted = Annotated[Grant, Depends(blocking if form == "blocking" else awaiting)]

    @web.get("/def")
    def plain(grant: Admitted):
        grant.settle(tokens=1)

    @web.get("/async")
    async def coroutine(grant: Admitted, refused: bool = False):
        (grant.settle if form == "blocking" else settle)(tokens=2)
        if refused:
            raise RetryAfter(30)

    with TestClient(web) as client, ThreadPoolExecutor(4) as users:
        assert {reply.status_code for reply in users.map(client.get, ["/def", "/async"] * 6)} == {200}
        assert governor.try_acquire(ONE, {"tokens": 1000 - 18 - 10})
        with pytest.raises(RetryAfter):
            client.get("/async?refused=1")
    assert 20 < governor.try_acquire(ONE, {"tokens": 0}).wait <= 30
    assert governor.status(ONE)["policies"][0]["admitted"] == 14


IN_A_TASK = """
import asyncio
governor = Governor(app, [Policy("vendor", LeakyBucket("100/s"), Concurrency(2))])

async def fetch(n):
    async with governor.acquire("vendor"):
        if n == 0 and not os.path.exists("refused") and open("refused", "w"):
            raise RetryAfter(0.1)
        record(n)
        settle(tokens=1)

async def both(n):
    await fetch(n)
    with governor.acquire("vendor"):
        record(n + 100)

@app.task(base=GovernedTask, policy=Policy("api", SlidingWindowLog("1000/d", cost=10, name="tokens")))
def call(n):
    asyncio.run(both(n))
    record(n, "end")
"""


@pytest.mark.parametrize("pool", ["prefork", pytest.param("threads", marks=pytest.mark.chaos)])
def test_asyncio_run_in_a_task(fleet, redis, pool):
    fleet.define(IMPORTS + IN_A_TASK)
    fleet.start(1, "--pool", pool, "--concurrency", "2", env={"PYTHONWARNINGS": "always::ResourceWarning"})
    fleet.send("call", range(60))
    fleet.wait(60, "end")
    assert len(fleet.seen()) == 120 and len(redis.client.client_list()) < 45
    assert "loop is closed" not in fleet.log() and "unclosed Connection" not in fleet.log()
    policy = Policy("api", SlidingWindowLog("1000/d", cost=10, name="tokens"))
    assert Governor(fleet.app).try_acquire(policy).remaining == 1000 - 60 - 10 - 10


DJANGO = """
import asyncio, sys
import django
from asgiref.sync import sync_to_async
from celery import Celery
from django.conf import settings
from django.http import HttpResponse
from django.test import AsyncClient, Client
from django.urls import path
from governor import *

settings.configure(ROOT_URLCONF="__main__", ALLOWED_HOSTS=["*"])
django.setup()
policy = Policy("api", SlidingWindowLog("1000/d", cost="tokens"), Concurrency(2))
governor = Governor(Celery(broker=sys.argv[1]), [policy])

def blocking():
    with governor.acquire("api", {"tokens": 10}):
        settle(tokens=1)

async def view(request):
    async with governor.acquire("api", {"tokens": 10}):
        await sync_to_async(settle)(tokens=1)
        spend(tokens=1)
    await sync_to_async(blocking, thread_sensitive=False)()
    return HttpResponse()

async def asgi():
    return await asyncio.gather(*[AsyncClient().get("/") for _ in range(10)])

urlpatterns = [path("", view)]
replies = asyncio.run(asgi()) + [Client().get("/") for _ in range(10)]  # under WSGI each request has a loop of its own
print({reply.status_code for reply in replies}, [governor.try_acquire("api", {"tokens": n}).allowed for n in (940, 1)])
"""


def test_django_async_views(redis):
    command = [sys.executable, "-W", "always::ResourceWarning", "-c", DJANGO, redis.url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("{200} [True, False]\n", "")


VENDOR = """
from types import SimpleNamespace as Thing
async def complete_async(prompt):
    return client.complete(prompt)
client = Thing(complete=lambda prompt: Thing(tokens=100, text=prompt), complete_async=complete_async)
"""


def test_the_examples_in_the_docs(fleet, redis):
    source = VENDOR + "".join(blocks("docs/callers.md")).replace("90000/m", "90000/300d")
    fleet.define(source.replace('app = Celery(broker="redis://localhost:6379/0")', ""))
    fleet.start(1)
    exec(source.replace("redis://localhost:6379/0", redis.url), names := {"__name__": "web"})
    assert (names["answer"]("a"), asyncio.run(names["answer_async"]("b"))) == ("a", "b")
    assert TestClient(names["web"]).post("/chat?prompt=c").json() == "c"
    assert fleet.task("summarise", ["d", "e"]).delay().get(30) == ["d", "e"]
    spent = 3 * 100 + 2000 + 2 * 100
    assert [names["governor"].try_acquire("llm", {"tokens": n}).allowed for n in (90_000 - spent, 1)] == [True, False]


@pytest.mark.parametrize("crowd", [3, 10, 50])
def test_nobody_is_kept_out_by_a_line_that_has_emptied(app, crowd):
    governor = Governor(app)

    async def together():
        calls = [asyncio.create_task(enter(governor, ONE, TEN, 9)) for _ in range(crowd)]
        await asyncio.to_thread(until, lambda: waiting(governor, ONE) == crowd - 1)
        return calls  # the loop's end cancels them all

    asyncio.run(together())
    assert left(governor, ONE) == 1
