"""Uses of names that kombu or py-amqp does not promise to keep. tests/fleet/test_private.py guards each."""

import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from typing import Any

from amqp import spec
from kombu.transport import virtual

RECEIVED_AT = "governor_received_at"  # on the monotonic clock; a countdown delays a message's arrival at intake
QUEUE = "governor_queue"


def label_queues(consumer: Any, on_consume: Callable[[], None], intercept: Callable[[Any, str], bool]) -> None:
    """Notes when each message came, and from which queue, which its exchange and routing key do not tell.

    Celery does not get a message for which `intercept(message, queue)` returns True.
    """
    channel = consumer.channel
    basic_consume = channel.basic_consume

    def consume(*args: Any, **options: Any) -> Any:
        queue, callback = options.get("queue"), options.get("callback")
        if queue and callback:

            def receive(message: Any) -> Any:
                message.delivery_info[QUEUE], message.delivery_info[RECEIVED_AT] = queue, time.monotonic()
                return None if intercept(message, queue) else callback(message)

            options["callback"] = receive
        on_consume()
        return basic_consume(*args, **options)

    channel.basic_consume = consume


def needs_acknowledgement(message: Any) -> bool:
    return message.delivery_info.get("consumer_tag") not in (message.channel.no_ack_consumers or ())


def detach(channel: Any, tag: str) -> bool:
    """Has a virtual channel forget a message, which stays unacknowledged. False if it has already put it back."""
    qos = channel.qos
    if tag not in qos._delivered or tag in qos._dirty:
        return False
    virtual.QoS.ack(qos, tag)
    return True


def finish_reading(channel: Any) -> None:
    """A Redis consumer that has been cancelled may have a BRPOP out, which would take a message and sit on it."""
    if getattr(channel, "_in_poll", None):
        with suppress(Empty):
            channel._brpop_read()


# Nothing here waits for RabbitMQ's reply: under gevent only the consumer's own greenlet may read its socket.


def set_prefetch(channel: Any, count: int, shared: bool) -> None:
    if isinstance(channel, virtual.Channel):
        channel.basic_qos(0, count, shared)
    else:
        channel.send_method(spec.Basic.Qos, "lBb", (0, min(count, 0xFFFF), shared))


def resubscribe(consumer: Any, queue: Any) -> None:
    """On RabbitMQ a new subscription has a fresh prefetch, and the old one's messages stay unacknowledged."""
    old = consumer._active_tags.pop(queue.name, None)
    consumer._basic_consume(queue, no_ack=consumer.no_ack)
    _cancel(consumer.channel, old)


def pause(consumer: Any, queue: Any, restore_prefetch: Callable[[], None]) -> None:
    """Takes no more of one queue. What is already on its way still arrives.

    On RabbitMQ, where this is for a shared prefetch, a subscription with a prefetch of 1 remains,
    since a queue with no consumer may be deleted.
    """
    channel = consumer.channel
    if not isinstance(channel, virtual.Channel):
        set_prefetch(channel, 1, False)
        resubscribe(consumer, queue)
        set_prefetch(channel, 0, False)
        restore_prefetch()
    elif queue.name in (active := _active_queues(channel)):
        active.remove(queue.name)
        _reset_cycles(channel)


def resume(consumer: Any, queue: Any) -> None:
    channel: Any = consumer.channel
    if not isinstance(channel, virtual.Channel):
        resubscribe(consumer, queue)
    elif queue.name not in (active := _active_queues(channel)):
        active.append(queue.name)
        _reset_cycles(channel)
        if (schedule := getattr(channel, "_schedule_queue", None)) and (hub := getattr(channel, "hub", None)):
            hub.call_soon(schedule, queue.name)  # SQS polls each queue in a loop of its own


def _active_queues(channel: Any) -> list[str]:
    active: list[str] = channel._active_queues
    return active


def _reset_cycles(channel: Any) -> None:
    channel._reset_cycle()
    if hasattr(channel, "_update_queue_cycle"):
        channel._update_queue_cycle()


def _cancel(channel: Any, tag: str | None) -> None:
    """Its callback stays a while, for the messages that are on their way."""
    if tag:
        channel.basic_cancel(tag, nowait=True)
        retired = vars(channel).setdefault("governor_retired", [])
        retired.append(tag)
        if len(retired) > 1000:
            channel.callbacks.pop(retired.pop(0), None)
