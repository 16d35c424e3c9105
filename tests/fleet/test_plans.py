"""Calendars and plans, on real workers."""

import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest

from governor import DemandError, Governor
from governor.model.policy_file import load_policies
from lab.process import until
from tests.support import assert_within, await_waiting, celery, failure, one_task, overlap
from tests.test_docs import blocks

PLANS = 'LeakyBucket(lambda a: {"free": "1/h", "pro": "20/s"}[a["plan"]], key="tenant")'


def test_an_upgrade_reaches_the_tasks_that_wait(either_fleet):
    fleet = either_fleet
    fleet.define(one_task(PLANS, parameters="n, tenant, plan"))
    fleet.start()
    fleet.send("call", [(f"{tenant}{n}", tenant, "free") for tenant in "ab" for n in range(25)])
    [bad] = fleet.send("call", [("bad", "a", "gold")], ignore_result=False)
    assert isinstance(failure(bad), DemandError)
    await_waiting(fleet, 48)
    fleet.send("call", [("a25", "a", "pro")])
    fleet.wait(27, seconds=20)
    await_waiting(fleet, 24)
    assert_within([record.at for record in fleet.records() if record.n[0] == "a"], 20)
    assert "by plan" in celery(fleet, "governor", "status").stdout


@pytest.mark.chaos
def test_waiting_tasks_start_at_the_reset(fleet):
    fleet.define(one_task("FixedWindow('3/day', 'Asia/Kathmandu', os.environ['START'])"))
    reset = datetime.now(UTC) + timedelta(seconds=8)
    fleet.start(1, env={"START": (reset - timedelta(days=400)).isoformat()})
    fleet.send("call", range(9))
    until(lambda: len([at for at in fleet.times() if at >= reset.timestamp()]) == 3, 30)
    time.sleep(0.3)
    before = [at for at in fleet.times() if at < reset.timestamp()]
    assert len(before) <= 3 == len(fleet.times()) - len(before)


def test_the_examples(fleet, tmp_path):
    (tmp_path / "p.toml").write_text(blocks("docs/quotas.md", "toml")[0])
    assert str(load_policies(tmp_path / "p.toml")[0].limits["rate"].parsed) == "1000000/month"
    build = 'def build(n): record(n); time.sleep(0.1); record(n, "end")\n'
    fleet.define(build + "".join(blocks("docs/quotas.md")))
    fleet.start()
    fleet.send("export", [(7, "free", n) for n in range(5)])
    fleet.wait(2, "end")
    await_waiting(fleet, 3, "exports")
    assert overlap(fleet) == 1
    code = "with Governor(app).acquire(exports, {'tenant': 7, 'plan': 'pro'}, timeout=30): pass"
    subprocess.run(
        [sys.executable, "-c", f"from tasks import *; from governor import *\n{code}"], cwd=fleet.folder, check=True
    )
    fleet.wait(5, seconds=10)


@pytest.mark.chaos
def test_the_latest_plan_survives_a_loss_of_redis(fleet, new_redis):
    limiter = new_redis()
    fleet.define(one_task(PLANS, parameters="n, tenant, plan"), governor_redis_url=limiter.url, governor_park=False)
    fleet.start()
    fleet.send("call", [(n, "a", "free") for n in range(30)])
    await_waiting(fleet, 29)
    Governor(fleet.app).pause("api")
    fleet.send("call", [(30, "a", "pro")])
    await_waiting(fleet, 30)
    limiter.client.flushall()
    until(lambda: "lost the limiter's state" in fleet.log(), what="the workers to notice")
    await_waiting(fleet, 30)
    assert len(fleet.seen()) == 1  # they have restored the pause too
    Governor(fleet.app).resume("api")
    fleet.wait(31, seconds=40)
    assert_within(fleet.times(), 20)
