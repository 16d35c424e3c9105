"""The commands that need no worker, in this process."""

import json
import socket
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from governor import (
    Concurrency,
    ConfigurationError,
    FixedWindow,
    GovernedTask,
    Governor,
    LeakyBucket,
    Policy,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from governor.operate import cli
from governor.operate.metrics import FleetCollector
from governor.operate.results import LimitStatus, PolicyStatus
from lab.deployment import ROOT


def run(app, command, **options):
    return CliRunner().invoke(
        cli.governor, command.split(), obj=SimpleNamespace(app=app), catch_exceptions=False, **options
    )


def figures(governor, policy="api", **which):
    limits = governor.status(policy, **which)["policies"][0]["limits"]
    return [(limit["used"], limit["remaining"]) for limit in limits]


@pytest.mark.parametrize("kind", [FixedWindow, SlidingWindowLog, SlidingWindowCounter, TokenBucket])
def test_used_remaining_and_reset(app, kind):
    governor = Governor(app, [Policy("api", kind("10/year"), kind("900/year", key="tenant", cost="n", name="a b"))])
    assert figures(governor) == [(0, 10), (None, None)]
    for tenant in (7, 7, 8):
        assert governor.try_acquire("api", {"tenant": tenant, "n": 100})
    assert figures(governor, key={"tenant": 7}) == [(3, 7), (200, 700)]
    assert figures(governor, key="never") == [(3, 7), (0, 900)]
    assert 0 < governor.status("api")["policies"][0]["limits"][0]["resets_in"] <= 2 * 366 * 86_400
    assert "a b: 200 used, 700 remaining, resets in" in run(app, "status --key tenant=7").stdout


def test_a_leaky_bucket_slots_and_plans(app):
    plan = SlidingWindowLog(lambda a: a["plan"], key="tenant")
    governor = Governor(app, [Policy("api", LeakyBucket("100/d"), Concurrency(3), plan)])
    assert figures(governor, key=7) == [(0, 100), (0, 3), (0, None)]
    with governor.acquire("api", {"tenant": 7, "plan": "5/h"}):
        assert figures(governor, key=7) == [(1, 99), (1, 2), (1, 4)]
    limit = governor.status("api", key=7)["policies"][0]["limits"][2]
    assert (limit["rate"], limit["in_force"]) == ("by plan", "5/h")
    assert "to 9/h" in run(app, "set api 9/h --key 7").stdout


def test_the_learned_rate_stands_beside_the_configured_one(app):
    governor = Governor(app, [Policy("api", TokenBucket("1000/m", name="requests"), adaptive=True)])
    headers = {"limit": "60", "remaining": "0", "reset": "60s"}
    governor.try_acquire("api").observe({f"x-ratelimit-{name}-requests": text for name, text in headers.items()})
    learned = governor.status("api")["policies"][0]["limits"][0]["learned"]
    assert f"learned {learned}, configured as 1000/m" in run(app, "status").stdout
    gauges = {sample.name: sample.value for metric in FleetCollector(governor).collect() for sample in metric.samples}
    assert gauges["governor_limit_learned_per_second"] == pytest.approx(1, rel=0.2)
    assert gauges["governor_limit_per_second"] == pytest.approx(1000 / 60)
    governor.reset("api")
    assert governor.status("api")["policies"][0]["limits"][0]["learned"] is None and governor.try_acquire("api")


def test_reset_frees_every_key_of_that_policy_alone(app):
    limits = LeakyBucket("1/h", key="tenant"), FixedWindow("2/year")
    governor = Governor(app, [Policy(name, *limits) for name in ("a*", "a*:b", "ab")])

    def admitted():
        return [bool(governor.try_acquire(name, {"tenant": key})) for name in ("a*", "a*:b", "ab") for key in (1, 2)]

    assert all(admitted()) and not any(admitted())
    governor.set("a*", "1/d", key=1)
    assert run(app, "reset a*").exit_code == 0
    assert admitted() == [True, True, False, False, False, False]
    assert governor.status("a*")["policies"][0]["overrides"]


def test_a_command_that_matched_nothing_says_so(app):
    governor = Governor(app, [Policy("api", LeakyBucket("1/h", key="tenant"))])
    governor.try_acquire("api", {"tenant": "acme"})
    for command, words in [
        ("pause api --key acne", "matched nothing"),
        ("resume api", "nothing changed.\nStill in force: 1 hold, for tenant=acne"),
        ("resume api --key acme", "nothing changed"),
        ("resume api --key acne", "Resumed"),
        ("status --key acne", "matched nothing"),
        ("set api 5 --key acne", "matched nothing"),
        ("unset api --key acne", "Removed"),
        ("set api 5 --key acme", "5/h"),
        ("unset api", "nothing changed.\nStill in force: 1 override, for tenant=acme"),
        ("unset api --key acme", "Removed 1 override"),
        ("purge api --where campaign=1", "No waiting task matched"),
        ("list api", "No tasks are waiting"),
        ("find 123", "no such task is waiting"),
        ("list api --cursor nonsense", "the cursor is not one"),
        ("list api --limit 0", "from 1 to 10,000"),
        ("purge api --where campaign", "campaign=42"),
        ("purge api --for 0", "above 0"),
        ("status --key user=1", "unknown key name 'user'"),
    ]:
        assert words in run(app, command).output, command
    assert "nothing" not in run(app, "pause api --key acme").output
    with pytest.raises(ConfigurationError, match="where must give"):
        governor.purge("api", where={})


def test_in_broker_counts_the_queues_of_its_tasks(app):
    queue = app.conf.governor_namespace
    policy, app.conf.task_routes = Policy("api", LeakyBucket(1)), {"*": {"queue": queue}}

    @app.task(base=GovernedTask, policy=policy, shared=False)
    def call():
        pass

    governor = Governor(app, [Policy("idle", LeakyBucket(1), queues=[queue + "-unused"])])
    for _ in range(3):
        call.delay()
    assert {one["name"]: one["in_broker"] for one in governor.status()["policies"]} == {"api": 3, "idle": 0}


def test_a_broker_that_hangs_is_waited_for_only_once(app, shared_redis):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        app.conf.update(broker_url=f"amqp://127.0.0.1:{mute.getsockname()[1]}", governor_redis_url=shared_redis.url)
        governor = Governor(app, [Policy(f"p{n}", LeakyBucket(1), queues=[f"q{n}"]) for n in range(30)])
        for _ in range(2):
            assert [one["in_broker"] for one in governor.status()["policies"]] == [None] * 30
        mute.settimeout(0.1)
        with mute.accept()[0], pytest.raises(TimeoutError):
            mute.accept()


def test_the_json_is_as_typed_and_documented(app):
    Governor(app, [Policy("api", LeakyBucket(1))])
    [policy] = json.loads(run(app, "status --json").stdout)["policies"]
    assert policy.keys() == PolicyStatus.__annotations__.keys()
    assert policy["limits"][0].keys() == LimitStatus.__annotations__.keys()
    page = (ROOT / "docs/operating.md").read_text()
    assert [field for field in (*policy, *policy["limits"][0]) if f"`{field}`" not in page] == []


def test_the_dashboard_names_its_extra(app, monkeypatch):
    assert callable(Governor(app).dashboard())
    for name in [name for name in sys.modules if name.startswith("governor.operate.dashboard")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "flask", None)
    assert "celery-governor[dashboard]" in run(app, "dashboard").output


def test_set_takes_a_bare_key_where_its_limit_settles_the_name(app):
    Governor(app, [Policy("api", LeakyBucket("1/h", key="tenant"), fair_by="user")])
    assert "to 5/h" in run(app, "set api 5 --key 7").stdout
    assert "matched nothing" not in run(app, "set api 6 --key tenant=7").stdout
