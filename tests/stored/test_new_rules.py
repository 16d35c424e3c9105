"""A deploy that upgrades the package and brings in a calendar and plans at once."""

import pytest

from governor import Governor
from tests.stored.test_upgrade import AGE, first_release_only, old  # noqa: F401 - a fixture
from tests.support import assert_held, await_waiting, one_task

pytestmark = [pytest.mark.chaos, pytest.mark.xdist_group("upgrade")]
BEFORE = 'LeakyBucket("10/s", key="tenant"), FixedWindow("900/d")'
AFTER = """LeakyBucket(lambda a: "30/s", key="tenant"), FixedWindow("900/d", "Asia/Tokyo"),
    FixedWindow(lambda a: "9000/month", key="tenant", name="monthly")"""


@pytest.mark.parametrize("first", ["old", "new"])
@first_release_only
def test_old_workers_run_beside_rules_that_they_do_not_know(either_fleet, old, first):  # noqa: F811
    fleet = either_fleet
    for age in sorted(["old", "new"], key=lambda age: age != first):
        fleet.define(AGE + one_task(BEFORE if age == "old" else AFTER, body="note(n)"))
        fleet.start(1, env=old if age == "old" else None)
    Governor(fleet.app).pause("api")
    fleet.send("call", [(n, "a") for n in range(60)])
    await_waiting(fleet, 60)
    Governor(fleet.app).resume("api")
    assert_held(fleet, 60, 10)
    assert "Traceback" not in fleet.log()
