"""A worker stops between handing a task to its pool and hearing that a process has accepted it."""

import pytest

from governor import Governor
from lab.process import until
from tests.contract.judge import GATED
from tests.support import assert_held, await_waiting, one_task

TRAP = """
import itertools

@signals.worker_ready.connect
def trap(sender, **_):
    def leave(*args, call={0}, count=itertools.count(1), **options):
        result = call(*args, **options)
        if os.path.exists("armed") and next(count) == 3:
            os.remove("armed")
            raise SystemExit(0)  # as the loop does after a SIGTERM
        return result
    {0} = leave
"""
MOMENTS = {"queued": "sender.pool._pool._quick_put", "written": "sender.hub.consolidate_callback"}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("park", [False, pytest.param(True, marks=pytest.mark.chaos)], ids=["held", "parked"])
def test_the_task_runs_once_and_does_not_wait_for_the_drain(fleet, broker, moment, park):
    source = TRAP.format(MOMENTS[moment]) + one_task('LeakyBucket("10/s")', "acks_late=True") + GATED
    fleet.define(source, governor_park=park)
    [leaver] = fleet.start(1)
    broker.send("blocker", [0])
    fleet.wait(1, "blocker")
    Governor(fleet.app).pause("api")
    broker.send("call", range(8))
    await_waiting(fleet, 8)
    (fleet.folder / "armed").touch()
    Governor(fleet.app).resume("api")
    until(lambda: not (fleet.folder / "armed").exists())
    fleet.start(1)
    fleet.wait(8, seconds=20)
    (fleet.folder / "go").touch()
    leaver.popen.wait(20)
    assert_held(fleet, 8, 5, window=0.5)
    assert broker.depth() == 0
