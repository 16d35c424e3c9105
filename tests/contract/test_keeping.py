"""Without parking, workers keep the waiting messages. That must hold up neither other tasks nor other workers."""

import time

import psutil
import pytest
from kombu import Queue

from governor import Governor, LeakyBucket, Policy
from lab.process import until
from tests.brokers import KINDS
from tests.contract.judge import AMQP, GATED, WORK, assert_used, on, stop_all
from tests.support import assert_held, await_waiting, celery, one_task, overlap, status


@pytest.fixture(autouse=True)
def unparked(fleet):
    fleet.settings["governor_park"] = False


def megabytes(fleet):
    return sum(psutil.Process(worker.popen.pid).memory_info().rss for worker in fleet.workers) / 2**20


@on("redis", *AMQP)
@pytest.mark.alone
def test_three_workers_take_in_a_flood_of_30_000(fleet, broker):
    flood, governor = 30_000, Governor(fleet.app)
    # A confirmation for each message would make sending them the slowest part.
    fleet.define(one_task('LeakyBucket("20/s")'), result_backend=None, broker_transport_options={})
    fleet.start(3)
    before = megabytes(fleet)
    governor.pause("api")
    broker.send("call", range(flood))
    broker.send("plain", [0])
    fleet.wait(1, "plain", seconds=120)
    until(lambda: status(fleet)["waiting"] == flood, 120, "status to see the whole flood")
    assert megabytes(fleet) - before < 100
    assert status(fleet)["unseen"] == []
    governor.resume("api")
    fleet.wait(60)
    assert_used(fleet.times(), 20)
    governor.pause("api")
    time.sleep(1)
    started = len(fleet.seen())
    assert 0.9 * flood < governor.purge("api") <= flood - started  # it ends those in mid-hop too, but cannot count them
    governor.resume("api")
    broker.send("call", [-1])
    until(lambda: "-1" in fleet.seen(), 120, "a task sent after the purge")
    assert len(fleet.seen()) == started + 1


@on("redis", *AMQP, "sqs", quick="rabbitmq4")
def test_past_what_a_worker_keeps_only_that_queue_waits(fleet, broker):
    count, governor = 200, Governor(fleet.app)
    fleet.define(one_task('LeakyBucket("100/s")'), governor_keep=40)
    fleet.start(1, "--queues", f"{broker.queue},{broker.side}")
    governor.pause("api")
    broker.send("call", range(count))
    until(lambda: status(fleet)["unseen"] == [broker.queue], what="status to name the queue")
    broker.send("plain", range(20), queue=broker.side)
    fleet.wait(20, "plain")
    assert 40 <= status(fleet)["waiting"] < 100
    assert broker.queue in celery(fleet, "governor", "status").stdout
    purge = celery(fleet, "governor", "purge", "api", "--yes")
    assert broker.queue in purge.stdout + purge.stderr

    governor.resume("api")
    broker.send("call", [-1])
    until(lambda: "-1" in fleet.seen(), 60, "the queue to be consumed to its end")
    until(lambda: (row := status(fleet))["waiting"] == 0 and row["unseen"] == [], what="the line to empty")
    assert len(fleet.seen()) == len(set(fleet.seen())) <= count + 1 - 40
    [line] = [line for line in fleet.log().splitlines() if "keeps the most that it can" in line]
    assert broker.queue in line and "governor_park" in line


@on(*KINDS, quick="rabbitmq3")
def test_a_worker_that_drains_holds_back_no_task(fleet, broker):
    fleet.define(one_task('LeakyBucket("30/s"), Concurrency(1)') + GATED)
    [old] = fleet.start(1)
    broker.send("blocker", [0])
    fleet.wait(1, "blocker")
    Governor(fleet.app).pause("api")
    broker.send("call", range(60))
    await_waiting(fleet, 60)
    fleet.start(1)
    Governor(fleet.app).resume("api")
    fleet.wait(5)
    old.popen.terminate()
    assert_held(fleet, 60, 30)
    assert old.alive


@on(*KINDS, quick="rabbitmq4-quorum")
@pytest.mark.alone
def test_a_worker_that_is_always_full_holds_back_no_task_and_no_slot(fleet, broker):
    fleet.define(one_task('LeakyBucket("20/s"), Concurrency(1)') + GATED)
    fleet.start(1)
    Governor(fleet.app).pause("api")
    broker.send("call", range(50))
    await_waiting(fleet, 50)
    broker.send("blocker", range(2))
    fleet.wait(2, "blocker")
    Governor(fleet.app).resume("api")
    fleet.start(1)
    assert_held(fleet, 50, 20)
    assert_used(fleet.times(), 20)


