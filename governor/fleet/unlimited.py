"""A worker whose app has `governor_enabled = False`. It calls no Redis, and tasks start as Celery would start them."""

import time
from collections.abc import Callable
from functools import partial, wraps
from itertools import count
from typing import Any

from governor.app import private
from governor.app.catalog import MAP_TASK_NAMES, Catalog
from governor.app.settings import is_enabled
from governor.fleet.throttling import can_run_again, log_other_errors
from governor.model.exception_groups import find_retry_afters
from governor.model.retry_after import MAX_REFUSALS, RetryAfter

NOTICE = "celery-governor: governor_enabled is False, so every limit is off."


def keep_retrying(catalog: Catalog) -> None:
    """`RetryAfter` holds nobody else back, but its own task must still run again."""
    by_queue = any(policy.queues for policy in catalog.policies().values())
    for task in catalog.tasks():
        if by_queue or catalog.over(task):
            private.wrap_function(task, partial(_retrying, task))


def _retrying(task: Any, body: Callable[..., Any]) -> Callable[..., Any]:
    if hasattr(body, "governor_retries"):
        return body

    @wraps(body)
    def run(*args: Any, **kwargs: Any) -> Any:
        for retry_count in count():
            try:
                return body(*args, **kwargs)
            except (RetryAfter, BaseExceptionGroup) as error:
                if is_enabled(task.app) or not ((retry_afters := find_retry_afters(error)) and can_run_again(error)):
                    raise
                longest = max(retry_afters, key=lambda retry_after: retry_after.seconds)
                if not (task.request.is_eager or task.request.called_directly):
                    log_other_errors(task.name, error)
                    raise task.retry(exc=longest, countdown=longest.seconds, max_retries=MAX_REFUSALS) from None
                if not _is_map_running(task.app) or retry_count >= MAX_REFUSALS:
                    raise
                log_other_errors(task.name, error)
            time.sleep(longest.seconds)  # one item of a map has no message of its own to retry

    vars(run)["governor_retries"] = True
    return run


def _is_map_running(app: Any) -> bool:
    task = app.current_worker_task
    return task is not None and task.name in MAP_TASK_NAMES and not task.request.is_eager
