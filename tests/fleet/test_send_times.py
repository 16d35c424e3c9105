"""An old task does not set its key's rate back, on real workers."""

import subprocess
import sys

import pytest

from governor import Governor
from tests.support import await_waiting, quickly_only, sample

SOURCE = """
from governor import *

policy = Policy("api", SlidingWindowLog(lambda a: a["plan"], key="tenant"))

@app.task(base=GovernedTask, policy=policy, bind=True, max_retries=1)
def call(self, n, tenant, plan, action=None):
    record(f"{tenant}-{n}-{self.request.retries}")
    if action == "retry" and not self.request.retries:
        wait_for_file()
        raise self.retry(countdown=0)
    if action == "send":
        call.delay("child", tenant, "7/d")

@app.task
def acquire(tenant, plan):
    wait_for_file()
    with Governor(app).acquire(policy, {"tenant": tenant, "plan": plan}):
        record("acquired")

@app.task
def wait_for_file():
    while not os.path.exists("resume"):
        time.sleep(0.02)
"""
OLD_RATE, NEW_RATE = "100/d", "9/d"


def get_rates(fleet, tenants):
    governor = Governor(fleet.app)
    return {key: governor.status("api", key=key)["policies"][0]["limits"][0]["in_force"] for key in tenants}


def run_producer(fleet, code, *, has_policy):
    setup = "from tasks import app" if has_policy else f"app = Celery(); app.conf.update({fleet.settings!r})"
    source = f"""
from celery import Celery, chord
{setup}
def call(tenant, plan, action=None):
    return app.signature("tasks.call", (plan, tenant, plan, action), immutable=True)
blocker = app.signature("tasks.wait_for_file", immutable=True)
OLD, NEW = {OLD_RATE!r}, {NEW_RATE!r}
{code}
"""
    subprocess.run([sys.executable, "-c", source], cwd=fleet.folder, check=True)


@pytest.mark.parametrize("has_policy", sample(False, chaos=[True]))
def test_retry_countdown_and_canvas_keep_new_rate(fleet, has_policy):
    fleet.define(SOURCE)
    fleet.start(1, "--pool", "threads", "--concurrency", "10")
    tenants = ["retry", "countdown", "chain", "link", "chord", "caller"]
    code = f"""
call("retry", OLD, "retry").delay()
call("countdown", OLD).apply_async(countdown=2)
(blocker.clone() | call("chain", OLD)).delay()
blocker.clone().apply_async(link=call("link", OLD))
chord([blocker.clone(), blocker.clone()], call("chord", OLD)).delay()
app.send_task("tasks.acquire", ("caller", OLD))
for tenant in {tenants}:
    call(tenant, NEW).delay()
"""
    run_producer(fleet, code, has_policy=has_policy)
    fleet.wait(7)
    (fleet.folder / "resume").touch()
    fleet.wait(13)
    assert get_rates(fleet, tenants) == dict.fromkeys(tenants, NEW_RATE)


@quickly_only("parked")
def test_task_that_waited_in_broker_keeps_new_rate_and_new_task_changes_it(either_fleet):
    fleet = either_fleet
    fleet.define(SOURCE)
    code = """
for _ in range(20):
    call("backlog", OLD).apply_async(queue="late")
call("backlog", NEW).delay()
call("parent", OLD, "send").delay()
call("upgrade", NEW).delay()
call("upgrade", OLD).apply_async(countdown=0.5)
"""
    run_producer(fleet, code, has_policy=True)
    fleet.start(1)
    fleet.wait(5)
    fleet.start(1, "--queues", "late")
    await_waiting(fleet, 12)
    expected = {"backlog": NEW_RATE, "parent": "7/d", "upgrade": OLD_RATE}
    assert get_rates(fleet, expected) == expected
    assert sum(name.startswith("backlog") for name in fleet.seen()) <= 9
