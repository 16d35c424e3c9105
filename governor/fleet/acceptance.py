"""Delays Celery's `on_accepted`, which acknowledges a task's message, until the task's body starts."""

from collections.abc import Callable
from functools import partial
from typing import Any


class DelayedAcceptance:
    """The pool's acceptance and the body's start are reported from different threads, in either order."""

    __slots__ = ("_pending", "is_started")

    def __init__(self, *, is_started: bool = False) -> None:
        self.is_started = is_started
        self._pending: list[Callable[[], None]] = []

    def record_accepted(self, callback: Callable[..., None], *args: Any) -> None:
        self._pending.append(partial(callback, *args))
        if self.is_started:
            self.record_started()

    def record_started(self) -> None:
        self.is_started = True
        try:
            callback = self._pending.pop()
        except IndexError:
            return
        callback()

    def cancel(self) -> None:
        self._pending.clear()
