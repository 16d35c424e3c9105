"""A vendor's word on when to come back."""

from governor.errors import GovernorError
from governor.model.header_fields import Headers, is_headers
from governor.model.vendor import When, get_min_back_off_seconds, quotas_in, seconds_until

FIRST_HOLD = 1.0
LONGEST_HOLD = 86_400.0
MAX_REFUSALS = 20


class RetryAfter(GovernorError):
    """Raise it in a governed task to hold its policies, fleet-wide, and put the task back at the front.

    `when` is seconds, a duration such as "6m0s", a timedelta, a time (a datetime, an HTTP date, RFC 3339, or Unix
    seconds or milliseconds), or a reply's headers. Where a policy has keyed limits only this task's keys are held:
    that of `limit` if it is given, and the whole policy with `everyone`.
    """

    def __init__(
        self,
        when: When | Headers | None = None,
        *,
        limit: str | None = None,
        everyone: bool = False,
    ):
        seconds = seconds_until(when, limit)
        self.backs_off = seconds is None
        """`when` has no positive delay, so `seconds` is the first step of an exponential back-off."""
        self.seconds = min(seconds, LONGEST_HOLD) if seconds else max(FIRST_HOLD, get_min_back_off_seconds(when))
        self.min_back_off_seconds = self.seconds if self.backs_off else FIRST_HOLD
        self.limit, self.everyone = limit, everyone
        self.counts = True
        """Toward the task's `MAX_REFUSALS`."""
        self.aside = 0.0
        """Seconds for which the task should leave the front to others, while the vendor seems to refuse them all."""
        self.quotas = quotas_in(when) if is_headers(when) else []
        super().__init__(self.seconds)

    def __str__(self) -> str:
        return f"retry after {self.seconds:g} s"
