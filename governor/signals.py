"""Celery signals, sent in the worker's main process with the task as `sender`."""

from celery.utils.dispatch import Signal

task_deferred = Signal(name="task_deferred", providing_args=["task_id", "policies"])
"""A task must wait. `policies` names those that it is under."""

task_overflowed = Signal(name="task_overflowed", providing_args=["task_id", "policies", "exception"])
"""A task is about to fail with `Overflow`."""
