"""The line, on real workers."""

import time

import pytest
from celery import chain, chord

from governor import Governor
from lab.fleet import Fleet, peak
from lab.process import until
from tests.contract.judge import assert_used
from tests.support import (
    IMPORTS,
    SLACK,
    assert_held,
    assert_ran_once,
    assert_within,
    await_waiting,
    failure,
    one_task,
    quickly_only,
    sample,
    status,
)


def paused(fleet, policy, *options, workers=1, **task):
    fleet.define(one_task(policy, **task))
    fleet.start(workers, *options)
    governor = Governor(fleet.app)
    governor.pause("api")
    return governor


def test_parked_tasks_cost_the_broker_and_workers_nothing_and_outlive_the_fleet(fleet, redis):
    governor = paused(fleet, 'LeakyBucket("100/s")', workers=2)
    fleet.send("call", range(200))
    await_waiting(fleet, 200)
    until(lambda: not redis.client.hlen("unacked"))
    for worker in fleet.workers:
        worker.kill()
    governor.resume("api")
    fleet.start(1)
    assert_held(fleet, 200, 100)


def test_order_and_priorities(either_fleet):
    fleet = either_fleet
    governor = paused(fleet, 'TokenBucket("100/s")', "-c", "1")
    fleet.send("call", range(10), priority=6)
    await_waiting(fleet, 10)
    fleet.send("call", range(10, 13), priority=0)
    await_waiting(fleet, 13)
    time.sleep(1)
    governor.resume("api")
    fleet.wait(13)
    assert fleet.seen() == [str(n) for n in [10, 11, 12, *range(10)]]


@quickly_only("held")
def test_a_late_tenant_takes_turns_with_a_backlog(either_fleet):
    fleet = either_fleet
    governor = paused(fleet, 'LeakyBucket("40/s"), fair_by="tenant"', workers=2)
    fleet.send("call", [(f"a{n}", "a") for n in range(400)])
    await_waiting(fleet, 400)
    governor.resume("api")
    fleet.wait(10)
    fleet.send("call", [(f"b{n}", "b") for n in range(30)])
    until(lambda: sum(n.startswith("b") for n in fleet.seen()) == 30)
    places = [place for place, n in enumerate(fleet.seen()) if n.startswith("b")]
    assert places[-1] - places[0] < 90


def test_a_busy_pool_does_not_drain_the_line_or_burst(fleet):
    fleet.define(one_task('LeakyBucket("20/s")'))
    fleet.start(1)
    fleet.send("call", range(80))
    fleet.wait(5)
    fleet.send("plain", [(0, 2.5), (1, 2.5)])
    fleet.wait(2, "plain")
    time.sleep(1.5)
    assert status(fleet)["waiting"] == 80 - len(fleet.seen())
    assert_held(fleet, 80, 20)


@pytest.mark.parametrize("how", sample("id", chaos=["stamp"]))
def test_a_revoked_task_does_not_run_even_after_a_restart(fleet, redis, how):
    governor = paused(fleet, 'LeakyBucket("50/s")')
    doomed = fleet.task("call", "doomed")
    doomed.stamp(batch="b1")
    result = doomed.delay()
    fleet.send("call", range(3))
    await_waiting(fleet, 4)
    if how == "id":
        fleet.app.control.revoke(result.id)
    else:
        fleet.app.control.revoke_by_stamped_headers({"batch": "b1"})
    until(lambda: redis.client.keys("{governor}:1:revoked") or redis.client.keys("{governor}:1:stamps:*"))
    fleet.workers[0].kill()
    fleet.start(1)
    governor.resume("api")
    await_waiting(fleet, 0)
    until(lambda: result.state == "REVOKED")  # up to a lease later, if the killed worker was just ending it
    assert_ran_once(fleet, 3)


def test_a_task_that_expires_in_line_fails_its_chain(either_fleet):
    fleet = either_fleet
    paused(fleet, 'LeakyBucket("50/s")')
    tail = chain(fleet.task("call", 1).set(expires=3), fleet.task("plain")).delay()
    assert "`expires`" in str(failure(tail))
    await_waiting(fleet, 0)


