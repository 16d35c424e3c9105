"""Every error that the library raises. Result backends rebuild an error by passing its `args` to its class."""

from urllib.parse import unquote

_OVERFLOW_MESSAGES = {
    "max_waiting": "too many tasks are waiting (max_waiting)",
    "max_wait": "the wait would be longer than max_wait",
    "expires": "the wait would pass the task's `expires`",
    "result_expires": "the wait would outlast the chord's results (result_expires)",
}


class GovernorError(Exception):
    """The base of our errors."""


class ConfigurationError(GovernorError, ValueError):
    """A rate, policy or setting that cannot work."""


class DemandError(GovernorError, ValueError):
    """A key or cost that cannot be worked out, or a cost that can never fit."""


class Overflow(GovernorError):
    """The task would pass `max_waiting`, `max_wait` or its own `expires`."""

    policy: str | None
    """The name of the policy that failed the task."""
    limit: str | None
    """The name of that policy's limit that the task would wait longest for; None if it waits for no limit."""
    retry_in: float | None
    """The minimum seconds, from the failure, that the task would wait if it were sent again; None if not known."""

    def __init__(
        self, message: str = "", policy: str | None = None, limit: str | None = None, retry_in: float | None = None
    ) -> None:
        super().__init__(message, policy, limit, retry_in)
        self.policy, self.limit, self.retry_in = policy, limit, retry_in

    def __str__(self) -> str:
        return str(self.args[0])


class Purged(GovernorError):
    """An operator discarded the task while it waited."""


class TooManyRefusals(GovernorError):
    """The task raised `RetryAfter` too many times."""


class AcquireTimeout(GovernorError, TimeoutError):
    """`acquire` got no turn in time."""


class StoreError(GovernorError):
    """Redis answered with an error that waiting will not cure, such as a wrong password."""


class Outage(StoreError):
    """Redis cannot be asked for now. Only this error lets `on_outage="allow"` run a task."""


def error_of(failure_reason: str) -> GovernorError:
    """Builds the error for a failure reason from Redis.

    A stored reason is "CAUSE POLICY". In a reply, an overflow has a second line, "LIMIT MICROSECONDS", in which either
    field may be empty; see `describe_overflow` in bounds.lua.
    """
    stored_reason, _, details = failure_reason.partition("\n")
    cause, _, policy = stored_reason.partition(" ")
    if cause == "purged":
        return Purged(f"policy {policy!r}: the task was purged while it waited")
    limit, _, microseconds = details.partition(" ")
    retry_in = int(microseconds) / 1e6 if microseconds else None
    return Overflow(f"policy {policy!r}: {_OVERFLOW_MESSAGES[cause]}", policy, unquote(limit) or None, retry_in)
