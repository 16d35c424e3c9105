"""Busy workers far below their limits, which admit tasks without a call for each."""

import signal
import time

import pytest

from governor import Governor
from lab.process import until
from tests.support import SLACK, await_waiting, one_task, status


def stage(fleet, redis, count, **options):
    fleet.send("call", range(count), queue="staged", routing_key="celery", **options)
    return lambda: redis.client.rename("staged", "celery")


def promised(redis):
    return redis.client.exists("{governor}:1:advances")


@pytest.mark.parametrize("pool", ["prefork", pytest.param("gevent", marks=pytest.mark.chaos)])
def test_a_quota_is_used_to_the_last_start_and_no_further(fleet, redis, pool):
    fleet.define(one_task('SlidingWindowLog("900/d")'))
    land = stage(fleet, redis, 950)
    # Celery's green pools read nothing for 2 s whenever their prefetch is full.
    fleet.start(2, "--pool", pool, *["--prefetch-multiplier", "200"] * (pool == "gevent"))
    land()
    await_waiting(fleet, 50)
    fleet.wait(900)
    until(lambda: not promised(redis))
    assert len(fleet.seen()) == len(set(fleet.seen())) == 900
    assert int(redis.client.hget("{governor}:1:policy:api", "admitted")) == 900


@pytest.mark.parametrize(
    "stop", ["pause", *(pytest.param(stop, marks=pytest.mark.chaos) for stop in ("set", "refusal"))]
)
def test_a_change_ends_every_advance(fleet, redis, stop):
    body = """record(n); time.sleep(0.001)
    if os.path.exists("refuse"): os.rename("refuse", "refused"); record(n, "refused"); raise RetryAfter(60)"""
    fleet.define(one_task('TokenBucket("100000/d")', body=body))
    land, governor = stage(fleet, redis, 700), Governor(fleet.app)
    fleet.start(1)
    land()
    until(lambda: promised(redis), what="an advance")
    if stop == "refusal":
        (fleet.folder / "refuse").touch()
        until(lambda: status(fleet)["holds"])
    else:
        governor.pause("api") if stop == "pause" else governor.set("api", "1/d")
    stopped = time.time()
    until(lambda: not redis.client.exists("celery") and not promised(redis))
    assert sum(at > stopped + 0.2 + SLACK for at in fleet.times()) <= 1
    governor.resume("api") if stop != "set" else governor.set("api", "100000/s")
    fleet.wait(700)
    assert len(fleet.seen()) == 700 + (stop == "refusal")


@pytest.mark.chaos
def test_a_promised_task_that_is_late_for_its_start_waits_like_any_other(fleet, redis):
    stall = """
@signals.task_prerun.connect
def stall(args, **_):
    if os.path.exists("stall"):
        os.rename("stall", "stalled"); record(args[0], "stalled")
        while not os.path.exists("go"): time.sleep(0.01)
"""
    fleet.define(one_task('TokenBucket("100000/d")') + stall, governor_park=False)
    land, governor = stage(fleet, redis, 500), Governor(fleet.app)
    [worker] = fleet.start(1, "-c", "1")
    land()
    until(lambda: promised(redis), what="an advance")
    (fleet.folder / "stall").touch()
    fleet.wait(1, "stalled")
    governor.pause("api")
    until(lambda: not promised(redis))
    time.sleep(0.05)
    (fleet.folder / "go").touch()
    await_waiting(fleet, 500 - len(fleet.seen()))
    assert fleet.seen("stalled")[0] not in fleet.seen()
    worker.popen.send_signal(signal.SIGTERM)
    worker.popen.wait(30)
    governor.resume("api")
    fleet.start(1)
    fleet.wait(500)
    assert len(fleet.seen()) == 500


@pytest.mark.chaos
def test_a_worker_that_drains_holds_back_none_of_the_tasks_that_were_to_use_its_advance(fleet, redis):
    body = """record(n); time.sleep(0.001)
    if os.path.exists("stall"): os.rename("stall", "stalled"); record(n, "stalled"); time.sleep(120)"""
    fleet.define(one_task('TokenBucket("100000/d")', body=body))
    land = stage(fleet, redis, 700)
    [worker] = fleet.start(1, "-c", "1")
    land()
    until(lambda: promised(redis), what="an advance")
    fleet.wait(len(fleet.seen()) + 20)
    (fleet.folder / "stall").touch()
    fleet.wait(1, "stalled")
    worker.popen.send_signal(signal.SIGTERM)
    fleet.start(1)
    fleet.wait(700)
