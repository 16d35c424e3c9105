"""One deployment's queues on each broker, with a scenario's options, behind one interface."""

import base64
import json
import threading
from contextlib import suppress

from kombu import Connection

from lab.process import until
from lab.servers import Relay
from tests.parity.dimensions import QUORUM
from tests.parity.worker_app import create_queue

VISIBILITY_SECONDS = 600
"""No message times out by itself. `expire_deliveries` stands for the timeout."""

_command_lock, _completed_commands = threading.Lock(), set()


class Queues:
    """`main` has the tasks under test. `side` is for the first worker alone, and has the overflow arguments."""

    def __init__(self, scenario, server, token, stack, work_directory, deployment="production"):
        self.scenario, self.server, self.stack, self.work_directory = scenario, server, stack, work_directory
        self.deployment = deployment
        suffix = ".fifo" if scenario.broker == "sqs_fifo" else ""
        self.main, self.side = f"{scenario.queue}-{token}{suffix}", f"side-{token}{suffix}"
        self.exchange_type = "topic" if scenario.transport == "topic" else "direct"
        self.arguments = {self.main: {}, self.side: {}}
        self.transport_options = scenario.merge_fields("transport_options")
        self.admin_url = server.url
        self.settings = {"broker_url": server.url, "task_default_queue": self.main}
        self.configure()
        self.settings["broker_transport_options"] = self.transport_options

    @property
    def definitions(self):
        return [(name, self.exchange_type, arguments) for name, arguments in self.arguments.items()]

    def connect(self):
        return Connection(self.admin_url, transport_options=self.transport_options)

    def pop_dead_letters(self):
        """Returns task ids, as `pop_messages` does."""
        return []


class RedisQueues(Queues):
    def configure(self):
        self.transport_options = {"visibility_timeout": VISIBILITY_SECONDS} | self.transport_options
        if self.scenario.transport == "prefix":
            self.transport_options["global_keyprefix"] = "prefix:"
        if self.scenario.transport == "write_url":
            self.settings |= {"broker_read_url": self.server.url, "broker_write_url": self.server.url[:-1] + "9"}

    def read_messages(self, name):
        prefix, client = self.transport_options.get("global_keyprefix", ""), self.server.client
        return [message for key in client.keys(f"{prefix}{name}*") for message in client.lrange(key, 0, -1)]

    def count_ready(self, name):
        return len(self.read_messages(name))

    def pop_messages(self, name):
        return [json.loads(message)["properties"]["correlation_id"] for message in self.read_messages(name)]

    def expire_deliveries(self):
        with self.connect() as connection:
            channel = connection.default_channel
            for tag in reversed(channel.client.zrange(channel.unacked_index_key, 0, -1)):
                channel.qos.restore_by_tag(tag)

    def close_connections(self):
        for kind in ("normal", "pubsub"):
            self.server.client.client_kill_filter(_type=kind, skipme=True)


def run_once(server, *arguments):
    """A `rabbitmqctl` command takes a second of CPU time, so scenarios and their two sides share what it creates."""
    with _command_lock:
        if (server, arguments) not in _completed_commands:
            server.ctl(*arguments)
            _completed_commands.add((server, arguments))


