"""What a large fleet costs Redis. Two cores cannot run 1,000 workers, so the real dispatcher and scripts are driven
by simulated pools on a passed clock, and that is checked against as many real workers as do fit."""

import heapq
import random
import selectors
import socket
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.contenders import by_base
from benchmarks.rig import Figures, Rows, rig
from governor import LeakyBucket, Policy
from governor.fleet import events as e
from governor.fleet.dispatcher import Dispatcher
from governor.fleet.job import BrokerProfile, Route, Work
from governor.model.demand import Demand
from governor.model.rates import SECOND
from governor.store.connection import Address
from governor.store.declarer import Declarer
from governor.store.records import Ask, Offer, Outcome, Ruling
from governor.store.store import Store, nonce
from lab.fleet import peak
from lab.servers import Redis

EPOCH = 2_000_000_000.0
RUNTIME = 0.05  # seconds that a task takes
WARM_UP, SPAN = 4, 10


class World:
    def __init__(self, redis: Redis, rate: int) -> None:
        self.redis, self.now, self.starts = redis, EPOCH, list[float]()
        address = Address(nodes=(("127.0.0.1", redis.port),))
        self.store = Store(address, "governor", clock=lambda: round(self.now * SECOND))
        self.policy = Policy("api", LeakyBucket(f"{rate}/s"))
        self.demand = Demand.of([self.policy], {})
        self.bells = selectors.DefaultSelector()
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def at(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (moment, next(self._order), action))

    def run(self, seconds: float) -> None:
        end = self.now + seconds
        while self._agenda[0][0] < end:
            moment, _, action = heapq.heappop(self._agenda)
            self.now = max(self.now, moment)
            action()
            for key, _ in self.bells.select(0):
                key.data()
        self.now = end

    def work(self) -> Work:
        demand, since = self.demand, round(self.now * SECOND)
        lane, home = demand.lane("qq"), demand.home("q")
        return Work(Route("q", True), b"m" * 1000, "call", "", nonce(), since, demand.text, demand.policies, lane, home)


class Worker:
    """A pool of one, which is what costs Redis most."""

    def __init__(self, world: World, born: float) -> None:
        self._world, self._holder, self._busy, self._looks = world, nonce(), False, 0
        self.dispatcher, self._declarer = (
            Dispatcher(self._holder, BrokerProfile(str, lambda queue: [queue]), nonce),
            Declarer(world.store, "worker"),
        )
        self._bell = socket.create_connection(("127.0.0.1", world.redis.port))
        world.bells.register(self._bell, selectors.EVENT_READ, self._rung)
        self._listen()
        world.at(born, partial(self.hear, e.Consuming(frozenset("q"))))

    def hear(self, event: e.Event) -> None:
        self._carry_out(self.dispatcher.handle(event, self._world.now))
        self._look(self._looks)

    def _listen(self) -> None:
        self._bell.sendall(f"BLPOP {self._world.store.prefix}bell:{self._holder} 0\r\n".encode())

    def _rung(self) -> None:
        self._bell.recv(4096)
        self._listen()
        self.hear(e.Rung())

    def _look(self, number: int) -> None:
        if number != self._looks:  # an event came first
            return
        world, dispatcher, load = self._world, self.dispatcher, e.Load(Offer(free=int(not self._busy)), full=self._busy)
        if report := dispatcher.report(load, world.now):
            if report.beat:
                if report.restore or not self._declarer.is_spared([world.policy]):
                    self._declarer.declare([world.policy], settled=report.may_reap)
                report.running = "{}"
            self._carry_out(dispatcher.handle(e.Replied(world.store.sync(report)), world.now))
        self._looks += 1
        world.at(max(dispatcher.wake_at(world.now), world.now + 0.0005), partial(self._look, self._looks))

    def _carry_out(self, effects: list[e.Effect]) -> None:
        for effect in effects:
            if isinstance(effect, e.Start):
                self._busy = True
                self._world.at((effect.at or 0) + 0.001, partial(self._enter, effect))

    def _enter(self, start: e.Start) -> None:
        world = self._world
        answer = world.store.gate(Ask(start.demand, nonce(), start.lease, ticket=start.ticket))
        if answer.outcome is Ruling.WAIT:
            return world.at(world.now + answer.wait / SECOND + 1e-6, partial(self._enter, start))
        if answer.outcome is Ruling.OK:
            world.starts.append(world.now)
        world.at(world.now + RUNTIME, partial(self._end, start))

    def _end(self, start: e.Start) -> None:
        self._busy = False
        self.hear(e.Ended(start.job, start.lease, Outcome.ENDED, awaited=False))


def _gauges(client: Any) -> tuple[float, float, int]:
    """Seconds of CPU, seconds inside scripts, and calls."""
    cpu, stats = client.info("cpu"), client.info("commandstats")
    calls = sum(stats.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("evalsha", "blpop"))
    return cpu["used_cpu_sys"] + cpu["used_cpu_user"], stats["cmdstat_evalsha"]["usec"] / SECOND, calls


def _measure(client: Any, rate: int, wait: Callable[[float], None], starts: Callable[[], list[float]]) -> Figures:
    wait(WARM_UP)
    before, skipped = _gauges(client), len(starts())
    wait(SPAN)
    cpu, scripts, calls = ((after - then) / SPAN for after, then in zip(_gauges(client), before, strict=True))
    return {
        "most in 1 s": peak(starts(), 0.975),
        "% of rate": 100 * (len(starts()) - skipped) / SPAN / rate,
        "calls/s": calls,
        "Redis, % of a core": 100 * cpu,
        "of it scripts": 100 * scripts,
    }


def simulated(workers: int, rate: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder, Redis(Path(folder)) as redis:
        world, dice = World(redis, rate), random.Random(0)
        fleet = [Worker(world, EPOCH + dice.uniform(0, 2)) for _ in range(workers)]
        world.run(3)
        for _ in range(2 * rate * (WARM_UP + SPAN)):
            work = world.work()
            job = nonce()
            dice.choice(fleet).hear(e.Deferred(job, job, work, e.Cause.LIMIT))
        return _measure(redis.client, rate, world.run, lambda: world.starts)


def real(workers: int, rate: int) -> Figures:
    source = (
        by_base(f"LeakyBucket('{rate}/s')")
        + f"signals.task_postrun.connect(lambda **_: time.sleep({RUNTIME}), weak=False)"
    )
    with rig(source, workers=0) as r:
        while len(r.fleet.workers) < workers:
            r.fleet.start(12, "--pool", "solo")
        r.stage([n] for n in range(2 * rate * (WARM_UP + SPAN)))()
        figures = _measure(r.redis.client, rate, time.sleep, r.fleet.times)
        ours = sum(client["cmd"] in ("evalsha", "eval", "blpop") for client in r.redis.client.client_list())
        return figures | {"limiter connections a worker": ours / workers}


def crowd() -> Rows:
    return {
        "48 real workers, 20/s": partial(real, 48, 20),
        "48 simulated, 20/s": partial(simulated, 48, 20),
        "250 simulated, 200/s": partial(simulated, 250, 200),
        "1,000 simulated, 200/s": partial(simulated, 1000, 200),
    }
