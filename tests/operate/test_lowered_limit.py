"""An override that is below the cost of tasks, items of a `map` and callers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import xstarmap

from governor import AcquireTimeout, DemandError, Governor, Policy, TokenBucket
from tests.support import await_waiting, failure, one_task, quickly_only


@quickly_only("parked")
def test_work_waits_until_the_limit_is_raised(either_fleet):
    fleet = either_fleet
    fleet.define(one_task('TokenBucket("1000/s", cost="cost"), fair_by="tenant"'))
    governor = Governor(fleet.app, [Policy("api", TokenBucket("1000/s", cost="cost"), fair_by="tenant")])
    fleet.start(1)
    governor.set("api", "300/s")

    def acquire(tenant, cost, timeout):
        with governor.acquire("api", {"tenant": tenant, "cost": cost}, timeout=timeout):
            return True

    fleet.send("call", [("task", "a", 400)])
    xstarmap(fleet.task("call"), [("item", "b", 400)], app=fleet.app).apply_async()
    with ThreadPoolExecutor() as executor:
        caller = executor.submit(acquire, "c", 400, 60)
        await_waiting(fleet, 3)
        [too_large] = fleet.send("call", [("too-large", "d", 1001)], ignore_result=False)
        assert isinstance(failure(too_large), DemandError)
        with pytest.raises(AcquireTimeout):
            acquire("e", 400, 0.2)
        assert acquire("f", 100, 30)
        fleet.send("call", [("small", "g", 100)])
        fleet.wait(1)
        assert (fleet.seen(), caller.done()) == (["small"], False)
        governor.unset("api")
        assert caller.result()
    fleet.wait(3)
    assert sorted(fleet.seen()) == ["item", "small", "task"]
