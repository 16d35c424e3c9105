"""Waiting respects the limits that Amazon documents. Small values stand for the large ones where a test needs that."""

import time

import pytest

from governor import Governor
from lab.process import until
from tests.contract.judge import on, stop_all
from tests.support import assert_ran_once, await_waiting, one_task, status

PREFETCH = 8


def hold_backlog(fleet, broker, count, **options):
    fleet.start(1)
    Governor(fleet.app).pause("api")
    broker.send("call", range(count), **options)


def count_sends(broker):
    counts = broker.server.get_call_counts(broker.queue)
    return counts["SendMessage"] + counts["SendMessageBatch"]


@on("sqs", "sqs-fifo", quick="sqs")
def test_the_longest_visibility_timeout_causes_no_copies(fleet, broker):
    broker.set_visibility(43_200)
    fleet.define(one_task('LeakyBucket("50/s")'))
    hold_backlog(fleet, broker, 8, MessageGroupId="group")
    sent_count = count_sends(broker)
    time.sleep(2.5)
    Governor(fleet.app).resume("api")
    assert_ran_once(fleet, 8)
    assert count_sends(broker) == sent_count
    assert broker.kind == "sqs" or fleet.seen() == list(map(str, range(8)))


@on("sqs", "sqs-fifo")
def test_a_task_outwaits_the_limit_on_visibility(fleet, broker):
    broker.set_visibility(3)
    broker.server.set_rules(broker.queue, max_visibility_seconds=9)
    fleet.define(one_task('LeakyBucket("50/s")'))
    hold_backlog(fleet, broker, 8, MessageGroupId="group")
    time.sleep(20)
    Governor(fleet.app).resume("api")
    assert_ran_once(fleet, 8)
    assert broker.kind == "sqs" or fleet.seen() == list(map(str, range(8)))


@on("sqs")
def test_a_backlog_outwaits_the_retention_period_though_the_worker_is_full(fleet, broker):
    broker.server.client.set_queue_attributes(QueueUrl=broker.url, Attributes={"MessageRetentionPeriod": "12"})
    short_delay = "from governor.app.brokers import sqs\nsqs.MIN_SPILL_DELAY_SECONDS = 1\n"
    fleet.define(short_delay + one_task('LeakyBucket("100/s")'), governor_keep=10)
    hold_backlog(fleet, broker, 80)
    time.sleep(30)
    Governor(fleet.app).resume("api")
    assert_ran_once(fleet, 80)


@on("sqs")
def test_a_backlog_leaves_room_in_the_in_flight_quota(fleet, broker):
    broker.server.set_rules(broker.queue, max_in_flight=120)
    scaled = """
from governor.app.brokers import sqs
sqs.MAX_IN_FLIGHT, sqs.MIN_SPILL_DELAY_SECONDS = 40, 8
sqs.SqsAdapter.get_refresh_interval = lambda *_: 0.1
"""
    fleet.define(scaled + one_task('LeakyBucket("100/s")'))
    hold_backlog(fleet, broker, 200)
    broker.send("plain", [0])
    fleet.wait(1, "plain")
    Governor(fleet.app).resume("api")
    assert_ran_once(fleet, 200)


@pytest.mark.parametrize("cause", ["SendMessage", "GetQueueAttributes", "maxReceiveCount"])
@on("sqs")
def test_a_queue_that_cannot_be_made_safe_gets_only_the_prefetch(fleet, broker, cause):
    fleet.define(one_task('LeakyBucket("100/s")'), governor_park=True)
    broker.send("plain", [0])
    if cause == "maxReceiveCount":
        broker.server.add_dead_letter_queue(broker.url, max_receive_count=1)
    broker.send("call", range(40))
    broker.server.set_rules(broker.queue, denied_actions=[cause])
    # To declare a queue, kombu itself needs GetQueueAttributes.
    undeclared = f"from kombu import Queue\napp.conf.task_queues = [Queue({broker.queue!r}, no_declare=True)]\n"
    fleet.define(undeclared + one_task('LeakyBucket("1/h")'))
    fleet.start(1)
    assert cause in fleet.log()
    await_waiting(fleet, PREFETCH)
    time.sleep(2)
    assert status(fleet)["waiting"] == PREFETCH
    stop_all(fleet)
    until(lambda: broker.depth() == 39, what="all but the first task to be in the queue")


@on("sqs")
def test_a_failed_task_backs_off_as_kombu_has_it(fleet, broker):
    broker.set_visibility(60, on_the_queue_alone=True)
    backoff = {"backoff_policy": {1: 1, 2: 3}, "backoff_tasks": ["tasks.call"]}
    fleet.settings["broker_transport_options"]["predefined_queues"][broker.queue] |= backoff
    options = "acks_late=True, acks_on_failure=False"
    fleet.define(one_task('LeakyBucket("10/s")', options, "record(n); raise RuntimeError"))
    hold_backlog(fleet, broker, 1)
    await_waiting(fleet, 1)
    Governor(fleet.app).resume("api")
    until(lambda: len(fleet.seen()) == 3, what="two more runs")
    first, second, third = fleet.times()
    assert second - first >= 1 and third - second >= 3
