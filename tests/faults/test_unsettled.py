"""A task ends as Celery has it end, however its pool behaves."""

import signal
import time

import pytest

from governor import Governor
from lab.process import until
from tests.contract.judge import stop_all
from tests.support import assert_ran_once, await_waiting, one_task, overlap, sample, status

BLOCK = "import ctypes\n"


def send_waiting_tasks(fleet, calls):
    Governor(fleet.app).pause("api")
    fleet.send("call", calls)
    await_waiting(fleet, len(calls))
    Governor(fleet.app).resume("api")


@pytest.mark.chaos
@pytest.mark.parametrize("pool", ["gevent", "solo", "threads"])
def test_a_task_that_blocks_its_worker_runs_once_and_keeps_its_slot(fleet, pool):
    body = "record(n); ctypes.PyDLL(None).sleep(cost); record(n, 'end')"
    fleet.define(BLOCK + one_task("Concurrency(1)", "acks_late=True", body))
    fleet.start(2, "--pool", pool)
    send_waiting_tasks(fleet, [(0, "", 22), (1, "", 0)])
    fleet.wait(2, "end")
    assert_ran_once(fleet, 2)
    assert overlap(fleet) == 1


@pytest.mark.parametrize("either_fleet", sample("parked", chaos=["held"]), indirect=True)
def test_a_hard_time_limit_on_gevent_ends_a_task(either_fleet):
    fleet = either_fleet
    fleet.define(one_task('LeakyBucket("20/s")', "acks_late=True, time_limit=0.2", "record(n); time.sleep(cost)"))
    fleet.start(1, "--pool", "gevent")
    send_waiting_tasks(fleet, [(n, "", 30 * (n == 0)) for n in range(20)])
    assert_ran_once(fleet, 20)
    stop_all(fleet)
    fleet.start(1)
    fleet.send("call", [(20, "", 0)])
    assert_ran_once(fleet, 21)


@pytest.mark.chaos
def test_a_message_that_celery_never_settles_comes_back_when_its_worker_exits(either_fleet):
    fleet = either_fleet
    body = "record(n)\n    if is_first_worker(): raise KeyboardInterrupt"
    helper = "def is_first_worker(): return not os.path.exists('second')\n"
    fleet.define(helper + one_task('LeakyBucket("20/s")', "acks_late=True", body))
    fleet.start(1, "--pool", "threads")
    send_waiting_tasks(fleet, [0])
    time.sleep(20)
    assert len(fleet.seen()) == 1
    (fleet.folder / "second").touch()
    stop_all(fleet)
    fleet.start(1)
    until(lambda: len(fleet.seen()) == 2, 40, "the redelivery")


def test_a_task_whose_message_cannot_be_described_fails_when_it_is_deferred(fleet):
    broken = "from governor.fleet import describe\ndescribe.chords_of = lambda request: 1 / 0\n"
    fleet.define(broken + one_task('LeakyBucket("1/h")'))
    fleet.start(1)
    results = [fleet.send("call", [n], ignore_result=False)[0] for n in range(2)]
    until(lambda: all(result.ready() for result in results), what="both tasks to end")
    assert sorted(result.state for result in results) == ["FAILURE", "SUCCESS"]
    assert status(fleet)["waiting"] == 0


@pytest.mark.chaos
def test_a_preallocated_task_that_is_late_is_not_acknowledged_before_it_starts(fleet, redis):
    """A hook stops one pool process between the pool's acceptance and the body, where a crash must lose nothing."""
    hook = """
@signals.task_prerun.connect
def stall(args, **_):
    if args[0] == "stalled" and not os.path.exists("second"):
        record(0, "stalled")
        time.sleep(60)
"""
    fleet.define(one_task('TokenBucket("100000/s")') + hook)
    [worker] = fleet.start(1)
    fleet.send("call", [*range(1500), "stalled", *range(1500, 1600)])
    fleet.wait(1, "stalled")
    until(lambda: len(fleet.seen()) == 1600, what="the other tasks")
    time.sleep(0.5)
    worker.signal_all(signal.SIGKILL)
    assert [b"stalled" in record for record in redis.client.hvals("unacked")] == [True]


@pytest.mark.chaos
def test_shutdown_waits_for_a_slow_call_rather_than_share_the_dispatcher(fleet, new_redis):
    trace = """
from governor.fleet.release import Release
run_round = Release._round
def record_round(self, **options):
    record(0)
    run_round(self, **options)
    record(0, "end")
Release._round = record_round
"""
    limiter, options = new_redis(), {"socket_timeout": 60}
    fleet.define(one_task('LeakyBucket("1/s")') + trace, governor_redis_url=limiter.url, governor_redis_options=options)
    [worker] = fleet.start(1)
    limiter.signal_all(signal.SIGSTOP)
    time.sleep(3)
    worker.popen.terminate()
    time.sleep(14)
    limiter.signal_all(signal.SIGCONT)
    assert worker.popen.wait(60) == 0
    assert overlap(fleet) == 1


@pytest.mark.chaos
@pytest.mark.parametrize(("pool", "option"), [("gevent", "time_limit"), ("prefork", "soft_time_limit")])
def test_a_time_limit_that_strikes_in_the_admission_check_fails_no_task(fleet, new_redis, pool, option):
    limiter = new_redis()
    settings = {"governor_redis_url": limiter.url, "governor_redis_options": {"socket_timeout": 5}}
    fleet.define(one_task('TokenBucket("100/s")', f"{option}=1"), **settings)
    fleet.start(1, "--pool", pool)
    limiter.signal_all(signal.SIGSTOP)
    fleet.send("call", range(2))
    time.sleep(3)
    limiter.signal_all(signal.SIGCONT)
    assert_ran_once(fleet, 2)
