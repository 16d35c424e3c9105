"""One queue on each kind of broker, behind the same few verbs, so that one test can run on all of them."""

import signal
import time
import uuid
from contextlib import suppress


class Broker:
    ordered = True
    """Whether it delivers in the order of sending."""

    def __init__(self, kind, server, fleet):
        self.kind, self.server, self.fleet = kind, server, fleet
        self.queue = f"q{uuid.uuid4().hex[:12]}" + ".fifo" * (kind == "sqs-fifo")
        self.side = f"side-{self.queue}"
        """A second queue, for the tests that need one."""
        fleet.settings |= {"broker_url": server.url, "task_default_queue": self.queue}

    def send(self, name, calls, **options):
        return self.fleet.send(name, calls, **options)

    def restore(self):
        """Brings back what dead workers had not acknowledged, unless the broker soon does. No worker may be up."""

    def close(self):
        pass


class OnRedis(Broker):
    def depth(self):
        return self.server.client.llen(self.queue) + self.server.client.hlen("unacked")

    def interrupt(self):
        for kind in ("normal", "pubsub"):
            self.server.client.client_kill_filter(_type=kind, skipme=True)

    def restore(self):
        with self.fleet.app.connection() as connection:
            for tag in self.server.client.hkeys("unacked"):
                connection.default_channel.qos.restore_by_tag(tag)


class OnRabbitMQ(Broker):
    def __init__(self, kind, server, fleet):
        super().__init__(kind, server, fleet)
        fleet.settings |= {"broker_transport_options": {"confirm_publish": True}, "control_exchange": self.queue}
        # Celery exits if it reconnects before RabbitMQ has freed its exclusive control queue.
        fleet.settings |= {"control_queue_exclusive": False, "control_queue_durable": True}
        if kind.endswith("quorum"):
            fleet.settings |= {"task_default_queue_type": "quorum", "task_create_missing_queue_type": "quorum"}

    def depth(self):
        """It leaves out what live workers hold."""
        with self.fleet.app.connection() as connection:
            return connection.default_channel.queue_declare(self.queue, passive=True).message_count

    def interrupt(self):
        self.server.ctl("close_all_connections", "a test")

    def close(self):
        for worker in self.fleet.workers:
            worker.kill()
        with self.fleet.app.connection() as connection:
            for queue in (self.queue, self.side):
                with suppress(*connection.channel_errors):
                    connection.channel().queue_delete(queue)


class OnSQS(Broker):
    def __init__(self, kind, server, fleet):
        super().__init__(kind, server, fleet)
        self.ordered = kind == "sqs-fifo"
        self.url = server.create_queue(self.queue, 10)
        self.set_visibility(10)

    def set_visibility(self, seconds, *, on_the_queue_alone=False):
        self.server.client.set_queue_attributes(QueueUrl=self.url, Attributes={"VisibilityTimeout": str(seconds)})
        known = {"predefined_queues": {self.queue: {"url": self.url}}}
        options = known if on_the_queue_alone else {"visibility_timeout": seconds}
        self.fleet.settings["broker_transport_options"] = self.server.options | options

    def send(self, name, calls, **options):
        """On a FIFO queue each message has a deduplication id, and unless told otherwise a group of its own."""
        if self.kind != "sqs-fifo":
            return super().send(name, calls, **options)
        results = []
        for call in calls:
            ids = {"MessageGroupId": uuid.uuid4().hex, "MessageDeduplicationId": uuid.uuid4().hex}
            results += super().send(name, [call], **ids | options)
        return results

    def depth(self):
        counts = self.server.client.get_queue_attributes(QueueUrl=self.url, AttributeNames=["All"])["Attributes"]
        return sum(int(count) for name, count in counts.items() if name.startswith("ApproximateNumberOfMessages"))

    def interrupt(self):
        """There is no lasting connection to drop, so the service stalls instead."""
        self.server.signal_all(signal.SIGSTOP)
        time.sleep(2)
        self.server.signal_all(signal.SIGCONT)


# For each kind: the fixture of its server, and its verbs
KINDS = {
    "redis": ("redis", OnRedis),
    "rabbitmq3": ("rabbitmq", OnRabbitMQ),
    "rabbitmq4": ("rabbitmq4", OnRabbitMQ),
    "rabbitmq4-quorum": ("rabbitmq4", OnRabbitMQ),
    "sqs": ("sqs", OnSQS),
    "sqs-fifo": ("sqs", OnSQS),
}