class RabbitMQQueues(Queues):
    def configure(self):
        scenario, server = self.scenario, self.server
        self.dead = f"dead-{self.main}"
        common = {"x-queue-type": "quorum"} if scenario.broker in QUORUM else {}
        if any(scenario.get_fields("dead_letters")):
            common |= {"x-dead-letter-exchange": self.dead}
        self.arguments = {
            self.main: common | scenario.merge_fields("queue_arguments"),
            self.side: common | scenario.merge_fields("overflow_arguments"),
        }
        if scenario.queue == "delivery_limit":  # RabbitMQ counts redeliveries
            self.arguments[self.main]["x-delivery-limit"] = scenario.max_deliveries - 1
        elif scenario.queue == "limit_by_policy":
            policy = json.dumps({"delivery-limit": scenario.max_deliveries - 1})
            run_once(server, "set_policy", "parity", "^limit_by_policy-", policy, "--apply-to", "queues")
        user, port = "guest", server.port
        is_production = self.deployment == "production"
        if scenario.queue == "publish_denied" and is_production:
            user = "consumer"
            run_once(server, "add_user", user, "guest")
            run_once(server, "set_permissions", user, ".*", r"^(?!amq\.default$)", ".*")
        if scenario.event == "reconnect":
            self.relay = self.stack.enter_context(Relay(self.work_directory, server.port))
            port = self.relay.port
        url = f"amqp://{user}:guest@127.0.0.1:{port}/"
        # Celery exits if it reconnects before RabbitMQ has freed its exclusive control queue.
        self.settings |= {"control_queue_exclusive": False, "control_queue_durable": True}
        self.settings |= {"broker_url": f"{url}/", "control_exchange": self.main}
        if scenario.transport == "write_url" and is_production:
            run_once(server, "add_vhost", "upstream")
            run_once(server, "set_permissions", "-p", "upstream", user, ".*", ".*", ".*")
            self.settings |= {"broker_read_url": f"{url}/", "broker_write_url": f"{url}upstream"}
        self.connection = self.stack.enter_context(self.connect())
        self.stack.callback(self.delete_queues)
        for definition in (*self.definitions, (self.dead, "fanout", {})):
            create_queue(*definition)(self.connection.default_channel).declare()

    def delete_queues(self):
        for name in (self.main, self.side, self.dead):
            with suppress(*self.connection.channel_errors):
                self.connection.channel().queue_delete(name)

    def count_ready(self, name):
        return self.connection.default_channel.queue_declare(name, passive=True).message_count

    def pop_messages(self, name):
        channel, task_ids = self.connection.default_channel, []
        if self.arguments.get(name, {}).get("x-single-active-consumer"):  # such a quorum queue refuses basic.get
            count = self.count_ready(name)
            consumer_tag = channel.basic_consume(
                name, no_ack=True, callback=lambda one: task_ids.append(one.properties["correlation_id"])
            )
            while len(task_ids) < count:
                self.connection.drain_events(timeout=60)
            channel.basic_cancel(consumer_tag)
            return task_ids
        while message := channel.basic_get(name):
            channel.basic_ack(message.delivery_tag)
            task_ids.append(message.properties.get("correlation_id"))
        return task_ids

    def pop_dead_letters(self):
        return self.pop_messages(self.dead)

    def expire_deliveries(self):
        channel = self.connection.default_channel
        until(lambda: not channel.queue_declare(self.main, passive=True).consumer_count, what="no consumer")

    def close_connections(self):
        self.relay.kill()
        self.relay.launch()


class SQSQueues(Queues):
    def configure(self):
        scenario, server = self.scenario, self.server
        self.admin_url = server.admin_url
        self.transport_options = server.options | {"visibility_timeout": VISIBILITY_SECONDS} | self.transport_options
        has_prefix = scenario.transport == "prefix" or self.deployment == "staging"
        self.prefix = f"{self.deployment}-" if has_prefix else ""
        visibility_seconds = self.transport_options["visibility_timeout"]
        self.urls = {name: server.create_queue(self.prefix + name, visibility_seconds) for name in self.arguments}
        self.stack.callback(self.delete_queues)
        if scenario.transport == "backoff_policy":
            backoff = {"backoff_policy": dict.fromkeys(range(1, 20), 1), "backoff_tasks": ["tasks.call"]}
            queues = {name: {"url": url} | backoff for name, url in self.urls.items()}
            self.transport_options["predefined_queues"] = queues
        elif has_prefix:
            self.transport_options["queue_name_prefix"] = self.prefix
        if scenario.max_deliveries:
            self.urls["dead"] = server.add_dead_letter_queue(self.urls[self.main], scenario.max_deliveries)
        if scenario.queue == "publish_denied":
            server.set_rules(self.prefix + self.main, denied_actions=["SendMessage"])

    def delete_queues(self):
        for url in self.urls.values():
            self.server.client.delete_queue(QueueUrl=url)

    def count_ready(self, name):
        attribute = "ApproximateNumberOfMessages"
        response = self.server.client.get_queue_attributes(QueueUrl=self.urls[name], AttributeNames=[attribute])
        return int(response["Attributes"][attribute])

    def pop_messages(self, name):
        client, url, task_ids = self.server.client, self.urls[name], []
        while messages := client.receive_message(QueueUrl=url, MaxNumberOfMessages=10).get("Messages"):
            for message in messages:
                client.delete_message(QueueUrl=url, ReceiptHandle=message["ReceiptHandle"])
                task_ids.append(json.loads(base64.b64decode(message["Body"]))["properties"]["correlation_id"])
        return task_ids

    def pop_dead_letters(self):
        return self.pop_messages("dead") if "dead" in self.urls else []

    def expire_deliveries(self):
        for name in self.arguments:
            self.server.expire_deliveries(self.prefix + name)
