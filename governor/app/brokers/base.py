"""The interface to a broker: what a worker may do with a message that waits, on a connection of its own."""

import logging
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from typing import Any, NamedTuple

import kombu
from kombu import serialization, uuid
from kombu.utils.encoding import ensure_bytes

from governor.app.message import Parcel
from governor.app.settings import limiter_is_broker, setting
from governor.errors import ConfigurationError
from governor.model.keys import digest
from governor.model.limits import check_whole
from governor.model.rates import SECOND, microseconds

TIMEOUT_SECONDS = 2.0
MAX_UNACKED, MAX_UNACKED_BYTES = 25_000, 128 * 2**20  # of one queue, in one worker
# RabbitMQ does not tell its consumer_timeout. It supports none under a minute, and advises five.
MIN_HOLD_SECONDS, MAX_HOLD_SECONDS, COPIES_PER_SECOND = 30.0, 240.0, 50
# These belong to the first publication. SQS would drop a copy that had the same deduplication id.
_FIRST_PUBLICATION_ONLY = ("MessageDeduplicationId", "DelaySeconds", "delay_seconds")
logger = logging.getLogger("governor")


class AckModel(Enum):
    """How a message stays safe with the broker while it is unacknowledged."""

    CHANNEL = auto()
    """It belongs to the channel until that closes. RabbitMQ allows that only for a time."""
    VISIBILITY = auto()
    """It is hidden for a time, which any connection can extend: Redis and SQS."""
    POPPED = auto()
    """It is not safe: the broker forgot it on delivery. So a worker holds no more than Celery prefetches."""
    UNKNOWN = auto()


class QueueTraits(NamedTuple):
    """What a queue's configuration allows for messages that wait."""

    restriction: str = ""
    """Why a worker holds only Celery's prefetch of this queue, and parks nothing. Empty if it may hold more."""
    can_publish: bool = True
    is_shared: bool = True
    """A task may start on another worker than the one that received it."""
    has_message_groups: bool = False
    counts_deliveries: bool = False
    """The broker drops or dead-letters a message after some number of deliveries."""
    resets_delivery_count: bool = False
    """A waiting message is republished, rather than be left to use up its deliveries."""
    renews_by_requeue: bool = False
    """A message that was held for as long as the broker allows is requeued, since a copy would not do."""


class MessageHandle(NamedTuple):
    """An unacknowledged message, under `AckModel.VISIBILITY`."""

    tag: str
    task_name: str = ""
    delivery_count: int = 0
    """Its earlier deliveries, apart from those in which it only waited."""
    received_at: float = 0.0
    """On the monotonic clock."""


