"""Rates and durations, as people type them."""

import math
import re
import unicodedata
from dataclasses import dataclass
from datetime import timedelta
from fractions import Fraction

from governor.errors import ConfigurationError
from governor.model.amounts import BILLION, format_amount, to_thousandths
from governor.model.amounts import MAX_COUNT as MAX_COUNT
from governor.model.amounts import UNIT as UNIT

SECOND = 1_000_000  # time is integer microseconds
MAX_PERIOD = 366 * 86_400 * SECOND
MONTH = 31 * 86_400 * SECOND  # the longest, so that no month sees more than the count

_UNITS = {
    spelling: length
    for length, spellings in {
        12 * MONTH: "yr year years",
        MONTH: "mo month months",
        7 * 86_400 * SECOND: "w wk week weeks",
        86_400 * SECOND: "d day days",
        3600 * SECOND: "h hr hrs hour hours",
        60 * SECOND: "m min mins minute minutes",
        SECOND: "s sec secs second seconds",
        1000: "ms millisecond milliseconds",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"\+?(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?"
_SPAN = re.compile(rf"({_NUMBER})? ?([a-z]*)", re.IGNORECASE)
_IN_MONTHS = re.compile(r"(mo|months?|yr|years?)$", re.IGNORECASE)
_SCALES = {None: 1, "k": 1000, "K": 1000, "M": 10**6}
# Only known nouns: with any word allowed, "10 million/s" would be read as ten.
_NOUN = r"(?:r|req|request|call|task|job|query|queries|op|msg|message|email|token|unit)s?"
_RATE = re.compile(
    rf"(?P<count>{_NUMBER}) ?(?P<scale>(?-i:[kKM]))? ?"
    rf"(?:[rqt]p(?P<letter>[smhd])|(?:{_NOUN} ?)?(?:/|(?:/|per|every|each|in |an? ) ?(?P<span>.+))?)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Rate:
    """`count` thousandths in each `period` microseconds."""

    count: float
    """An `int`, unless the limit has a cost and the count has more than three decimal places."""
    period: int
    months: int = 0
    """For a window of calendar months, of which `period` is the longest reading."""

    @classmethod
    def parse(
        cls, value: str | float, like: Rate | None = None, *, calendar: bool = False, has_costs: bool = False
    ) -> Rate:
        """A count with no period takes that of `like`, or else a second. `calendar` keeps months as months.

        With `has_costs` the count is an amount, not a number of calls: it keeps nine decimal places, and its period.
        """
        text = _tidy(value)
        match = _RATE.fullmatch(text)
        span = match and (match["span"] or (match["letter"] or "").lower())
        like = like or cls(0, SECOND)
        period = _span(span, value, bare=False) if span else Fraction(like.months * MONTH or like.period)
        if not match or period is None:
            raise ConfigurationError(f"{brief(value)} is not a rate: {_advice(text)}")
        count = _number(match["count"]) * _SCALES[match["scale"]]
        if not 0 < count <= MAX_COUNT:
            raise ConfigurationError(f"the count in the rate {brief(value)} must be above 0 and at most 1e12")
        if has_costs and count * BILLION < 1:
            raise ConfigurationError(f"the count in the rate {brief(value)} must be at least 1e-9")
        if count < 1 and not has_costs:  # "0.5/s" is one every two seconds; a window of half a task would admit none
            count, period = Fraction(1), period / count
        months = period / MONTH if (_IN_MONTHS.search(span) if span else like.months) else Fraction(0)
        if calendar and months.denominator > 1:
            raise ConfigurationError(f"a window of {brief(value)} is no whole number of months: give it in days")
        if months == 12:
            period = Fraction(MAX_PERIOD)
        if not 1000 <= period <= MAX_PERIOD:
            raise ConfigurationError(f"the period of the rate {brief(value)} must be from 1 ms to 366 days")
        thousandths = to_thousandths(math.floor(count * BILLION)) if has_costs else math.floor(count * UNIT)
        return cls(thousandths, math.ceil(period), int(months) if calendar else 0)

    @property
    def stored(self) -> str:
        """As rules.lua reads it."""
        if self.count % 1:
            return f"{self.integer_count} {self.period} {self.months} ={self.count!r}"
        return f"{self.integer_count} {self.period}" + f" {self.months}" * bool(self.months)

    @property
    def integer_count(self) -> int:
        """The count for the integer field of a stored rate, where 0 would mean that each key has its own rate."""
        return math.floor(self.count) or math.ceil(self.count)

    @classmethod
    def from_stored(cls, text: str) -> Rate:
        """The inverse of `stored`."""
        integers, _, exact_count = text.partition("=")
        count, *rest = map(int, integers.split())
        return cls(float(exact_count) if exact_count else count, *rest)

    @classmethod
    def of_rule(cls, rule: str) -> Rate:
        kind, count, period, option = rule.split()[:4]
        exact_count = rule.partition("=")[2]
        months = int(option) % 100 if kind == "fixed" else 0
        return cls(float(exact_count) if exact_count else int(count), int(period), months)

    @property
    def per_second(self) -> float:
        return self.count / UNIT * SECOND / self.period

    def __str__(self) -> str:
        if self.months:
            return f"{format_amount(self.count)}/{'month' if self.months == 1 else f'{self.months}months'}"
        unit = next((u for u in ("d", "h", "m") if self.period % _UNITS[u] == 0), "s")
        multiple = self.period / _UNITS[unit]
        return f"{format_amount(self.count)}/{'' if multiple == 1 else format(multiple, '.12g')}{unit}"


def rule_has_costs(rule: str) -> bool:
    """Return True if `rule` belongs to a limit with a `cost`."""
    return rule.split()[4] == "1"


def bare_count(value: str | float) -> Fraction | None:
    """The number in a rate that names no period, such as "45" or "1,000"."""
    match = _RATE.fullmatch(_tidy(value))
    if not match or match["span"] or match["letter"]:
        return None
    return _number(match["count"]) * _SCALES[match["scale"]]


Duration = float | str | timedelta


def microseconds(value: Duration, what: str) -> int:
    """Read seconds, a timedelta or text such as "5m"."""
    length = _span(_tidy(value.total_seconds() if isinstance(value, timedelta) else value), value, bare=True)
    if length is None or length > MAX_PERIOD:
        raise ConfigurationError(f'{what} must be 0 to 366 days, like 30, "30s" or "5m", not {brief(value)}')
    return math.ceil(length)


def brief(value: object) -> str:
    """A value fit for a one-line message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _tidy(value: object) -> str:
    text = str(value)
    return " ".join(unicodedata.normalize("NFKC", text).split()) if len(text) <= 200 else ""


def _number(text: str) -> Fraction:
    return Fraction(text.replace(",", ""))


def _span(text: str, whole: object, *, bare: bool) -> Fraction | None:
    """`bare` says which half may stand alone: the number ("30") or the unit ("minute")."""
    match = _SPAN.fullmatch(text)
    if not match or not match[1 if bare else 2]:
        return None
    if match[2] == "M":
        stem = _tidy(whole).removesuffix("M")
        what = "time" if bare else "rate"
        raise ConfigurationError(
            f"the {what} {brief(whole)} could mean minutes or months: write '{stem}min' or '{stem}month'"
        )
    unit = _UNITS.get(match[2].lower() or "s")
    return _number(match[1] or "1") * unit if unit else None


def _advice(text: str) -> str:
    if re.match(r"\d+,\d+(?![\d,.])", text) and not re.match(r"[1-9]\d{0,2},\d{3}\b", text):
        return f"the comma could mean {brief(text.replace(',', '.', 1))} or {brief(text.replace(',', '', 1))}"
    return 'write it like "10/s", "100 per minute" or "3/10s"'
