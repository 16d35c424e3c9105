"""Workers end at the worst moments."""

import signal
import sys
import time

import pytest

from governor import Governor
from lab.fleet import peak
from lab.process import until
from tests.contract.judge import WORK
from tests.support import SLACK, assert_held, await_waiting, one_task, quickly_only, sample, status

chaos = pytest.mark.chaos

# Each step ends its worker when the dispatcher has handled such an event, or asked for such an effect, `nth` times.
STEPS = {
    "taken in": ("isinstance(event, Arrived)", 3),
    "refused": ("isinstance(event, Deferred)", 1),
    "joined": ("isinstance(event, Replied) and event.reply.joined", 2),
    "acknowledged": ("any(isinstance(effect, Dispose) for effect in earlier)", 2),
    "claimed": ("any(isinstance(effect, Start) for effect in effects)", 3),
    "started": ("isinstance(event, Ended)", 2),
}
TRAP = """
import itertools
from kombu.asynchronous import get_event_loop
from governor.fleet.dispatcher import Dispatcher
from governor.fleet.events import *
def trapped(self, event, now, handle=Dispatcher.handle, count=itertools.count(1), earlier=[]):
    effects = handle(self, event, now)
    if os.environ.get("ENDING") and {0} and next(count) == {1}:
        record(0, "trapped")
        number = int(os.environ["ENDING"])
        if number == 3:  # Celery deadlocks if SIGQUIT comes as it writes a job to the pool, so its loop sends that
            get_event_loop().call_soon(os.kill, os.getpid(), number)
        else:
            os.killpg(0, number) if number == 9 else os.kill(os.getpid(), number)
    earlier[:] = effects
    return effects
Dispatcher.handle = trapped
"""
ENDINGS = {"warm": signal.SIGTERM, "cold": signal.SIGQUIT, "kill": signal.SIGKILL}
QUICK = {("joined", "kill", False, True), ("claimed", "kill", False, True), ("refused", "warm", False, False),
         ("refused", "kill", True, True), ("started", "cold", False, False)}  # fmt: skip
CASES = [
    pytest.param(*case, marks=() if case in QUICK else chaos)
    for step in STEPS
    for ending in ENDINGS
    for case in ((step, ending, acks_late, park) for acks_late in (False, True) for park in (True, False))
]


def restore_unacknowledged(fleet):
    """What a Redis broker does once `visibility_timeout` has passed, for the messages of a dead worker."""
    with fleet.app.connection() as connection:
        qos = connection.default_channel.qos
        for tag in connection.default_channel.client.hkeys("unacked"):
            qos.restore_by_tag(tag)


@pytest.mark.parametrize(("step", "ending", "acks_late", "park"), CASES)
def test_a_worker_ends_at_each_step(fleet, step, ending, acks_late, park):
    source = TRAP.format(*STEPS[step]) + one_task('LeakyBucket("20/s")', f"acks_late={acks_late}")
    fleet.define(source, governor_park=park)
    [worker] = fleet.start(1, env={"ENDING": str(int(ENDINGS[ending]))})
    for n in range(40):
        fleet.send("call", [n])
        time.sleep(0.002)
    until(lambda: not worker.alive, 60, "the trap")
    worker.kill()
    assert fleet.seen("trapped") and "Error in the worker's event loop" not in worker.log()
    if ending == "kill":
        restore_unacknowledged(fleet)
    fleet.start(1)
    until(lambda: not fleet.app.backend.client.exists("celery") and not status(fleet)["waiting"], 40)
    # What Celery alone loses: the message that kombu has just popped, and a task that is admitted as its worker ends.
    may_lose = 0 if ending == "warm" else (ending == "kill") + (not acks_late)
    fleet.wait(40 - may_lose, seconds=40)
    time.sleep(0.3)
    # And what it repeats: a task that has started, and whose acknowledgement has not gone out.
    assert len(fleet.seen()) - len(set(fleet.seen())) <= (0 if ending == "warm" else 2)
    assert peak(fleet.times(), 1 - SLACK) <= 20


def test_a_kept_task_that_celery_cancels_with_its_connection_runs_again(fleet, broker):
    source = one_task('LeakyBucket("20/s")', "acks_late=True", WORK)
    fleet.define(source, governor_park=False, worker_cancel_long_running_tasks_on_connection_loss=True)
    fleet.start(1)
    Governor(fleet.app).pause("api")
    broker.send("call", [(0, "", 60)])
    await_waiting(fleet, 1)
    Governor(fleet.app).resume("api")
    fleet.wait(1)
    broker.interrupt()
    until(lambda: fleet.seen() == ["0", "0"], what="a second start")


@pytest.mark.parametrize("acks_late", sample(True, chaos=[False]))
def test_one_of_the_fleet_is_killed_in_a_parked_backlog(fleet, acks_late):
    fleet.define(one_task('LeakyBucket("20/s")', f"acks_late={acks_late}", "record(n); time.sleep(0.02)"))
    fleet.start(3)
    fleet.send("call", range(100))
    fleet.wait(30)
    fleet.workers[0].kill()
    fleet.wait(100)
    assert len(fleet.seen()) <= 100 + 2 * acks_late
    assert peak(fleet.times(), 1 - SLACK) <= 20


@quickly_only("parked")
def test_the_fleet_freezes(either_fleet):
    fleet = either_fleet
    fleet.define(one_task('LeakyBucket("30/s")'))
    fleet.start()
    fleet.send("call", range(100))
    fleet.wait(30)
    for number, seconds in ((signal.SIGSTOP, 2), (signal.SIGCONT, 0)):
        for worker in fleet.workers:
            worker.signal_all(number)
        time.sleep(seconds)
    assert_held(fleet, 100, 30)


@pytest.mark.parametrize(
    "options", [["--max-tasks-per-child", "5"], ["--autoscale", "4,1"]], ids=["recycled", "autoscale"]
)
def test_a_changing_pool(fleet, options):
    fleet.define(one_task('LeakyBucket("20/s")', body="record(n); time.sleep(0.1)"))
    fleet.start(2, *options)
    fleet.send("call", range(40))
    assert_held(fleet, 40, 20)


@chaos
@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent", "solo"])
@pytest.mark.parametrize("acks_late", [False, True])
def test_each_pool_shuts_down_warm_in_a_backlog(either_fleet, pool, acks_late):
    fleet = either_fleet
    fleet.define(one_task('LeakyBucket("20/s")', f"acks_late={acks_late}", "record(n); time.sleep(0.05)"))
    fleet.start(2, "-P", pool)
    fleet.send("call", range(80))
    fleet.wait(20)
    fleet.workers[0].stop()
    assert_held(fleet, 80, 20)


@pytest.mark.chaos
def test_worker_clocks_thirty_seconds_apart(either_fleet, faketime):
    fleet = either_fleet
    fleet.define(one_task('LeakyBucket("20/s")'))
    for skew in ("+15", "-15"):
        env = {"CLOCK_SKEW": skew}
        fleet.start(1, python=["faketime", "-f", skew, sys.executable], env=env)
    fleet.send("call", range(60))
    assert_held(fleet, 60, 20)
