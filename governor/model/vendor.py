"""The ways in which vendors write a time, and what a reply's headers say of their quotas."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from itertools import zip_longest
from typing import NamedTuple

from governor.errors import ConfigurationError
from governor.model.header_fields import Headers as Headers
from governor.model.header_fields import decode_text, is_headers, normalize_headers, parse_list, split_values
from governor.model.rates import MAX_COUNT, SECOND, microseconds

_UNIX = 1e9  # as a wait this would be 31 years, and as a time it is 2001
_PART = re.compile(r"(\d+(?:\.\d+)?) ?([^\W\d]+) ?")
_TINY = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6}
_FIELD = re.compile(r"(?:[a-z]+-)*?rate-?limit-(?:(.+)-)?(limit|remaining|reset(?:-after)?)(?:-(.+))?")
_PERIOD = re.compile(r"(?:^|-)(?:per-)?(second|minute|hour|day|month)$")
_BUCKETS = {"requests", "tokens", "input-tokens", "output-tokens"}
_CALL_UNITS = {"", "request", "requests"}
_MAX_NAME_LENGTH = 200
_MAX_QUOTA_COUNT = 32  # in one field

When = float | str | bytes | timedelta | datetime


class Reset(NamedTuple):
    seconds: float
    stamp: bool
    """It was given as a time, so `seconds` count from now, and not from when the vendor saw the call."""
    rounded: bool
    """To whole seconds."""


class Quota(NamedTuple):
    name: str
    """Such as "tokens"; empty where the vendor names none, so that it counts calls."""
    most: float | None
    left: float | None
    reset: Reset | None
    period_seconds: float | None = None
    """Only if the headers state it."""

    @property
    def refills(self) -> bool:
        """By the vendor's docs: OpenAI's and Anthropic's refill steadily, and the rest at their reset."""
        return self.name in _BUCKETS

    @property
    def share_left(self) -> float:
        return 0 if self.left == 0 else self.left / self.most if self.left and self.most else 1

    @property
    def is_exhausted(self) -> bool:
        """Whether so little remains that this quota explains a throttling response."""
        if self.left is None or self.left < 1:
            return self.left is not None
        # One call can cost more tokens than remain. A wrong guess wastes the time until the reset, so a distant
        # reset needs stronger evidence.
        is_reset_near = self.reset is not None and self.reset.seconds <= 60
        return self.name not in _CALL_UNITS and self.share_left < (0.1 if is_reset_near else 0.001)


def seconds_until(when: object, limit: str | None = None) -> float | None:
    """Returns the positive delay that `when` asks for, or None. Of several quotas, `limit` names the one meant.

    A delay of zero or a past time counts as none: an immediate retry would only be throttled again.
    """
    if not is_headers(when):
        seconds = _seconds(when, time.time())
        return seconds if seconds and seconds > 0 else None
    headers, now = _plain(when)
    milliseconds = [_number(value) or 0 for value in split_values(headers.get("retry-after-ms", ""))]
    delays = [_seconds(value, now) or 0 for value in split_values(headers.get("retry-after", ""))]
    for seconds in (max(milliseconds) / 1000, max(delays)):
        if seconds > 0:
            return seconds
    return _select_reset_seconds([(name, quota) for name, quota, _ in _quotas(headers, now)], limit)


def get_min_back_off_seconds(when: object) -> float:
    """Returns the first back-off that the vendor documents, or 0. GitHub's secondary limits require a minute."""
    return 60 if is_headers(when) and "x-github-request-id" in normalize_headers(when) else 0


def quotas_in(headers: Headers) -> list[Quota]:
    """Those that say what is left and have no garbled part, emptiest first."""
    return sorted((quota for _, quota, sound in _quotas(*_plain(headers)) if sound), key=lambda one: one.share_left)


def quota_of(most: object, left: object, reset: object) -> list[Quota]:
    """The same, for figures that are given one by one."""
    quota, sound = _quota("", most, left, reset, time.time())
    return [quota] if sound else []


def _select_reset_seconds(quotas: list[tuple[str, Quota]], limit: str | None) -> float | None:
    """Returns the time until every quota that can have throttled the call has reset."""
    named = [quota for name, quota in quotas if name == limit]
    exhausted = [quota for _, quota in quotas if quota.is_exhausted]
    resets = [quota.reset.seconds for quota in named or exhausted if quota.reset]
    if not (named or exhausted):  # any quota without a remaining count may be the cause, so try the earliest reset
        resets = sorted(quota.reset.seconds for _, quota in quotas if quota.reset and quota.left is None)[:1]
    return max((seconds for seconds in resets if seconds > 0), default=None)


def _plain(given: Headers) -> tuple[dict[str, str], float]:
    """The headers, and the time by the vendor's clock."""
    headers, now = normalize_headers(given), time.time()
    ahead = _seconds(split_values(headers.get("date", ""))[0], now) or 0
    return headers, now + ahead if abs(ahead) > 2 else now