class BrokerAdapter:
    """Methods that call the broker may be used from any thread, and raise whatever its client library does."""

    ack_model = AckModel.UNKNOWN
    max_extra_prefetch = 0
    """By how much the prefetch may grow while messages that must wait keep arriving."""
    dead_letters = False
    """Rejecting a message may do more than delete it."""
    has_cheap_reads = True
    """Reading a message costs so little that the limiter's own cost for each one matters."""
    batch_size = 500
    response_timeout_seconds = 1.0

    def __init__(self, app: Any, connection: Any) -> None:
        self._app, self._template = app, connection
        self._lock, self._producer = threading.RLock(), None
        self._traits: dict[str, QueueTraits] = {}
        self._uninspected: set[str] = set()
        self.driver: str = connection.transport.driver_type
        self.is_limiter = limiter_is_broker(app, app.conf.broker_read_url)
        self.visibility_seconds = float(connection.transport_options.get("visibility_timeout") or 3600)
        hop, keep = setting(app, "hop"), setting(app, "keep")
        self._hold_seconds = None if hop is None else microseconds(hop, "governor_hop") / SECOND
        if self._hold_seconds is not None and self._hold_seconds < 0.1:
            raise ConfigurationError("governor_hop must be at least 0.1 s")
        self.max_unacked: int = MAX_UNACKED if keep is None else int(keep) if str(keep).isdecimal() else keep
        check_whole(self.max_unacked, "governor_keep", 0, 60_000)

    # The connection

    def attach_consumer(self, consumer: Any) -> None:
        """Follows the worker's `consumer` to its server, which may be any of a failover list."""
        with self._lock:
            self.close()
            self._template = consumer.connection

    def renew_declarations(self, consumer: Any) -> None:
        """Just before `consumer` subscribes. The limiter's start-up has come between that and its declarations."""

    def close(self) -> None:
        producer: Any = self._producer
        self._producer = None
        if producer:
            with suppress(Exception):
                producer.connection.collect(socket_timeout=TIMEOUT_SECONDS)

    @contextmanager
    def _use_producer(self) -> Iterator[Any]:
        """After an error, the next call starts on a new connection."""
        with self._lock:
            try:
                yield self._producer or self._connect()
            except BaseException:
                self.close()
                raise

    def _connect(self) -> Any:
        timeouts = ("read_timeout", "write_timeout", "socket_timeout", "socket_connect_timeout")
        options = self._template.transport_options | dict.fromkeys(timeouts, TIMEOUT_SECONDS)
        connection = self._template.clone(
            transport_options=options | {"confirm_publish": False}, connect_timeout=TIMEOUT_SECONDS, heartbeat=0
        )
        connection.ensure_connection(max_retries=0)
        producer: Any = kombu.Producer(connection.channel(), auto_declare=False)
        self._producer = producer
        return producer

    # Identity; see `scopes.py`

    def get_address(self) -> str:
        """Where the broker is, without credentials. One broker may have several addresses."""
        info, prefix = self._template.info(), self._template.transport_options.get("global_keyprefix") or ""
        return (
            f"{self.driver} {str(info['hostname']).rpartition('@')[2]} {info['port']} {info['virtual_host']} {prefix}"
        )

    def claim_identity(self, candidate: str, expected: str) -> str:
        """Returns the identity that the broker holds, probably `expected`. One that holds none is given `candidate`."""
        return digest(self.get_address())

    def get_queue_identities(self) -> dict[str, str] | None:
        """Returns each queue's identity by its canonical name, or None if queues share the broker's."""
        return None

    def get_canonical_name(self, queue: str) -> str:
        return queue

    # Queues

    def get_fault(self, is_parking: bool) -> str | None:
        """Why tasks cannot wait safely, if they cannot."""
        if self.ack_model is AckModel.UNKNOWN and not is_parking:
            return (
                f"the {self.driver} broker may deliver a waiting task twice, since we cannot tell it that the task "
                "still waits; set governor_park = True, with a Redis that is as durable as the broker"
            )
        return None

    def get_traits(self, queue: str) -> QueueTraits:
        """The first call for a `queue` asks the broker. It never raises."""
        return self._traits.get(queue) or self.refresh_traits(queue)

    def refresh_traits(self, queue: str) -> QueueTraits:
        previous = self._traits.get(queue)
        try:
            traits = self.inspect_queue(queue)
            self._uninspected.discard(queue)
        except Exception as error:
            restriction = f"its configuration could not be read ({type(error).__name__})"
            traits = previous or QueueTraits(restriction, is_shared=False, has_message_groups=self.is_fifo(queue))
            self._uninspected.add(queue)
        if traits.restriction and traits.restriction != (previous and previous.restriction):
            logger.warning("%s.", describe_restriction(queue, traits))
        self._traits[queue] = traits
        return traits

    def get_refresh_interval(self, queue: str, unacked_count: int) -> float:
        """Seconds between calls of `refresh_traits`, while the worker holds `unacked_count` messages of `queue`."""
        return 10.0 if queue in self._uninspected else math.inf

    def inspect_queue(self, queue: str) -> QueueTraits:
        declared = self._app.amqp.queues[queue]
        restriction = "governor_keep is 0" if self.max_unacked == 0 else ""
        # A queue that is deleted with its worker would leave parked tasks behind.
        return QueueTraits(restriction, is_shared=not (declared.auto_delete or declared.exclusive))

    def is_fifo(self, queue: str) -> bool:
        return False

    def must_spill(self, queue: str, is_full: bool) -> bool:
        """Whether a message that must wait goes back to `queue` with a delay. `is_full`: the worker has no room."""
        return False

    def get_queue_depth(self, queue: str) -> int:
        with self._use_producer() as producer:
            return int(producer.channel.queue_declare(queue).message_count)

    # Messages

    def observe_message(self, message: Any, queue: str) -> None:
        """Learns about `queue` from a `message` that is about to wait."""

    def get_hold_seconds(self, message: Any, queue: str, unacked_count: int) -> float:
        """How long after its receipt `message` must be renewed. It grows with `unacked_count`, to bound the copying."""
        scaled = min(max(unacked_count / COPIES_PER_SECOND, MIN_HOLD_SECONDS), MAX_HOLD_SECONDS)
        return min(self._hold_seconds or scaled, self.visibility_seconds / 3)

    def get_rank(self, priority: object) -> int:
        """A lower rank is served first."""
        return 255 - clamp_priority(priority)

    def get_message_id(self, message: Any, queue: str, is_parked: bool) -> str:
        """An id that outlasts a redelivery, and so tells one from a second message; or "" if the broker has none."""
        return ""

    def get_delivery_count(self, message: Any) -> int:
        """How often the broker has delivered `message` before. One that only has a flag gives 0 or 1."""
        return int(bool(message.delivery_info.get("redelivered")))

    def set_delivery_count(self, request: Any, queue: str, count: int) -> None:
        """Has the task of `request` see `count` earlier deliveries, whatever the broker said."""
        request.delivery_info["redelivered"] = request.message.delivery_info["redelivered"] = count > 0

    def publish(self, parcels: Sequence[Parcel], *, is_spill: bool = False) -> None:
        """To the queues that they came from, by name: the first route could now lose one, or reach a second queue."""
        with self._use_producer() as producer:
            self._publish_each(producer, parcels)

    def _publish_each(self, producer: Any, parcels: Sequence[Parcel], **options: Any) -> None:
        for parcel in parcels:
            properties = {k: v for k, v in parcel.properties.items() if k not in _FIRST_PUBLICATION_ONLY}
            producer.publish(
                parcel.body,
                exchange="",
                routing_key=parcel.queue,
                content_type=parcel.content_type,
                content_encoding=parcel.content_encoding,
                headers={name: value for name, value in parcel.headers.items() if name != "x-delivery-count"},
                timeout=TIMEOUT_SECONDS,
                **properties | options,
            )

    def create_noop(self, queue: str) -> Parcel:
        """Returns a message that any worker can take, and that does nothing."""
        message = self._app.amqp.as_task_v2(uuid(), "celery.accumulate", ignore_result=True)
        content_type, encoding, body = serialization.dumps(message.body, self._app.conf.task_serializer)
        properties = message.properties | {"delivery_mode": 2}
        return Parcel(queue, ensure_bytes(body), content_type, encoding, message.headers, properties, {})


