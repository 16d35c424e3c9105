"""`python sqs.py PORT`: moto's SQS server, with the rules that Amazon documents and moto does not enforce.

Every action runs under one lock. Without it, a deletion can undo another, and a long poll can fail.
`POST /lab/QUEUE` updates that queue's `QueueRules` from a JSON object, and returns its call counts.
`POST /lab/QUEUE/expire` makes its messages visible, and ends its long polls.
"""

import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from flask import request
from werkzeug.serving import run_simple

ACCOUNT_ID, REGION = "123456789012", "us-east-1"  # moto's defaults
ADMIN_ACCESS_KEY = "admin"
POLL_INTERVAL_SECONDS = 0.03
DEDUPLICATION_SECONDS = 300

models: Any = import_module("moto.sqs.models")
responses: Any = import_module("moto.sqs.responses")


@dataclass(slots=True)
class QueueRules:
    """The defaults are Amazon's. `SQS.set_rules` describes the fields."""

    max_visibility_seconds: float = 43_200
    max_in_flight: int = 120_000
    denied_actions: list[str] = field(default_factory=list)
    round_trip_seconds: float = 0


_lock = threading.Condition()
_rules = defaultdict[str, QueueRules](QueueRules)
_call_counts = defaultdict[str, Counter[str]](Counter)
_expiry_counts = Counter[str]()
_deduplication_deadlines: dict[tuple[str, str], float] = {}


def override(owner: type) -> Callable[[Callable[..., Any]], None]:
    """Replaces the method of `owner` that has the function's name. The function gets the original method first."""

    def replace_method(function: Callable[..., Any]) -> None:
        original = getattr(owner, function.__name__)
        setattr(owner, function.__name__, lambda *args, **kwargs: function(original, *args, **kwargs))

    return replace_method


def remove_expired(queue: Any) -> None:
    """Applies `MessageRetentionPeriod`, in flight or not, and ends the receives whose visibility timeout has passed."""
    oldest_ms = (time.time() - queue.message_retention_period) * 1000
    queue._messages = [message for message in queue._messages if message.sent_timestamp > oldest_ms]
    # moto does this one message at a time while it delivers, which reorders a FIFO group.
    queue._pending_messages = {
        message for message in queue._pending_messages if message.sent_timestamp > oldest_ms and not message.visible
    }


@override(responses.SQSResponse)
def call_action(original: Callable[..., Any], response: Any) -> Any:
    parameters = request.get_json(force=True, silent=True) or {}
    queue_name = parameters.get("QueueName") or parameters.get("QueueUrl", "").rpartition("/")[2]
    action = response._get_action()
    is_admin = f"Credential={ADMIN_ACCESS_KEY}/" in request.headers.get("Authorization", "")
    rules = QueueRules() if is_admin else _rules[queue_name]
    time.sleep(rules.round_trip_seconds / 2)
    with _lock:
        if not is_admin:
            _call_counts[queue_name][action] += 1
        if queue := response.sqs_backend.queues.get(queue_name):
            remove_expired(queue)
        # In IAM, a batch call needs the permission of its single call.
        if (permission := action.removesuffix("Batch")) in rules.denied_actions:
            error = models.SQSException("AccessDenied", f"Not authorized to perform sqs:{permission} on {queue_name}")
            result = (403, *response.serialized(responses.ActionResult(error))[1:])
        else:
            result = original(response)
    time.sleep(rules.round_trip_seconds / 2)
    return result


@override(models.Message)
def mark_received(original: Callable[..., Any], message: Any, visibility_timeout: int) -> None:
    message.received_at = time.time()
    original(message, visibility_timeout)


@override(models.Queue)
def add_message(original: Callable[..., Any], queue: Any, message: Any) -> None:
    """A FIFO queue remembers a deduplication id after its message is deleted, which moto does not."""
    if queue.fifo_queue and not message.approximate_receive_count:
        key = (queue.name, message.deduplication_id)
        if time.time() < _deduplication_deadlines.get(key, 0):
            return
        _deduplication_deadlines[key] = time.time() + DEDUPLICATION_SECONDS
    original(queue, message)


@override(models.SQSBackend)
def receive_message(
    original: Callable[..., Any], backend: Any, queue_name: str, count: int, wait_seconds: int, *options: Any
) -> Any:
    deadline, expiry_count = time.monotonic() + wait_seconds, _expiry_counts[queue_name]
    while _expiry_counts[queue_name] == expiry_count:
        queue, max_in_flight = backend.get_queue(queue_name), _rules[queue_name].max_in_flight
        remove_expired(queue)
        available_count = min(count, max_in_flight - len(queue.pending_messages))
        if available_count <= 0 and not wait_seconds and not queue.fifo_queue:
            raise models.SQSException("OverLimit", f"{queue_name} has {max_in_flight} messages in flight, its quota")
        messages = original(backend, queue_name, available_count, 0, *options) if available_count > 0 else []
        if messages or time.monotonic() >= deadline:
            return messages
        _lock.wait(POLL_INTERVAL_SECONDS)
    return []


@override(models.SQSBackend)
def change_message_visibility(
    _: Callable[..., Any], backend: Any, queue_name: str, receipt_handle: str, visibility_timeout: int
) -> None:
    """The maximum counts from the receive. moto counts it from the send."""
    queue, max_seconds = backend.get_queue(queue_name), _rules[queue_name].max_visibility_seconds
    message = next((message for message in queue._messages if message.had_receipt_handle(receipt_handle)), None)
    if message is None:
        raise models.ReceiptHandleIsInvalid
    if visibility_timeout and time.time() + visibility_timeout > message.received_at + max_seconds:
        raise models.InvalidParameterValue(
            f"Value {visibility_timeout} for parameter VisibilityTimeout is invalid. "
            f"Reason: Total VisibilityTimeout for the message is beyond the limit [{max_seconds:g} seconds]"
        )
    message.change_visibility(visibility_timeout)


@override(models.SQSBackend)
def change_message_visibility_batch(
    _: Callable[..., Any], backend: Any, queue_name: str, entries: list[dict[str, Any]]
) -> tuple[list[str], list[dict[str, Any]]]:
    """Each entry succeeds or fails alone. moto fails the whole call at the first entry beyond the maximum."""
    if len(entries) > 10:
        raise models.TooManyEntriesInBatchRequest(len(entries))
    successful, failed = [], []
    for entry in entries:
        try:
            backend.change_message_visibility(queue_name, entry["ReceiptHandle"], int(entry["VisibilityTimeout"]))
            successful.append(entry["Id"])
        except models.SQSException as error:
            failed.append({"Id": entry["Id"], "SenderFault": True, "Code": error.code, "Message": error.message})
    return successful, failed


def update_rules(queue_name: str) -> dict[str, int]:
    with _lock:
        for name, value in request.get_json().items():
            setattr(_rules[queue_name], name, value)
        return dict(_call_counts[queue_name])


def expire_deliveries(queue_name: str) -> dict[str, int]:
    with _lock:
        _expiry_counts[queue_name] += 1
        for message in models.sqs_backends[ACCOUNT_ID][REGION].get_queue(queue_name)._messages:
            message.visible_at = 0
        return {}


if __name__ == "__main__":
    app = import_module("moto.moto_server.werkzeug_app").create_backend_app("sqs")
    app.add_url_rule("/lab/<queue_name>", view_func=update_rules, methods=["POST"])
    app.add_url_rule("/lab/<queue_name>/expire", view_func=expire_deliveries, methods=["POST"])
    run_simple("127.0.0.1", int(sys.argv[1]), app, threaded=True)
