"""More work than the limit allows."""

import math
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import quantiles
from typing import Any

from benchmarks.capacity import plain_speed
from benchmarks.contenders import ALGORITHMS, THROTTLE, by_base, by_queue, peers, plain
from benchmarks.rig import SLACK, Figures, Rig, Rows, rig
from governor import Governor
from lab.deployment import deployment
from lab.fleet import peak
from lab.process import Process, until
from worker.vendor import TOKEN_BURST, TOKENS


def steady_rate(times: list[float], count: int) -> float:
    """Starts a second over whole periods, after the first two periods' worth, which may come as a burst."""
    spanned = (len(times) - 1 - 2 * count) // count * count
    if spanned <= 0:
        return (len(times) - 1) / (times[-1] - times[0])
    return spanned / (times[2 * count + spanned] - times[2 * count])


def backlog(
    source: str, rate: int = 100, seconds: int = 10, *, name: str = "", call: Any = None, **how: Any
) -> Figures:
    tasks = rate * seconds
    with rig(source, *("--prefetch-multiplier", "1") * (name == THROTTLE), **how) as r:
        calls = [call(n) if call else [n] for n in range(tasks)]
        land = _throttled(r, rate, tasks) if name == THROTTLE else r.stage(calls)
        cpu, redis_cpu = r.cpu(), r.redis_cpu()
        land()
        time.sleep(seconds / 3)
        sent = time.time()
        r.fleet.send("bystander", [0], queue="side" if "queues=" in source else "celery")
        with suppress(TimeoutError):  # one that stalls is judged on what it did start
            r.fleet.wait(tasks, seconds=1.5 * seconds)
        cpu, redis_cpu, times = r.cpu() - cpu, r.redis_cpu() - redis_cpu, r.fleet.times()
        figures = {
            "most in 1 s": peak(times, 1 - SLACK),
            "% of rate": 100 * steady_rate(times, rate) / rate,
            "CPU ms/task": 1000 * cpu / len(times),
            "of it Redis": 1000 * redis_cpu / len(times),
            "p99 out of order": quantiles((abs(int(n) - place) for place, n in enumerate(r.fleet.seen())), n=100)[98],
        }
        if "queues=" not in source:
            figures["other task waits, ms"] = 1000 * ([*r.fleet.times("bystander"), math.inf][0] - sent)
        return figures


def _throttled(r: Rig, rate: int, tasks: int) -> Callable[[], None]:
    """With the dispatcher at its fastest setting. What its producer spends is not counted against it."""
    place = ["--redis-host", "127.0.0.1", "--redis-port", str(r.redis.port), "--target-queue", "celery"]
    command = [sys.executable, "-uc", "from celery_throttle.cli.main import cli; cli()", *place, "dispatcher"]
    r.fleet.workers.append(
        Process([*command, "--celery-app", "tasks:app", "--interval", "0.001"], r.fleet.folder / "dispatcher")
    )
    until(lambda: "Starting" in r.fleet.workers[-1].log())

    def call(n: int) -> None:
        """It submits only tasks that its own process has."""

    r.fleet.app.task(name="tasks.call", shared=False, lazy=False)(call)
    throttle = import_module("celery_throttle").CeleryThrottle(r.fleet.app, r.redis.client, target_queue="celery")
    throttle.create_queue(f"{rate}/1s", "api")

    def land() -> None:
        for n in range(tasks):
            throttle.submit_task("api", "tasks.call", n)

    return land


def paced_alone(rate: int = 100, seconds: int = 10) -> Figures:
    """The floor: what Celery spends when tasks simply arrive at the rate."""
    with rig(plain()) as r:
        r.stage([n] for n in range(rate * seconds))
        cpu, began = r.cpu(), time.monotonic()
        for n in range(rate * seconds):
            time.sleep(max(0, began + n / rate - time.monotonic()))
            r.redis.client.rpoplpush("staged", "celery")
        r.fleet.wait(rate * seconds)
        return {"CPU ms/task": 1000 * (r.cpu() - cpu) / rate / seconds}


def against_peers() -> Rows:
    sources = {"**celery-governor**": by_base("LeakyBucket('100/s')")} | peers(100)
    rows: Rows = {name: partial(backlog, source, name=name) for name, source in sources.items()}
    return rows | {"no limiter, fed at 100/s": paced_alone}


