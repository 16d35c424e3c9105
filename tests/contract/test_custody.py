"""Faults that strike while a task passes from one owner to the next. It must still end, and only once."""

import signal
import time
from collections import Counter

import pytest

from governor import Governor
from lab.process import until
from lab.servers import Relay
from tests.contract.judge import (
    AMQP,
    GATED,
    LOST_IN_A_BREAK,
    WORK,
    assert_no_worse_than_celery,
    await_rest,
    on,
    stop_all,
)
from tests.support import assert_held, assert_ran_once, assert_within, await_waiting, one_task, overlap, status

either_mode = pytest.mark.parametrize("park", [False, True], ids=["held", "parked"])
FAILED = """
@signals.task_failure.connect
def failed(args, exception, **_):
    record(args[0], "failed")
"""


@pytest.fixture(autouse=True)
def unparked(fleet):
    fleet.settings["governor_park"] = False


def assert_no_copy_is_left(broker, count, limit):
    broker.fleet.wait(count, seconds=60 + count / 30)
    assert_held(broker.fleet, count, limit)
    await_rest(broker, count, 0)
    stop_all(broker.fleet)
    assert (len(broker.fleet.seen()), broker.depth()) == (count, 0)


@either_mode
@on("redis")
def test_a_big_green_pool_acknowledges_everything_once(fleet, broker, park):
    fleet.define(one_task('LeakyBucket("1/s", key="tenant")', body="record(n); time.sleep(0.1)"), governor_park=park)
    broker.send("call", [(n, n // 4) for n in range(4000)])
    fleet.start(1, "--pool", "gevent", "--concurrency", "300")
    assert_no_copy_is_left(broker, 4000, 1000)


@pytest.mark.parametrize("pool", ["gevent", "eventlet"])
@on(*AMQP)
def test_a_green_pool_of_1_000_is_killed_as_it_takes_in_a_flood(fleet, broker, pool):
    fleet.define(one_task('LeakyBucket("10/s")'))
    broker.send("call", range(1500))
    [worker] = fleet.start(1, "--pool", pool, "--concurrency", "1000")
    time.sleep(1)
    worker.kill()
    until(lambda: len(fleet.seen()) + broker.depth() >= 1500 - LOST_IN_A_BREAK, 20, "the rest to be in the queue")


@on(*AMQP)
def test_a_memory_alarm_in_rabbitmq(fleet, broker):
    """RabbitMQ stops reading from those who publish, so a copy that seemed to fail arrives after all."""
    fleet.define(one_task('LeakyBucket("10/s")'), governor_hop=1)
    fleet.start(1)
    Governor(fleet.app).pause("api")
    broker.send("call", range(20))
    await_waiting(fleet, 20)
    try:
        broker.server.ctl("set_vm_memory_high_watermark", "0.000001")
        time.sleep(10)
    finally:
        broker.server.ctl("set_vm_memory_high_watermark", "0.4")
    time.sleep(3)
    Governor(fleet.app).resume("api")
    assert_no_copy_is_left(broker, 20, 10)


@either_mode
@on("redis", "rabbitmq3", "rabbitmq4-quorum", "sqs")
def test_the_limiter_freezes_for_longer_than_the_hop(fleet, broker, new_redis, park):
    """When it thaws, it carries out the requests that the workers had given up on."""
    limiter = new_redis()
    fleet.define(one_task('LeakyBucket("50/s")'), governor_redis_url=limiter.url, governor_park=park, governor_hop=1)
    fleet.start(2)
    Governor(fleet.app).pause("api")
    broker.send("call", range(50))
    await_waiting(fleet, 50)
    limiter.signal_all(signal.SIGSTOP)
    broker.send("call", range(50, 100))
    time.sleep(6)
    limiter.signal_all(signal.SIGCONT)
    Governor(fleet.app).resume("api")
    assert_no_copy_is_left(broker, 100, 50)


@on("sqs", "sqs-fifo")
def test_a_wait_past_a_visibility_timeout_that_only_the_queue_knows(fleet, broker):
    broker.set_visibility(4, on_the_queue_alone=True)
    # With acks_late, since moto forgets the deduplication id of a message as soon as it is deleted.
    fleet.define(one_task('LeakyBucket("10/s")', "acks_late=True"))
    fleet.start(2)
    Governor(fleet.app).pause("api")
    broker.send("call", range(20))
    await_waiting(fleet, 20)
    time.sleep(6)
    assert status(fleet)["waiting"] == 20
    Governor(fleet.app).resume("api")
    assert_no_copy_is_left(broker, 20, 10)


@on("redis", *AMQP, quick="rabbitmq4")
def test_a_worker_that_loses_its_broker_holds_back_no_task(fleet, broker, new_redis, stack, tmp_path):
    relay = stack.enter_context(Relay(tmp_path, broker.server.port))
    fleet.define(one_task('LeakyBucket("30/s"), Concurrency(1)'), governor_redis_url=new_redis().url)
    [cut_off] = fleet.start(
        1, env={"CELERY_BROKER_URL": broker.server.url.replace(str(broker.server.port), str(relay.port))}
    )
    Governor(fleet.app).pause("api")
    broker.send("call", range(40))
    await_waiting(fleet, 40)
    relay.kill()
    until(lambda: "Connection to broker lost" in cut_off.log())
    broker.restore()  # the worker that held them cannot acknowledge them, just as if it were dead
    fleet.start(1)
    Governor(fleet.app).resume("api")
    assert_held(fleet, 40, 30)


@pytest.mark.parametrize("pool", ["threads", "prefork"])
@on("redis", "rabbitmq3")
def test_a_slot_is_held_across_a_reconnect(fleet, broker, pool):
    """The task is queued behind a full pool when the connection drops, and then outlasts a lease."""
    fleet.define(one_task("Concurrency(1)", body=WORK) + GATED)
    [worker] = fleet.start(1, "--pool", pool)
    broker.send("blocker", range(2))
    fleet.wait(2, "blocker")
    broker.send("call", [(0, "", 20)])
    time.sleep(2)
    broker.interrupt()
    until(lambda: "Connection to broker lost" in worker.log())
    (fleet.folder / "go").touch()
    fleet.wait(1)
    broker.send("call", [(1, "", 0)])
    fleet.wait(2, "end", seconds=90)
    assert overlap(fleet) == 1


@on(*AMQP)
def test_a_reconnect_in_a_backlog_leaves_the_prefetch_whole(fleet, broker):
    fleet.define(one_task('LeakyBucket("10/s")') + GATED, task_acks_late=True)
    fleet.start(1, "--concurrency", "4")
    broker.send("call", range(80))
    fleet.wait(5)
    began = time.time()
    broker.interrupt()
    dropped = began, time.time() + 1
    await_rest(broker, 80, 0)
    assert_no_worse_than_celery(fleet, 80, [dropped], 0)
    assert_within(fleet.times(), 10)
    broker.send("blocker", range(4))
    fleet.wait(4, "blocker", seconds=20)


@either_mode
@pytest.mark.parametrize("bound", ["expires", "max_wait"])
@on("redis", "rabbitmq3")
def test_a_task_ends_once_when_its_time_runs_out_in_a_full_worker(fleet, broker, bound, park):
    policy = 'LeakyBucket("2/s")' + ", max_wait=10" * (bound == "max_wait")
    fleet.define(one_task(policy) + GATED + FAILED, governor_park=park)
    fleet.start(1)
    broker.send("call", range(12), **({"expires": 10} if bound == "expires" else {}))
    time.sleep(1)
    broker.send("blocker", range(2))
    fleet.wait(2, "blocker")
    time.sleep(6)
    fleet.start(1)
    time.sleep(6)
    (fleet.folder / "go").touch()
    until(lambda: len({*fleet.seen(), *fleet.seen("failed")}) == 12, what="every task to end")
    time.sleep(3)
    assert Counter(fleet.seen() + fleet.seen("failed")) == Counter(map(str, range(12)))
    assert fleet.seen() and fleet.seen("failed")


@on(*AMQP, quick="rabbitmq3")
def test_max_waiting_is_exact_through_hops(fleet, broker):
    fleet.define(one_task('LeakyBucket("20/s"), max_waiting=3') + FAILED, governor_hop=0.3)
    fleet.start(2)
    Governor(fleet.app).pause("api")
    broker.send("call", range(3))
    await_waiting(fleet, 3)
    # The workers come back to hops that are due, and to newcomers that are ahead of any copy in the queue.
    for worker in fleet.workers:
        worker.signal_all(signal.SIGSTOP)
    broker.send("call", range(3, 203))
    time.sleep(0.5)
    for worker in fleet.workers:
        worker.signal_all(signal.SIGCONT)
    fleet.wait(200, "failed", seconds=20)
    Governor(fleet.app).resume("api")
    assert_ran_once(fleet, 3)
    assert (sorted(fleet.seen()), len(fleet.seen("failed"))) == (["0", "1", "2"], 200)


@on("redis", "rabbitmq3")
def test_a_full_line_keeps_its_places_when_all_hops_fall_due_at_once(fleet, broker):
    fleet.define(one_task('LeakyBucket("400/s"), max_waiting=800') + FAILED, governor_hop=3)
    stalled, _ = fleet.start(2)
    Governor(fleet.app).pause("api")
    broker.send("call", range(800))
    await_waiting(fleet, 800)
    for _ in range(3):
        stalled.signal_all(signal.SIGSTOP)
        time.sleep(3)
        stalled.signal_all(signal.SIGCONT)
        time.sleep(2)
    assert fleet.seen("failed") == []
    Governor(fleet.app).resume("api")
    assert_no_copy_is_left(broker, 800, 400)
