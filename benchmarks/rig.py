"""A fresh Redis and fleet for one measurement, and gauges on their processes."""

import base64
import json
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from lab.fleet import Fleet
from lab.servers import RabbitMQ, Redis

Figures = dict[str, float]
Rows = dict[str, Callable[[], Figures]]
SLACK = 0.025  # seconds that a body may take to record its start, on busy cores
BYSTANDER = '\n@app.task\ndef bystander(n): record(n, "bystander")\n'


class Rig:
    def __init__(self, redis: Redis, fleet: Fleet, rabbitmq: RabbitMQ | None) -> None:
        self.redis, self.fleet, self.rabbitmq = redis, fleet, rabbitmq

    def stage(self, calls: Iterable[list[Any]], task: str = "call") -> Callable[[], None]:
        """Prepares a batch beside the queue; the result lands it all at once, so no producer competes for CPU."""
        if self.rabbitmq:
            self.fleet.send(task, map(tuple, calls), queue="staged", routing_key="celery")
            return lambda: self.fleet.app.control.add_consumer("staged")
        client = self.redis.client
        self.fleet.send(task, [0], queue="staged")
        model = json.loads(client.rpop("staged"))
        model["properties"]["delivery_info"]["routing_key"] = "celery"
        messages = (_like(model, call) for call in calls)
        while batch := list(islice(messages, 1000)):
            client.lpush("staged", *batch)
        return lambda: client.rename("staged", "celery")

    def cpu(self) -> float:
        """Seconds used by workers and Redis."""
        return self.redis_cpu() + sum(sum(process.cpu_times()[:2]) for process in self._processes())

    def redis_cpu(self) -> float:
        info = self.redis.client.info("cpu")
        return float(info["used_cpu_sys"] + info["used_cpu_user"])

    def megabytes(self) -> float:
        return sum(process.memory_info().rss for process in self._processes()) / 2**20

    def scripts_called(self) -> int:
        stats = self.redis.client.info("commandstats")
        return sum(stats.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("evalsha", "eval", "blpop"))

    def waiting(self, policy: str = "api") -> int:
        return int(self.redis.client.hget(f"{{governor}}:1:policy:{policy}", "waiting") or 0)

    def _processes(self) -> Iterator[psutil.Process]:
        for worker in self.fleet.workers:
            parent = psutil.Process(worker.popen.pid)
            yield from (parent, *parent.children(recursive=True))


@contextmanager
def rig(source: str, *options: str, workers: int = 3, rabbitmq: bool = False, **settings: Any) -> Iterator[Rig]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(Redis(folder))
        broker = stack.enter_context(RabbitMQ(folder)) if rabbitmq else None
        fleet = stack.enter_context(Fleet(folder, broker_url=(broker or redis).url, governor_redis_url=redis.url))
        fleet.define(f"URL, PORT = {redis.url!r}, {redis.port}\n{source}{BYSTANDER}", **settings)
        fleet.start(workers, *options)
        yield Rig(redis, fleet, broker)


def _like(model: dict[str, Any], arguments: list[Any]) -> str:
    task_id = str(uuid.uuid4())
    body = [arguments, {}, dict.fromkeys(("callbacks", "errbacks", "chain", "chord"))]
    model["body"] = base64.b64encode(json.dumps(body).encode()).decode()
    model["headers"] |= {"id": task_id, "root_id": task_id, "argsrepr": repr(arguments)[:1024]}
    model["properties"] |= {"correlation_id": task_id, "delivery_tag": str(uuid.uuid4())}
    return json.dumps(model)
