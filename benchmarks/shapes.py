"""The five algorithms on the same traffic, through the real scripts with the time passed in."""

import random
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import governor
from benchmarks.contenders import ALGORITHMS
from benchmarks.rig import Figures, Rows
from governor.model.demand import Demand
from governor.model.rates import SECOND
from governor.store.connection import Address
from governor.store.declarer import Declarer
from governor.store.records import Ask
from governor.store.store import Store, nonce
from lab.fleet import peak
from lab.servers import Redis

EPOCH = 2_000_000_000 * SECOND


def serve(algorithm: str, rate: int, arrivals: Iterable[float]) -> tuple[list[float], int]:
    """When each call starts, if they wait in order; and the most bytes that the key takes in Redis."""
    policy, now, starts, size = governor.Policy("api", getattr(governor, algorithm)(f"{rate}/s")), 0, [], 0
    with tempfile.TemporaryDirectory() as folder, Redis(Path(folder)) as redis:
        store = Store(Address(nodes=(("127.0.0.1", redis.port),)), "governor", clock=lambda: EPOCH + now)
        Declarer(store, "caller").declare([policy])
        demand = Demand.of([policy], {}).text
        for arrival in arrivals:
            now = max(now, round(arrival * SECOND))
            while (answer := store.gate(Ask(demand, nonce(), lane="lane"))).outcome != "ok":
                now += answer.wait
            starts.append(now / SECOND)
            size = max(size, redis.client.memory_usage(store.prefix + "state:api:rate:"))
    return starts, size


def worst_case(algorithm: str, rate: int = 100) -> Figures:
    """Bursts of three periods' worth after a rest, each at another point in the period."""
    dice = random.Random(0)
    moments = [10 * n + phase for n, phase in enumerate([0, 0.999, *(dice.random() for _ in range(18))])]
    starts, size = serve(algorithm, rate, (moment for moment in moments for _ in range(3 * rate)))
    return {"most in any P, % of N": 100 * peak(starts, 1 - 1e-7) / rate, "bytes a key": size}


def algorithms() -> Rows:
    return {name: partial(worst_case, name) for name in ALGORITHMS}
