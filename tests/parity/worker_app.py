"""The app that plain and governed workers both run. It records each run of a body and each hook."""

import asyncio
import json
import os
import signal
import sys
import threading
import time
from itertools import count
from pathlib import Path

from celery import Task, bootsteps, signals
from celery.exceptions import Ignore, Reject
from celery.worker import state
from kombu import Exchange, Queue

HEARTBEAT_SECONDS = 0.1
MAX_RUN_COUNT = 10
"""After so many runs every body succeeds, so that an endless requeue is reported as a difference."""
SIGNALS = ["received", "prerun", "postrun", "success", "failure", "retry", "revoked", "internal_error"]
TASK_ID_INDEXES = {"before_start": 0, "on_success": 1, "on_failure": 1, "on_retry": 1, "after_return": 2}
"""The task methods that are hooks, and the index of `task_id` among the arguments of each."""


def raise_error(error):
    raise error


def wait_for_release(task):
    while not Path(f"release-{task.request.args[0]}").exists():
        time.sleep(0.02)


# An ending whose name ends in "_once" applies to the first run, and later runs succeed.
ENDINGS = {
    "succeed": lambda task: None,
    "block_once": wait_for_release,
    "hang_once": lambda task: time.sleep(600),
    "fail_once": lambda task: raise_error(ValueError("the first run fails")),
    "ignore": lambda task: raise_error(Ignore()),
    "reject_once": lambda task: raise_error(Reject("rejected", requeue=False)),
    "requeue_once": lambda task: raise_error(Reject("requeued", requeue=True)),
    "requeue_always": lambda task: raise_error(Reject("requeued", requeue=True)),
    "cancel_once": lambda task: raise_error(asyncio.CancelledError()),
    "exit_once": lambda task: sys.exit(1),
    "kill_once": lambda task: os.kill(os.getpid(), signal.SIGKILL),
    "retry_once": lambda task: task.retry(countdown=0),
    "retry_later_once": lambda task: task.retry(countdown=1),
    "retry_always": lambda task: task.retry(countdown=0, max_retries=2),
    "replace_once": lambda task: task.replace(task.si(task.request.args[0], "succeed")),
}


def create_queue(name, exchange_type, arguments):
    return Queue(name, Exchange(name, exchange_type), name, queue_arguments=arguments or None)


def create_policies():
    """The rate is low enough that a resumed backlog is still scheduled one task at a time."""
    from governor import LeakyBucket, Policy

    return [
        Policy("running", LeakyBucket("20/s"), tasks=["tasks.block"]),
        Policy("waiting", LeakyBucket("20/s"), tasks=["tasks.call", "tasks.autoretry"]),
    ]


def count_previous_runs(task_id):
    for index in count():
        try:
            Path(f"run-{task_id}-{index}").touch(exist_ok=False)
        except FileExistsError:
            continue
        return index


def wait_for_retry_state(request):
    """A quick retry could otherwise store its FAILURE before the previous run stores RETRY over it."""
    deadline = time.monotonic() + 30
    while Path("records").read_text().count(f'["{request.id}", "on_retry"]') < request.retries:
        if time.monotonic() > deadline:
            return
        time.sleep(0.02)


def write_heartbeats(hostname):
    """Appends "1" while the worker has a request and "0" otherwise. A starved or frozen worker appends nothing."""
    with open(f"heartbeats-{hostname}", "ab", buffering=0) as file:
        while True:
            file.write(b"1" if state.active_requests or state.reserved_requests or state.scheduled_requests else b"0")
            time.sleep(HEARTBEAT_SECONDS)


def connect_signals(app, record):
    def connect_hook(name):
        def record_hook(sender=None, task_id=None, request=None, **_):
            record(json.dumps([task_id or (request or sender.request).id, name]), "hook")

        getattr(signals, name).connect(record_hook, weak=False)

    def start_heartbeats(sender, **_):
        threading.Thread(target=write_heartbeats, args=[sender.hostname], daemon=True).start()

    class RecordConnection(bootsteps.StartStopStep):
        requires = ("celery.worker.consumer.tasks:Tasks",)

        def start(self, consumer):
            record(consumer.hostname, "connected")
            # An idle event loop would not send the acknowledgement of a task that its timer ran, for many seconds.
            consumer.timer.call_repeatedly(0.5, lambda: None)

    for name in SIGNALS:
        connect_hook(f"task_{name}")
    signals.worker_ready.connect(start_heartbeats, weak=False)
    signals.worker_shutting_down.connect(lambda sender, **_: record(sender, "stopping"), weak=False)
    app.steps["consumer"].add(RecordConnection)


def configure_app(app, record, deployment, queues, is_governed, has_tasks):
    app.conf.task_queues = [create_queue(*queue) for queue in queues]
    connect_signals(app, record)

    def create_method(name):
        return lambda task, *args, **kwargs: record(json.dumps([args[TASK_ID_INDEXES[name]], name]), "hook")

    def run_body(task, name, ending):
        request, delivery = task.request, task.request.delivery_info
        run = {
            "deployment": deployment,
            "hostname": request.hostname,
            "redelivered": bool(delivery.get("redelivered")),
            "retries": request.retries,
            "routing_key": delivery.get("routing_key"),
            "priority": delivery.get("priority") or 0,
            "has_eta": bool(request.eta),
            "has_expires": bool(request.expires),
            "tenant": (request.headers or {}).get("tenant"),
        }
        max_run_count = 1 if ending.endswith("_once") else MAX_RUN_COUNT
        run_index = count_previous_runs(request.id)
        record(json.dumps([request.id, run]), "run")
        if request.retries:
            wait_for_retry_state(request)
        if run_index < max_run_count:
            ENDINGS[ending](task)
        return name

    base = type("RecordingTask", (Task,), {name: create_method(name) for name in TASK_ID_INDEXES})
    options = {"bind": True, "base": base, "default_retry_delay": 0}
    app.task(name="tasks.ungoverned", **options)(run_body)
    if has_tasks:
        app.task(name="tasks.call", **options)(run_body)
        app.task(name="tasks.block", **options)(run_body)
        app.task(name="tasks.autoretry", autoretry_for=[ValueError], **options)(run_body)
    if is_governed:
        from governor import Governor
        from governor.signals import task_deferred

        Governor(app, create_policies())
        task_deferred.connect(lambda task_id, **_: record(task_id, "deferred"), weak=False)