class VisibilityAdapter(BrokerAdapter):
    """A broker whose unacknowledged messages any connection can act on. Each call takes up to `batch_size`."""

    ack_model, max_extra_prefetch = AckModel.VISIBILITY, 64

    def get_visibility_timeout(self, queue: str) -> float:
        """For how many seconds the broker hides a message that it delivers; 0 if it will not say."""
        raise NotImplementedError

    def extend_visibility(self, queue: str, handles: Sequence[MessageHandle], seconds: float) -> Sequence[str]:
        """Hides the messages for `seconds` from now, or as long as the broker allows. Returns the refused tags."""
        raise NotImplementedError

    def acknowledge(self, queue: str, handles: Sequence[MessageHandle]) -> None:
        raise NotImplementedError

    def reject(self, queue: str, handles: Sequence[MessageHandle]) -> None:
        """As kombu's `reject(requeue=False)` does."""
        raise NotImplementedError

    def requeue(self, queue: str, handles: Sequence[MessageHandle]) -> None:
        """As kombu's `reject(requeue=True)` does."""
        raise NotImplementedError

    def release(self, queue: str, handles: Sequence[MessageHandle]) -> None:
        """As kombu does when its channel closes. The last of `handles` is delivered first."""
        raise NotImplementedError

    def redeliver(self, queue: str, handles: Sequence[MessageHandle]) -> None:
        """Has the broker deliver the messages again at once."""
        self.release(queue, handles)


def clamp_priority(priority: object) -> int:
    return min(max(priority, 0), 255) if isinstance(priority, int) else 0


def describe_restriction(queue: str, traits: QueueTraits) -> str:
    return (
        f"A worker holds only Celery's prefetch of the queue {queue!r}, so other tasks in it wait behind governed "
        f"ones: {traits.restriction}"
    )
