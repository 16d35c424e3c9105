"""The base class, and the policies that a task brings with it."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import celery
from celery.utils.time import rate as celery_rate

from governor.app import hook
from governor.app.signatures import signature_of
from governor.errors import ConfigurationError
from governor.model.limits import LeakyBucket
from governor.model.policy import Policy, unknown
from governor.model.rates import brief

if TYPE_CHECKING:
    _Task = celery.Task[Any, Any]
else:
    _Task = celery.Task

hook.use()

# Celery's canvas and beat call these by name, so a task that replaces one of them has the same role.
BUILTIN_TASK_NAMES = frozenset(
    f"celery.{name}"
    for name in (
        "accumulate",
        "backend_cleanup",
        "chain",
        "chord",
        "chord_unlock",
        "chunks",
        "group",
        "map",
        "ping",
        "starmap",
    )
)


class GovernedTask(_Task):
    """A task whose `policy`, and whose `rate_limit`, hold for the whole fleet.

    It overrides no method that runs a task, so it mixes with any other base in any order.
    """

    policy: Policy | str | None = None

    @classmethod
    def on_bound(cls, app: Any) -> None:
        super().on_bound(app)
        if getattr(cls, "name", None):  # a bad rate or key shows when the task is defined
            check_arguments(cls, [policy for policy in own_policies(cls) if isinstance(policy, Policy)])


def own_policies(task: Any) -> list[Policy | str]:
    """What `policy=` and `rate_limit=` say."""
    policies: list[Policy | str] = []
    policy = None if _inherits_option(task, "policy") else getattr(task, "policy", None)
    if isinstance(policy, Policy) or (_is_ours(task) and isinstance(policy, str)):
        policies.append(policy)
    elif _is_ours(task) and policy is not None:
        raise ConfigurationError(f"task {task.name!r}: policy must be a Policy or its name, not {brief(policy)}")
    if has_fleet_rate(task):
        try:
            policies.append(Policy(task.name, LeakyBucket(task.rate_limit)))
        except ConfigurationError as error:
            raise ConfigurationError(f"task {task.name!r}: rate_limit: {error}") from None
    return policies


def has_fleet_rate(task: Any) -> bool:
    return takes_fleet_rate(task) and not means_no_limit(task.rate_limit)


def takes_fleet_rate(task: Any) -> bool:
    return _is_ours(task) and not _inherits_option(task, "rate_limit")


def means_no_limit(rate: Any) -> bool:
    with suppress(ValueError, KeyError):
        return celery_rate(rate) in (0, math.inf)
    return False


def is_builtin(task: Any) -> bool:
    """Celery's own tasks share users' queues, and must not spend their budgets."""
    return task.name in BUILTIN_TASK_NAMES


def check_arguments(task: Any, policies: list[Policy]) -> None:
    """Raises if a policy reads an argument that the task does not have."""
    parameters = signature_of(task).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for policy in policies:
        for what, source in policy.sources():
            if isinstance(source, str) and (name := source.partition(".")[0]) not in parameters:
                problem = unknown("argument", name, parameters)
                raise ConfigurationError(
                    f"policy {policy.name!r}: the {what} does not fit task {task.name!r}: {problem}"
                )


def _inherits_option(task: Any, option: str) -> bool:
    """Whether `task` is Celery's own code and has `option` only from an app-wide default, such as `task_cls`."""
    if not (is_builtin(task) and task.__module__.startswith("celery.")):
        return False
    return not any(option in (annotation.annotate(task) or ()) for annotation in task.app.annotations)


def _is_ours(task: Any) -> bool:
    return issubclass(task if isinstance(task, type) else type(task), GovernedTask)
