"""One key's order while workers with two definitions of its policy run side by side."""

import pytest

from governor import Governor
from tests.fleet.test_key_order import BODY, PER_KEY, get_start_order
from tests.support import await_waiting, one_task


@pytest.mark.chaos
@pytest.mark.parametrize("is_parked", [True, False])
def test_new_tasks_wait_for_those_that_an_old_worker_received(fleet, is_parked):
    governor, keys, old_policy = Governor(fleet.app), "ab", PER_KEY.replace("10/s", "2/s")
    fleet.define(one_task(old_policy, body=BODY), governor_park=is_parked)
    fleet.start(1)
    governor.pause("api")
    fleet.send("call", [(number, key) for number in range(5) for key in keys])
    await_waiting(fleet, 10)
    fleet.define(one_task(old_policy.replace("per-key", "renamed"), body=BODY))
    fleet.start(1, "-Q", "celery,new")
    fleet.send("call", [(5, key) for key in keys], queue="new")
    await_waiting(fleet, 12)
    governor.resume("api")
    fleet.wait(12)
    assert get_start_order(fleet) == {key: list(range(6)) for key in keys}
