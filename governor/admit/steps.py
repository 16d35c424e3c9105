"""What admission and waiting ask of a driver. `blocking.py` and `awaiting.py` each carry all of these out."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from governor.errors import GovernorError
from governor.store.records import Ask, Turn

AT_THE_GATE = 8  # callers at once, of a process's threads or of one loop; a crowd would open a connection each

News = Turn | GovernorError | None


class Sleep(NamedTuple):
    seconds: float


class Errand(NamedTuple):
    """Work that blocks. Once it is asked for, it is done, even if the caller is cancelled."""

    work: Callable[[], object]


class Visit(NamedTuple):
    """Steps to take while holding one of the few places at the gate. Its result is theirs."""

    steps: Steps[Any]
    has_turn: bool


class Listen(NamedTuple):
    """Calls `join` with a function that any thread may give the news to. Its result is the news, or None if late."""

    join: Callable[[Callable[[News], None]], None]
    seconds: float | None


Step = Ask | Sleep | Errand | Visit | Listen
type Steps[T] = Generator[Step, Any, T]
"""The driver sends back each step's result, or throws in its `StoreError`."""
