"""What the scenarios vary. To add a setting or a feature, add a value to `DIMENSIONS`.

How a body ends, and the options of one call, are not dimensions: each scenario runs every case in `cases.py` that
applies to it, so each case meets every value.
"""

from dataclasses import dataclass, field

CONCURRENCY = 2
RESTART_COUNT = 4
"""How many times the events `deploys` and `crash_loop` replace the worker. It exceeds every `max_deliveries`."""

CLASSIC, QUORUM = {"rabbitmq3", "rabbitmq4"}, {"quorum3", "quorum4"}
RABBITMQ, SQS, REDIS = CLASSIC | QUORUM, {"sqs", "sqs_fifo"}, {"redis"}


@dataclass(frozen=True)
class Value:
    requires: dict[str, set[str]] = field(default_factory=dict)
    """For other dimensions, the values that this one is valid with."""
    settings: dict[str, object] = field(default_factory=dict)
    """Celery settings."""
    transport_options: dict[str, object] = field(default_factory=dict)
    queue_arguments: dict[str, object] = field(default_factory=dict)
    """RabbitMQ's."""
    overflow_arguments: dict[str, object] = field(default_factory=dict)
    """The same arguments for the second queue, with values so small that a backlog exceeds them."""
    dead_letters: bool = False
    max_deliveries: int | None = None
    limits_intake: bool = False
    """A governed worker may leave waiting tasks in the broker."""
    can_publish: bool = True
    """A message that the worker publishes reaches its queue."""


def create_value(brokers=None, pools=None, **fields):
    requires = {name: values for name, values in (("broker", brokers), ("pool", pools)) if values}
    return Value(requires | fields.pop("requires", {}), **fields)


def create_setting(brokers=None, pools=None, **settings):
    return create_value(brokers, pools, settings=settings)


