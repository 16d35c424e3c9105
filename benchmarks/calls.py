"""One decision, from outside a task, against a bare INCR by redis-py in the same process."""

import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from celery import Celery

import governor
from benchmarks.contenders import ALGORITHMS, LIBRARIES, by_base
from benchmarks.rig import Figures, Rows, rig
from lab.fleet import peak
from lab.servers import Redis

FAR = 1_000_000
Call = Callable[[int], object]


def against_incr(make: Callable[[Redis], Call], calls: int = 500, rounds: int = 12) -> Figures:
    """The two take turns in short rounds, so that both meet the same noise."""
    with tempfile.TemporaryDirectory() as folder, Redis(Path(folder)) as server:
        pair: list[Call] = [make(server), lambda n: server.client.incr("n")]
        times: list[list[float]] = [[], []]
        for first in range(0, rounds * calls, calls):
            for call, spent in zip(pair, times, strict=True):
                began = time.perf_counter()
                for n in range(first, first + calls):
                    call(n)
                spent.append((time.perf_counter() - began) / calls)
        return {"µs": 1e6 * median(times[0]), "÷ INCR": median(ours / bare for ours, bare in zip(*times, strict=True))}


def ours(*limits: Any, keys: int = 0, block: bool = False) -> Callable[[Redis], Call]:
    def make(server: Redis) -> Call:
        limiter, policy = governor.Governor(Celery(broker=server.url)), governor.Policy("api", *limits)

        def acquire(n: int) -> None:
            with limiter.acquire(policy):
                pass

        for n in range(keys):
            limiter.try_acquire(policy, {"key": n})
        return acquire if block else lambda n: limiter.try_acquire(policy, {"key": n * 17 % (keys or 1), "tokens": 9})

    return make


def peer(name: str, times: int = 1) -> Callable[[Redis], Call]:
    def make(server: Redis) -> Call:
        names: dict[str, Any] = {"URL": server.url, "time": time}
        exec(LIBRARIES[name].format(rate=FAR), names)
        return lambda n: [names["wait"]() for _ in range(times)]

    return make


def decisions() -> Rows:
    rate = f"{FAR}/s"
    three = [
        governor.TokenBucket(rate),
        governor.TokenBucket(f"{9 * FAR}/s", cost="tokens"),
        governor.LeakyBucket(rate, key="key"),
    ]
    makers = {
        **{f"`try_acquire`, {name}": ours(getattr(governor, name)(rate)) for name in ALGORITHMS},
        "`try_acquire`, 100,000 keys": ours(governor.TokenBucket("1000/h", key="key"), keys=100_000),
        "`try_acquire`, three limits": ours(*three),
        "`acquire`": ours(governor.LeakyBucket(rate), block=True),
        "`acquire` with a slot, and its release": ours(governor.Concurrency(9), block=True),
        **{name: peer(name) for name in LIBRARIES},
        "limits, three calls": peer("limits", 3),
    }
    return {name: partial(against_incr, make) for name, make in makers.items()}


def _many_coroutines(count: int = 2000, rate: int = 200, seconds: int = 6) -> Figures:
    """Coroutines that all come at once, wait for one limit over and over, and are all cancelled at once."""
    starts: list[float] = []

    async def call(limiter: governor.Governor) -> None:
        while True:
            async with limiter.acquire("api"):
                starts.append(time.monotonic())

    async def longest_stall(until: Callable[[], bool]) -> float:
        longest = 0.0
        while not until():
            began = time.monotonic()
            await asyncio.sleep(0.001)
            longest = max(longest, time.monotonic() - began - 0.001)
        return 1000 * longest

    async def main(server: Redis) -> Figures:
        policy = governor.Policy("api", governor.LeakyBucket(f"{rate}/s"))
        limiter, end = governor.Governor(Celery(broker=server.url), [policy]), time.monotonic() + 1 + seconds
        calls = [asyncio.create_task(call(limiter)) for _ in range(count)]
        waiting = await longest_stall(lambda: time.monotonic() > end)
        connections = len(server.client.client_list()) - 1
        for one in calls:
            one.cancel()
        leaving = await longest_stall(lambda: all(one.done() for one in calls))
        return {
            "% of the rate": 100 * sum(end - seconds <= at < end for at in starts) / seconds / rate,
            "most in a second": peak(starts, 1),
            "longest stall, ms": waiting,
            "when cancelled, ms": leaving,
            "connections": connections,
        }

    with tempfile.TemporaryDirectory() as folder, Redis(Path(folder)) as server:
        return asyncio.run(main(server))


def coroutines() -> Rows:
    return {f"2,000 coroutines at {rate}/s": partial(_many_coroutines, rate=rate) for rate in (50, 200, 1000)}


def commands() -> Rows:
    def run(*command: str) -> Figures:
        with rig(by_base("LeakyBucket('9/s')"), workers=0) as r:
            began = time.perf_counter()
            subprocess.run([sys.executable, *command], cwd=r.fleet.folder, check=True, capture_output=True)
            return {"ms": 1000 * (time.perf_counter() - began)}

    def plug_in() -> Figures:
        code = "import celery.bin.base, time; t = time.time(); import governor.operate.cli; print(time.time() - t)"
        return {"ms": 1000 * float(subprocess.check_output([sys.executable, "-c", code]))}

    celery = ("-m", "celery", "-A", "tasks")
    return {
        "importing the plug-in": plug_in,
        "`celery report`": partial(run, *celery, "report"),
        **{
            f"`governor {words}`": partial(run, *celery, "governor", *words.split())
            for words in ("status", "set api 5/s", "check")
        },
    }
