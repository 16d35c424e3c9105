"""Finds `RetryAfter` in an exception, which `asyncio.TaskGroup` and its like wrap in exception groups."""

from collections.abc import Iterator

from governor.model.retry_after import RetryAfter


def iterate_leaves(error: BaseException | None) -> Iterator[BaseException]:
    """Yields `error`, or if it is a group, every exception in it that is not a group, at any depth."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from iterate_leaves(member)
    elif error is not None:
        yield error


def find_retry_afters(error: BaseException | None) -> list[RetryAfter]:
    """Returns each `RetryAfter` in `error` once: coroutines that await one future all raise the same object."""
    return list(dict.fromkeys(leaf for leaf in iterate_leaves(error) if isinstance(leaf, RetryAfter)))
