"""Whether a task runs again after an exception that contains `RetryAfter`."""

import logging

from celery.exceptions import TaskPredicate

from governor.model.exception_groups import iterate_leaves
from governor.model.retry_after import RetryAfter

logger = logging.getLogger("governor")


def can_run_again(error: BaseException) -> bool:
    """Whether running the task again handles all of `error`, which is or contains a `RetryAfter`.

    An ordinary error in the same group recurs in the next attempt if it is permanent. Celery's `Retry`, `Ignore` and
    `Reject` have already decided the task's outcome, and an exception such as `SystemExit` must propagate.
    """
    return all(isinstance(leaf, Exception) and not isinstance(leaf, TaskPredicate) for leaf in iterate_leaves(error))


def log_other_errors(task_name: str, error: BaseException) -> None:
    """Logs the members of the group `error` that would otherwise be discarded when the task is deferred."""
    if isinstance(error, BaseExceptionGroup) and (others := error.split(RetryAfter)[1]):
        logger.warning("Task %s raised other errors with RetryAfter, and will run again", task_name, exc_info=others)
