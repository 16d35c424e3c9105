"""Amazon SQS. tests/fleet/test_private.py guards the private names that this uses."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from governor.app.brokers.base import MessageHandle, QueueTraits, VisibilityAdapter
from governor.app.message import Parcel

MAX_VISIBILITY_SECONDS = 43_200  # from the receipt, however often it is extended
MAX_IN_FLIGHT = 100_000  # of Amazon's 120,000, past which a queue delivers nothing; the count is approximate
MIN_SPILL_DELAY_SECONDS, MAX_DELAY_SECONDS, SPILLS_PER_SECOND = 60, 900, 50
BATCH_ENTRIES, BATCH_BYTES, PARALLEL_CALLS = 10, 200_000, 8
CLOCK_MARGIN_SECONDS = 30


class _Attributes(NamedTuple):
    visibility_seconds: float = 0.0
    retention_seconds: float = math.inf
    max_receive_count: float | None = 1
    """None without a dead-letter queue. The default is the worst case, for a queue whose attributes are hidden."""
    in_flight_count: int = 0
    backlog_count: int = 0


class SqsAdapter(VisibilityAdapter):
    dead_letters, has_cheap_reads = True, False
    batch_size, response_timeout_seconds = BATCH_ENTRIES * PARALLEL_CALLS, 4.0

    def __init__(self, app: Any, connection: Any) -> None:
        super().__init__(app, connection)
        self._attributes: dict[str, _Attributes] = {}
        self._can_send: dict[str, bool] = {}
        self._last_sent_at: dict[str, float] = {}
        """By queue: when the latest message to arrive was sent. Those still in the queue are about as old."""

    def attach_consumer(self, consumer: Any) -> None:
        super().attach_consumer(consumer)
        channel = consumer.task_consumer.channel
        requested = channel.get_message_attributes
        if not {"SentTimestamp", "ALL"} & set(names := requested["MessageSystemAttributeNames"]):
            channel.fetch_message_attributes = requested | {"MessageSystemAttributeNames": [*names, "SentTimestamp"]}

    def get_address(self) -> str:
        options = self._template.transport_options
        urls = [queue["url"].rpartition("/")[0] for queue in (options.get("predefined_queues") or {}).values()]
        return f"{super().get_address()} {options.get('region')} {options.get('queue_name_prefix')} {urls[:1]}"

    def get_queue_identities(self) -> dict[str, str]:
        """A queue's URL has its account and name. Amazon has several host names for one region."""
        with self._use_producer() as producer:
            channel, identities = producer.channel, {}
            channel._update_queue_cache(channel.queue_name_prefix)
            for name, url in channel._queue_cache.items():
                parts, region = urlsplit(url), channel.predefined_queues.get(name, {}).get("region", channel.region)
                identities[name] = f"{'' if 'amazonaws.' in parts.netloc else parts.netloc} {region} {parts.path}"
            return identities

    def get_canonical_name(self, queue: str) -> str:
        with self._use_producer() as producer:
            producer.channel._resolve_queue_url(queue)  # a listing stops at 1,000 queues
            return str(producer.channel.canonical_queue_name(queue))

    def is_fifo(self, queue: str) -> bool:
        return queue.endswith(".fifo")

    def inspect_queue(self, queue: str) -> QueueTraits:
        traits, attributes, is_fifo = super().inspect_queue(queue), self._read_attributes(queue), self.is_fifo(queue)
        if queue not in self._can_send:
            self._can_send[queue] = self._probe_send(queue)
        self._attributes[queue] = attributes or _Attributes()
        max_count, can_send = self._attributes[queue].max_receive_count, self._can_send[queue]
        restriction = traits.restriction
        if not attributes:
            restriction = "this user lacks sqs:GetQueueAttributes, so its maxReceiveCount is unknown"
        elif not can_send:
            restriction = "this user lacks sqs:SendMessage"
        elif max_count == 1:
            restriction = "its maxReceiveCount is 1"
        elif max_count and is_fifo:
            restriction = "it is a FIFO queue with a dead-letter queue"
        can_copy = can_send and not is_fifo  # a copy would go behind the rest of its group
        counts = max_count is not None
        return QueueTraits(restriction, can_send, traits.is_shared, is_fifo, counts, counts and can_copy, not can_copy)

    def get_refresh_interval(self, queue: str, unacked_count: int) -> float:
        return min(super().get_refresh_interval(queue, unacked_count), 5.0 if unacked_count >= 1000 else 60.0)

    def must_spill(self, queue: str, is_full: bool) -> bool:
        """A delayed message is not in flight, and a copy's retention period starts again."""
        traits, attributes = self.get_traits(queue), self._attributes.get(queue, _Attributes())
        if traits.restriction or traits.renews_by_requeue:
            return False
        age_seconds = time.time() - self._last_sent_at.get(queue, math.inf)
        return attributes.in_flight_count >= MAX_IN_FLIGHT or (
            is_full and age_seconds > attributes.retention_seconds / 2
        )

    def get_queue_depth(self, queue: str) -> int:
        """kombu would create a missing queue in order to measure it."""
        with self._use_producer() as producer:
            channel = producer.channel
            channel._update_queue_cache(name := channel.canonical_queue_name(queue))
            return super().get_queue_depth(queue) if name in channel._queue_cache else 0

    def observe_message(self, message: Any, queue: str) -> None:
        self._last_sent_at[queue] = _get_sent_time(message)

    def get_hold_seconds(self, message: Any, queue: str, unacked_count: int) -> float:
        attributes, seconds = self._attributes.get(queue, _Attributes()), MAX_VISIBILITY_SECONDS - 600.0
        if self.get_traits(queue).renews_by_requeue:
            return seconds
        # A task should start with its visibility timeout ahead of it, and SQS deletes even an in-flight message.
        seconds -= min(attributes.visibility_seconds, MAX_VISIBILITY_SECONDS / 2)
        return min(seconds, attributes.retention_seconds * 3 / 4 - (time.time() - _get_sent_time(message)))

    def get_message_id(self, message: Any, queue: str, is_parked: bool) -> str:
        return str(message.delivery_info.get("sqs_message", {}).get("MessageId", ""))

    def get_delivery_count(self, message: Any) -> int:
        return int(_get_system_attribute(message, "ApproximateReceiveCount") or 1) - 1

    def set_delivery_count(self, request: Any, queue: str, count: int) -> None:
        """kombu never sets `redelivered` on SQS, but the route that a copy carries may."""
        request.delivery_info["redelivered"] = request.message.delivery_info["redelivered"] = False

    def publish(self, parcels: Sequence[Parcel], *, is_spill: bool = False) -> None:
        for queue in {parcel.queue for parcel in parcels}:
            entries = self._encode_messages([parcel for parcel in parcels if parcel.queue == queue])
            if not self.is_fifo(queue):  # otherwise the queue's own DelaySeconds would apply again
                backlog_count = self._attributes.get(queue, _Attributes()).backlog_count
                delay = min(max(backlog_count // SPILLS_PER_SECOND, MIN_SPILL_DELAY_SECONDS), MAX_DELAY_SECONDS)
                entries = [entry | {"DelaySeconds": delay * is_spill} for entry in entries]
            if refused := self._call_in_batches("send_message_batch", queue, entries):
                raise ConnectionError(f"SQS refused {len(refused)} of {len(entries)} messages for the queue {queue!r}")

    def get_visibility_timeout(self, queue: str) -> float:
        self.get_traits(queue)
        return self._attributes.get(queue, _Attributes()).visibility_seconds

    def extend_visibility(self, queue: str, handles: Sequence[MessageHandle], seconds: float) -> Sequence[str]:
        now, timeout, durations = time.monotonic(), self.get_visibility_timeout(queue), {}
        for handle in handles:
            elapsed = now - handle.received_at
            total = min(elapsed + seconds, MAX_VISIBILITY_SECONDS - CLOCK_MARGIN_SECONDS)
            if total > max(timeout, elapsed):
                durations[handle.tag] = math.ceil(total - elapsed)
        return self._change_visibility(queue, durations)

    def acknowledge(self, queue: str, handles: Sequence[MessageHandle]) -> None:
        self._call_in_batches("delete_message_batch", queue, [{"ReceiptHandle": handle.tag} for handle in handles])

    def reject(self, queue: str, handles: Sequence[MessageHandle]) -> None:
        """With a dead-letter queue the message stays, and SQS moves it there after enough deliveries."""
        timeout, backoff_tasks = self.get_visibility_timeout(queue), self._get_backoff_settings(queue)[0]
        keeps_all = self._attributes.get(queue, _Attributes()).max_receive_count is not None
        self.acknowledge(queue, [h for h in handles if not (keeps_all or h.task_name in backoff_tasks)])
        retained = [handle for handle in handles if keeps_all or handle.task_name in backoff_tasks]
        self._apply_backoff(queue, retained, int(timeout) or None)  # it undoes any extension

    def requeue(self, queue: str, handles: Sequence[MessageHandle]) -> None:
        self._apply_backoff(queue, handles, self._get_wait_seconds())

    def release(self, queue: str, handles: Sequence[MessageHandle]) -> None:
        """They become visible when any long poll of this worker has ended, since nobody may read its response."""
        self._change_visibility(queue, dict.fromkeys((handle.tag for handle in handles), self._get_wait_seconds()))

    def redeliver(self, queue: str, handles: Sequence[MessageHandle]) -> None:
        self._change_visibility(queue, {handle.tag: 0 for handle in handles})

    def _get_wait_seconds(self) -> int:
        with self._use_producer() as producer:
            return int(producer.channel.wait_time_seconds)

    def _get_backoff_settings(self, queue: str) -> tuple[Sequence[str], dict[int, int]]:
        settings = (self._template.transport_options.get("predefined_queues") or {}).get(queue, {})
        policy = settings.get("backoff_policy") or {}
        return (settings.get("backoff_tasks") or ()) if policy else (), policy

    def _apply_backoff(self, queue: str, handles: Sequence[MessageHandle], default_seconds: int | None) -> None:
        (tasks, policy), durations = self._get_backoff_settings(queue), {}
        for handle in handles:
            seconds = policy.get(handle.delivery_count + 1) if handle.task_name in tasks else None
            if (seconds := default_seconds if seconds is None else seconds) is not None:
                durations[handle.tag] = seconds
        self._change_visibility(queue, durations)

    def _change_visibility(self, queue: str, durations: dict[str, int]) -> list[str]:
        """Returns the refused tags."""
        entries = [{"ReceiptHandle": tag, "VisibilityTimeout": seconds} for tag, seconds in durations.items()]
        try:
            refused = self._call_in_batches("change_message_visibility_batch", queue, entries)
        except Exception as error:
            if not _is_access_denied(error):
                raise
            refused = entries
        return [entry["ReceiptHandle"] for entry in refused]

    def _call_in_batches(self, action: str, queue: str, entries: Sequence[dict[str, Any]]) -> list[Any]:
        """Returns the refused entries. The calls overlap, since 25,000 messages would take a minute in series."""

        def call_once(batch: Sequence[dict[str, Any]]) -> list[Any]:
            failed = call(action, Entries=[entry | {"Id": str(i)} for i, entry in enumerate(batch)]).get("Failed", ())
            if not all(failure["SenderFault"] for failure in failed):
                raise ConnectionError(f"SQS failed on a part of a {action} for the queue {queue!r}")
            return [batch[int(failure["Id"])] for failure in failed]

        if not (batches := list(_split_entries(entries))):
            return []
        call = self._bind_queue(queue)
        if len(batches) == 1 or (action == "send_message_batch" and self.is_fifo(queue)):
            return [entry for batch in batches for entry in call_once(batch)]
        with ThreadPoolExecutor(PARALLEL_CALLS, "governor-sqs") as executor:
            return [entry for refused in executor.map(call_once, batches) for entry in refused]

    def _bind_queue(self, queue: str) -> Callable[..., Any]:
        """Returns a function that calls an action on `queue`. Any thread may use it."""
        with self._use_producer() as producer:
            channel = producer.channel
            client, url = channel.sqs(queue=channel.canonical_queue_name(queue)), channel._resolve_queue_url(queue)
        return lambda action, **parameters: getattr(client, action)(QueueUrl=url, **parameters)

    def _encode_messages(self, parcels: Sequence[Parcel]) -> list[dict[str, Any]]:
        """Returns the parameters of the `SendMessage` that kombu would call for each."""
        calls: list[dict[str, Any]] = []
        recorder = SimpleNamespace(send_message=lambda **parameters: calls.append(parameters))
        with self._use_producer() as producer:
            producer.channel._resolve_queue_url(parcels[0].queue)
            producer.channel.sqs = lambda queue=None: recorder
            try:
                self._publish_each(producer, parcels)
            finally:
                del producer.channel.sqs
        return [{name: value for name, value in call.items() if name != "QueueUrl"} for call in calls]

    def _read_attributes(self, queue: str) -> _Attributes | None:
        try:
            found = self._bind_queue(queue)("get_queue_attributes", AttributeNames=["All"])["Attributes"]
        except Exception as error:
            if _is_access_denied(error):
                return None
            raise
        return _Attributes(
            float(found.get("VisibilityTimeout", 0)),
            float(found.get("MessageRetentionPeriod", math.inf)),
            int(json.loads(policy)["maxReceiveCount"]) if (policy := found.get("RedrivePolicy")) else None,
            int(found.get("ApproximateNumberOfMessagesNotVisible", 0)),
            sum(int(found.get(f"ApproximateNumberOfMessages{kind}", 0)) for kind in ("", "Delayed")),
        )

    def _probe_send(self, queue: str) -> bool:
        """SQS checks the permission first, and then refuses the delay. If it did not, the message would do nothing."""
        [parameters], call = self._encode_messages([self.create_noop(queue)]), self._bind_queue(queue)
        try:
            call("send_message", **parameters | {"DelaySeconds": MAX_DELAY_SECONDS + 1})
        except Exception as error:
            if not hasattr(error, "response"):
                raise
            return not _is_access_denied(error)
        return True


def _is_access_denied(error: Exception) -> bool:
    return "AccessDenied" in str(error)


def _get_system_attribute(message: Any, name: str) -> Any:
    return message.delivery_info.get("sqs_message", {}).get("Attributes", {}).get(name)


def _get_sent_time(message: Any) -> float:
    return (
        int(milliseconds) / 1000 if (milliseconds := _get_system_attribute(message, "SentTimestamp")) else time.time()
    )


def _split_entries(entries: Sequence[dict[str, Any]]) -> Iterator[Sequence[dict[str, Any]]]:
    for batch in batched(entries, BATCH_ENTRIES, strict=False):
        if sum(len(entry.get("MessageBody", "")) for entry in batch) <= BATCH_BYTES:
            yield batch
        else:
            yield from ([entry] for entry in batch)
