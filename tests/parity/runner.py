"""Runs one scenario on plain and on governed workers at the same time.

A governed task that waits must end as a plain task does that stays in the broker for that time. So on the governed side
the cases wait for a paused policy during the fleet event, and on the plain side they are published after it. One more
task is running during the event on both sides. No other body runs then, which makes the plain outcome deterministic;
`comparison.py` allows for the tasks that a plain worker would have prefetched.
"""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

from tests.parity.cases import BACKLOG, CASES
from tests.parity.comparison import is_incomplete
from tests.parity.deployment import TIMEOUT_SECONDS, Deployment
from tests.parity.dimensions import CONCURRENCY, RESTART_COUNT

ACK_HEARTBEATS = 30
"""A pool without an event loop can take 2 s to send an acknowledgement or a requeue, and SQS requeues after 1 s."""
INTAKE_HEARTBEATS = 5
STALL_HEARTBEATS = 250
"""How long a missing run may take to appear. It is longer than the takeover of a dead worker's parked tasks."""
FREEZE_SECONDS = 18
"""Longer than the 15 s for which a worker's leases last."""
EXPIRES_SECONDS = 3
OVERFLOW_COUNT = 24
CASE_NAMES = {"running", *CASES}


class ScenarioRun(Deployment):
    worker = second_worker = None

    def run_steps(self):
        self.start_first_worker()
        if self.scenario.staging != "none":
            self.start_staging()
        self.start_running_task()
        getattr(self, f"apply_{self.scenario.event}")()
        self.run_cases()
        if self.scenario.merge_fields("overflow_arguments"):
            self.overflow_side_queue()

    def start_first_worker(self):
        self.worker = self.start_worker(self.queues.main, self.queues.side)

    def start_second_worker(self):
        self.second_worker = self.second_worker or self.start_worker(self.queues.main)

    def set_paused(self, is_paused, *policy_names):
        for name in policy_names if self.governor else ():
            (self.governor.pause if is_paused else self.governor.resume)(name)

    def send_cases(self):
        now = datetime.now(UTC)
        # As a header, since the `expires` option also sets a message TTL, whose effect on RabbitMQ depends on timing.
        expiry_times = {"expired": now - timedelta(hours=1), "expires_waiting": now}
        if self.is_governed:
            expiry_times["expires_waiting"] += timedelta(seconds=EXPIRES_SECONDS)
        self.expires_at = expiry_times["expires_waiting"]
        for name, case in CASES.items():
            if case.applies_to(self.scenario):
                options = dict(case.options)
                if name in expiry_times:
                    options["headers"] = {"expires": expiry_times[name].isoformat()}
                if name in ("link", "link_error"):
                    task_id = self.register_task(f"{name}_callback")
                    arguments = (f"{name}_callback", "succeed")
                    options[name] = self.app.signature("tasks.call", arguments, task_id=task_id, immutable=True)
                self.send_task(name, case.task, case.ending, **options)

    def wait_for_intake(self):
        if not self.scenario.limits_intake:
            self.wait_until(lambda: not self.queues.count_ready(self.queues.main), "the intake of every task")
        self.wait_until_quiet(INTAKE_HEARTBEATS)

    def start_running_task(self):
        self.set_paused(True, "running", "waiting")
        self.send_task("running", "block", "block_once")
        if self.is_governed:
            self.wait_until(lambda: "running" in self.get_deferred_names(), "the first deferral")
            self.send_cases()
            self.wait_for_intake()
            self.set_paused(False, "running")
        self.wait_until(lambda: self.read_records("run")["running"], "the running task to start")
        if self.scenario.acks == "early":
            self.wait_until_quiet(ACK_HEARTBEATS)

    def replace_worker(self, stop_signal, restart_count):
        """The running task is in the first worker that stops. Only governed workers have messages at later stops."""
        self.set_paused(True, "running")
        for index in range(restart_count if self.is_governed else 1):
            if stop_signal != signal.SIGKILL:
                self.worker.popen.send_signal(stop_signal)
                if stop_signal == signal.SIGTERM and index == 0:
                    self.wait_until(lambda: self.fleet.seen("stopping"), "the warm shutdown to begin")
                    self.release_task("running")
                self.worker.popen.wait(TIMEOUT_SECONDS)
            self.worker.kill()
            self.queues.expire_deliveries()
            self.start_first_worker()
            self.wait_for_intake()

    def apply_deploys(self):
        self.replace_worker(signal.SIGTERM, RESTART_COUNT)

    def apply_cold_stop(self):
        self.replace_worker(signal.SIGQUIT, 1)

    def apply_kill(self):
        self.replace_worker(signal.SIGKILL, 1)

    def apply_crash_loop(self):
        self.replace_worker(signal.SIGKILL, RESTART_COUNT)

    def apply_freeze(self):
        self.start_second_worker()
        self.worker.signal_all(signal.SIGSTOP)
        time.sleep(FREEZE_SECONDS)
        self.worker.signal_all(signal.SIGCONT)
        self.wait_until_quiet(INTAKE_HEARTBEATS)

    def apply_reconnect(self):
        self.queues.close_connections()
        if self.scenario.pool == "solo":  # it notices nothing until the body returns
            self.release_task("running")
        self.wait_until(lambda: len(self.fleet.seen("connected")) > 1, "the worker to reconnect")
        self.wait_until_quiet(ACK_HEARTBEATS)

    def apply_limiter_restart(self):
        self.limiter.client.shutdown(save=True)
        self.limiter.popen.wait(TIMEOUT_SECONDS)
        self.limiter.launch()
        self.wait_until_quiet(INTAKE_HEARTBEATS)

    def fill_pool(self):
        """Occupies every pool slot of the first worker with an ungoverned task, and returns their names."""
        names = [f"occupant{index}" for index in range(1 if self.scenario.pool == "solo" else CONCURRENCY)]
        for name in names:
            self.send_task(name, "ungoverned", "block_once", self.queues.side)
        return names

    def wait_for_runs(self, names):
        self.wait_until(lambda: set(names) <= set(self.read_records("run")), f"{names} to start")

    def run_cases(self):
        scenario, occupants = self.scenario, []
        self.release_task("running")
        if scenario.location == "offloaded":
            occupants = self.fill_pool()
            if not (self.is_governed and scenario.limits_intake):  # else waiting tasks may fill the prefetch
                self.wait_for_runs(occupants)
        if occupants or scenario.queue == "single_consumer":
            self.start_second_worker()
        if CASES["revoked"].applies_to(scenario):
            options = {"reply": True, "limit": len(self.read_heartbeats()), "timeout": TIMEOUT_SECONDS}
            self.app.control.revoke(f"{self.token}-revoked", **options)
        if self.is_governed:
            self.wait_until(lambda: datetime.now(UTC) > self.expires_at, "`expires` to pass")
            self.set_paused(False, "running", "waiting")
        else:
            self.send_cases()
        if occupants:
            self.wait_until(lambda: BACKLOG.keys() & self.read_records("run"), "a task to start on the second worker")
            self.wait_until_quiet(2 * INTAKE_HEARTBEATS)
            for name in occupants:
                self.release_task(name)
        self.wait_until_drained()

    def overflow_side_queue(self):
        """Sends more than the side queue allows, while no task can start."""
        self.set_paused(True, "waiting")
        occupants = self.fill_pool()
        self.wait_for_runs(occupants)
        for name in occupants if self.is_governed else ():
            self.release_task(name)
        for index in range(OVERFLOW_COUNT):
            self.send_task(f"overflow{index}", "call", "succeed", self.queues.side)
        arguments = self.queues.arguments[self.queues.side]
        time.sleep(1 + arguments.get("x-message-ttl", arguments.get("x-expires", 0)) / 1000)
        for name in occupants:
            self.release_task(name)
        self.set_paused(False, "waiting")
        self.wait_until_drained()

    def count_pending(self):
        return self.queues.count_ready(self.queues.main) + self.count_waiting()

    def wait_until_drained(self):
        """Returns with tasks pending if they make no progress. The comparison then reports them."""
        for _ in range(STALL_HEARTBEATS // ACK_HEARTBEATS):
            self.wait_until_quiet(ACK_HEARTBEATS, is_idle=True)
            if not self.count_pending():
                return

    def wait_for_outcomes(self, expected):
        """Gives a run that is due time to appear, since no queue shows a parked task that a dead worker had started."""
        for _ in range(STALL_HEARTBEATS // ACK_HEARTBEATS):
            outcomes = self.collect_outcomes()
            if not any(is_incomplete(expected[name], outcomes[name]) for name in expected if name in CASE_NAMES):
                return
            self.wait_until_quiet(ACK_HEARTBEATS)

    def stop_workers(self):
        """Returns the final outcomes. A kill returns each message that was never acknowledged to its queue."""
        running = [worker for worker in (self.second_worker, self.worker) if worker]  # the standby first
        assert all(worker.alive for worker in running), f"a {self.work_directory.name} worker exited"
        for worker in running:
            worker.kill()
        self.queues.expire_deliveries()
        return self.collect_outcomes(self.queues.pop_messages(self.queues.main))


def run_scenario(scenario, servers, work_directory):
    """Returns the plain outcomes, the governed outcomes, and the names of the tasks that were deferred."""

    def run_side(name, get_expected=None):
        (work_directory / name).mkdir()
        with ExitStack() as stack:
            run = ScenarioRun(scenario, name == "governed", servers, stack, work_directory / name)
            stack.callback(lambda: print(f"--- {name} workers\n{run.fleet.log()[-6000:]}"))
            run.run_steps()
            if get_expected:
                run.wait_for_outcomes(get_expected())
            return run.stop_workers(), run.get_deferred_names()

    with ThreadPoolExecutor(1) as executor:
        plain = executor.submit(run_side, "plain")
        governed, deferred_names = run_side("governed", lambda: plain.result()[0])
    return plain.result()[0], governed, deferred_names