DIMENSIONS = {
    "broker": dict.fromkeys(["redis", "rabbitmq3", "rabbitmq4", "quorum3", "quorum4", "sqs", "sqs_fifo"], Value()),
    "pool": dict.fromkeys(["prefork", "threads", "gevent", "eventlet", "solo"], Value()),
    "queue": {
        "default": Value(),
        "dead_letter": create_value(RABBITMQ, dead_letters=True),
        "delivery_limit": create_value(QUORUM | SQS, dead_letters=True, max_deliveries=3),
        "limit_by_policy": create_value(QUORUM, dead_letters=True, max_deliveries=3),
        "one_delivery": create_value(SQS, dead_letters=True, max_deliveries=1, limits_intake=True),
        "message_ttl": create_value(
            RABBITMQ,
            queue_arguments={"x-message-ttl": 900_000},
            overflow_arguments={"x-message-ttl": 2000},
            dead_letters=True,
            limits_intake=True,
        ),
        "max_length": create_value(
            RABBITMQ,
            queue_arguments={"x-max-length": 1000},
            overflow_arguments={"x-max-length": 5},
            dead_letters=True,
            limits_intake=True,
        ),
        "expires": create_value(
            RABBITMQ, queue_arguments={"x-expires": 900_000}, overflow_arguments={"x-expires": 5000}
        ),
        "single_consumer": create_value(
            RABBITMQ, queue_arguments={"x-single-active-consumer": True}, limits_intake=True
        ),
        "max_priority": create_value(CLASSIC, queue_arguments={"x-max-priority": 9}),
        "publish_denied": create_value(RABBITMQ | SQS, limits_intake=True, can_publish=False),
    },
    "transport": {
        "default": Value(),
        "confirms": create_value(RABBITMQ, transport_options={"confirm_publish": True}),
        "topic": create_value(RABBITMQ | REDIS),
        "write_url": create_value(RABBITMQ | REDIS, can_publish=False, limits_intake=True),
        "prefix": create_value(REDIS | SQS),  # global_keyprefix or queue_name_prefix
        "priority_steps": create_value(
            REDIS, transport_options={"priority_steps": list(range(10)), "sep": ":", "queue_order_strategy": "priority"}
        ),
        # With predefined_queues. Under protocol 1, a rejection ends a plain worker with a KeyError in kombu 5.7.
        "backoff_policy": create_value(SQS, requires={"message": {"json", "pickle_zlib", "msgpack"}}),
        "max_visibility": create_value(REDIS | SQS, transport_options={"visibility_timeout": 43_200}),
        "shared_groups": create_value({"sqs_fifo"}, limits_intake=True),
    },
    "acks": {
        "early": Value(),
        "late": create_setting(task_acks_late=True),
        "reject_on_lost": create_setting(task_acks_late=True, task_reject_on_worker_lost=True),
        "retry_on_lost": create_setting(task_acks_late=True, task_retry_on_worker_lost=True),
        "not_on_failure": create_setting(task_acks_late=True, task_acks_on_failure=False),
        "not_on_timeout": create_setting(task_acks_late=True, task_acks_on_timeout=False),
    },
    "worker": {
        "default": Value(),
        "prefetch_one": create_setting(worker_prefetch_multiplier=1),
        "no_prefetch": create_setting(REDIS, worker_disable_prefetch=True),
        "max_tasks": create_setting(pools={"prefork"}, worker_max_tasks_per_child=5),
        "cancel_on_loss": create_setting(worker_cancel_long_running_tasks_on_connection_loss=True),
        "deduplicate": create_setting(worker_deduplicate_successful_tasks=True),
        "tracking": create_setting(task_track_started=True, task_time_limit=600),
    },
    "message": {
        "json": Value(),
        "pickle_zlib": create_setting(task_serializer="pickle", task_compression="zlib", accept_content=["pickle"]),
        "msgpack": create_setting(task_serializer="msgpack", accept_content=["msgpack"]),
        "protocol1": create_setting(task_protocol=1),
    },
    "location": {
        "parked": create_setting(REDIS | RABBITMQ | {"sqs"}, governor_park=True),
        "kept": create_setting(governor_park=False, governor_hop=3),
        "kept_full": create_value(settings={"governor_park": False, "governor_keep": 10}, limits_intake=True),
        # The owning worker's pool is full, and another worker is idle.
        "offloaded": create_value(
            settings={"governor_park": False},
            requires={
                "queue": {"default", "dead_letter", "delivery_limit", "limit_by_policy", "max_priority"},
                "transport": {"default", "confirms", "topic", "prefix", "priority_steps", "backoff_policy"},
            },
        ),
    },
    # A second deployment, which has the same limiter, app name and queue name, and another broker
    "staging": dict.fromkeys(["none", "same_tasks", "other_tasks"], Value()),
    "event": {
        "deploys": Value(),
        "cold_stop": create_value(pools={"prefork"}),
        "kill": Value(),
        "crash_loop": Value(),
        "freeze": Value(),
        "reconnect": create_value(REDIS | RABBITMQ),
        "limiter_restart": Value(),
    },
}


class Scenario(dict):
    """The name of one value for each dimension, also readable as attributes."""

    def __getattr__(self, dimension):
        if dimension not in self:
            raise AttributeError(dimension)
        return self[dimension]

    @property
    def id(self):
        return "-".join(self[dimension] for dimension in DIMENSIONS)

    def get_fields(self, field_name):
        return [getattr(DIMENSIONS[dimension][name], field_name) for dimension, name in self.items()]

    def merge_fields(self, field_name):
        return {key: value for mapping in self.get_fields(field_name) for key, value in mapping.items()}

    @property
    def max_deliveries(self):
        return DIMENSIONS["queue"][self.queue].max_deliveries

    @property
    def can_publish(self):
        return all(self.get_fields("can_publish"))

    @property
    def limits_intake(self):
        return any(self.get_fields("limits_intake")) or (self.broker == "sqs_fifo" and bool(self.max_deliveries))

    @property
    def prefetch_count(self):
        """The most unacknowledged messages of one queue that a plain worker holds."""
        return CONCURRENCY * self.merge_fields("settings").get("worker_prefetch_multiplier", 4)

    @property
    def interruption_count(self):
        """How many times the event returns a worker's unacknowledged messages to the broker."""
        return {"deploys": RESTART_COUNT, "crash_loop": RESTART_COUNT, "freeze": 0, "limiter_restart": 0}.get(
            self.event, 1
        )
