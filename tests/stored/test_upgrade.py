"""Workers of each release, installed from this repository's history, before and beside those of this one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from governor import Governor
from lab.process import until
from tests.conftest import require
from tests.contract.judge import assert_used, await_rest, on, stop_all
from tests.support import assert_held, await_waiting, celery, one_task, status

RELEASES = ("85981ec", "fe00994")
ROOT = Path(__file__).parents[2]
chaos = pytest.mark.chaos
pytestmark = pytest.mark.xdist_group("upgrade")  # so that one process installs the release
AGE = """
import governor
def note(n):
    record(n)
    record(n, "old" if "released" in governor.__file__.split(os.sep) else "new")
"""


first_release_only = pytest.mark.parametrize("old", RELEASES[:1], indirect=True)


@pytest.fixture(scope="session", params=[pytest.param(RELEASES[0], marks=chaos), RELEASES[1]])
def old(request, tmp_path_factory):
    """The environment in which a process runs a release."""
    folder = tmp_path_factory.mktemp("upgrade")
    archive = subprocess.run(["git", "archive", "--output", folder / "source.tar", request.param], cwd=ROOT)
    require(archive.returncode == 0, f"commit {request.param}")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder / "released"]
    subprocess.run([*install, folder / "source.tar"], check=True)
    return {"PYTHONPATH": str(folder / "released")}


def test_what_old_workers_left_opens_whole(fleet, old):
    fleet.define(
        AGE
        + one_task('SlidingWindowLog("3/d", key="tenant")', body="if cost > 1: raise RetryAfter(cost)\n    note(n)")
        + """

meters = [kind("5/300d", name=kind.__name__) for kind in (TokenBucket, FixedWindow, SlidingWindowLog)]
Governor(app, [Policy(meter.name, meter) for meter in meters] + [Policy("paused", LeakyBucket("9/s"))])

@app.task
def probe(name):
    record(f"{name} {sum(Governor(app).try_acquire(name).allowed for _ in range(3))}", "probe")
"""
    )
    meters = ["TokenBucket", "FixedWindow", "SlidingWindowLog"]
    fleet.start(1, env=old)
    for command in ("set api 5/d --key raised", "pause api --key paused", "pause paused"):
        assert celery(fleet, "governor", *command.split(), env=os.environ | old).returncode == 0
    fleet.send("probe", meters)
    fleet.send("call", [("held", "held", 3600)])
    fleet.send("call", [(f"{tenant}{n}", tenant) for tenant in ("spent", "raised") for n in range(4)])
    fleet.send("call", [("paused0", "paused")], compression="zlib")
    fleet.wait(7)
    fleet.wait(3, "probe")
    await_waiting(fleet, 3)
    stop_all(fleet)
    assert len(fleet.seen("old")) == 7

    fleet.start(1)
    fleet.send("probe", [*meters, "paused"])
    fleet.send("call", [("raised4", "raised"), ("raised5", "raised"), ("held1", "held"), ("fresh", "fresh")])
    fleet.wait(9)
    until(lambda: len(fleet.seen("probe")) == 7)
    await_waiting(fleet, 5)
    assert sorted(fleet.seen("probe")[3:]) == sorted(["paused 0", *(f"{name} 2" for name in meters)])
    assert set(fleet.seen("new")) in ({"raised4", "fresh"}, {"raised5", "fresh"})
    assert sorted(hold["kind"] for hold in status(fleet)["holds"]) == ["pause", "retry_after"]

    governor = Governor(fleet.app)
    governor.resume("api", key="paused")
    governor.set("api", "4/d", key="spent")
    fleet.wait(11)
    await_waiting(fleet, 3)
    assert governor.purge("api", key="held") == 2
    assert sorted(n.rstrip("012345") for n in fleet.seen("new")) == ["fresh", "paused", "raised", "spent"]
    assert len(fleet.seen()) == 11


@pytest.mark.parametrize(
    ("broker", "mode"),
    [
        ("redis", "parked"),
        pytest.param("redis", "held", marks=chaos),
        *(pytest.param("rabbitmq3", mode, marks=chaos) for mode in ("parked", "held")),
    ],
    indirect=["broker"],
)
def test_a_rolling_deploy_and_its_rollback(fleet, broker, old, mode):
    """Each stage is sent a backlog while the line is paused, so the line always has tickets of the stage before."""
    source = AGE + one_task('LeakyBucket("30/s"), fair_by="tenant"', body="note(n)")
    fleet.define(source, governor_park=mode == "parked")
    governor, sent = Governor(fleet.app), 0

    def run_a_while():
        nonlocal sent
        broker.send("call", [(n, n % 3) for n in range(sent, sent + 70)])
        sent, before = sent + 70, len(fleet.seen())
        until(lambda: status(fleet)["waiting"] == sent - len(fleet.seen()), what="one line with every task in it")
        governor.resume("api")
        fleet.wait(before + 45)
        governor.pause("api")

    [first] = fleet.start(1, env=old)
    governor.pause("api")
    run_a_while()
    [upgraded] = fleet.start(1)
    run_a_while()
    first.stop()
    run_a_while()
    assert fleet.seen("new")
    fleet.start(1, env=old)
    run_a_while()
    upgraded.stop()
    if mode == "parked" and broker.kind != "redis":  # the changelog's step: old workers know no broker's identity
        governor.requeue("api")
    rolled_back = len(fleet.seen("old"))
    governor.resume("api")
    assert_held(fleet, sent, 30)
    await_rest(broker, sent, 0)
    assert len(fleet.seen()) == sent and len(fleet.seen("old")) > rolled_back
    assert "Traceback" not in fleet.log()


@pytest.mark.parametrize("park", [True, False], ids=["parked", "held"])
@on("redis", "rabbitmq3")
def test_a_queue_that_only_old_workers_consume_gets_its_share_of_one_budget(fleet, broker, old, park):
    fleet.define(AGE + one_task('LeakyBucket("20/s")', body="note(n)"), governor_park=park)
    fleet.start(1, "--queues", broker.side, env=old)
    fleet.start(1)
    Governor(fleet.app).pause("api")
    broker.send("call", range(40), queue=broker.side)
    broker.send("call", range(40, 80))
    await_waiting(fleet, 80)
    Governor(fleet.app).resume("api")
    assert_held(fleet, 80, 20)
    assert_used(fleet.times(), 20)
    assert sorted(map(int, fleet.seen("old"))) == list(range(40))
    assert 10 <= sum(int(n) < 40 for n in fleet.seen()[:40]) <= 30


@on("rabbitmq4", "sqs")
def test_tasks_that_were_parked_before_brokers_had_identities_still_run(fleet, broker, old):
    fleet.define(AGE + one_task('LeakyBucket("30/s")', body="note(n)"), governor_park=True)
    fleet.start(1, env=old)
    Governor(fleet.app).pause("api")
    results = broker.send("call", range(20), ignore_result=False)
    await_waiting(fleet, 20)
    stop_all(fleet)
    fleet.define(AGE + one_task('LeakyBucket("30/s")', body="note(n)"), governor_park=False)
    fleet.start(1)
    Governor(fleet.app).purge("api", where={"n": 0})
    Governor(fleet.app).resume("api")
    until(lambda: all(result.ready() for result in results), what="every task to end")
    assert sorted(map(int, fleet.seen("new"))) == list(range(1, 20))
