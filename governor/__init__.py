"""Fleet-wide rate limits for Celery."""

# Lazy, because every `celery` command loads this package to find our plug-in.
lazy from governor.admit.grant import Grant, current_grant, observe, settle, spend
lazy from governor.app.task import GovernedTask
lazy from governor.client import Decision, Governor
lazy from governor.errors import (
    AcquireTimeout,
    ConfigurationError,
    DemandError,
    GovernorError,
    Outage,
    Overflow,
    Purged,
    StoreError,
    TooManyRefusals,
)
lazy from governor.model.limits import (
    Concurrency,
    FixedWindow,
    LeakyBucket,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
lazy from governor.model.policy import Policy
lazy from governor.model.retry_after import RetryAfter

__version__ = "0.2.0"  # pyproject.toml reads the version from this line

__all__ = [
    "AcquireTimeout",
    "Concurrency",
    "ConfigurationError",
    "Decision",
    "DemandError",
    "FixedWindow",
    "GovernedTask",
    "Governor",
    "GovernorError",
    "Grant",
    "LeakyBucket",
    "Outage",
    "Overflow",
    "Policy",
    "Purged",
    "RetryAfter",
    "SlidingWindowCounter",
    "SlidingWindowLog",
    "StoreError",
    "TokenBucket",
    "TooManyRefusals",
    "current_grant",
    "observe",
    "settle",
    "spend",
]
