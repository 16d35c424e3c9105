"""The way onto the worker's event loop, from our threads and from pool processes.

Where there is no event loop, or while it is stopped, a thread of our own takes its place.
"""

import heapq
import logging
import math
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from governor.app import private
from governor.threads import start_thread

STALL = 0.25  # seconds without an answer, after which the loop counts as blocked
logger = logging.getLogger("governor")
Call = tuple[Callable[..., object], tuple[Any, ...]]


class Loop:
    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self.lock = threading.RLock()
        """Held by whatever runs on the loop."""
        self.listeners: dict[str, Callable[[], None]] = {}
        """A datagram with one of these names calls its function. Pool processes have no other way to reach us."""
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        self._socket.bind(("127.0.0.1", 0))
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._calls: deque[Call] = deque()
        self._timers: list[tuple[float, int, Call]] = []
        self._order, self._rung_at, self._wakes_at = count(), math.inf, math.inf
        self._armed: list[float] = []
        """When the hub's timers for us fire, latest first."""
        self._on_hub, self._standing_in = False, False

    @property
    def is_stalled(self) -> bool:
        return self._rung_at < time.monotonic() - STALL

    def attach(self) -> None:
        """Runs again after each lost connection, since Celery then resets the hub."""
        if not self._consumer.hub:
            return self.detach()
        with self.lock:
            self._on_hub, self._armed = True, []
            self._consumer.hub.add_reader(self._socket.fileno(), self.run)
            self._ring()

    def detach(self) -> None:
        with self.lock:
            self._on_hub = False
            if not self._standing_in:
                self._standing_in = True
                start_thread("loop", self._stand_in, self.stop_worker)

    def stop_worker(self, _error: Exception) -> None:
        """From a thread that has failed. The worker must not go on without it."""
        private.stop_worker()
        self._ring()

    def call(self, function: Callable[..., object], *args: Any) -> None:
        """From any thread."""
        self._calls.append((function, args))
        if self._rung_at == math.inf:
            self._ring()

    def at(self, moment: float, function: Callable[..., object], *args: Any) -> None:
        """From the loop."""
        heapq.heappush(self._timers, (moment, next(self._order), (function, args)))
        self._arm()

    def hand_over(self, to_pool: Callable[[Any], None], request: Any) -> None:
        """From the loop. With no event loop a full pool blocks its caller, so use the timer, as countdowns do."""
        if self._consumer.hub:
            to_pool(request)
        else:
            self._consumer.timer.call_after(0, to_pool, (request,))

    def run(self) -> None:
        """Does all that is waiting."""
        with self.lock:
            with suppress(OSError):
                while True:
                    if listener := self.listeners.pop(self._socket.recv(64).decode("latin-1"), None):
                        self._calls.append((listener, ()))
            self._rung_at = math.inf
            self._work()

    def _work(self) -> None:
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            self._calls.append(heapq.heappop(self._timers)[2])
        for _ in range(len(self._calls)):
            function, args = self._calls.popleft()
            try:
                function(*args)
            except Exception:  # an error here would end the worker
                logger.exception("Error in the worker's event loop")
        self._arm()

    def _ring(self) -> None:
        self._rung_at = time.monotonic()
        with suppress(OSError):
            self._socket.sendto(b".", ("127.0.0.1", self.port))

    def _arm(self) -> None:
        """We use few of the hub's timers: when ten are due at once, it fires them and then sleeps for a second."""
        moment = self._timers[0][0] if self._timers else math.inf
        if self._on_hub and moment < (self._armed[-1] if self._armed else math.inf):
            self._armed.append(moment)
            self._consumer.timer.call_after(max(0, moment - time.monotonic()), self._fire, (moment,))
        elif not self._on_hub and moment < self._wakes_at:
            self._wakes_at = moment
            self._ring()

    def _fire(self, moment: float) -> None:
        with self.lock:
            self._armed = [later for later in self._armed if later > moment]
            self._work()

    def _stand_in(self) -> None:
        from select import select  # by now gevent or eventlet has replaced it

        while True:
            with self.lock:
                if self._on_hub:
                    self._standing_in = False
                    return
                self._wakes_at = -math.inf
                self.run()
                self._wakes_at = self._timers[0][0] if self._timers else math.inf
            select([self._socket], [], [], min(1, max(0, self._wakes_at - time.monotonic())))
