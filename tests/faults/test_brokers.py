import subprocess
import sys
import time
import uuid

import pytest

from governor import Governor
from tests.support import assert_held, assert_ran_once, await_waiting, one_task, quickly_only, sample

chaos = pytest.mark.chaos


def queues(fleet, kind, exchange_type, bindings):
    """Declares queues in both the test's app and the workers' source."""
    source = f"""
from kombu import Exchange, Queue
exchange = Exchange("x{uuid.uuid4().hex}", type="{exchange_type}")
arguments = {{"x-queue-type": "{kind}"}}
app.conf.task_queues = [Queue(name, exchange, key, queue_arguments=arguments) for name, key in {bindings}]
app.conf.task_default_queue = {bindings[0][0]!r}
"""
    names = {"app": fleet.app}
    exec(source, names)
    return source, names["exchange"]


@pytest.mark.parametrize("park", sample(False, chaos=[True]), ids=["held", "parked"])
@pytest.mark.parametrize("exchange_type", sample("topic", chaos=["direct"]))
@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_rabbitmq(fleet, rabbitmq, kind, exchange_type, park):
    name = uuid.uuid4().hex
    # On a topic exchange a second queue takes a copy of each message; a deferral must not make it another.
    bindings = [(name, f"{name}.a"), (f"{name}-audit", f"{name}.*")]
    source, _ = queues(fleet, kind, exchange_type, bindings)
    fleet.define(
        one_task('LeakyBucket("20/s")') + source, broker_url=rabbitmq.url, governor_park=park, governor_hop=0.5
    )
    with fleet.app.connection() as connection:
        audit = fleet.app.conf.task_queues[1](connection)
        audit.declare()
        fleet.start(2, "-Q", name)
        fleet.send("call", range(60))
        assert_held(fleet, 60, 20)
        assert audit.queue_declare(passive=True).message_count == (60 if exchange_type == "topic" else 0)
    assert "Traceback" not in fleet.log()


@pytest.mark.parametrize("kind", sample("quorum", chaos=["classic"]))
def test_a_task_deferred_ten_times_by_less_than_a_second(fleet, rabbitmq, kind):
    source, _ = queues(fleet, kind, "topic", [(name := uuid.uuid4().hex, name)])
    body = "record(n, 'try')\n    if open('records').read().count('try') <= 10: raise RetryAfter(0.2)\n    record(n)"
    fleet.define(one_task('LeakyBucket("20/s")', body=body) + source, broker_url=rabbitmq.url)
    fleet.start(1)
    fleet.send("call", [0])
    assert_ran_once(fleet, 1)
    assert len(fleet.seen("try")) == 11


@chaos
def test_a_wait_past_the_consumer_timeout_and_a_broker_restart(fleet, new_rabbitmq):
    broker = new_rabbitmq("consumer_timeout = 4000\n")
    options = {"broker_url": broker.url, "broker_transport_options": {"confirm_publish": True}, "governor_hop": 1}
    fleet.define(one_task('LeakyBucket("10/s")'), **options)
    fleet.start()
    Governor(fleet.app).pause("api")
    fleet.send("call", range(40))
    time.sleep(6)
    assert "PRECONDITION_FAILED" not in fleet.log()
    Governor(fleet.app).resume("api")
    fleet.wait(10)
    broker.stop()
    broker.launch()
    fleet.wait(40)
    # RabbitMQ delivers again what it had not yet recorded as acknowledged, with or without a limiter.
    assert len(fleet.seen()) <= 44
    assert all(worker.alive for worker in fleet.workers)


@chaos
def test_parked_tasks_ride_out_a_broker_restart(fleet, new_rabbitmq):
    broker = new_rabbitmq()
    fleet.define(one_task('LeakyBucket("10/s")'), broker_url=broker.url, governor_park=True)
    fleet.start()
    fleet.send("call", range(60))
    fleet.wait(20)
    broker.kill()
    broker.launch()
    assert_held(fleet, 60, 10)


@quickly_only("held")
def test_a_wait_past_the_visibility_timeout(either_fleet):
    fleet = either_fleet
    # kombu looks for overdue messages every 100 s or so; this has it look five times a second.
    restore = """
@signals.worker_ready.connect
def restore_often(sender, **_):
    sender.timer.call_repeatedly(0.2, sender.task_consumer.channel.qos.restore_visible, (0, 99, 1))
"""
    source = restore + one_task('LeakyBucket("5/s")')
    fleet.define(source, broker_transport_options={"visibility_timeout": 3})
    fleet.start()
    fleet.send("call", range(35))
    assert_held(fleet, 35, 5)


@quickly_only("parked")
def test_topic_routing_on_redis(either_fleet):
    fleet = either_fleet
    source, exchange = queues(fleet, "classic", "topic", [("mail", "mail.#")])
    fleet.define(one_task('LeakyBucket("20/s")') + source, governor_hop=0.5)
    fleet.start()
    fleet.send("call", range(50), exchange=exchange, routing_key="mail.eu.bulk")
    assert_held(fleet, 50, 20)


def test_fanout_on_redis_gives_each_worker_its_copy(fleet):
    source = "from kombu.common import Broadcast\napp.conf.task_queues = [Broadcast('everyone')]"
    fleet.define(one_task('LeakyBucket("20/s")', body="record(f'{n} {self.request.hostname}')") + source)
    fleet.start()
    exec(source, {"app": fleet.app})
    time.sleep(1)
    fleet.send("call", range(20), queue="everyone", declare=[fleet.app.conf.task_queues[0].exchange])
    assert_held(fleet, 40, 20)


@pytest.mark.parametrize("acks_late", sample(False, chaos=[True]))
@pytest.mark.parametrize("broker", ["rabbitmq3"], indirect=True)
def test_a_failed_publish_loses_nothing(fleet, broker, acks_late):
    broken = "import kombu\ndef refuse(*_, **__): raise OSError('no room')\nkombu.Producer.publish = refuse\n"
    fleet.define(
        broken + one_task('LeakyBucket("20/s")', f"acks_late={acks_late}"), governor_park=False, governor_hop=0.3
    )
    fleet.start()
    fleet.send("call", range(50), queue=broker.queue)
    assert_held(fleet, 50, 20)
    assert 1 <= fleet.log().count("the broker took none back") <= 2


def test_signed_messages_are_parked_whole(fleet, tmp_path):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=producer -keyout signer.key -out signer.pem"
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    signing = """
app.conf.update(security_key="signer.key", security_certificate="signer.pem", security_cert_store="signer.pem",
                task_serializer="auth", accept_content=["auth"], result_backend=None)
app.setup_security()
"""
    fleet.define(signing + one_task('LeakyBucket("10/s")'))
    fleet.start(1)
    Governor(fleet.app).pause("api")
    # Signing switches serializers off for the whole process, so the producer has one of its own.
    send = "import tasks\nfor n in range(20): tasks.call.delay(n)"
    subprocess.run([sys.executable, "-c", send], cwd=tmp_path, check=True)
    await_waiting(fleet, 20)
    Governor(fleet.app).resume("api")
    assert_held(fleet, 20, 10)
