"""The time at which a task's arguments were chosen, which decides whether its per-key rate replaces the key's.

It is a message header, so it survives a countdown, the wait queue and a redelivery. Apps without a rate function
get no header.
"""

import time
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from celery import current_task
from celery.signals import before_task_publish, task_received

from governor.app.brokers import create_adapter
from governor.app.brokers.base import BrokerAdapter
from governor.app.settings import is_enabled, store_of
from governor.model.demand import Demand
from governor.model.limits import Limit
from governor.model.rates import SECOND

SEND_TIME = "governor_sent_at"  # Unix microseconds, as text, because AMQP clients differ on long integers
UNKNOWN = 0  # such a task sets the rate only of a key that has none


def connect_signals() -> None:
    before_task_publish.connect(_write_send_time)


def connect_worker_signals(app: Any) -> None:
    if is_enabled(app):
        task_received.connect(_write_receive_time)


def add_send_time(demand: Demand, request: Any) -> Demand:
    """Return `demand` with the send time of `request`, a task in a worker's main process."""
    if not demand.has_key_rates:
        return demand
    return demand.with_send_time(_parse_time(request.message.headers.get(SEND_TIME)) or UNKNOWN)


def inherit_send_time(demand: Demand) -> Demand:
    """Return a caller's `demand` with the send time of the running task, if any, whose arguments it may have."""
    if not (demand.has_key_rates and current_task):
        return demand
    send_time = _parse_time(getattr(current_task.request, SEND_TIME, None))
    return demand if send_time is None else demand.with_send_time(send_time)


def _parse_time(value: object) -> int | None:
    return int(value) if isinstance(value, str) and value.isascii() and value.isdecimal() and len(value) < 17 else None


def _write_send_time(sender: str, headers: dict[str, Any], **_: object) -> None:
    """A retry, and the next task of a canvas, have arguments that are as old as those of the running task."""
    if not Limit.has_rate_functions:
        return
    parent = current_task.request if current_task else None
    if headers.get("retries"):
        is_own_retry = parent is not None and parent.id == headers.get("id")
        send_time = _parse_time(getattr(parent, SEND_TIME, None) if is_own_retry else headers.get(SEND_TIME)) or UNKNOWN
    elif parent is not None and _continues_canvas(parent, sender):
        send_time = _parse_time(getattr(parent, SEND_TIME, None)) or UNKNOWN
    else:
        send_time = int(time.time() * SECOND)
    headers[SEND_TIME] = str(send_time)


def _continues_canvas(parent: Any, task_name: str) -> bool:
    """Return True if `task_name` is next in the chain of `parent`, or is its callback, errback or chord body."""
    if getattr(parent, "task", None) == "celery.chord_unlock":  # it polls for a chord, and then sends the body
        return True
    return task_name in _iterate_task_names(
        [(parent.chain or [])[-1:], parent.callbacks, parent.errbacks, parent.chord]
    )


def _iterate_task_names(signatures: object) -> Iterator[str]:
    if isinstance(signatures, list | tuple):
        for signature in signatures:
            yield from _iterate_task_names(signature)
    elif isinstance(signatures, Mapping):
        yield signatures.get("task", "")
        if signatures.get("subtask_type"):  # a group, a chain or a chord
            yield from _iterate_task_names([signatures["kwargs"].get(name) for name in ("tasks", "header", "body")])


@cache
def _get_adapter(app: Any) -> BrokerAdapter:
    return create_adapter(app)


def _write_receive_time(request: Any, **_: object) -> None:
    """Celery sends this signal before any countdown, so a first delivery without the header is dated by its receipt.

    A send time in the future is a clock error, and would outrank every later task.
    """
    if not Limit.has_rate_functions:
        return
    message, now = request.message, store_of(request.app).now()
    send_time = _parse_time(message.headers.get(SEND_TIME))
    if send_time is None:
        is_repeat = request.request_dict.get("retries") or _get_adapter(request.app).get_delivery_count(message)
        has_waited = hasattr(message, "governor_attempt") or "governor_copy" in message.headers
        send_time = UNKNOWN if is_repeat or has_waited else now
    message.headers[SEND_TIME] = request.request_dict[SEND_TIME] = str(min(send_time, now))
