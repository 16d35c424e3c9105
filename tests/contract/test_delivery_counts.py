"""A delivery in which a task only waited does not count, and one that reached its body does, across copies."""

import time

import pytest
from kombu import Exchange, Queue

from governor import Governor
from lab.process import until
from tests.contract.judge import AMQP, GATED, on, stop_all
from tests.support import assert_ran_once, await_waiting, one_task, status

REJECT = "from celery.exceptions import Reject\n"
RECORD_FLAG = "record(n); record(f\"{n} {bool(self.request.delivery_info['redelivered'])}\", 'flag')"


def limit_deliveries(broker, max_redelivery_count):
    """Returns a function that counts the dead-lettered messages. On RabbitMQ the limit is a policy, which is hidden."""
    if broker.kind.startswith("sqs"):
        url = broker.server.add_dead_letter_queue(broker.url, max_receive_count=max_redelivery_count + 1)

        def count_in_sqs():
            attributes = broker.server.client.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]
            return int(attributes["ApproximateNumberOfMessages"])

        return count_in_sqs
    definition = f'{{"delivery-limit": {max_redelivery_count}, "dead-letter-exchange": "{broker.side}"}}'
    broker.server.ctl("set_policy", broker.queue, f"^{broker.queue}$", definition, "--apply-to", "queues")

    def count_in_rabbitmq():
        with broker.fleet.app.connection() as connection:
            queue = Queue(broker.side, Exchange(broker.side, "fanout"))(connection)
            queue.declare()
            return queue.queue_declare(passive=True).message_count

    count_in_rabbitmq()
    return count_in_rabbitmq


def count_unacked(broker):
    if broker.kind == "sqs":
        attributes = broker.server.client.get_queue_attributes(QueueUrl=broker.url, AttributeNames=["All"])
        return int(attributes["Attributes"]["ApproximateNumberOfMessagesNotVisible"])
    return status(broker.fleet)["waiting"]


@on("rabbitmq4-quorum", "sqs", quick="rabbitmq4-quorum")
def test_warm_restarts_use_up_no_delivery(fleet, broker):
    fleet.define(one_task('LeakyBucket("100/s")', body=RECORD_FLAG))
    count_dead_letters = limit_deliveries(broker, int(broker.kind == "sqs"))
    for index in range(3):
        fleet.start(1)
        if index == 0:
            Governor(fleet.app).pause("api")
            broker.send("call", range(60))
        until(lambda: count_unacked(broker) == 60 and status(fleet)["in_broker"] == 0, what="the worker to hold all")
        stop_all(fleet)
    fleet.start(1)
    Governor(fleet.app).resume("api")
    assert_ran_once(fleet, 60)
    assert sorted(fleet.seen("flag")) == sorted(f"{n} False" for n in range(60))
    assert count_dead_letters() == 0


@on("rabbitmq4-quorum", "sqs")
def test_a_crash_loop_dead_letters_no_waiting_task(fleet, broker):
    """Each worker lives until it has replaced the messages that the last one held."""
    if broker.kind == "sqs":
        broker.set_visibility(2)
    fleet.define(one_task('LeakyBucket("100/s")', body=RECORD_FLAG))
    count_dead_letters = limit_deliveries(broker, 1)
    [worker] = fleet.start(1)
    Governor(fleet.app).pause("api")
    broker.send("call", range(100))
    await_waiting(fleet, 100)
    for index in range(3):
        worker.kill()
        [worker] = fleet.start(1)
        time.sleep(10 * (broker.kind == "sqs"))  # their visibility had been extended to 8 s
        for _ in range(2):  # the first passes the redelivered messages, and the second their copies
            broker.send("plain", [f"{index} {_}"])
            fleet.wait(2 * index + _ + 1, "plain")
            time.sleep(1)
    Governor(fleet.app).resume("api")
    assert_ran_once(fleet, 100)
    assert sorted(fleet.seen("flag")) == sorted(f"{n} False" for n in range(100))
    assert count_dead_letters() == 0


@pytest.mark.parametrize("is_parked", [False, pytest.param(True, marks=pytest.mark.chaos)], ids=["held", "parked"])
@on("rabbitmq4-quorum", "sqs", quick="rabbitmq4-quorum")
def test_a_poison_message_reaches_its_delivery_limit_though_it_waits_between_runs(fleet, broker, is_parked):
    source = REJECT + one_task('LeakyBucket("1/0.7s")', "acks_late=True", "record(n); raise Reject(requeue=True)")
    fleet.define(source, governor_hop=0.3, governor_park=is_parked)
    count_dead_letters = limit_deliveries(broker, 3)
    fleet.start(1)
    broker.send("call", [0])
    until(lambda: count_dead_letters() == 1 or len(fleet.seen()) > 4, 60, "the message to be dead-lettered")
    assert len(fleet.seen()) == 4


@on("rabbitmq4-quorum", "sqs")
def test_a_parked_task_that_rejects_itself_is_dead_lettered(fleet, broker):
    if broker.kind == "sqs":
        broker.set_visibility(2)
    source = REJECT + one_task('LeakyBucket("2/s")', "acks_late=True", "record(n); raise Reject(requeue=False)")
    fleet.define(source, governor_park=True)
    count_dead_letters = limit_deliveries(broker, 1)
    fleet.start(1)
    broker.send("call", range(4))
    until(lambda: count_dead_letters() == 4, 60, "the messages to be dead-lettered")
    assert len(fleet.seen()) == (8 if broker.kind == "sqs" else 4)  # SQS redelivers up to its maxReceiveCount


@pytest.mark.parametrize("mode", ["parked", *(pytest.param(one, marks=pytest.mark.chaos) for one in ("held", "lent"))])
@on("redis", *AMQP[:2], quick="redis")
def test_a_task_that_requeues_itself_goes_to_the_back_and_is_redelivered(fleet, broker, mode):
    body = f"{RECORD_FLAG}\n    if n == 1 and not os.path.exists('stop'): raise Reject(requeue=True)"
    fleet.define(
        REJECT + one_task('LeakyBucket("10/s")', "acks_late=True", body) + GATED, governor_park=mode == "parked"
    )
    fleet.start(1)
    Governor(fleet.app).pause("api")
    broker.send("call", range(10))
    await_waiting(fleet, 10)
    if mode == "lent":
        broker.send("blocker", range(2))
        fleet.wait(2, "blocker")
        fleet.start(1)
    Governor(fleet.app).resume("api")
    fleet.wait(10)
    until(lambda: fleet.seen().count("1") >= 3, what="two more runs")
    assert fleet.seen()[: fleet.seen().index("9")].count("1") == 1
    assert [flag for flag in fleet.seen("flag") if flag.startswith("1 ")][:3] == ["1 False", "1 True", "1 True"]


@on("redis", *AMQP[:2])
def test_a_restart_marks_no_waiting_task_as_redelivered(fleet, broker):
    fleet.define(one_task('LeakyBucket("100/s")', body=RECORD_FLAG), governor_park=False)
    fleet.start(1)
    Governor(fleet.app).pause("api")
    broker.send("call", range(40))
    await_waiting(fleet, 40)
    stop_all(fleet)
    fleet.start(1)
    Governor(fleet.app).resume("api")
    assert_ran_once(fleet, 40)
    assert sorted(fleet.seen("flag")) == sorted(f"{n} False" for n in range(40))
