"""`make demo ARGS=--dashboard`: a fleet that stays busy, with a policy in each state that is worth a look."""

import random
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from governor import Governor
from lab.fleet import Fleet
from lab.process import Process, free_port, listens, until
from lab.servers import Redis

ROOT = Path(__file__).parent.parent
TASKS = """
from governor import *

llm = Policy(
    "llm",
    TokenBucket("1200/m", burst=5, name="requests"),
    TokenBucket("2M/min", cost="tokens"),
    SlidingWindowLog("8/s", key="tenant", name="tenant"),
    FixedWindow("250000/d", name="daily"),
)
mail = Policy("mail", LeakyBucket("25/s"), FixedWindow("500000/d", name="daily"), fair_by="campaign")

@app.task(base=GovernedTask, policy=llm)
def summarise(tenant, tokens):
    settle(tokens=tokens * 0.8)

@app.task(base=GovernedTask, policy=mail)
def send_mail(campaign): ...

@app.task(base=GovernedTask, policy=Policy("geocoder", FixedWindow("50/h", name="hourly")))
def geocode(): ...

@app.task(base=GovernedTask, policy=Policy("reports", Concurrency(2)))
def build_report():
    time.sleep(0.7)

@app.task(base=GovernedTask, policy=Policy("sms", LeakyBucket("20/s")))
def send_sms(): ...

@app.task(base=GovernedTask, policy=Policy("webhooks", LeakyBucket("10/s")))
def call_webhook(): ...

governor = Governor(app)
"""
# Each policy's task, how many of them arrive in a second on average, and the line at which arrivals stop.
TRAFFIC = {
    "llm": ("summarise", 45, 1500),
    "mail": ("send_mail", 35, 600),
    "geocoder": ("geocode", 6, 80),
    "reports": ("build_report", 4, 25),
    "sms": ("send_sms", 7, 50),
    "webhooks": ("call_webhook", 3, 200),
}
TENANTS = {"acme": 9, "globex": 5, "initech": 3, "umbrella": 2, "hooli": 1}


@dataclass
class Busy:
    fleet: Fleet
    url: str

    def run(self, seconds: float) -> None:
        limiter, ends = Governor(self.fleet.app), time.monotonic() + seconds
        while (began := time.monotonic()) < ends:
            for policy in limiter.status()["policies"]:
                task, rate, most = TRAFFIC[policy["name"]]
                if policy["waiting"] + (policy["in_broker"] or 0) < most:
                    self.fleet.send(task, [_arguments(task) for _ in range(random.randint(0, rate))])
            time.sleep(max(0, began + 0.5 - time.monotonic()))


def _arguments(task: str) -> tuple[Any, ...]:
    if task == "summarise":
        return (*random.choices(list(TENANTS), list(TENANTS.values())), random.choice([200, 500, 1000, 3000]))
    return (random.choice(["welcome", "receipts", "spring-sale", "spring-sale"]),) if task == "send_mail" else ()


@contextmanager
def busy(port: int) -> Iterator[Busy]:
    with ExitStack() as stack:
        folder, env = Path(stack.enter_context(TemporaryDirectory())), {"PYTHONPATH": str(ROOT)}
        fleet = stack.enter_context(Fleet(folder, broker_url=stack.enter_context(Redis(folder)).url))
        fleet.define('app.main = "demo"' + TASKS)
        command = [sys.executable, *f"-m celery -A tasks governor dashboard --allow-changes --port {port}".split()]
        dashboard = stack.enter_context(Process(command, folder / "dashboard.log", env))
        fleet.start(2, "--concurrency", "3", env=env)
        until(lambda: listens(port) or not dashboard.alive, 60, "the dashboard")
        if not dashboard.alive:
            sys.exit(f"The dashboard did not start:\n{dashboard.log()}")
        limiter = Governor(fleet.app)
        limiter.pause("webhooks")
        limiter.pause("llm", key={"tenant": "umbrella"}, duration="30m")
        limiter.set("llm", "12/s", limit="tenant", key={"tenant": "acme"})
        yield Busy(fleet, f"http://127.0.0.1:{port}/")


def main() -> None:
    print("Starting Redis, two workers and the dashboard.", flush=True)
    with busy(free_port() if listens(9810) else 9810) as site:
        print(f"Open {site.url} and change what you like. Ctrl-C stops it all.", flush=True)
        site.run(float("inf"))
