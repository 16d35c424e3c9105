"""How much of the rate an uneven fleet uses."""

import random
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from benchmarks.contenders import ALGORITHMS, by_base
from benchmarks.rig import SLACK, Figures, Rig, Rows, rig
from governor import AcquireTimeout, Governor, LeakyBucket, Policy
from lab.fleet import peak
from lab.process import until
from lab.servers import Relay

SETTLE, SPAN = 3, 8
NAP = "record(n); time.sleep(key or 0)"  # a task's second argument is its length


def _used(r: Rig, rate: int, times: Callable[[], list[float]]) -> Figures:
    time.sleep(SETTLE)
    calls, began = r.scripts_called(), time.time()
    time.sleep(SPAN)
    calls, starts = r.scripts_called() - calls, sum(began <= at < began + SPAN for at in times())
    return {
        "limit/s": rate,
        "most in 1 s": peak(times(), 1 - SLACK),
        "% of rate": 100 * starts / SPAN / rate,
        "calls/start": calls / max(starts, 1),
    }


def used(
    rate: int,
    length: float | Sequence[float],
    arrange: Callable[[Rig], object],
    extra: str = "",
    rabbitmq: bool = False,
    limit: str = "LeakyBucket('{}/s')",
) -> Figures:
    """`arrange` starts the workers. Each task takes one of `length` at random."""
    lengths, dice = length if isinstance(length, Sequence) else [length], random.Random(0)
    with rig(by_base(limit.format(rate), NAP) + extra, workers=0, rabbitmq=rabbitmq) as r:
        arrange(r)
        governor, count = Governor(r.fleet.app), 2 * rate * (SETTLE + SPAN)
        governor.pause("api")
        r.fleet.send("call", [(n, dice.choice(lengths)) for n in range(count)])
        until(lambda: r.waiting() >= count, 120)
        governor.resume("api")
        return _used(r, rate, r.fleet.times)


def _pools(*pools: str) -> Callable[[Rig], object]:
    return lambda r: [r.fleet.start(1, *pool.split()) for pool in pools]


def _full_worker(queues: int, r: Rig, size: int = 4) -> None:
    slow = [f"slow{n}" for n in range(queues)]
    _pools(f"-c {size}", f"-Q {','.join(slow)}")(r)
    for queue in slow:
        r.fleet.send("call", [(n, 1) for n in range(100)], queue=queue)


def _grown(r: Rig) -> None:
    _pools("-c 1")(r)
    r.fleet.app.control.pool_grow(11, reply=True, limit=1)
    time.sleep(3)


def _stopping(r: Rig) -> None:
    _pools("-c 4")(r)
    r.fleet.send("nap", [60])
    _pools("-c 4")(r)
    threading.Timer(3, r.fleet.workers[0].popen.send_signal, [signal.SIGQUIT]).start()


def distant(round_trip: float, rate: int = 50, limit: str = "LeakyBucket('{}/s')", length: float = 0) -> Figures:
    """Only the limiter is far away."""
    with rig("", workers=0) as r, Relay(r.fleet.folder, r.redis.port, round_trip) as relay:
        url = f"redis://127.0.0.1:{relay.port}/0"
        r.fleet.define(by_base(limit.format(rate), NAP), governor_redis_url=url, governor_park=True)
        r.fleet.start(3, "-c", "4")
        r.stage([n, length] for n in range(2 * rate * (SETTLE + SPAN)))()
        return _used(r, rate, r.fleet.times)


_MIXED = """
@app.task(base=GovernedTask, policy=Policy("keyed", LeakyBucket("10/s", key="key"), LeakyBucket("15/s", name="all")))
def keyed(n, key): ...
@app.task(base=GovernedTask, policy=Policy("slots", Concurrency(2)))
def slot(): time.sleep(0.5)
"""


def _mixed(*pools: str) -> Callable[[Rig], object]:
    """Two more policies have backlogs in the same queue."""

    def arrange(r: Rig) -> None:
        _pools(*pools)(r)
        r.fleet.send("keyed", [(n, n % 2) for n in range(300)])
        r.fleet.send("slot", [()] * 80)

    return arrange


def callers(count: int = 300, rate: int = 50) -> Figures:
    with rig("", workers=0) as r:
        governor, policy, times = Governor(r.fleet.app), Policy("api", LeakyBucket(f"{rate}/s")), list[float]()
        end = time.monotonic() + SETTLE + SPAN + 1

        def call() -> None:
            while (left := end - time.monotonic()) > 0:
                with suppress(AcquireTimeout), governor.acquire(policy, timeout=left):
                    times.append(time.time())

        threads = [threading.Thread(target=call) for _ in range(count)]
        for thread in threads:
            thread.start()
        figures = _used(r, rate, times.copy) | {"connections": len(r.redis.client.client_list()) - 1}
        for thread in threads:
            thread.join()
        return figures


def fleets() -> Rows:
    hook = "signals.task_prerun.connect(lambda **_: time.sleep(0.3), weak=False)\n"
    soft = "app.conf.worker_soft_shutdown_timeout = 30\n@app.task\ndef nap(seconds): time.sleep(seconds)\n"
    short = [0, 0, 0, 0, 0.01, 0.02, 0.1]
    return {
        "another queue's worker is full": partial(used, 20, 0, partial(_full_worker, 1)),
        "the same, with four queues": partial(used, 20, 0, partial(_full_worker, 4)),
        "pools of 200 and 2, on RabbitMQ": partial(used, 20, 1, _pools("-P gevent -c 200", "-c 2"), rabbitmq=True),
        "a 0.3 s `task_prerun` hook": partial(used, 10, 0, _pools("-c 10"), hook),
        "after `pool_grow`": partial(used, 30, 0.2, _grown),
        "under `--autoscale`": partial(used, 4, 1, _pools("--autoscale 8,1")),
        "`--max-tasks-per-child 1`": partial(used, 4, 0, _pools("-c 6 --max-tasks-per-child 1")),
        "tasks of 0 to 2 s": partial(used, 20, [0] * 16 + [0.05, 0.1, 0.5, 2], _pools("-c 4", "-c 4", "-c 2")),
        "the same, on RabbitMQ": partial(
            used, 20, [0] * 16 + [0.05, 0.1, 0.5, 2], _pools("-c 4", "-c 4", "-c 2"), rabbitmq=True
        ),
        "three policies in one queue": partial(used, 25, short, _mixed("-c 4", "-c 4"), _MIXED),
        "the same, on RabbitMQ, in pools of 7 and 1": partial(used, 25, short, _mixed("-c 7", "-c 1"), _MIXED, True),
        "the same, on Redis, in eight pools of 1": partial(used, 25, short, _mixed(*["-c 1"] * 8), _MIXED),
        **{
            f"{name}, a full worker and a hook": partial(
                used, 10, 0, partial(_full_worker, 1, size=10), hook, limit=name + "('{}/s')"
            )
            for name in ALGORITHMS[1:]
        },
        "`Concurrency(5)`, 250 ms tasks, pools of 20 and 1": partial(
            used, 20, 0.25, _pools("-P threads -c 20", "-c 1"), rabbitmq=True, limit="Concurrency(5)"
        ),
        "in a soft shutdown": partial(used, 20, 0, _stopping, soft),
        "Redis 40 ms away": partial(distant, 0.04),
        "Redis 80 ms away": partial(distant, 0.08),
        "`Concurrency(8)`, 500 ms tasks, Redis 40 ms away": partial(distant, 0.04, 16, "Concurrency(8)", 0.5),
        "300 threads in `acquire`": callers,
    }
