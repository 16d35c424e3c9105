"""Compares each task's governed outcome with its plain one."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from math import ceil, floor


@dataclass(frozen=True)
class Outcome:
    runs: tuple[dict[str, object], ...] = ()
    """For each run of the body: its deployment, `redelivered` flag, retries, and other fields of its request."""
    state: str = "PENDING"
    result: object = None
    """The return value, or the name of the exception."""
    hooks: Counter[str] = field(default_factory=Counter)
    dead_letter_count: int = 0
    remaining_count: int = 0
    """Its messages that are still in the queue, or were never acknowledged."""


@dataclass(frozen=True)
class IntendedDifference:
    description: str
    reason: str
    normalize: Callable[..., Outcome]
    """Takes the scenario, the task's name and both outcomes. Returns the governed outcome without this difference."""


def ignore_received_count(scenario, name, plain, governed):
    if plain.hooks["task_received"] and not governed.hooks["task_received"]:
        return governed
    return replace(governed, hooks=+Counter({**governed.hooks, "task_received": plain.hooks["task_received"]}))


def remove_repeated_prerun(scenario, name, plain, governed):
    repeated = ("task_prerun", "before_start", "task_postrun")
    extra_count = max(0, min(governed.hooks[hook] - plain.hooks[hook] for hook in repeated))
    return replace(governed, hooks=governed.hooks - Counter(dict.fromkeys(repeated, extra_count)))


def accept_overflow(scenario, name, plain, governed):
    has_overflowed = (governed.runs, governed.state, governed.result) == ((), "FAILURE", "Overflow")
    if name == "expires_waiting" and has_overflowed:
        return replace(governed, state=plain.state, result=plain.result, hooks=plain.hooks)
    return governed


def accept_single_run_after_reconnect(scenario, name, plain, governed):
    is_applicable = name == "running" and scenario.event == "reconnect" and scenario.acks != "early"
    outlives_connection = scenario.broker == "redis" or scenario.location == "parked"
    has_ended_alike = (governed.runs, governed.state, governed.result) == (plain.runs[:1], plain.state, plain.result)
    if is_applicable and outlives_connection and has_ended_alike and len(plain.runs) == 2:
        return replace(governed, runs=plain.runs, hooks=plain.hooks)
    return governed


INTENDED_DIFFERENCES = [
    IntendedDifference(
        "`task_received` fires again.",
        "A waiting task is handed to Celery once more when it may start.",
        ignore_received_count,
    ),
    IntendedDifference(
        "`task_prerun`, `before_start` and `task_postrun` can fire for an attempt whose body does not start.",
        "If those hooks take so long that the charge expires, the limit is checked again, and may defer the task.",
        remove_repeated_prerun,
    ),
    IntendedDifference(
        "A task whose `expires` passes while it waits fails with `Overflow`. Plain Celery revokes it.",
        "A failure runs errbacks and ends a chain or chord, which a revocation leaves pending.",
        accept_overflow,
    ),
    IntendedDifference(
        "An `acks_late` task that waited, and runs while its worker reconnects, runs once. Plain Celery runs it twice.",
        "A parked message, or one kept on a Redis broker, does not belong to the connection, so it is not redelivered.",
        accept_single_run_after_reconnect,
    ),
]


def is_flagged_by_prefetch(scenario, plain, governed):
    """A prefetched message that returns to the broker is marked as redelivered, although it has not run."""
    if not (scenario.interruption_count and plain.runs and governed.runs):
        return False
    first_run = plain.runs[0] | {"redelivered": True}
    return replace(plain, runs=(first_run, *plain.runs[1:])) == governed


