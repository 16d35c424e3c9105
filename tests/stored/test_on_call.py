"""`find`, `list` and `purge` on what 0.1.0 left in line, and beside its workers."""

import pytest

from governor import ConfigurationError, Governor
from tests.stored.sample import APP, HERE, SETTINGS, load
from tests.stored.test_upgrade import first_release_only, old  # noqa: F401 - a fixture
from tests.support import await_waiting, one_task


def test_tasks_that_it_parked_are_listed_and_found(fleet, redis):
    load(HERE / "format-1.json", redis.client)
    fleet.define(APP, **SETTINGS)
    governor = Governor(fleet.app)
    tasks = governor.waiting("api")
    assert len(tasks) == governor.status("api")["policies"][0]["waiting"] > 0
    for task in tasks:
        found = governor.find(task.id)
        assert (found.task, found.key, found.blocked_by) == (task.task, task.key, "pause")


@pytest.mark.chaos
@first_release_only
def test_beside_its_workers(either_fleet, old):  # noqa: F811
    fleet, governor = either_fleet, Governor(either_fleet.app)
    fleet.define(one_task('LeakyBucket("1/h")'))
    fleet.start(1, env=old)
    governor.pause("api")
    results = fleet.send("call", range(3))
    await_waiting(fleet, 3)
    assert (governor.find(results[2].id).ahead, len(governor.waiting("api"))) == (2, 3)
    assert governor.select("api", where={"campaign": 1}).unreadable == 3
    with pytest.raises(ConfigurationError, match="upgrade it first"):
        governor.purge("api", duration="1m")