def test_a_chord_outlives_result_expires(fleet):
    fleet.settings["result_expires"] = 2
    governor = paused(fleet, 'LeakyBucket("50/s")')
    members = [fleet.task("plain", 1), fleet.task("call", 2), chain(fleet.task("call", 3), fleet.task("plain"))]
    chord(members, fleet.task("plain")).delay()
    await_waiting(fleet, 2)
    time.sleep(4)
    governor.resume("api")
    until(lambda: "[1, 2, 3]" in fleet.seen("plain"), 20)


def test_on_other_backends_a_chord_fails_before_its_results_expire(fleet):
    (fleet.folder / "results").mkdir()
    fleet.settings |= {"result_expires": 3, "result_backend": f"file://{fleet.folder}/results"}
    paused(fleet, 'LeakyBucket("50/s")')
    body = chord([fleet.task("plain", 1), fleet.task("call", 2)], fleet.task("plain")).delay()
    assert "result_expires" in repr(failure(body))


@pytest.mark.parametrize(
    "new", sample('Policy("renamed", LeakyBucket("10/s"))', chaos=["None"]), ids=["renamed", "removed"]
)
def test_tasks_parked_under_a_policy_that_is_gone_still_run(fleet, new):
    paused(fleet, 'LeakyBucket("1/h")')
    fleet.send("call", range(15))
    await_waiting(fleet, 15)
    fleet.workers[0].stop()
    fleet.define(IMPORTS + f"@app.task(base=GovernedTask, policy={new})\ndef call(n): record(n)")
    fleet.start(1)
    assert_ran_once(fleet, 15)
    if new != "None":
        assert_within(fleet.times(), 10)


def test_a_worker_that_lacks_the_policy_keeps_to_it_for_parked_tasks(fleet):
    governor = paused(fleet, 'LeakyBucket("20/s")')
    fleet.send("call", range(40))
    await_waiting(fleet, 40)
    fleet.app.control.cancel_consumer("celery", reply=True, limit=1, timeout=10)
    fleet.define(IMPORTS + "@app.task(base=GovernedTask)\ndef call(n): record(n)")
    fleet.start(1)
    governor.resume("api")
    assert_held(fleet, 40, 20)


def test_a_rolling_deploy_changes_the_algorithm(fleet):
    fleet.define(one_task('LeakyBucket("20/s")'))
    [old] = fleet.start(1)
    fleet.send("call", range(120))
    fleet.wait(10)
    fleet.define(one_task('SlidingWindowLog("30/s")'))
    fleet.start(1)
    time.sleep(1.5)
    old.stop()
    assert_held(fleet, 120, 30)
    assert "ERROR" not in fleet.log()


@quickly_only("held")
def test_live_changes_reach_waiting_tasks(either_fleet):
    fleet = either_fleet
    fleet.define(IMPORTS + '@app.task(base=GovernedTask, rate_limit="1/h")\ndef call(n): record(n)')
    fleet.start()
    fleet.send("call", range(41))
    await_waiting(fleet, 40, "tasks.call")
    fleet.app.control.rate_limit("tasks.call", "20/s")
    assert_held(fleet, 41, 21)
    assert status(fleet, "tasks.call")["overrides"] == [{"limit": "rate", "key": None, "rate": "20/s"}]


def test_remote_control_gives_a_fleet_wide_rate_to_a_task_that_had_none(fleet):
    fleet.define(IMPORTS + "@app.task(base=GovernedTask)\ndef call(n, kind): record(n, kind)")
    [first] = fleet.start(1)
    fleet.send("call", [(n, "before") for n in range(20)])
    fleet.wait(20, "before")
    [[refused]] = map(dict.values, fleet.app.control.rate_limit("tasks.call", "fast", reply=True, limit=1, timeout=20))
    assert "'fast' is not a rate" in refused["error"]
    fleet.app.control.rate_limit("tasks.call", "15/s")
    until(lambda: any(policy["overrides"] for policy in Governor(fleet.app).status()["policies"]))
    fleet.start(1)  # one that never heard the command
    fleet.send("call", [(n, "start") for n in range(40)])
    fleet.wait(10)
    first.stop()
    assert_held(fleet, 40, 15)


def test_unused_turns_of_a_dead_worker_hold_nothing_back(fleet):
    fleet.define(one_task('LeakyBucket("5/s")'), governor_park=False)
    [worker] = fleet.start(1)
    fleet.send("call", range(500))
    until(lambda: status(fleet)["waiting"] > 400)
    worker.kill()
    fleet.app.control.purge()
    fleet.start(1)
    fleet.send("call", ["new"])
    until(lambda: "new" in fleet.seen(), 15)
    await_waiting(fleet, 0)


