"""Who goes first: urgent work behind many keys, weighted shares, and what a turn costs Redis."""

import random
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.contenders import by_base
from benchmarks.rig import Figures, Rows, rig
from governor import AcquireTimeout, Governor, LeakyBucket, Policy
from governor.admit.places import arrival
from governor.model.demand import Demand
from governor.model.rates import SECOND
from governor.store.connection import Address
from governor.store.declarer import Declarer
from governor.store.records import Ask, Finish, Offer, Outcome, Report, Ticket
from governor.store.store import Store, nonce
from lab.process import until
from lab.servers import Redis

RATE = 20


def passing(rabbitmq: bool = False, **options: Any) -> Figures:
    """Ten tasks are sent, one at a time, behind 10,000 keys."""
    source = by_base(f"LeakyBucket('{RATE}/s'), fair_by='key', urgent='rush'", "record(n, padding or 'start')")
    with rig(source, "-Q", "celery,rush", rabbitmq=rabbitmq, task_default_priority=5) as r:
        Governor(r.fleet.app).pause("api")
        r.fleet.send("call", [(n, n) for n in range(10_200)], priority=5)
        until(lambda: r.waiting() == 10_200, 120)
        Governor(r.fleet.app).resume("api")
        waits = []
        for n in range(10):
            time.sleep(random.uniform(0.1, 0.3))
            sent = time.time()
            r.fleet.send("call", [(n, f"new{n}", "first")], **options)
            r.fleet.wait(n + 1, "first")
            waits.append(r.fleet.times("first")[-1] - sent)
        return {"longest wait, s": max(waits)}


def urgent_callers(seconds: int = 10) -> Figures:
    """Requests come for three quarters of the rate, and give up after a second."""
    with rig(by_base(f"LeakyBucket('{RATE}/s')")) as r:
        governor, times = Governor(r.fleet.app, [Policy("api", LeakyBucket(f"{RATE}/s"))]), list[float]()

        def request() -> None:
            with suppress(AcquireTimeout), governor.acquire("api", urgent=True, timeout=1):
                times.append(time.time())

        r.stage([n] for n in range(1000))()
        until(lambda: r.waiting() > 900)
        count, began = RATE * seconds * 3 // 4, time.time()
        threads = [threading.Timer(n * seconds / count, request) for n in range(count)]
        for step in (threading.Timer.start, threading.Timer.join):
            for thread in threads:
                step(thread)
        starts = sum(began + 1 <= at < began + seconds for at in (*times, *r.fleet.times()))
        return {"time-outs": count - len(times), "% of rate": 100 * starts / (seconds - 1) / RATE}


def shares(limit: str = "LeakyBucket('{}/s', cost='n')", seconds: int = 12, **how: Any) -> Figures:
    rate, dice = 4000, random.Random(0)
    policy = f"{limit.format(rate)}, fair_by='key', weight='padding'"
    tenants = {"small": (1, 20, 40), "large": (1, 160, 200), "heavy": (3, 20, 200)}
    with rig(by_base(policy, "record(f'{key} {n}')"), **how) as r:
        governor = Governor(r.fleet.app)
        governor.pause("api")
        for key, (weight, least, most) in tenants.items():
            r.fleet.send("call", [(dice.randint(least, most), key, weight) for _ in range(600)])
        until(lambda: r.waiting() == 1800)
        governor.resume("api")
        time.sleep(seconds + 1)
        had, records = Counter[str](), r.fleet.records()
        for key, cost in (one.n.split() for one in records if one.at < records[0].at + seconds):
            had[key] += int(cost)
        figures = {f"% to {key}": 100 * had[key] / had.total() for key in tenants}
        return figures | {"% of rate": 100 * had.total() / seconds / rate}


def turn_cost(keys: int = 100_000, turns: int = 4000) -> Figures:
    """The scripts alone, on a passed clock: planning, the gate and the report of its end."""
    policy, now = Policy("api", LeakyBucket("200/s"), fair_by="key", weight="weight"), 2 * 10**15
    with tempfile.TemporaryDirectory() as folder, Redis(Path(folder)) as redis:
        store = Store(Address(nodes=(("127.0.0.1", redis.port),)), "governor", clock=lambda: now)
        Declarer(store, "worker").declare([policy])
        for first in range(0, max(keys, 2 * turns), 50):
            demands = (Demand.of([policy], {"key": n % keys, "weight": 1 + n % 10}) for n in range(first, first + 50))
            rows = [arrival(one, ticket=nonce(), owner="", queue="q", dest="q", since=now + first) for one in demands]
            store.sync(Report(arrivals=rows, messages=[b"m"] * 50, plan=False))
        redis.client.config_resetstat()
        started, finishes = 0, list[Finish]()
        while started < turns:
            reply = store.sync(Report("worker", started + 1, ["q"], offer=Offer(256), finishes=finishes))
            for turn in reply.turns:
                now = round(turn.at * SECOND)
                store.gate(Ask(turn.demand, nonce(), ticket=Ticket(turn.ticket, turn.owner, parked=True)))
            finishes = [Finish(ticket=turn.ticket, owner=turn.owner, outcome=Outcome.ENDED) for turn in reply.turns]
            started += len(reply.turns)
        return {"Redis µs a turn": redis.client.info("commandstats")["cmdstat_evalsha"]["usec"] / started}


def order() -> Rows:
    return {
        "urgent, behind 10,000 keys": partial(passing, queue="rush"),
        "a higher priority, behind 10,000 keys": partial(passing, priority=0),
        "the same, on RabbitMQ": partial(passing, True, priority=9),
        "urgent callers, in a backlog": urgent_callers,
        "weights of 1, 1 and 3": shares,
        "the same weights, on RabbitMQ": partial(shares, rabbitmq=True),
        "the same weights, on a token bucket": partial(shares, "TokenBucket('{}/s', burst=400, cost='n')"),
        "a turn among 10 keys": partial(turn_cost, 10),
        "a turn among 100,000 keys": turn_cost,
    }