def _quotas(headers: dict[str, str], now: float) -> Iterator[tuple[str, Quota, bool]]:
    """Each with the vendor's own name for it, and whether it is sound."""
    yield from _parse_separate_fields(headers, now)
    yield from _parse_combined_field(headers, now)


def _parse_separate_fields(headers: dict[str, str], now: float) -> Iterator[tuple[str, Quota, bool]]:
    """Parses `X-RateLimit-Remaining` and its relatives. Parallel lists, such as `1, 15000`, are several quotas."""
    fields_by_name: dict[str, dict[str, list[str]]] = {}
    for header, value in headers.items():
        if len(header) < _MAX_NAME_LENGTH and (match := _FIELD.fullmatch(header)):
            fields_by_name.setdefault(match[1] or match[3] or "", {})[match[2]] = split_values(value)[:_MAX_QUOTA_COUNT]
    for name, fields in fields_by_name.items():
        limits, resets = fields.get("limit", []), fields.get("reset-after", fields.get("reset", []))
        if limits == ["-1"]:
            continue  # Azure OpenAI's placeholder for a quota that it does not report
        # A limit may be followed by its policy, as in `100, 100;w=60`.
        policies = ", ".join([*limits, headers.get("ratelimit-policy", ""), headers.get("x-ratelimit-policy", "")])
        period = _PERIOD.search(name)
        for remaining, reset, limit in zip_longest(fields.get("remaining", []), resets, limits):
            if remaining is not None or reset is not None:
                count = limit and limit.partition(";")[0]
                window = f"1{period[1]}" if period else _find_window(policies, count)
                yield name, *_quota(_PERIOD.sub("", name), count, remaining, reset, now, window)


def _parse_combined_field(headers: dict[str, str], now: float) -> Iterator[tuple[str, Quota, bool]]:
    """Parses the IETF's `RateLimit`: `limit=10, remaining=0, reset=5`, `"burst";r=0;t=5` or `"burst";a=0;w=5`."""
    members, policies = parse_list(headers.get("ratelimit", "")), headers.get("ratelimit-policy", "")
    pairs = (value.partition("=") for value, _ in members)
    if (fields := {key.strip().lower(): text for key, _, text in pairs}).keys() & {"remaining", "reset"}:
        window = _find_window(policies, count := fields.get("limit"))
        yield "", *_quota("", count, fields.get("remaining"), fields.get("reset"), now, window)
        return
    policies_by_name = dict(parse_list(policies))
    for name, parameters in members[:_MAX_QUOTA_COUNT]:
        policy = policies_by_name.get(name, {})
        unit = "" if policy.get("qu", "") in _CALL_UNITS else policy["qu"]
        remaining, reset = parameters.get("a", parameters.get("r")), parameters.get("w", parameters.get("t"))
        yield name, *_quota(unit, policy.get("q"), remaining, reset, now, policy.get("w"))


def _find_window(policies: str, count: str | None) -> str | None:
    """Returns the window of the policy with this `count`, from a list such as `10;w=1, 100;w=3600`."""
    return next((found["w"] for value, found in parse_list(policies) if value == count and "w" in found), None)


def _quota(
    name: str, most: object, left: object, reset: object, now: float, window: str | None = None
) -> tuple[Quota, bool]:
    period = _seconds(window, now) or 0
    parsed_reset = None if reset is None else _reset(reset, now)
    quota = Quota(name, _count(most), _count(left), parsed_reset, period if 0 < period < _UNIX else None)
    sound = quota.left is not None and (most is None or bool(quota.most)) and (reset is None or quota.reset is not None)
    return quota, sound


def _reset(when: object, now: float) -> Reset | None:
    if (seconds := _seconds(when, now)) is None:
        return None
    stamp = _seconds(when, now - 1) != seconds
    moment = seconds + now * stamp
    return Reset(seconds, stamp, math.isfinite(moment) and abs(moment - round(moment)) < 1e-5)


def _count(value: object) -> float | None:
    text = decode_text(value)
    number = _number(text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+", text) else text)
    return number if number is not None and 0 <= number <= MAX_COUNT else None


def _seconds(when: object, now: float) -> float | None:
    if isinstance(when, timedelta):
        return when.total_seconds()
    if isinstance(when, datetime):
        return when.replace(tzinfo=when.tzinfo or UTC).timestamp() - now
    text = decode_text(when)
    if (number := _number(text)) is not None:
        for per_second in (1, 1e3, 1e6, 1e9):
            if _UNIX <= number / per_second < 100 * _UNIX:
                return number / per_second - now
        return number
    with suppress(ConfigurationError):
        if len(text) <= 100 and text and not _PART.sub("", text):
            return sum(
                float(count) * (_TINY.get(unit) or microseconds(f"1{unit}", "") / SECOND)
                for count, unit in _PART.findall(text.lower())
            )
    for read in (datetime.fromisoformat, parsedate_to_datetime):
        with suppress(ValueError, OverflowError):
            return _seconds(read(text.upper()), now)
    return None


def _number(text: str | None) -> float | None:
    with suppress(ValueError):
        return None if math.isnan(number := float(text or "")) else number
    return None
