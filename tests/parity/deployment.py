"""One side of a scenario, plain or governed: its servers and workers, and what they have recorded."""

import json
import time
import uuid
from collections import Counter, defaultdict
from pathlib import Path

from celery import Celery

from governor import Governor
from lab.process import until
from lab.servers import Redis
from tests.parity.comparison import Outcome
from tests.parity.dimensions import CONCURRENCY, RABBITMQ, SQS
from tests.parity.queues import RabbitMQQueues, RedisQueues, SQSQueues
from tests.parity.worker_app import create_policies, create_queue
from tests.warm import WarmFleet

TIMEOUT_SECONDS = 120
SOURCE = """
import sys
sys.path.append({root!r})
from tests.parity.worker_app import configure_app
configure_app(app, record, *{arguments!r})
"""


class Deployment:
    """`servers` has the result backend, and unless the broker is Redis, production's and staging's brokers."""

    def __init__(self, scenario, is_governed, servers, stack, work_directory):
        self.scenario, self.is_governed, self.servers = scenario, is_governed, servers
        self.stack, self.work_directory = stack, work_directory
        self.token = uuid.uuid4().hex[:12]
        self.names, self.dead_letters = [], Counter()
        self.queues = self.create_queues("production")
        shares_server = (scenario.broker, scenario.location) == ("redis", "parked")
        if shares_server and scenario.event != "limiter_restart":
            self.limiter = self.queues.server
        else:
            self.limiter = stack.enter_context(Redis(work_directory))
        self.fleet = self.create_fleet(self.queues, has_tasks=True)
        self.fleets = [self.fleet]
        self.app = self.create_producer()
        self.governor = Governor(self.app, create_policies()) if is_governed else None

    def create_queues(self, deployment):
        broker = self.scenario.broker
        kind = RabbitMQQueues if broker in RABBITMQ else SQSQueues if broker in SQS else RedisQueues
        server = self.servers.get(deployment) or self.stack.enter_context(Redis(self.work_directory))
        return kind(self.scenario, server, self.token, self.stack, self.work_directory, deployment)

    def create_fleet(self, queues, has_tasks):
        directory = self.work_directory / queues.deployment
        directory.mkdir()
        settings = self.scenario.merge_fields("settings") | queues.settings
        settings |= {"result_backend": self.servers["backend"].url, "governor_redis_url": self.limiter.url}
        settings |= {"accept_content": [*settings.get("accept_content", []), "json"], "worker_lost_wait": 1}
        if not self.is_governed:
            settings = {name: value for name, value in settings.items() if not name.startswith("governor_")}
        fleet = self.stack.enter_context(WarmFleet(directory, **settings))
        arguments = (queues.deployment, queues.definitions, self.is_governed, has_tasks)
        fleet.define(SOURCE.format(root=str(Path(__file__).parents[2]), arguments=arguments))
        return fleet

    def create_producer(self):
        """It reaches the workers' queue directly, whatever their URLs and permissions."""
        app = self.stack.enter_context(Celery("site", set_as_current=False))
        urls = dict.fromkeys(("broker_url", "broker_read_url", "broker_write_url"), self.queues.admin_url)
        app.conf.update(self.fleet.settings | urls, result_backend=None)
        app.conf.task_queues = [create_queue(*definition) for definition in self.queues.definitions]
        return app

    def start_worker(self, *queue_names, fleet=None):
        options = ("-P", self.scenario.pool, "-c", str(CONCURRENCY), "-Q", ",".join(queue_names))
        return (fleet or self.fleet).start(1, *options)[0]

    def start_staging(self):
        queues = self.create_queues("staging")
        self.fleets.append(self.create_fleet(queues, has_tasks=self.scenario.staging == "same_tasks"))
        self.start_worker(queues.main, fleet=self.fleets[-1])

    def register_task(self, name):
        """Returns the id of the task called `name`, and includes it in the outcomes."""
        self.names.append(name)
        return f"{self.token}-{name}"

    def send_task(self, name, task, ending, queue=None, **options):
        if self.scenario.broker == "sqs_fifo":
            # A message that stays in flight blocks its group, except for what a worker happens to have prefetched.
            is_shared = self.scenario.transport == "shared_groups" and ending == "succeed"
            options["MessageGroupId"] = f"group{len(self.names) % 4}" if is_shared else name
        options |= {"task_id": self.register_task(name), "queue": queue or self.queues.main}
        self.app.send_task(f"tasks.{task}", (name, ending), **options)

    def release_task(self, name):
        (self.fleet.folder / f"release-{name}").touch()

    def get_name(self, task_id):
        return str(task_id).removeprefix(f"{self.token}-")

    def read_records(self, kind):
        """For each task's name, its records of `kind` in every deployment."""
        records = defaultdict(list)
        for record in sorted(record for fleet in self.fleets for record in fleet.records(kind)):
            task_id, value = json.loads(record.n)
            records[self.get_name(task_id)].append(value)
        return records

    def get_deferred_names(self):
        return {self.get_name(task_id) for task_id in self.fleet.seen("deferred")}

    def count_waiting(self):
        return sum(policy["waiting"] for policy in self.governor.status()["policies"]) if self.governor else 0

    def read_heartbeats(self):
        paths = {self.fleet.folder / f"heartbeats-{worker.log_file.stem}": worker for worker in self.fleet.workers}
        return {path: path.read_text() if path.exists() else "" for path, worker in paths.items() if worker.alive}

    def wait_until(self, condition, description):
        return until(condition, TIMEOUT_SECONDS, f"{description}, on the {self.work_directory.name} side")

    def wait_until_quiet(self, heartbeat_count, is_idle=False):
        """Until every live worker has written `heartbeat_count` heartbeats since the last run or hook.

        Heartbeats measure the time that the workers had, so a loaded machine extends the wait. `task_received` is
        left out, because it fires for as long as waiting tasks are republished.
        """
        last_count, offsets = None, {}

        def is_quiet():
            nonlocal last_count, offsets
            time.sleep(0.05)
            hooks = [hook for hook in self.fleet.seen("hook") if "task_received" not in hook]
            record_count = len(hooks) + len(self.fleet.seen("run")) + len(self.get_deferred_names())
            heartbeats = self.read_heartbeats()
            if record_count != last_count:
                last_count, offsets = record_count, {path: len(text) for path, text in heartbeats.items()}
            recent = [text[offsets.get(path, 0) :][-heartbeat_count:] for path, text in heartbeats.items()]
            return all(len(text) == heartbeat_count and not (is_idle and "1" in text) for text in recent)

        self.wait_until(is_quiet, "idle workers" if is_idle else "quiet workers")

    def collect_outcomes(self, remaining_ids=()):
        self.dead_letters.update(map(self.get_name, self.queues.pop_dead_letters()))
        runs, hooks = self.read_records("run"), self.read_records("hook")
        remaining = Counter(map(self.get_name, remaining_ids))
        outcomes = {}
        for name in dict.fromkeys([*self.names, *runs, *self.dead_letters, *remaining]):
            stored = json.loads(self.servers["backend"].client.get(f"celery-task-meta-{self.token}-{name}") or "{}")
            result = stored.get("result")
            outcomes[name] = Outcome(
                runs=tuple(map(self.normalize_run, runs[name])),
                state=stored.get("status", "PENDING"),
                result=result.get("exc_type") if isinstance(result, dict) else result,
                hooks=Counter(hooks[name]),
                dead_letter_count=self.dead_letters[name],
                remaining_count=remaining[name],
            )
        return outcomes

    def normalize_run(self, run):
        """Removes what differs between the sides by construction."""
        hostname = run.pop("hostname")
        if self.scenario.queue == "single_consumer":
            run["on_standby"] = hostname == self.fleet.workers[-1].log_file.stem
        return run | {"routing_key": str(run["routing_key"]).replace(self.token, "")}
