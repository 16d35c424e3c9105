"""A RabbitMQ queue keeps its meaning while tasks wait."""

import time
from contextlib import closing

import pytest
from kombu import Exchange, Queue

from governor import Governor
from governor.app.brokers import create_adapter
from lab.process import until
from tests.contract.judge import AMQP, WORK, on, stop_all
from tests.support import assert_ran_once, await_waiting, celery, one_task, overlap, status

PREFETCH = 8


def define_queue(fleet, broker, source, arguments, **settings):
    if broker.kind.endswith("quorum"):
        arguments = arguments | {"x-queue-type": "quorum"}
    declaration = (
        f"from kombu import Queue\napp.conf.task_queues = [Queue({broker.queue!r}, queue_arguments={arguments})]\n"
    )
    fleet.define(declaration + source, **settings)
    fleet.app.conf.task_queues = [Queue(broker.queue, queue_arguments=arguments)]


@pytest.mark.parametrize("is_parked", [False, True], ids=["held", "parked"])
@on(*AMQP)
def test_a_single_active_consumer_stays_single(fleet, broker, is_parked):
    source = one_task('LeakyBucket("20/s")', body=f"record(self.request.hostname, 'host'); {WORK}")
    define_queue(fleet, broker, source, {"x-single-active-consumer": True}, governor_park=is_parked)
    fleet.start(2, "--concurrency", "1")
    broker.send("call", [(n, "", 0.6 if n % 10 == 5 else 0) for n in range(30)])
    assert_ran_once(fleet, 30)
    assert (len(set(fleet.seen("host"))), overlap(fleet)) == (1, 1)
    assert fleet.seen() == list(map(str, range(30)))


@pytest.mark.parametrize(
    ("arguments", "expected_count"),
    [({"x-message-ttl": 1000}, PREFETCH), pytest.param({"x-max-length": 5}, PREFETCH + 5, marks=pytest.mark.chaos)],
    ids=["ttl", "length"],
)
@on(*AMQP[:2], quick="rabbitmq4")
def test_a_bounded_queue_stays_bounded(fleet, broker, arguments, expected_count):
    define_queue(fleet, broker, one_task('LeakyBucket("100/s")'), arguments)
    fleet.start(1)
    Governor(fleet.app).pause("api")
    broker.send("call", range(PREFETCH))
    await_waiting(fleet, PREFETCH)
    broker.send("call", range(PREFETCH, 50))
    until(lambda: broker.depth() == expected_count - PREFETCH, what="the queue to drop the rest")
    assert status(fleet)["waiting"] == PREFETCH
    Governor(fleet.app).resume("api")
    assert_ran_once(fleet, expected_count)
    assert next(iter(arguments)) in fleet.log()


@on(*AMQP)
def test_a_full_worker_does_not_let_its_queue_expire(fleet, broker):
    define_queue(fleet, broker, one_task('LeakyBucket("200/s")'), {"x-expires": 1000}, governor_keep=20)
    fleet.start(1)
    Governor(fleet.app).pause("api")
    broker.send("call", range(150))
    until(lambda: status(fleet)["unseen"], what="the worker to be full")
    time.sleep(4)
    assert status(fleet)["waiting"] < 100
    Governor(fleet.app).resume("api")
    assert_ran_once(fleet, 150)


@on("rabbitmq4", "rabbitmq4-quorum")
def test_a_worker_that_may_not_publish_holds_only_its_prefetch(fleet, broker):
    user = broker.queue
    broker.server.ctl("add_user", user, "secret")
    broker.server.ctl("set_permissions", user, ".*", r"^(?!amq\.default$).*", ".*")
    url = broker.server.url.replace("guest:guest", f"{user}:secret")
    fleet.define(
        one_task('LeakyBucket("100/s")') + f"app.conf.broker_url = {url!r}", governor_hop=0.5, governor_park=True
    )
    fleet.start(1)
    assert "may not publish" in fleet.log()
    assert "may not publish" in celery(fleet, "governor", "check").stdout
    Governor(fleet.app).pause("api")
    broker.send("call", range(30))
    time.sleep(2)
    assert status(fleet)["waiting"] <= PREFETCH
    stop_all(fleet)
    fleet.start(1)
    Governor(fleet.app).resume("api")
    assert_ran_once(fleet, 30)


@on("rabbitmq4")
def test_copies_go_to_the_broker_that_is_read(fleet, broker, new_redis):
    settings = f"app.conf.update(broker_read_url={broker.server.url!r}, broker_write_url={new_redis().url!r})"
    fleet.define(one_task('LeakyBucket("10/s")') + settings, governor_hop=0.3)
    fleet.start(1)
    broker.send("call", range(20))
    assert_ran_once(fleet, 20)


@on(*AMQP[:2], quick="rabbitmq4")
def test_the_arguments_of_a_queue_that_celery_does_not_declare_are_found(fleet, broker):
    fleet.define("")
    arguments = {"x-max-priority": 5, "x-dead-letter-exchange": "dead", "x-single-active-consumer": True}
    with fleet.app.connection() as connection:
        Queue(broker.queue, Exchange(broker.queue), queue_arguments=arguments)(connection).declare()
        Queue(broker.side, Exchange(broker.queue))(connection).declare()
    fleet.app.conf.task_queues = [Queue(name, no_declare=True) for name in (broker.queue, broker.side)]
    with closing(create_adapter(fleet.app)) as adapter:
        assert adapter.inspect_queue(broker.queue).restriction == "it has x-single-active-consumer"
        assert adapter.inspect_queue(broker.side).restriction == ""


@on(*AMQP[:2], quick="rabbitmq4")
def test_a_copy_for_a_deleted_queue_is_not_confirmed(fleet, broker):
    fleet.define("")
    with closing(create_adapter(fleet.app)) as adapter, pytest.raises(Exception, match="NO_ROUTE"):
        adapter.publish([adapter.create_noop("missing")])
