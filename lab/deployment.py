"""The deployment in `worker/`, with the command of its Dockerfile, as local processes."""

import json
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from celery import Celery

from lab.process import Process, free_port, listens, until
from lab.servers import Redis

ROOT = Path(__file__).parent.parent


@dataclass
class Deployment:
    app: Any
    env: dict[str, str]
    workers: list[Process] = field(default_factory=list)

    def vendor(self, path: str = "/", **fields: object) -> Any:
        with urlopen(self.env["VENDOR_URL"] + path, json.dumps(fields).encode() if fields else None) as response:
            return json.load(response)

    def stats(self, service: str) -> dict[str, float]:
        return dict(self.vendor().get(service, {"served": 0, "refused": 0, "seconds": 0}))

    def await_served(self, service: str, count: int) -> dict[str, float]:
        until(lambda: self.stats(service)["served"] >= count, 120, f"{count} calls to {service}")
        return self.stats(service)

    def summarise(self, count: int) -> list[Any]:
        """Calls of mixed size from five tenants."""
        sizes = random.Random(0).choices([200, 500, 1000, 3000], weights=[3, 3, 2, 2], k=count)
        return [
            self.app.send_task("worker.tasks.summarise", [f"tenant-{n % 5}", f"text {n}", size])
            for n, size in enumerate(sizes)
        ]


@contextmanager
def deployment(folder: Path, *worker_options: str, redis_options: tuple[str, ...] = ()) -> Iterator[Deployment]:
    with ExitStack() as stack:
        redis, port = stack.enter_context(Redis(folder, *redis_options)), free_port()
        env = {"REDIS_URL": redis.url, "VENDOR_URL": f"http://127.0.0.1:{port}", "PYTHONPATH": str(ROOT)}
        stack.enter_context(
            Process([sys.executable, "-m", "worker.vendor", "--port", str(port)], folder / "vendor", env)
        )
        site = Deployment(Celery(broker=redis.url, set_as_current=False), env)
        command = json.loads((ROOT / "worker/Dockerfile").read_text().rpartition("CMD")[2])
        for n in range(3):
            worker = [sys.executable, "-m", *command, "-n", f"w{n}@lab", "--without-mingle", *worker_options]
            site.workers.append(stack.enter_context(Process(worker, folder / f"w{n}.log", env)))
        until(lambda: listens(port) and all("ready." in w.log() or not w.alive for w in site.workers), 60, "workers")
        for process in site.workers:
            if not process.alive:
                sys.exit(f"A worker did not start:\n{process.log()}")
        yield site
