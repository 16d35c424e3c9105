"""The limiter's Redis fails, while the broker lives."""

import signal
import time
from itertools import count

import pytest

from governor import Governor
from governor.store.scripts import script
from lab.fleet import peak
from lab.process import until
from tests.proxy import Proxy
from tests.support import SLACK, assert_held, assert_ran_once, assert_within, await_waiting, one_task, sample, status

DURABLE = "appendonly yes\nappendfsync always\n"
chaos = pytest.mark.chaos


def make_full(server):
    server.client.config_set("maxmemory", 1)


FAULTS = {
    "killed": (lambda server: server.kill(), lambda server: server.launch()),
    "frozen": (lambda server: server.signal_all(signal.SIGSTOP), lambda server: server.signal_all(signal.SIGCONT)),
    "full": (make_full, lambda server: server.client.config_set("maxmemory", 0)),
    # A replica of itself never syncs, so it keeps its data and refuses writes.
    "read-only": (
        lambda server: server.client.replicaof("127.0.0.1", server.port),
        lambda server: server.client.replicaof("NO", "ONE"),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("park", [pytest.param(True, marks=chaos), False], ids=["parked", "held"])
def test_defer_holds_tasks_through_an_outage(fleet, new_redis, fault, park):
    limiter, (begin, end) = new_redis(config=DURABLE), FAULTS[fault]
    fleet.define(one_task('LeakyBucket("20/s")'), governor_redis_url=limiter.url, governor_park=park)
    fleet.start()
    fleet.send("call", range(50))
    fleet.wait(10)
    begin(limiter)
    fleet.send("call", range(50, 80))
    fleet.send("plain", range(10))
    fleet.wait(10, "plain")
    time.sleep(3)
    assert len(fleet.seen()) < 80
    end(limiter)
    assert_held(fleet, 80, 20)
    assert all(worker.alive for worker in fleet.workers)
    assert 1 <= fleet.log().count("on_outage") <= 4
    assert "Traceback" not in fleet.log()


@pytest.mark.parametrize("fault", ["killed", *(pytest.param(name, marks=chaos) for name in list(FAULTS)[1:])])
def test_allow_runs_tasks_through_an_outage(fleet, new_redis, fault):
    limiter, (begin, end) = new_redis(config=DURABLE), FAULTS[fault]
    fleet.define(one_task('LeakyBucket("5/s"), on_outage="allow"'), governor_redis_url=limiter.url)
    fleet.start()
    begin(limiter)
    fleet.send("call", range(200))
    fleet.wait(200, seconds=25)
    until(lambda: fault == "full" or all("MainProcess] Redis at" in worker.log() for worker in fleet.workers))
    end(limiter)
    assert 1 <= fleet.log().count("on_outage") <= 6
    until(lambda: fault == "full" or fleet.log().count("answers the limiter again") == 2)
    fleet.send("call", range(200, 212))
    fleet.wait(212)
    assert len(fleet.seen()) == 212
    assert peak(fleet.times()[200:], 1 - SLACK) <= 5


@pytest.mark.parametrize("fault", ["password", "bug"])
def test_an_error_that_is_no_outage_lets_nothing_through(fleet, new_redis, fault):
    limiter = new_redis()
    fleet.define(one_task('LeakyBucket("20/s"), on_outage="allow"'), governor_redis_url=limiter.url)
    fleet.start(1)
    if fault == "password":
        limiter.client.config_set("requirepass", "hunter2")
        limiter.client.client_kill_filter(_type="normal", skipme=True)
    else:
        limiter.client.rpush("{governor}:1:state:api:rate:", "the wrong type")
    fleet.send("call", range(30))
    until(lambda: "Governed tasks are held" in fleet.log())
    time.sleep(2)
    assert fleet.seen() == []
    limiter.client.config_set("requirepass", "")
    limiter.client.delete("{governor}:1:state:api:rate:")
    assert_held(fleet, 30, 20)


def test_flushed_scripts_and_an_empty_restart_need_no_one(fleet, new_redis):
    limiter = new_redis()
    fleet.define(one_task('SlidingWindowLog("20/s")'), governor_redis_url=limiter.url)
    fleet.start()
    fleet.send("call", range(100))
    fleet.wait(20)
    limiter.client.script_flush()
    fleet.wait(50)
    limiter.kill()
    limiter.launch()
    assert_held(fleet, 100, 20)


def test_a_daily_quota_does_not_start_again_with_an_empty_redis(fleet, new_redis):
    limiter = new_redis()
    fleet.define(one_task('SlidingWindowLog("5/d")'), governor_redis_url=limiter.url)
    fleet.start()
    fleet.send("call", range(12))
    fleet.wait(5)
    await_waiting(fleet, 7)
    limiter.kill()
    limiter.launch()
    until(lambda: "lost the limiter's state" in fleet.log())
    await_waiting(fleet, 7)
    time.sleep(1)
    assert len(fleet.seen()) == 5
    assert status(fleet)["state_lost"] is not None
    Governor(fleet.app).resume("api")
    assert_ran_once(fleet, 10)
    await_waiting(fleet, 2)  # resume grants one quota of 5, and no more


@pytest.mark.parametrize(
    ("limit", "park", "message"), [("1/s", True, "could be evicted"), ("100/d", None, "would silently restart")]
)
def test_a_server_that_evicts_anything_is_refused(fleet, new_redis, limit, park, message):
    limiter = new_redis("--maxmemory", "99mb", "--maxmemory-policy", "allkeys-lru")
    fleet.define(one_task(f'LeakyBucket("{limit}")'), governor_redis_url=limiter.url, governor_park=park)
    worker = fleet.launch()
    assert worker.popen.wait(60) != 0
    assert message in worker.log()


def test_the_broker_that_is_also_the_limiter_restarts(fleet, new_redis):
    server = new_redis(config=DURABLE)
    fleet.define(one_task('LeakyBucket("20/s")'), broker_url=server.url)
    fleet.start()
    fleet.send("call", range(80))
    fleet.wait(20)
    server.kill()
    time.sleep(1)
    server.launch()
    assert_held(fleet, 80, 20)


@pytest.mark.parametrize("park", [True, pytest.param(False, marks=chaos)], ids=["parked", "held"])
@pytest.mark.parametrize(
    ("name", "run"), sample(("ask", 2), ("sync", 1), ("enter", 1), chaos=[("ask", 1), ("enter", 2)])
)
def test_a_lost_reply_neither_charges_twice_nor_loses_or_doubles(fleet, new_redis, stack, name, run, park):
    """Loses `run` replies in a row, so that a call's one repeat can be lost too."""
    sha, calls, lost = script(name).sha.encode(), count(1), []

    def answer(command, forward):
        reply = forward()
        if sha in command and not reply.startswith(b"-") and next(calls) % 5 in (1, run) and len(lost) < 12:
            return lost.append(command)
        return reply

    proxy = stack.enter_context(Proxy(new_redis().port, answer))
    # Exactly 40 fit in the quota, so a second charge would leave a task waiting.
    limits = 'SlidingWindowLog("40/d"), SlidingWindowLog("15/s")'
    # Every third task oversleeps its charge, hands it back and asks again.
    hook = "signals.task_prerun.connect(lambda args, **_: time.sleep(0.02 * (args[0] % 3 == 0)), weak=False)"
    fleet.define(one_task(limits) + hook, governor_redis_url=proxy.url, governor_park=park)
    fleet.start()
    for n in range(40):
        fleet.send("call", [n])
        time.sleep(0.01)
    assert_held(fleet, 40, 15)
    assert lost


@chaos
@pytest.mark.parametrize("full", [0.83, 0.92])
def test_a_flood_that_nearly_fills_the_broker_kills_no_worker(fleet, redis, full):
    fleet.define(one_task('LeakyBucket("20/s")'))
    [worker] = fleet.start(1)
    worker.signal_all(signal.SIGSTOP)
    fleet.send("call", [(n, "x" * 1500) for n in range(3000)])
    redis.client.config_set("maxmemory", int(redis.client.info()["used_memory"] / full))
    worker.signal_all(signal.SIGCONT)
    until(lambda: "Redis is nearly full" in fleet.log())
    fleet.wait(len(fleet.seen()) + 60)
    assert worker.alive and status(fleet)["unseen"] == ["celery"]
    redis.client.config_set("maxmemory", 0)
    until(lambda: not redis.client.exists("celery"), what="parking to begin again")
    assert_within(fleet.times(), 20)