def is_dead_lettered_by_prefetch(scenario, plain, governed):
    """A prefetched message that returns to the broker uses up a delivery, so it reaches its limit after fewer runs."""
    if not scenario.max_deliveries or len(governed.runs) + scenario.interruption_count < scenario.max_deliveries:
        return False
    runs = [run | {"redelivered": None} for run in governed.runs]
    expected_runs = [run | {"redelivered": None} for run in plain.runs[: len(runs)]]
    has_fewer_runs = len(runs) < len(plain.runs) or not plain.runs
    return (governed.dead_letter_count, governed.remaining_count) == (1, 0) and has_fewer_runs and runs == expected_runs


def is_incomplete(plain, governed):
    """Whether the governed task has yet to run or be dead-lettered, as the plain one was."""
    return not governed.dead_letter_count and (len(governed.runs) < len(plain.runs) or plain.dead_letter_count > 0)


def describe_difference(name, plain, governed):
    def describe_value(attribute, outcome, other):
        value = getattr(outcome, attribute)
        if attribute == "hooks":
            return dict(value - other.hooks)
        if attribute == "runs" and len(value) == len(other.runs):
            return [dict(run.items() - other_run.items()) for run, other_run in zip(value, other.runs, strict=True)]
        return f"{len(value)} runs" if attribute == "runs" else value

    attributes = [outcome_field.name for outcome_field in fields(Outcome)]
    return f"{name}: " + "; ".join(
        f"{key} is {describe_value(key, governed, plain)}, plain {describe_value(key, plain, governed)}"
        for key in attributes
        if getattr(plain, key) != getattr(governed, key)
    )


def compare_overflow(scenario, plain, governed):
    """Which tasks a bounded queue drops depends on timing, so they are compared by count."""
    differences = [
        f"{name}: {len(outcome.runs)} runs and {outcome.dead_letter_count} dead letters, expected one in total"
        for name, outcome in governed.items()
        if len(outcome.runs) + outcome.dead_letter_count != 1
    ]
    plain_count, governed_count = (sum(bool(outcome.runs) for outcome in side.values()) for side in (plain, governed))
    if abs(plain_count - governed_count) > scenario.prefetch_count:
        differences.append(f"overflow: {governed_count} tasks ran, plain {plain_count}")
    return differences


def find_differences(scenario, plain_outcomes, governed_outcomes):
    """Returns a line for each difference that is neither intended nor within plain Celery's own prefetch."""
    plain_overflow, governed_overflow = (
        {name: outcome for name, outcome in side.items() if name.startswith("overflow")}
        for side in (plain_outcomes, governed_outcomes)
    )
    differences = compare_overflow(scenario, plain_overflow, governed_overflow)
    prefetched, unstarted = [], []
    for name in (plain_outcomes | governed_outcomes).keys() - plain_overflow.keys():
        plain, governed = plain_outcomes.get(name, Outcome()), governed_outcomes.get(name, Outcome())
        for difference in INTENDED_DIFFERENCES:
            governed = difference.normalize(scenario, name, plain, governed)
        parent = governed_outcomes.get(name.removesuffix("_callback"))
        is_orphan = name.endswith("_callback") and parent and not parent.runs and not governed.runs
        if governed == plain or is_orphan:  # the parent's own difference is reported
            continue
        line = describe_difference(name, plain, governed)
        if is_flagged_by_prefetch(scenario, plain, governed) or is_dead_lettered_by_prefetch(scenario, plain, governed):
            prefetched.append(line)
            if not governed.runs:
                unstarted.append(line)
        else:
            differences.append(line)
    # Returned messages go to the front, so a plain worker prefetches the same ones until they are dead-lettered.
    window_count = scenario.interruption_count / (scenario.max_deliveries or scenario.interruption_count or 1)
    for lines, max_window_count in ((prefetched, ceil(window_count)), (unstarted, floor(window_count))):
        if len(lines) > (allowed_count := max_window_count * scenario.prefetch_count):
            summary = f"{len(lines)} tasks lost deliveries, and prefetch explains {allowed_count}"
            differences.append(f"{summary}; for example {min(lines)}")
    return sorted(differences)
