"""RabbitMQ, through py-amqp. tests/fleet/test_private.py guards the private names that this uses."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from amqp.exceptions import AccessRefused, MessageNacked, NotFound, PreconditionFailed
from kombu import uuid

from governor.app.brokers.base import MAX_HOLD_SECONDS, TIMEOUT_SECONDS, AckModel, BrokerAdapter, QueueTraits
from governor.app.message import Parcel
from governor.model.keys import digest

IDENTITY_EXCHANGE = "celery.governor.identity"
# Unacknowledged messages neither expire nor count toward a length, and a new subscription promotes another consumer.
_RESTRICTING_ARGUMENTS = ("x-single-active-consumer", "x-message-ttl", "x-max-length", "x-max-length-bytes")
# AMQP has no way to read an argument, but RabbitMQ names the current value when it refuses a declaration.
_MISMATCH = re.compile(r"inequivalent arg '([\w-]+)'.* current is (?:the value )?'([^']*)'(?: of type '(\w+)')?")


class RabbitMQAdapter(BrokerAdapter):
    ack_model, max_extra_prefetch, dead_letters = AckModel.CHANNEL, 256, True

    def __init__(self, app: Any, connection: Any) -> None:
        super().__init__(app, connection)
        self._arguments: dict[str, dict[str, Any]] = {}
        self._counting_queues: set[str] = set()

    def renew_declarations(self, consumer: Any) -> None:
        for queue in consumer.task_consumer.queues:
            if queue.expires or "x-expires" in (queue.queue_arguments or {}):
                queue.declare()

    def claim_identity(self, candidate: str, expected: str) -> str:
        """The identity is the name of the alternate exchange of an exchange that nothing is published to."""
        try:
            with suppress(NotFound), self._open_scratch_channel() as channel:
                channel.exchange_declare(IDENTITY_EXCHANGE, "direct", passive=True)
                candidate = expected or candidate  # a mismatch would put an error in RabbitMQ's log
            with self._open_scratch_channel() as channel:
                arguments = {"alternate-exchange": f"{IDENTITY_EXCHANGE}.{candidate}"}
                channel.exchange_declare(IDENTITY_EXCHANGE, "direct", False, True, False, arguments=arguments)
        except PreconditionFailed as error:
            if match := _MISMATCH.search(str(error)):
                return match[2].rpartition(".")[2]
        except AccessRefused:
            pass
        else:
            return candidate
        with self._use_producer() as producer:
            return digest(f"{producer.channel.connection.server_properties.get('cluster_name')} {self.get_address()}")

    def inspect_queue(self, queue: str) -> QueueTraits:
        traits, arguments, can_publish = super().inspect_queue(queue), self._read_arguments(queue), self._can_publish()
        restriction = traits.restriction
        if arguments is None:
            arguments, restriction = {}, "it has no_declare and no queue_arguments, and they may not be read"
            traits = traits._replace(is_shared=False)
        if names := [name for name in _RESTRICTING_ARGUMENTS if arguments.get(name, False) is not False]:
            restriction = f"it has {' and '.join(names)}"
        if arguments.get("x-delivery-limit") == 0:
            restriction = "its x-delivery-limit is 0"
        if not can_publish:
            restriction = "this user may not publish to the exchange amq.default"
        self._arguments[queue] = arguments
        if arguments.get("x-queue-type") == "quorum":
            self._counting_queues.add(queue)
        is_shared = traits.is_shared and not arguments.get("x-single-active-consumer")
        # A requeued message keeps its position and its TTL.
        traits = QueueTraits(restriction, can_publish, is_shared, renews_by_requeue=bool(restriction))
        return _add_counting(traits) if queue in self._counting_queues else traits

    def get_queue_depth(self, queue: str) -> int:
        """Raises if the queue does not exist."""
        with self._use_producer() as producer:
            return int(producer.channel.queue_declare(queue, passive=True).message_count)

    def get_hold_seconds(self, message: Any, queue: str, unacked_count: int) -> float:
        traits = self.get_traits(queue)
        if not (traits.can_publish or traits.renews_by_requeue):
            return math.inf  # each requeue would use up a delivery
        seconds = super().get_hold_seconds(message, queue, unacked_count)
        if traits.restriction:  # a renewal may change the queue's order
            seconds = self._hold_seconds or MAX_HOLD_SECONDS
        arguments = self._arguments.get(queue, {}) | (self._app.amqp.queues[queue].consumer_arguments or {})
        return float(min(seconds, arguments.get("x-consumer-timeout", math.inf) / 3000))

    def get_delivery_count(self, message: Any) -> int:
        # A task's retry inherits the header, so it counts only on a redelivery.
        flag, header = super().get_delivery_count(message), message.headers.get("x-delivery-count")
        return max(header, flag) if flag and isinstance(header, int) else flag

    def observe_message(self, message: Any, queue: str) -> None:
        # A queue that was declared without a type has its virtual host's default, which may be quorum.
        is_counted = message.delivery_info.get("redelivered") and "x-delivery-count" in message.headers
        if is_counted and queue not in self._counting_queues:
            self._counting_queues.add(queue)
            self._traits[queue] = _add_counting(self.get_traits(queue))

    def set_delivery_count(self, request: Any, queue: str, count: int) -> None:
        super().set_delivery_count(request, queue, count)
        for headers in (request.message.headers, request.request_dict) if queue in self._counting_queues else ():
            if count:
                headers["x-delivery-count"] = count
            else:
                headers.pop("x-delivery-count", None)

    def publish(self, parcels: Sequence[Parcel], *, is_spill: bool = False) -> None:
        # RabbitMQ confirms and discards an unroutable message, unless it is mandatory. Then py-amqp raises.
        with self._use_producer() as producer, _await_confirms(producer.channel, len(parcels)):
            self._publish_each(producer, parcels, mandatory=True)

    def _can_publish(self) -> bool:
        try:
            with self._open_scratch_channel() as channel, _await_confirms(channel, 1):
                channel.basic_publish(channel.prepare_message(b""), routing_key=f"{IDENTITY_EXCHANGE}.{uuid()}")
        except AccessRefused:
            return False
        return True

    def _read_arguments(self, queue: str) -> dict[str, Any] | None:
        """Returns None if they are unknown. Celery's declaration has succeeded, so its arguments are the queue's."""
        declared = self._app.amqp.queues[queue]
        with self._use_producer() as producer:
            arguments: dict[str, Any] = producer.channel.prepare_queue_arguments(
                declared.queue_arguments or {},
                message_ttl=declared.message_ttl,
                max_length=declared.max_length,
                max_length_bytes=declared.max_length_bytes,
            )
        if not declared.no_declare or arguments:
            return arguments
        self.get_queue_depth(queue)  # raises, rather than let the next step create the queue
        arguments = {}
        while True:
            try:
                with self._open_scratch_channel() as channel:
                    channel.queue_declare(queue, False, declared.durable, False, declared.auto_delete, False, arguments)
                return arguments
            except AccessRefused:
                return None
            except PreconditionFailed as error:
                if not (match := _MISMATCH.search(str(error))) or match[1] in arguments:
                    return None
                name, text, kind = match.groups()
                is_number = kind != "longstr" and text.lstrip("-").isdecimal()
                arguments[name] = text == "true" if kind == "bool" else int(text) if is_number else text

    @contextmanager
    def _open_scratch_channel(self) -> Iterator[Any]:
        """For a command that RabbitMQ may refuse, which closes its channel."""
        with self._lock:
            with self._use_producer() as producer:
                channel = producer.channel.connection.channel()
            try:
                yield channel
            except AccessRefused, NotFound, PreconditionFailed:
                raise
            except BaseException:
                self.close()
                raise
            else:
                channel.close()


def _add_counting(traits: QueueTraits) -> QueueTraits:
    return traits._replace(
        counts_deliveries=True, resets_delivery_count=not traits.restriction, renews_by_requeue=False
    )


@contextmanager
def _await_confirms(channel: Any, count: int) -> Iterator[None]:
    """Waits until RabbitMQ has the `count` messages published inside. py-amqp's own way waits for each in turn."""
    if not (before := getattr(channel, "governor_published", 0)):
        channel.confirm_select()
    channel.governor_published = before + count
    pending = set(range(before + 1, before + count + 1))

    def on_ack(tag: int, multiple: bool) -> None:
        pending.difference_update(range(before, tag + 1) if multiple else [tag])

    def on_nack(*_: object) -> None:
        raise MessageNacked

    channel.events["basic_ack"], channel.events["basic_nack"] = {on_ack}, {on_nack}
    yield
    while pending:
        channel.connection.drain_events(timeout=TIMEOUT_SECONDS)
