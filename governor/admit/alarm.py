"""Waking a thread: from another thread, or from Redis."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress

from governor.errors import StoreError
from governor.store.store import Store

LISTEN = 10.0  # seconds that one blocking call lasts


class Alarm:
    """Wakes a thread or an event loop. A socket serves both, heeds no clock, and is safe in a signal handler."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._ringing = False

    def fileno(self) -> int:
        return self._reader.fileno()

    def ring(self) -> None:
        if not self._ringing:
            self._ringing = True
            with suppress(BlockingIOError):
                self._writer.send(b".")

    def wait(self, seconds: float) -> None:
        """Look for work after this returns, not before."""
        self._reader.settimeout(max(0, seconds))
        with suppress(BlockingIOError, TimeoutError, socket.timeout):
            self._reader.recv(4096)
        self._ringing = False


def listen(store: Store, holder: str, rung: Callable[[], None], wanted: Callable[[], bool]) -> None:
    """Calls `rung` each time that Redis has a turn for `holder`. It needs a thread of its own."""
    while wanted():
        try:
            if store.await_bell(holder, LISTEN):
                rung()
        except StoreError:  # whoever talks to the line reports it
            time.sleep(0.5)
