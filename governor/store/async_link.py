"""Sends scripts to the limiter's Redis from one event loop, on `redis.asyncio`'s connections.

Where the server is, and what a failure means, are the blocking `Link`'s to say. Its owner bounds the calls in flight.
"""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Any

from redis import exceptions

from governor.store import loops
from governor.store.connection import Link, build_eval, pack
from governor.store.failures import FAILURES, UnknownScript, doubting, misdirected


class AsyncLink:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._idle: list[tuple[Any, Any]] = []  # the blocking pool that stands for a server, and our connection to it
        loops.stay().at_end.append(self._close)

    async def evaluate(self, sha: str, source: str, *arguments: object, marks_load: bool = False) -> Any:
        """As `Link.evaluate`, for a script that is safe to run twice."""
        try:
            return await self._call(("EVALSHA", sha, *arguments))
        except UnknownScript as unknown:
            with doubting(unknown):
                return await self._call(build_eval(sha, source, arguments, marks_load))

    async def _call(self, command: tuple[object, ...]) -> Any:
        packed, in_doubt = pack(command), None
        now = self._link.begin()
        while True:
            sent = False
            try:
                pool, connection = await self._take(command, now)
                sent = True
                return await self._exchange(pool, connection, packed)
            except FAILURES as error:
                failure = error
            if misdirected(failure):
                await self._close(nowait=True)
            in_doubt, now = self._link.recover(failure, sent, now, in_doubt), time.monotonic()

    async def _take(self, command: tuple[object, ...], now: float) -> tuple[Any, Any]:
        locator = self._link.locator
        pool = locator.trusted(now) or await loops.aside(partial(locator.pool, command, now))
        if self._idle and self._idle[-1][0] is not pool:
            await self._close(nowait=True)
        connection = self._idle.pop()[1] if self._idle else await loops.aside(partial(locator.for_asyncio, pool))
        if not connection.is_connected:
            await self._within(connection, connection.connect(), connection.socket_connect_timeout)
            connection.health_check_interval = locator.health_interval
        if connection.health_check_interval:
            await self._within(connection, connection.check_health())
        return pool, connection

    async def _exchange(self, pool: Any, connection: Any, packed: bytes) -> Any:
        async def talk() -> Any:
            await connection.send_packed_command([packed], check_health=False)
            try:
                return await connection.read_response()
            except exceptions.ResponseError as error:  # the connection is still good
                return error

        reply = await self._within(connection, talk())
        self._idle.append((pool, connection))
        if isinstance(reply, Exception):
            raise reply
        return reply

    async def _within(self, connection: Any, work: Any, more: float = 0) -> Any:
        """One timeout for the whole exchange, in place of redis-py's for each write and read."""
        try:
            async with asyncio.timeout(self._link.locator.timeout + more):
                return await work
        except BaseException as error:
            await _hang_up(connection, nowait=True)  # or its next user could read a reply that was not meant for it
            if isinstance(error, TimeoutError):
                raise exceptions.TimeoutError("no answer in time") from None
            raise

    async def _close(self, nowait: bool = False) -> None:
        idle, self._idle = self._idle, []
        for _, connection in idle:
            await _hang_up(connection, nowait)


async def _hang_up(connection: Any, nowait: bool) -> None:
    with suppress(*FAILURES, RuntimeError):  # the loop may be closed
        await connection.disconnect(nowait=nowait)
