"""The comparison reports every kind of difference, and allows no more than the intended ones and the prefetch."""

from collections import Counter
from dataclasses import replace

import pytest

from tests.parity.comparison import Outcome, find_differences
from tests.parity.dimensions import DIMENSIONS, Scenario

RUN = {"deployment": "production", "redelivered": False, "retries": 0}
HOOKS = Counter(["task_received", "task_prerun", "before_start", "task_success", "task_postrun"])
SUCCESS = Outcome((RUN,), "SUCCESS", "value", HOOKS)
REDELIVERED = replace(SUCCESS, runs=(RUN | {"redelivered": True},))
DEAD_LETTERED = Outcome(dead_letter_count=1)
OVERFLOW = Outcome((), "FAILURE", "Overflow", Counter(["task_received", "task_failure"]))
REVOKED = Outcome((), "REVOKED", "TaskRevokedError", Counter(["task_received", "task_revoked"]))


def create_scenario(**values):
    return Scenario({dimension: next(iter(names)) for dimension, names in DIMENSIONS.items()} | values)


def compare_tasks(plain, governed, task_count=1, name="task", **values):
    names = [name] if task_count == 1 else [f"{name}{index}" for index in range(task_count)]
    return find_differences(create_scenario(**values), dict.fromkeys(names, plain), dict.fromkeys(names, governed))


def test_equal_outcomes_have_no_difference():
    assert compare_tasks(SUCCESS, SUCCESS) == []


@pytest.mark.parametrize("event", DIMENSIONS["event"])
@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"runs": ()}, "0 runs, plain 1 runs"),
        ({"runs": (RUN, RUN | {"redelivered": True})}, "2 runs, plain 1 runs"),
        ({"runs": (RUN | {"deployment": "staging"},)}, "staging"),
        ({"runs": (RUN | {"retries": 1, "redelivered": True},)}, "retries"),
        ({"state": "FAILURE"}, "state is FAILURE, plain SUCCESS"),
        ({"result": None}, "result is None, plain value"),
        ({"hooks": HOOKS + Counter(["task_success"])}, "task_success"),
        ({"hooks": HOOKS + Counter(["task_prerun"])}, "task_prerun"),
        ({"hooks": HOOKS - Counter(["task_postrun"])}, "task_postrun"),
        ({"hooks": HOOKS - Counter(["task_received"])}, "task_received"),
        ({"dead_letter_count": 1}, "dead_letter_count is 1, plain 0"),
        ({"remaining_count": 1}, "remaining_count is 1, plain 0"),
    ],
)
def test_one_changed_field_of_one_task_is_reported(changes, expected_text, event):
    [difference] = compare_tasks(SUCCESS, replace(SUCCESS, **changes), event=event, queue="delivery_limit")
    assert expected_text in difference


def test_a_task_on_one_side_only_is_reported():
    assert find_differences(create_scenario(), {"task": SUCCESS}, {})
    assert find_differences(create_scenario(), {}, {"task": DEAD_LETTERED})


def test_a_missing_redelivered_flag_is_reported():
    assert compare_tasks(REDELIVERED, SUCCESS, event="kill")


@pytest.mark.parametrize(
    ("values", "allowed_count"),
    [
        ({"event": "freeze"}, 0),
        ({"event": "kill"}, 8),
        ({"event": "crash_loop"}, 8),
        ({"event": "kill", "worker": "prefetch_one"}, 2),
    ],
)
def test_the_redelivered_flag_is_allowed_on_as_many_tasks_as_the_prefetch(values, allowed_count):
    assert compare_tasks(SUCCESS, REDELIVERED, allowed_count, **values) == []
    assert compare_tasks(SUCCESS, REDELIVERED, allowed_count + 1, **values)


@pytest.mark.parametrize(
    ("values", "allowed_count"),
    [
        ({"event": "crash_loop", "queue": "dead_letter"}, 0),
        ({"event": "kill", "queue": "delivery_limit"}, 0),
        ({"event": "crash_loop", "queue": "delivery_limit"}, 8),
        ({"event": "kill", "queue": "one_delivery"}, 8),
    ],
)
def test_dead_lettering_without_a_run_is_allowed_only_where_prefetch_causes_it(values, allowed_count):
    assert compare_tasks(SUCCESS, DEAD_LETTERED, allowed_count, **values) == []
    assert compare_tasks(SUCCESS, DEAD_LETTERED, allowed_count + 1, **values)


def test_a_poison_message_may_not_run_more_often_than_its_delivery_limit():
    def create_poison(run_count):
        return Outcome((RUN,) * run_count, dead_letter_count=1)

    assert compare_tasks(create_poison(3), create_poison(2), event="kill", queue="delivery_limit") == []
    assert compare_tasks(create_poison(3), create_poison(1), event="kill", queue="delivery_limit")
    assert compare_tasks(create_poison(3), create_poison(4), event="kill", queue="delivery_limit")


def test_repeated_hooks_are_intended():
    repeated = Counter(["task_received", "task_received", "task_prerun", "before_start", "task_postrun"])
    assert compare_tasks(SUCCESS, replace(SUCCESS, hooks=HOOKS + repeated)) == []


def test_overflow_is_intended_only_for_the_task_that_expires_while_it_waits():
    assert compare_tasks(REVOKED, OVERFLOW, name="expires_waiting") == []
    assert compare_tasks(REVOKED, SUCCESS, name="expires_waiting")
    assert compare_tasks(REVOKED, OVERFLOW, name="expired")


def test_a_bounded_queue_must_drop_as_many_tasks_and_lose_none():
    assert compare_tasks(DEAD_LETTERED, SUCCESS, 8, "overflow") == []
    assert compare_tasks(DEAD_LETTERED, SUCCESS, 9, "overflow") == ["overflow: 9 tasks ran, plain 0"]
    assert compare_tasks(DEAD_LETTERED, Outcome(), name="overflow")
    assert compare_tasks(SUCCESS, replace(SUCCESS, dead_letter_count=1), name="overflow")


def test_a_single_run_is_intended_only_after_a_reconnect():
    repeated, values = replace(SUCCESS, runs=SUCCESS.runs * 2), {"name": "running", "broker": "redis", "acks": "late"}
    assert compare_tasks(repeated, SUCCESS, event="reconnect", **values) == []
    assert compare_tasks(repeated, SUCCESS, event="kill", **values)
    assert compare_tasks(SUCCESS, repeated, event="reconnect", **values)
