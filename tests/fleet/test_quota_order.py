"""When a key's quota runs out on one worker, the tasks that got it are the key's earliest."""

import pytest

from tests.support import await_waiting, one_task, sample


@pytest.mark.parametrize("pool", sample("prefork", chaos=["threads", "gevent"]))
def test_the_quota_goes_to_the_earliest_tasks(fleet, pool):
    key_count, quota, task_count = 8, 30, 40
    fleet.define(one_task(f'FixedWindow("{quota}/7d", key="tenant")', body="record(f'{tenant} {n}')"))
    fleet.send("call", [(number, key) for key in range(key_count) for number in range(task_count)])
    fleet.start(1, "--pool", pool, "--concurrency", "4")
    fleet.wait(key_count * quota)
    await_waiting(fleet, key_count * (task_count - quota))
    assert set(fleet.seen()) == {f"{key} {number}" for key in range(key_count) for number in range(quota)}
