"""What monitors such as Flower hear of a task that waits: one `task-received`, with an ETA, as of a countdown.

They count a task that has no ETA as prefetched by its worker until it starts there, and one of ours may start on
another. So `task-received` is held back for a moment, and goes out unchanged only if the task starts in that time.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from governor.app import private
from governor.app.catalog import Catalog
from governor.fleet import headers
from governor.fleet.intake import queue_of

PAUSE = 0.5  # seconds


@dataclass(slots=True)
class _Receipt:
    fields: dict[str, Any]
    at: float
    queue: str | None = None
    """None until intake has the request."""
    again: bool = False
    """The task has waited, so monitors have heard of it."""

    @property
    def scheduled(self) -> dict[str, Any]:
        return self.fields | {"eta": datetime.fromtimestamp(self.at, UTC).isoformat()}


class Monitors:
    def __init__(self, consumer: Any, catalog: Catalog) -> None:
        self._consumer, self._catalog = consumer, catalog
        self._held: dict[str, _Receipt] = {}
        self._send: Callable[..., Any] = lambda *_, **__: None
        self._timed = False
        self._to_intake = private.intercept_requests(consumer, self._receive)

    def connect(self) -> None:
        """Each connection has a new dispatcher, whose `send` the tasks' strategies have already taken."""
        if events := self._consumer.event_dispatcher:
            self._send, events.send, self._timed = events.send, self._intercept, False
            self._consumer.update_strategies()

    def flush(self, age: float = 0.0) -> None:
        self._timed, before = False, time.time() - age
        for task_id, receipt in self._held.copy().items():
            if receipt.at <= before:
                self._release(task_id)
        self._set_timer()

    def _intercept(self, kind: str, *args: Any, **fields: Any) -> Any:
        if kind == "task-received" and not fields.get("eta"):
            events = self._consumer.event_dispatcher
            if not events.groups or "task" in events.groups:
                self._held.setdefault(fields["uuid"], _Receipt(fields, time.time()))
                self._set_timer()
            return None
        if self._held and (receipt := self._release(fields.get("uuid", ""), kind == "task-started")) and receipt.again:
            fields = receipt.scheduled | fields  # a monitor may have forgotten its name by now
        return self._send(kind, *args, **fields)

    def _receive(self, request: Any) -> None:
        if self._held and (receipt := self._held.get(request.id)) and receipt.queue is None:
            message = request.message
            receipt.queue = queue_of(message)
            receipt.again = hasattr(message, "governor_attempt") or headers.COPY in message.headers
            if self._is_free(receipt) and not receipt.again:
                self._release(request.id)
        self._to_intake(request)

    def _release(self, task_id: str, starts: bool = False) -> _Receipt | None:
        receipt = self._held.pop(task_id, None)
        if receipt and not receipt.again:
            self._send("task-received", **(receipt.fields if starts or self._is_free(receipt) else receipt.scheduled))
        return receipt

    def _is_free(self, receipt: _Receipt) -> bool:
        return receipt.queue is None or self._catalog.is_free(receipt.fields["name"], receipt.queue)

    def _set_timer(self) -> None:
        if self._held and not self._timed:
            self._timed = True
            self._consumer.timer.call_after(PAUSE / 2, self.flush, (PAUSE,))
