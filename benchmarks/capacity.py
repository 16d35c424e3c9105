"""What the limiter costs when it is not reached, when idle, and with very much waiting."""

import subprocess
import sys
import time
from functools import partial
from statistics import median
from typing import Any

from benchmarks.contenders import ALGORITHMS, by_base, by_queue, peers, plain
from benchmarks.rig import SLACK, Figures, Rig, Rows, rig
from lab.fleet import peak
from lab.process import until

FAR = 1_000_000  # a rate that no fleet here reaches


def throughput(source: str, tasks: int = 2000, padding: int = 0, rounds: int = 7, **how: Any) -> Figures:
    """It takes turns with plain Celery in short rounds, so that both meet the same noise."""
    with rig(plain(), **how) as bare, rig(source, **how) as r:
        pairs = [(_round(r, tasks, padding), _round(bare, tasks, padding)) for _ in range(rounds)]
    return {
        "% of Celery alone": 100 * median(ours["tasks/s"] / theirs["tasks/s"] for ours, theirs in pairs),
        "more CPU, %": 100 * median(ours["CPU"] / theirs["CPU"] - 1 for ours, theirs in pairs),
        "scripts/task": median(ours["scripts"] for ours, _ in pairs) / tasks,
        "Celery alone, tasks/s": median(theirs["tasks/s"] for _, theirs in pairs),
    }


def plain_speed() -> float:
    """Empty tasks a second, with no limiter."""
    with rig(plain()) as r:
        return median(_round(r, 2000, 0)["tasks/s"] for _ in range(3))


def _round(r: Rig, tasks: int, padding: int) -> Figures:
    done = len(r.fleet.times())
    land = r.stage([n, n, "x" * padding] for n in range(done, done + tasks))
    cpu, scripts = r.cpu(), r.scripts_called()
    land()
    while (r.fleet.folder / "records").read_bytes().count(b"start") < done + tasks:  # parsing them would take CPU
        time.sleep(0.2)
    cpu, scripts, times = r.cpu() - cpu, r.scripts_called() - scripts, r.fleet.times()[done:]
    if r.rabbitmq:
        r.fleet.app.control.cancel_consumer("staged", reply=True, limit=len(r.fleet.workers))
    return {"tasks/s": tasks / (times[-1] - times[0]), "CPU": cpu, "scripts": scripts}


def overhead() -> Rows:
    leaky = f"LeakyBucket('{FAR}/s')"
    keyed = by_base(f"LeakyBucket('{FAR}/s', key='key')")
    sources = {
        "**base class**": by_base(leaky),
        "**queue policy**": by_queue(leaky),
        "**a key for each task**": keyed,
    } | {name: source for name, source in peers(FAR).items() if name.endswith("retry") or "heimdall" in name}
    return {
        **{name: partial(throughput, source) for name, source in sources.items()},
        "**base class**, 100 kB arguments": partial(throughput, by_base(leaky), 600, 100_000, 5),
        "**base class**, RabbitMQ": partial(throughput, by_base(leaky), rabbitmq=True),
        "**a key for each task**, RabbitMQ": partial(throughput, keyed, rabbitmq=True),
        "limits + retry, RabbitMQ": partial(throughput, peers(FAR)["limits + retry"], rabbitmq=True),
    }


def flood_of(source: str, tasks: int, keys: int = 1, rate: int = 20) -> Figures:
    with rig(source) as r:
        client = r.redis.client
        empty = client.info()["used_memory"]
        land = r.stage([n, n % keys] for n in range(tasks))
        broker_bytes, memory = client.info()["used_memory"] - empty, r.megabytes()
        client.config_set("slowlog-log-slower-than", 1000)
        client.config_set("slowlog-max-len", 100_000)
        began = time.time()
        land()
        until(lambda: not client.exists("celery"), 3600)
        taken_in = time.time() - began
        time.sleep(6)
        cpu, redis_cpu, starts = r.cpu(), r.redis_cpu(), len(r.fleet.times())
        time.sleep(5)
        cpu, redis_cpu, times, now = r.cpu() - cpu, r.redis_cpu() - redis_cpu, r.fleet.times(), time.time()
        slow = sorted(entry["duration"] for entry in client.slowlog_get(100_000))
        before = r.redis_cpu()
        subprocess.run(
            [sys.executable, "-m", "celery", "-A", "tasks", "governor", "status"],
            cwd=r.fleet.folder,
            check=True,
            capture_output=True,
        )
        status_cpu = r.redis_cpu() - before
        client.slowlog_reset()
        return {
            "taken in/s": tasks / taken_in,
            "most in 1 s": peak(times, 1 - SLACK),
            "% of rate": 100 * len(times) / (now - times[0]) / rate,
            "workers grew, MB": r.megabytes() - memory,
            "unacknowledged": client.hlen("unacked"),
            "Redis ÷ broker bytes": (client.info()["used_memory"] - empty) / broker_bytes,
            "% of a core": 100 * cpu / 5,
            "Redis ms/start": 1000 * redis_cpu / (len(times) - starts),
            "longest call, ms": max(slow, default=0) / 1000,
            "calls over 10 ms": sum(duration > 10_000 for duration in slow),
            "`status` Redis ms": 1000 * status_cpu,
        }


_KEYED = by_base("LeakyBucket('20/s'), LeakyBucket('10/s', key='key')")


def flood() -> Rows:
    return {
        "20,000 tasks": partial(flood_of, by_base("LeakyBucket('20/s')"), 20_000),
        "20,000, queue policy": partial(flood_of, by_queue("LeakyBucket('20/s')"), 20_000),
        "20,000 on 10 keys": partial(flood_of, _KEYED, 20_000, 10),
    }


def scale() -> Rows:
    return {
        "100,000 on 100,000 keys": partial(flood_of, _KEYED, 100_000, 100_000),
        "1,000,000 tasks": partial(flood_of, by_base("LeakyBucket('20/s')"), 1_000_000),
    }


def idle() -> Rows:
    def resting(source: str) -> Figures:
        with rig(source, workers=1) as r:
            time.sleep(2)
            cpu, scripts = r.cpu(), r.scripts_called()
            time.sleep(10)
            return {"% of a core": 10 * (r.cpu() - cpu), "limiter calls/s": (r.scripts_called() - scripts) / 10}

    policies = f"[Policy(f'p{{n}}', [{', '.join(ALGORITHMS)}][n % 5]('9/s'), queues=[f'q{{n}}']) for n in range(100)]"
    return {
        "one worker and Redis, no limiter": partial(resting, plain()),
        "with 100 policies": partial(resting, f"from governor import *\nGovernor(app, {policies})\n"),
    }
