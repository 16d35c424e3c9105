"""A task's parameters."""

import inspect
from annotationlib import Format
from typing import Any


def signature_of(task: Any) -> inspect.Signature:
    """Its annotations may name what only a type checker imports."""
    return inspect.signature(task.run, annotation_format=Format.FORWARDREF)
