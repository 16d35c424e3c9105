"""The tasks that wait in every scenario: how each body ends, and the options of each call."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.parity.dimensions import SQS

BACKLOG_COUNT = 16
TIME_LIMIT_SECONDS = 2


@dataclass(frozen=True)
class Case:
    ending: str = "succeed"
    """A key of `worker_app.ENDINGS`."""
    options: dict[str, object] = field(default_factory=dict)
    """For `apply_async`."""
    applies_to: Callable[..., bool] = lambda scenario: True
    task: str = "call"


def can_publish(scenario):
    return scenario.can_publish


def is_prefork(scenario):
    return scenario.pool == "prefork"


def has_headers(scenario):
    return scenario.message != "protocol1"


def can_requeue(scenario):
    """With kombu 5.7, a requeue under a `backoff_policy` ends a plain worker with a `KeyError`."""
    return scenario.transport != "backoff_policy" or scenario.acks == "early"


def has_bounded_requeues(scenario):
    return can_requeue(scenario) and (scenario.acks == "early" or scenario.max_deliveries is not None)


def has_hard_time_limit(scenario):
    return scenario.pool in ("prefork", "gevent") and (can_requeue(scenario) or scenario.acks != "not_on_timeout")


def can_lose_process(scenario):
    """On other pools these endings end the worker, or leave a plain worker's request active for ever."""
    return is_prefork(scenario) and (can_requeue(scenario) or scenario.acks != "reject_on_lost")


def can_revoke(scenario):
    """SQS has no remote control, and a solo worker does not reply while its pool is full."""
    is_blocked = scenario.pool == "solo" and scenario.location == "offloaded"
    return scenario.broker not in SQS and scenario.can_publish and not is_blocked


# The backlog is first in the queue, so the other cases are beyond a plain worker's prefetch.
BACKLOG = {f"backlog{index}": Case() for index in range(BACKLOG_COUNT)}
CASES = BACKLOG | {
    "hard_time_limit": Case("hang_once", {"time_limit": TIME_LIMIT_SECONDS}, has_hard_time_limit),
    "soft_time_limit": Case("hang_once", {"soft_time_limit": TIME_LIMIT_SECONDS}, is_prefork),
    "fail": Case("fail_once"),
    "ignore": Case("ignore"),
    "reject": Case("reject_once"),
    "requeue": Case("requeue_once", applies_to=can_requeue),
    "poison": Case("requeue_always", applies_to=has_bounded_requeues),
    "cancelled_error": Case("cancel_once", applies_to=can_lose_process),
    "exit": Case("exit_once", applies_to=can_lose_process),
    "killed": Case("kill_once", applies_to=can_lose_process),
    "retry": Case("retry_once", applies_to=can_publish),
    "retry_countdown": Case("retry_later_once", applies_to=can_publish),
    "max_retries": Case("retry_always", applies_to=can_publish),
    "autoretry": Case("fail_once", applies_to=can_publish, task="autoretry"),
    "replace": Case("replace_once", applies_to=can_publish),
    "link": Case(applies_to=can_publish),
    "link_error": Case("fail_once", applies_to=can_publish),
    "countdown": Case(options={"countdown": 1}),
    "priority": Case(options={"priority": 5}),
    "ignore_result": Case(options={"ignore_result": True}),
    "custom_header": Case(options={"headers": {"tenant": "7"}}, applies_to=has_headers),
    "unexpired": Case(options={"expires": 3600}),
    "expired": Case(applies_to=has_headers),
    "expires_waiting": Case(applies_to=has_headers),
    "revoked": Case(applies_to=can_revoke),
}
