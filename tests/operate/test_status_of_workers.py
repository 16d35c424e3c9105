"""What `status`, the metrics and the documented alert say of real workers."""

import re
from contextlib import suppress

import yaml

from governor import Governor, LeakyBucket, Policy, RetryAfter
from governor.operate.metrics import FleetCollector
from lab.process import until
from tests.support import await_waiting, one_task
from tests.test_docs import blocks


def get_status(governor):
    return governor.status("api")["policies"][0]


def get_stuck_gauge(governor):
    """The gauge that must be above 0 for the documented `LineStuck` alert to fire."""
    [group] = yaml.safe_load(*blocks("docs/operating.md", "yaml"))["groups"]
    [expression] = (rule["expr"] for rule in group["rules"] if rule["alert"] == "LineStuck")
    [name] = re.fullmatch(r"(\w+) > 0 and rate\(governor_admitted_total\[10m\]\) == 0", expression).groups()
    samples = (sample for family in FleetCollector(governor).collect() for sample in family.samples)
    [value] = (sample.value for sample in samples if (sample.name, sample.labels) == (name, {"policy": "api"}))
    return value


def test_revoked_tasks_stop_waiting_and_a_spent_quota_raises_no_alert(either_fleet):
    fleet, governor = either_fleet, Governor(either_fleet.app)
    fleet.define(one_task('SlidingWindowLog("2/d")'))
    fleet.start(1)
    results = fleet.send("call", range(12))
    fleet.wait(2)
    await_waiting(fleet, 10)
    assert get_stuck_gauge(governor) == 0
    fleet.app.control.revoke([result.id for result in results[6:]])
    until(lambda: get_status(governor)["waiting"] == 4)
    governor.reset("api")
    fleet.wait(4)
    assert sorted(map(int, fleet.seen())) == [0, 1, 2, 3]


def test_tasks_that_could_start_raise_the_alert(fleet):
    fleet.define(one_task('SlidingWindowLog("2/d")'))
    [worker], governor = fleet.start(1), Governor(fleet.app)
    fleet.send("call", range(5))
    await_waiting(fleet, 3)
    worker.stop()
    governor.reset("api")
    assert get_stuck_gauge(governor) == 3


def test_a_task_that_raises_retry_after_names_its_key(either_fleet):
    fleet = either_fleet
    fleet.define(one_task('LeakyBucket("10/s", key="tenant")', body="raise RetryAfter(600)"))
    fleet.start(1)
    fleet.send("call", [(1, "acme")])
    await_waiting(fleet, 1)
    until(lambda: [hold["key"] for hold in get_status(Governor(fleet.app))["holds"]] == ["tenant=acme"])


def test_a_caller_that_raises_retry_after_names_its_keys(app):
    governor = Governor(app, [Policy("api", LeakyBucket("10/s", key="tenant"), LeakyBucket("10/s", key="user"))])
    with suppress(RetryAfter), governor.acquire("api", {"tenant": "acme", "user": 7}):
        raise RetryAfter(600)
    assert sorted(hold["key"] for hold in get_status(governor)["holds"]) == ["tenant=acme", "user=7"]


def test_the_documented_keda_fallback_never_scales_down():
    *_, scaler = yaml.safe_load_all(*blocks("docs/kubernetes.md", "yaml"))
    assert scaler["spec"]["fallback"]["behavior"] == "currentReplicasIfHigher"
