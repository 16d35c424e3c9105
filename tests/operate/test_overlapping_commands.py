"""One operator's command must not undo another's: pauses, purges with a duration, and overrides."""

import pytest

from governor import Concurrency, FixedWindow, Governor, LeakyBucket, Policy, SlidingWindowLog, TokenBucket, __version__
from tests.dashboard.visitor import Visitor, words
from tests.operate.test_answers import run
from tests.store.bench import Bench


def get_holds(governor, kind):
    holds = governor.status("api")["policies"][0]["holds"]
    return [(hold["key"], hold["seconds"] and round(hold["seconds"], -2)) for hold in holds if hold["kind"] == kind]


def get_rate_in_force(governor, key=None):
    return governor.status("api", key=key)["policies"][0]["limits"][0]["in_force"]


@pytest.mark.parametrize("key", [None, {"tenant": 7}, {"user": 1}])
@pytest.mark.parametrize(
    ("durations", "end_seconds"), [((None, 1), None), ((1, None), None), ((60, 1), 60), ((1, 60), 60), ((60, 0), 60)]
)
def test_the_longer_pause_holds(shared_redis, key, durations, end_seconds):
    bench = Bench(shared_redis, TokenBucket("10/s", key="tenant"), fair_by="user")
    for duration in durations:
        bench.overrides.pause(key, duration)
    assert bench.at(59).admitted(1, tenant=7, user=1) == 0
    assert bench.at(61).admitted(1, tenant=7, user=1) == (end_seconds is not None)
    bench.overrides.resume(key)
    assert bench.admitted(1, tenant=7, user=1) == 1


def test_pause_reports_the_longer_pause(app):
    governor = Governor(app, [Policy("api", LeakyBucket("1/s", key="tenant"))])
    governor.pause("api", key=7)
    assert (
        "A longer pause is in force for one key of 'api', until resumed"
        in run(app, "pause api --key 7 --for 5m").stdout
    )
    assert "A longer pause is in force" in words(Visitor(governor).ask("pause", key="7", duration="5m"))
    assert "Paused 'api' for 5m" in run(app, "pause api --for 5m").stdout
    assert get_holds(governor, "pause") == [("tenant=7", None), (None, 300)]


def test_only_stop_ends_a_purge(app):
    governor = Governor(app, [Policy("api", LeakyBucket("1/s", key="tenant")), Policy("other", LeakyBucket("1/s"))])
    governor.purge("other", duration=500)
    governor.purge("api", where={"campaign": 42}, duration=900)
    governor.purge("api", where={"campaign": 42}, duration=100)
    governor.purge("api", where={"campaign": 42})
    governor.purge("api", key=7, duration=300)
    governor.purge("api", key=8, where={"campaign": 43}, duration=400)
    expected = {("campaign=42", 900), ("campaign=42", 100), ("tenant=7", 300), ("tenant=8, campaign=43", 400)}
    assert not governor.resume("api") and not governor.resume("api", key=7)
    assert "until `purge --stop`" in run(app, "resume api").stdout
    assert set(get_holds(governor, "purge")) == expected

    assert governor.stop_purge("api", key=7, where={"campaign": 42}) == governor.stop_purge("api", key=9) == 0
    assert "No purge matched" in run(app, "purge api --stop --where campaign=44").stdout
    assert run(app, "purge api --stop --for 1m").exit_code == run(app, "purge api --stop --dry-run").exit_code == 2
    assert "Stopped 2 purges" in run(app, "purge api --stop --where campaign=42").stdout
    assert governor.stop_purge("api", key={"tenant": 7}) == 1
    assert get_holds(governor, "purge") == [("tenant=8, campaign=43", 400)]
    assert governor.stop_purge("api") == governor.stop_purge("other") == 1


def test_a_bare_number_keeps_the_period_in_force(app):
    governor = Governor(app, [Policy("api", TokenBucket("2/s", key="tenant"))])
    governor.set("api", "600/m")
    assert "to 300/m" in run(app, "set api 300").stdout
    assert "to 200/m for" in words(Visitor(governor).ask("set", limit="rate-per-tenant", rate="200", key="7"))
    governor.set("api", "9/h", key=7)
    for key in (7, 8, None):
        governor.set("api", 5, key=key)
    assert [get_rate_in_force(governor, key) for key in (7, 8, None)] == ["5/h", "5/m", "5/m"]
    governor.unset("api")
    governor.set("api", 5)
    assert get_rate_in_force(governor) == "5/s"


def test_a_bare_number_keeps_calendar_months(app):
    governor = Governor(app, [Policy("api", FixedWindow("10/d"), Concurrency(2))])
    governor.set("api", "100/month")
    governor.set("api", 70, limit="rate")
    assert get_rate_in_force(governor) == "70/month"
    assert "to 3 at once" in words(Visitor(governor).ask("set", limit="concurrency", rate="3"))


def test_a_bare_number_keeps_the_period_of_a_keys_own_rate(app):
    governor = Governor(app, [Policy("api", SlidingWindowLog(lambda arguments: arguments["plan"], key="tenant"))])
    assert governor.try_acquire("api", {"tenant": 7, "plan": "5/h"})
    assert "to 9/h" in run(app, "set api 9 --key 7").stdout
    assert "give the period" in run(app, "set api 9 --key 8").output


def test_version_needs_no_app():
    assert run(None, "--version").stdout == f"celery-governor {__version__}\n"
