import os
import subprocess
import sys
import time

import pytest

from governor import Governor
from lab.fleet import peak
from lab.process import until
from tests import warm

SLACK = 0.1  # seconds between the gate and a body's record, with other tests on the same cores

IMPORTS = "from governor import *\n"


def sample(*quick, chaos):
    """Parameters for a test, some of which are for `make chaos` alone."""
    slow = (case if isinstance(case, tuple) else (case,) for case in chaos)
    return [*quick, *(pytest.param(*case, marks=pytest.mark.chaos) for case in slow)]


def quickly_only(mode):
    """For a test on `either_fleet`: the other mode is for `make chaos` alone."""
    cases = sample(mode, chaos={"parked", "held"} - {mode})
    return pytest.mark.parametrize("either_fleet", cases, indirect=True)


def one_task(policy, options="", body="record(n)", parameters="n, tenant='', cost=1"):
    """An app whose task `call` is under `policy`, and whose task `plain` is under none."""
    return f"""{IMPORTS}
@app.task(base=GovernedTask, policy=Policy("api", {policy}), bind=True, {options})
def call(self, {parameters}):
    {body}
    return n

@app.task
def plain(n, seconds=0):
    record(n, "plain")
    time.sleep(seconds)
    return n

@app.task
def errback(request, error, traceback):
    record(type(error).__name__, "errback")
"""


def assert_ran_once(fleet, count):
    """Waits for `count` distinct tasks to start, and asserts that no other task and no duplicate starts."""
    fleet.wait(count)
    time.sleep(0.3)
    assert len(fleet.seen()) == len(set(fleet.seen())) == count


def assert_held(fleet, count, limit, window=1):
    """Asserts that `count` tasks start once each, at no more than `limit` per `window` seconds."""
    assert_ran_once(fleet, count)
    assert_within(fleet.times(), limit, window)


def assert_within(times, limit, window=1):
    """No stretch of whole windows, up to the whole run, has more than its share.

    The slack is given once to each stretch, since jitter does not add up as an overshoot does.
    """
    if len(times) <= limit:
        raise ValueError(f"{len(times)} start times cannot exceed limit={limit}, so the check could not fail")
    for windows in range(1, int(len(times) // limit) + 1):
        most = peak(times, windows * window - SLACK)
        assert most <= windows * limit, f"{most} started in {windows * window:g} s, at {limit} in {window:g} s"


def status(fleet, policy="api"):
    return Governor(fleet.app).status(policy)["policies"][0]


def await_waiting(fleet, count, policy="api"):
    until(lambda: status(fleet, policy)["waiting"] == count, what=f"{count} waiting")


def failure(result):
    until(result.ready, what="the task to end")
    assert result.state == "FAILURE"
    return result.result


def overlap(fleet):
    """The most bodies between their "start" and "end" records at once."""
    running = most = 0
    for _, change in sorted([(at, 1) for at in fleet.times()] + [(at, -1) for at in fleet.times("end")]):
        running += change
        most = max(most, running)
    return most


def celery(fleet, *arguments, env=os.environ, input=""):
    arguments = ["-A", "tasks", *arguments]
    if env.get("PYTHONPATH") == os.environ.get("PYTHONPATH"):
        return warm.run(arguments, fleet.folder, dict(env), input)
    command = [sys.executable, "-m", "celery", *arguments]
    return subprocess.run(command, cwd=fleet.folder, env=env, input=input, capture_output=True, text=True, timeout=60)