@on("redis", *AMQP, quick="redis")
def test_a_cancelled_consumer_starts_and_holds_back_no_task(fleet, broker):
    fleet.define(one_task('LeakyBucket("30/s")', body='record(n); record(self.request.hostname, "host")'))
    fleet.start(1, "--queues", f"{broker.queue},{broker.side}")
    Governor(fleet.app).pause("api")
    broker.send("call", range(40))
    await_waiting(fleet, 40)
    assert fleet.app.control.cancel_consumer(broker.queue, reply=True, limit=1, timeout=30)
    Governor(fleet.app).resume("api")
    fleet.start(1)
    assert_held(fleet, 40, 30)
    assert set(fleet.seen("host")) == {"w1@lab"}


@on("redis", "rabbitmq3")
def test_a_backlog_leaves_a_worker_without_prefetch_reading_its_other_queues(fleet, broker):
    fleet.define(one_task('LeakyBucket("5/s")', body=WORK), worker_disable_prefetch=True)
    fleet.start(1, "--queues", f"{broker.queue},{broker.side}")
    Governor(fleet.app).pause("api")
    broker.send("call", range(200))
    await_waiting(fleet, 200)
    Governor(fleet.app).resume("api")
    fleet.wait(4)
    broker.send("plain", [0], queue=broker.side)
    fleet.wait(1, "plain", seconds=20)
    assert overlap(fleet) == 2


@on("sqs-fifo", quick="sqs-fifo")
def test_a_fifo_group_keeps_its_order(fleet, broker):
    fleet.define(one_task('LeakyBucket("10/s")'), governor_hop=0.5)
    for group in "ab":
        broker.send("call", [f"{group}{n:02}" for n in range(15)], MessageGroupId=group)
    fleet.start(2)
    assert_held(fleet, 30, 10)
    for group in "ab":
        assert [n for n in fleet.seen() if n[0] == group] == [f"{group}{n:02}" for n in range(15)]


@pytest.mark.parametrize("park", [False, pytest.param(True, marks=pytest.mark.chaos)], ids=["held", "parked"])
@on("redis", *AMQP, quick="rabbitmq3")
def test_a_message_keeps_its_redelivered_flag_and_gains_none(fleet, broker, park):
    body = "record(f\"{n} {bool(self.request.delivery_info['redelivered'])}\")"
    fleet.define(one_task('LeakyBucket("20/s")', body=body), governor_hop=0.5, governor_park=park)
    broker.send("call", ["again"])
    with fleet.app.connection() as connection:
        until(Queue(broker.queue)(connection).get).requeue()
    Governor(fleet.app).pause(Policy("api", LeakyBucket("20/s")))
    broker.send("call", ["fresh"])
    fleet.start(1)
    await_waiting(fleet, 2)
    time.sleep(1.5)
    Governor(fleet.app).resume("api")
    fleet.wait(2)
    assert sorted(fleet.seen()) == ["again True", "fresh False"]


def test_a_broker_that_cannot_be_made_safe_is_refused(fleet, redis):
    # Kafka acknowledges by offset, so one task that starts would take every earlier one with it.
    (fleet.folder / "offsets.py").write_text(
        "from kombu.transport import memory\nclass Transport(memory.Transport):\n    driver_type = 'kafka'\n"
    )
    settings = {"broker_url": "memory://", "broker_transport": "offsets:Transport", "governor_redis_url": redis.url}
    fleet.define(one_task('LeakyBucket("1/s")'), **settings)
    worker = fleet.launch()
    until(lambda: not worker.alive or fleet.seen("ready"), 60)
    assert not fleet.seen("ready") and worker.popen.returncode != 0
    assert any("celery-governor" in line and "kafka" in line.lower() for line in worker.log().splitlines())


@on("redis", *AMQP, "sqs", quick="redis")
def test_the_last_worker_to_leave_parked_tasks_leaves_a_message_for_the_autoscaler(fleet, broker):
    fleet.define(one_task('LeakyBucket("20/s")'), governor_park=True)
    first, _ = fleet.start(2)
    Governor(fleet.app).pause("api")
    broker.send("call", range(30))
    await_waiting(fleet, 30)
    first.stop()
    until(lambda: broker.depth() == 0, what="the queue to be empty while a worker is up")
    stop_all(fleet)
    until(lambda: broker.depth() == 1, 15, "one message in the queue")
    fleet.start(1)
    Governor(fleet.app).resume("api")
    assert_held(fleet, 30, 20)
    stop_all(fleet)
    assert broker.depth() == 0
    assert "Traceback" not in fleet.log()


@on("redis", *AMQP, quick="rabbitmq4")
def test_other_tasks_get_in_while_a_purge_and_a_flood_keep_the_pool_busy(fleet, broker):
    hook = "signals.task_failure.connect(lambda **_: (time.sleep(0.1), record(0, 'failed')), weak=False)\n"
    fleet.define(one_task('LeakyBucket("1/s")') + hook)
    fleet.start(1)
    governor = Governor(fleet.app)
    governor.pause("api")
    broker.send("call", range(600))
    await_waiting(fleet, 600)
    governor.purge("api")
    fleet.wait(1, "failed")
    broker.send("call", range(40))
    broker.send("plain", [0])
    fleet.wait(1, "plain")
    assert len(fleet.seen("failed")) < 400
