"""Living on a user's event loop: blocking work goes to threads, and whatever we began ends with the loop."""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, cast

from governor.threads import SharedInstances

THREADS = 6


class Stay:
    """What we keep for one loop."""

    def __init__(self) -> None:
        self.errands: set[Future[Any]] = set()
        self.at_end: list[Callable[[], Awaitable[None]]] = []
        self._kept: dict[object, Any] = {}
        # A loop has no hook for its end, but `asyncio.run` and its like close the generators that it started.
        self._watch = self._await_end()
        with suppress(StopIteration):
            self._watch.asend(None).send(None)

    def keep[T](self, owner: object, make: Callable[[], T]) -> T:
        if owner not in self._kept:
            self._kept[owner] = make()
        return cast("T", self._kept[owner])

    async def _await_end(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            await asyncio.sleep(0)  # the loop's other generators may have blocks to leave
            for errand in list(self.errands):
                await finished(errand)
            for close in self.at_end:
                await close()


_stays: dict[asyncio.AbstractEventLoop, Stay] = {}


def stay() -> Stay:
    """That of the running loop."""
    if found := _stays.get(loop := asyncio.get_running_loop()):
        return found
    for old in list(_stays):
        if old.is_closed():
            _stays.pop(old, None)
    found = _stays[loop] = Stay()
    return found


def on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def start[T](work: Callable[[], T]) -> Future[T]:
    """Runs it on a thread, so no cancellation stops it. The running loop, and the process, wait for it as they end."""
    try:
        errand = _threads().submit(work)
    except RuntimeError:  # the process is ending, and starts no more threads
        errand = Future()
        errand.set_result(work())
    if on_a_loop():
        (errands := stay().errands).add(errand)
        errand.add_done_callback(errands.discard)
    return errand


async def aside[T](work: Callable[[], T]) -> T:
    await finished(errand := start(work))
    return errand.result()


async def finished(errand: Future[Any]) -> None:
    if not errand.done():
        done = asyncio.get_running_loop().create_future()
        errand.add_done_callback(lambda _: hand_over(done, None))
        await done


def hand_over[T](future: asyncio.Future[T], result: T) -> None:
    """From any thread. By now nobody may be waiting, and the loop may be closed."""
    with suppress(RuntimeError):
        future.get_loop().call_soon_threadsafe(fulfil, future, result)


def fulfil[T](future: asyncio.Future[T], result: T) -> None:
    if not future.done():
        future.set_result(result)


@SharedInstances
def _threads() -> ThreadPoolExecutor:
    """Not the loop's own, which the user's blocking calls may fill."""
    return ThreadPoolExecutor(THREADS, "governor-errands")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.clear)
