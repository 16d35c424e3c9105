"""`RetryAfter` inside an exception group, on real workers."""

from celery import xmap

from governor import Governor, RetryAfter
from governor.model.exception_groups import find_retry_afters
from lab.process import until
from tests.support import IMPORTS, SLACK, failure

HOLD_SECONDS = 1
CASES = ("plain", "autoretry", "mapped", "mixed", "bare")
# Each case has a key of its own, so that all run at once and one's hold does not hide another's absence.
APP = f"""{IMPORTS}
import asyncio
from celery.exceptions import Ignore

API = Policy("api", TokenBucket("100/s", key="case"))
INNER = Policy("inner", TokenBucket("100/s"))
governor = Governor(app, [INNER])

async def throw(error):
    raise error

async def run_group(*coroutines):
    async with asyncio.TaskGroup() as group:
        for coroutine in coroutines:
            group.create_task(coroutine)

def fetch(case):
    record(case, "attempt")
    if not os.path.exists(case):
        open(case, "w").close()
        if case == "bare":
            raise RetryAfter({HOLD_SECONDS})
        others = [throw(OSError("connection reset"))] if case == "mixed" else []
        asyncio.run(run_group(run_group(throw(RetryAfter(0.01)), throw(RetryAfter({HOLD_SECONDS})), *others)))
    record(case)

@app.task(base=GovernedTask, policy=API)
def call(case):
    fetch(case)

@app.task(base=GovernedTask, policy=API, autoretry_for=(Exception,), max_retries=0)
def call_with_autoretry(case):
    fetch(case)

@app.task(base=GovernedTask, policy=API)
def raise_group(case):
    record(case, "attempt")
    raise ExceptionGroup("", [ValueError()] if case == "unrelated" else [RetryAfter(60), Ignore()])

@app.task(base=GovernedTask, policy=API)
def call_inner(case):
    with governor.acquire("inner"):
        record(case, "attempt")
        raise ExceptionGroup("", [RetryAfter(60), RetryAfter(60)])
"""


def assert_each_case_runs_again_after_the_hold(fleet):
    fleet.send("call", ["plain", "mixed"])
    fleet.send("call_with_autoretry", ["autoretry", "bare"])
    xmap(fleet.task("call_with_autoretry"), ["mapped"], app=fleet.app).delay()
    fleet.wait(len(CASES), seconds=20)
    for case in CASES:
        first, second = (record.at for record in fleet.records("attempt") if record.n == case)
        assert second - first >= HOLD_SECONDS - SLACK, case
    assert fleet.log().count("raised other errors with RetryAfter") == 1 and "connection reset" in fleet.log()


def get_held_keys(fleet, policy):
    [entry] = Governor(fleet.app).status(policy)["policies"]
    return [hold["key"] for hold in entry["holds"]]


def test_find_retry_afters_returns_each_once_at_any_depth():
    first, second = RetryAfter(1), RetryAfter(2)
    group = BaseExceptionGroup("", [first, SystemExit(), ExceptionGroup("", [ValueError(), second, first])])
    assert find_retry_afters(group) == [first, second]
    assert (find_retry_afters(first), find_retry_afters(ValueError()), find_retry_afters(None)) == ([first], [], [])


def test_a_group_holds_the_policy_and_defers_the_task(fleet):
    fleet.define(APP)
    fleet.start(1)
    assert_each_case_runs_again_after_the_hold(fleet)

    # A group with no RetryAfter fails the task. One with Celery's Ignore also ends it, but holds its key.
    for result in fleet.send("raise_group", ["unrelated", "ignored"], ignore_result=False):
        assert "ExceptionGroup" in repr(failure(result))
    assert len(get_held_keys(fleet, "api")) == 1

    # Every RetryAfter of a group that leaves an inner block holds that block's policy, and not the task's.
    fleet.send("call_inner", ["inner"])
    until(lambda: get_held_keys(fleet, "inner"), what="the inner hold")
    fleet.workers[0].stop()
    assert (len(get_held_keys(fleet, "api")), len(get_held_keys(fleet, "inner"))) == (1, 1)


def test_a_group_retries_the_task_with_limits_off(fleet):
    fleet.define(APP, governor_enabled=False)
    fleet.start(1)
    assert_each_case_runs_again_after_the_hold(fleet)
