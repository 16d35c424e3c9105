"""Drives steps on an event loop, which it never holds for long however many coroutines come at once."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import cast

from governor.admit.admission import Lag
from governor.admit.grant import last_errand
from governor.admit.steps import AT_THE_GATE, Listen, News, Sleep, Step, Steps, Visit
from governor.errors import StoreError
from governor.store import loops
from governor.store.records import Ask
from governor.store.store import Store

PACE = 32  # coroutines that go on in one turn of the loop, when a crowd comes, wakes or is cancelled together


class Turnstile:
    """A semaphore whose places come free only in the loop's next turn, and from which a crowd leaves cheaply."""

    def __init__(self, places: int) -> None:
        self._loop, self._free = asyncio.get_running_loop(), places
        self._first, self._rest = deque[asyncio.Future[None]](), deque[asyncio.Future[None]]()

    async def enter(self, first: bool = False) -> None:
        if self._free:
            self._free -= 1
            return
        (self._first if first else self._rest).append(place := self._loop.create_future())
        try:
            await place
        except asyncio.CancelledError:
            if not place.cancelled():
                self.leave()
            raise

    def leave(self) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon(self._pass_on)

    def _pass_on(self) -> None:
        while queue := self._first or self._rest:
            if not (place := queue.popleft()).done():
                return place.set_result(None)
        self._free += 1


class Pace:
    """Spreads a crowd over turns of the loop. Each of it costs one future meanwhile, to spare the collector."""

    def __init__(self) -> None:
        self._loop, self._passed = asyncio.get_running_loop(), 0
        self._held = deque[asyncio.Future[None]]()
        self._at_once: asyncio.Future[None] = self._loop.create_future()
        self._at_once.set_result(None)

    def next(self) -> asyncio.Future[None]:
        if not self._passed:
            self._loop.call_soon(self._turn)
        if self._passed < PACE:
            self._passed += 1
            return self._at_once
        self._held.append(turn := self._loop.create_future())
        return turn

    def _turn(self) -> None:
        self._passed = min(PACE, len(self._held))
        for _ in range(self._passed):
            loops.fulfil(self._held.popleft(), None)
        if self._passed:
            self._loop.call_soon(self._turn)


async def drive[T](steps: Steps[T], store: Store) -> T:
    try:
        step = next(steps)
        while True:
            try:
                result = await _take(step, store)
            except StoreError as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as done:
        return cast("T", done.value)


async def visit[T](steps: Steps[T], store: Store, has_turn: bool = False) -> T:
    """Drives the steps from one of the places at the gate."""
    if errand := last_errand.get():
        await loops.finished(errand)
    gate = loops.stay().keep(store, _new_gate)
    await gate.enter(has_turn)
    try:
        return await drive(steps, store)
    finally:
        gate.leave()


async def see_to(work: Callable[[], object], cause: BaseException | None = None) -> object:
    """Has a thread do blocking work, which no cancellation stops. `cause` is what is being raised meanwhile."""
    if isinstance(cause, GeneratorExit):  # a coroutine that is being closed may not wait
        return loops.start(work)
    try:
        await pace()
    finally:
        errand = loops.start(work)
    await loops.finished(errand)
    return errand.result()


def _take(step: Step, store: Store) -> Awaitable[object]:
    if isinstance(step, Ask):
        return store.gate_async(step)
    if isinstance(step, Visit):
        return visit(step.steps, store, step.has_turn)
    if isinstance(step, Sleep):
        return asyncio.sleep(step.seconds)
    return listen(step) if isinstance(step, Listen) else see_to(step.work)


async def listen(step: Listen) -> News:
    loop = asyncio.get_running_loop()
    news: asyncio.Future[News] = loop.create_future()
    step.join(partial(loops.hand_over, news))
    timer = None if step.seconds is None else loop.call_later(step.seconds, loops.fulfil, news, None)
    try:
        await news
    except asyncio.CancelledError:
        await pace()
        raise
    finally:
        if timer:
            timer.cancel()
    await pace()
    return news.result()


def pace() -> Awaitable[None]:
    """Over at once, unless a crowd has already come by in this turn of the loop."""
    return loops.stay().keep(Pace, Pace).next()


def lag() -> Lag:
    return loops.stay().keep(Lag, Lag)


_new_gate = partial(Turnstile, AT_THE_GATE)
