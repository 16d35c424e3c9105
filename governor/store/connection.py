"""Sends commands to the limiter's Redis, and knows whether a failed one may have run.

Connections come from redis-py's pool. Its client is passed by, since its packing and its
checks at each loan cost as much as a script.
"""

import os
import threading
import time
from contextlib import nullcontext, suppress
from typing import Any

from redis import exceptions

from governor.errors import Outage
from governor.store.address import Address
from governor.store.failures import FAILURES, NoReply, UnknownScript, doubting, leaves_doubt, misdirected, sort_error
from governor.store.locator import Locator

__all__ = ["Address", "Link", "NoReply", "UnknownScript", "build_eval", "pack"]

REST = 0.5  # seconds in which calls fail at once, after Redis failed to answer in time
AT_ONCE = 32  # calls in flight from one process, besides blocking ones; the others wait for a place
FRESH = 0.02  # seconds after a reply in which a connection is used again unchecked
_NO_PLACE = nullcontext()


class Link:
    """Safe across threads, greenlets and forks: each call has a connection to itself."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._resting_until = 0.0
        self._reset()

    def _reset(self) -> None:
        self.locator = Locator(self.address)
        # A lock costs a tenth of what a semaphore does, and most calls have no company.
        self._first_place, self._places = threading.Lock(), threading.Semaphore(AT_ONCE - 1)
        self._kept: list[tuple[Any, Any, float]] = []  # a pool, a connection on loan from it, and its last use
        self._pid = os.getpid()

    def call(self, *command: object, repeat: bool = True, blocks: float = 0) -> Any:
        """`repeat` sends it once more if the reply is lost, so the command must be safe to run twice.

        `blocks` is the seconds for which the command may block, which are added to the timeout.
        """
        return self._call(command, repeat, blocks)

    def evaluate(self, sha: str, source: str, *arguments: object, repeat: bool = True, marks_load: bool = False) -> Any:
        """Runs a script by its digest, or from its source if Redis lacks it. See `build_eval` for `marks_load`."""
        try:
            return self._call(("EVALSHA", sha, *arguments), repeat, 0)
        except UnknownScript as unknown:
            with doubting(unknown):
                return self.call(*build_eval(sha, source, arguments, marks_load), repeat=repeat)

    def begin(self) -> float:
        """Returns the time at which a call begins, or fails it at once."""
        if self._pid != os.getpid():
            self._reset()
        if (now := time.monotonic()) < self._resting_until:
            raise Outage(f"Redis at {self.address} does not answer")
        return now

    def recover(self, failure: Exception, sent: bool, began: float, earlier: bool | None, repeat: bool = True) -> bool:
        """Prepares for a call's second try, or raises our error. Returns whether the first may have run.

        `earlier` is what it returned for the first try, if this was the second.
        """
        in_doubt, now = bool(earlier) or (sent and leaves_doubt(failure)), time.monotonic()
        if misdirected(failure):
            self._start_afresh()
            # Sentinel and Cluster clients hide a timeout inside errors of their own.
            slow = isinstance(failure, exceptions.TimeoutError) or (not sent and now - began > REST)
            if earlier is None and (repeat or not (in_doubt or slow)):
                return in_doubt
            if slow:
                self._resting_until = now + REST
        raise sort_error(failure, self.address, in_doubt=in_doubt) from None

    def _call(self, command: tuple[object, ...], repeat: bool, blocks: float) -> Any:
        now, packed, in_doubt = self.begin(), pack(command), None
        crowded = self._first_place.locked()
        with _NO_PLACE if blocks else self._places if crowded else self._first_place:
            if crowded:  # it may have waited
                now = self.begin()
            while True:
                sent = False
                try:
                    pool, connection = self._take(command, now)
                    sent = True
                    return self._exchange(pool, connection, packed, blocks)
                except FAILURES as error:
                    failure = error
                in_doubt, now = self.recover(failure, sent, now, in_doubt, repeat), time.monotonic()

    def _take(self, command: tuple[object, ...], now: float) -> tuple[Any, Any]:
        pool = self.locator.pool(command, now)
        try:
            lender, connection, used_at = self._kept.pop()
        except IndexError:
            pass
        else:
            if lender is pool and now - used_at < FRESH:
                return pool, connection
            if lender is not pool:
                connection.disconnect()
            lender.release(connection)
        connection = pool.get_connection()
        try:
            connection.health_check_interval = self.locator.health_interval
            try:
                connection.check_health()
            finally:
                connection.health_check_interval = 0
        except BaseException:
            _give_up(pool, connection)
            raise
        return pool, connection

    def _start_afresh(self) -> None:
        """The idle connections may be broken too, or lead to a demoted master whose host name has moved on."""
        with suppress(IndexError):
            while True:
                _give_up(*self._kept.pop()[:2])
        self.locator.distrust()

    def _exchange(self, pool: Any, connection: Any, packed: bytes, blocks: float) -> Any:
        try:
            connection.send_packed_command([packed], check_health=False)
            if blocks:
                connection.can_read(timeout=blocks)
            reply = connection.read_response()
        except BaseException as error:
            if isinstance(error, exceptions.ResponseError):
                pool.release(connection)
            else:
                _give_up(pool, connection)
            raise
        self._kept.append((pool, connection, time.monotonic()))
        return reply


def build_eval(sha: str, source: str, arguments: tuple[object, ...], marks_load: bool) -> tuple[object, ...]:
    """With `marks_load`, ARGV[1] ends in the start of `sha`, so the script knows that Redis lacked it."""
    if marks_load:
        key_count, key, context, *rest = arguments
        arguments = (key_count, key, f"{context} {sha[:12]}", *rest)
    return "EVAL", source, *arguments


def pack(command: tuple[object, ...]) -> bytes:
    words = [word if type(word) is bytes else str(word).encode() for word in command]
    return b"*%d\r\n" % len(words) + b"".join([b"$%d\r\n%b\r\n" % (len(word), word) for word in words])


def _give_up(pool: Any, connection: Any) -> None:
    """Closed first, or the next borrower could read a reply that was not meant for it."""
    connection.disconnect()
    pool.release(connection)