def variants() -> Rows:
    leaky = by_base("LeakyBucket('100/s')")
    return {
        **{
            f"queue policy, {name}, {rate}/s": partial(backlog, by_queue(f"{name}('{rate}/s')"), rate, 7)
            for rate in (7, 100, 500)
            for name in ALGORITHMS
        },
        "100 kB arguments": partial(backlog, leaky, call=lambda n: [n, "", "x" * 100_000]),
        "parking off": partial(backlog, leaky, governor_park=False),
        "RabbitMQ, parking off": partial(backlog, leaky, rabbitmq=True),
        "RabbitMQ, parking on": partial(backlog, leaky, rabbitmq=True, governor_park=True),
    }


def top_rate() -> Rows:
    """The line is long before it opens, as when a backlog outlasts its arrival."""

    def held(pattern: str, percent: int, seconds: int = 6) -> Figures:
        rate = round(plain_speed() * percent / 100)
        limit = pattern.format(rate)
        with rig(by_base(limit)) as r:
            governor, tasks = Governor(r.fleet.app), rate * seconds + 1
            governor.pause("api")
            r.stage([n] for n in range(tasks))()
            until(lambda: r.waiting() == tasks, 120)
            cpu, redis_cpu = r.cpu(), r.redis_cpu()
            governor.resume("api")
            time.sleep(seconds + 0.5)
            r.fleet.wait(tasks)
            times = r.fleet.times()
            figures = {
                "limit/s": rate,
                "most in 1 s": peak(times, 1 - SLACK),
                "% of rate": 100 * steady_rate(times, rate) / rate,
                "CPU ms/task": 1000 * (r.cpu() - cpu) / tasks,
                "of it Redis": 1000 * (r.redis_cpu() - redis_cpu) / tasks,
            }
        arriving = backlog(by_base(limit), rate, 8)["% of rate"]
        return figures | {"% of rate, with the flood arriving": arriving}

    return {
        f"{name}, {percent}% of Celery's throughput": partial(held, f"{name}('{{}}/s'{option})", percent)
        for name, option, percents in (("LeakyBucket", "", (40, 45, 50)), ("TokenBucket", ", burst=100", (50, 55)))
        for percent in percents
    }


def slow() -> Rows:
    def one_a_minute() -> Figures:
        policies = ", ".join(f"Policy({name!r}, {name}('1/m'), queues=[{name!r}])" for name in ALGORITHMS)
        source = f"from governor import *\nGovernor(app, [{policies}])\n" + plain(body="record(n, key)")
        with rig(source, "-Q", ",".join(ALGORITHMS)) as r:
            for name in ALGORITHMS:
                r.fleet.send("call", [(n, name) for n in range(4)], queue=name)
            for name in ALGORITHMS:
                r.fleet.wait(4, name, 200)
            return {name: 100 * 60 * steady_rate(r.fleet.times(name), 1) for name in ALGORITHMS}

    return {"% of 1/m": one_a_minute}


def sharing() -> Rows:
    def late_tenant() -> Figures:
        with rig(by_base("LeakyBucket('40/s'), fair_by='key'", "record(n, key)")) as r:
            r.stage([n, "early"] for n in range(4400))()
            until(lambda: not r.redis.client.exists("celery") and r.waiting() >= 4000)
            sent = time.time()
            r.fleet.send("call", [(n, "late") for n in range(60)])
            r.fleet.wait(60, "late")
            late = r.fleet.times("late")
            return {"first start, s": late[0] - sent, "%": 100 * 59 / (late[-1] - late[0]) / 40}

    def slots(**settings: Any) -> Figures:
        with rig(by_base("Concurrency(2)", "record(n); time.sleep(0.25)"), **settings) as r:
            r.stage([n] for n in range(42))()
            r.fleet.wait(42)
            return {"%": 100 * 20 * 0.25 / (r.fleet.times()[-1] - r.fleet.times()[1])}

    def llm() -> Figures:
        with tempfile.TemporaryDirectory() as folder, deployment(Path(folder)) as site:
            site.summarise(500)
            stats = site.await_served("llm", 500)
            # The first calls spend the bucket's burst, which is no part of its rate.
            return {"%": 100 * (stats["tokens"] - TOKEN_BURST) / stats["seconds"] / TOKENS, "429s": stats["refused"]}

    def halved() -> Figures:
        with tempfile.TemporaryDirectory() as folder, deployment(Path(folder)) as site:
            site.summarise(500)
            site.await_served("llm", 250)
            site.vendor("/quota", share=0.5)
            stats = site.await_served("llm", 500)
            return {"%": stats["served"] / 5, "429s": stats["refused"]}

    return {
        "500 LLM calls that finish, with the quota halved midway": halved,
        "500 LLM calls' use of the token limit": llm,
        "a late tenant's share of 40/s, behind 4,000": late_tenant,
        "`Concurrency(2)` busy with 250 ms tasks": slots,
        "the same, parking off": partial(slots, governor_park=False),
    }