def test_the_same_message_sent_twice_runs_twice(either_fleet):
    fleet = either_fleet
    governor = paused(fleet, 'LeakyBucket("50/s")')
    fleet.send("call", [1, 1, 1], task_id="same")
    await_waiting(fleet, 3)
    governor.resume("api")
    until(lambda: fleet.seen() == ["1"] * 3)


def test_a_message_too_large_to_park_stays_with_the_broker(fleet, redis):
    governor = paused(fleet, 'LeakyBucket("50/s")')
    fleet.send("call", [(1, "x" * 5_000_000)])
    await_waiting(fleet, 1)
    assert not redis.client.exists("{governor}:1:messages")
    governor.resume("api")
    assert_ran_once(fleet, 1)


def test_a_forged_count_of_refusals_gains_no_more_tries(fleet):
    fleet.define(one_task('TokenBucket("999/s")', body="record(n); raise RetryAfter(0.01)"))
    fleet.start(1)
    [result] = fleet.send("call", [0], headers={"governor_refusals": [0, -99]}, ignore_result=False)
    assert type(failure(result)).__name__ == "TooManyRefusals"
    assert len(fleet.seen()) == 21


def test_a_forged_copy_cannot_take_the_place_of_another_task(fleet, redis):
    fleet.settings["governor_park"] = False
    governor = paused(fleet, 'LeakyBucket("50/s")', body="record(f'{n} {self.request.headers}')")
    fleet.send("call", ["first", "second"])
    await_waiting(fleet, 2)
    for n, ticket in enumerate(redis.client.hkeys("{governor}:1:tickets")):
        fleet.send("call", [f"forged{n}"], headers={"governor_copy": [0, ticket.decode(), "9" * 16, False, "", {}]})
    await_waiting(fleet, 4)
    governor.resume("api")
    assert_ran_once(fleet, 4)
    assert set(fleet.seen()) == {f"{name} None" for name in ("first", "second", "forged0", "forged1")}


def test_apps_that_share_budgets_keep_their_own_tasks(fleet, redis, stack, tmp_path):
    (tmp_path / "other").mkdir()
    other = stack.enter_context(
        Fleet(tmp_path / "other", broker_url=redis.url[:-1] + "1", governor_redis_url=redis.url)
    )
    for one in (fleet, other):
        one.define(one_task('LeakyBucket("20/s")'))
        one.start(1)
    for one, name in ((fleet, "a"), (other, "b")):
        one.send("call", [f"{name}{n}" for n in range(20)])
    for one, name in ((fleet, "a"), (other, "b")):
        one.wait(20)
        assert {n[0] for n in one.seen()} == {name}
    assert peak(fleet.times() + other.times(), 1 - SLACK) <= 20


@pytest.mark.chaos
@pytest.mark.alone
def test_a_large_purge_leaves_other_keys_their_rate(fleet):
    fleet.define(one_task('LeakyBucket("10/s"), fair_by="tenant"'))
    fleet.start(1)
    governor = Governor(fleet.app)
    governor.pause("api", key="cancelled")
    fleet.send("call", [(n, "cancelled") for n in range(1500)])
    await_waiting(fleet, 1500)
    fleet.send("call", [(n, "other") for n in range(300)])
    fleet.wait(10)
    assert governor.purge("api", key="cancelled") == 1500
    fleet.wait(70)
    assert_used(fleet.times(), 10)


@pytest.mark.chaos
def test_no_task_goes_to_a_process_that_has_run_its_last(fleet):
    """Celery would write it to that process's pipe, and to another's when the first has gone."""
    spy = """
from celery.concurrency.asynpool import AsynPool
put_back = AsynPool.on_partial_read
AsynPool.on_partial_read = lambda *args: (record(0, "stranded"), put_back(*args))
"""
    fleet.define(one_task('LeakyBucket("10/s")') + spy)
    [worker] = fleet.start(1, "--max-tasks-per-child", "2")
    fleet.send("call", range(30))
    fleet.send("plain", range(10))
    fleet.wait(15)
    assert fleet.seen("stranded") == []
    worker.stop()
    fleet.start(1)
    assert_held(fleet, 30, 10)
    fleet.wait(10, "plain")
