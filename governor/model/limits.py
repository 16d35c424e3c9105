"""The limits. Each only describes itself, as a rule that the Lua carries out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import date, tzinfo
from typing import Any, ClassVar, Literal

from governor.errors import ConfigurationError
from governor.model.amounts import UNIT, format_amount, parse_cost
from governor.model.calendars import Calendar
from governor.model.rates import Duration, Rate, bare_count, brief, microseconds

Arguments = Mapping[str, Any]
Source = str | Callable[[Arguments], Any]
"""An argument's name, a path into one, or a function of all of them."""

Plan = Callable[[Arguments], str | float]
"""Gives a key's rate, or its concurrency, from the arguments of each call."""

MAX_SLOTS = 1000
MAX_CONCURRENCY = 1_000_000


def check_source(value: object, what: str) -> None:
    if not (value is None or callable(value) or (isinstance(value, str) and all(value.split(".")))):
        raise ConfigurationError(f"{what} must be an argument's name or a function, not {brief(value)}")


def check_name(value: object, what: str) -> None:
    if not (isinstance(value, str) and value.strip() and value.isprintable() and len(value) <= 500):
        raise ConfigurationError(f"{what} must be printable text of 1 to 500 characters, not {brief(value)}")


def check_whole(value: object, what: str, least: int, most: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        raise ConfigurationError(f"{what} must be a whole number from {least} to {most:,}, not {brief(value)}")


@dataclass(frozen=True, kw_only=True)
class Limit:
    algorithm: ClassVar[str]
    has_rate_functions: ClassVar[bool] = False
    """True once this process has defined any limit whose rate is a function."""
    key: Source | None = None
    name: str | None = None
    plan: Plan | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        check_source(self.key, "key")
        if self.plan is not None and self.key is None:
            raise ConfigurationError('a limit that comes from a function needs a key, as in key="tenant"')
        if self.name is not None:
            check_name(self.name, "a limit's name")
        Limit.has_rate_functions |= self.plan is not None

    @property
    def has_costs(self) -> bool:
        return False

    @classmethod
    def read(cls, rate: str | float, has_costs: bool = False) -> Rate:
        """A rate for a limit of this kind, from its definition, a plan or an override."""
        raise NotImplementedError

    @property
    def rule(self) -> str:
        """Algorithm, count, period, an option of the algorithm's own, and 1 if costs vary. A plan leaves the rate 0."""
        raise NotImplementedError


@dataclass(frozen=True, init=False)
class Concurrency(Limit):
    """At most `n` running at once. Says nothing of the rate: pair it with a rate limit."""

    algorithm = "concurrency"
    n: int
    """With a plan, the most that it could be."""

    def __init__(self, n: int | Plan, key: Source | None = None, *, name: str | None = None) -> None:
        vars(self).update({"n": MAX_CONCURRENCY, "plan": n} if callable(n) else {"n": n})
        check_whole(self.n, "Concurrency's n", 1, MAX_CONCURRENCY)
        super().__init__(key=key, name=name)

    @classmethod
    def read(cls, rate: str | float, has_costs: bool = False) -> Rate:
        if (count := bare_count(rate)) is None or count.denominator > 1:
            raise ConfigurationError(f"a concurrency is a whole number, not {brief(rate)}")
        return Rate(cls(int(count)).n * UNIT, 0)

    @property
    def rule(self) -> str:
        return f"slots {0 if self.plan else self.n * UNIT} 0 0 0"


@dataclass(frozen=True)
class RateLimit(Limit):
    rate: str | float | Plan = field(compare=False)
    cost: Source | float = field(default=1, kw_only=True)
    parsed: Rate = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if callable(self.rate):
            vars(self).update(plan=self.rate, parsed=Rate(0, 0))
        else:
            vars(self).update(parsed=self.read(self.rate, self.has_costs))
        super().__post_init__()
        if isinstance(self.cost, str) or callable(self.cost):
            check_source(self.cost, "cost")
        elif (cost := parse_cost(self.cost)) is None:
            raise ConfigurationError(f"cost must be a number from 0 up, a name or a function, not {brief(self.cost)}")
        elif 0 < self.capacity < cost:
            raise ConfigurationError(f"a cost of {self.cost} can never fit in {format_amount(self.capacity)}")

    @property
    def has_costs(self) -> bool:
        return self.cost != 1

    @classmethod
    def read(cls, rate: str | float, has_costs: bool = False) -> Rate:
        return Rate.parse(rate, calendar=cls.algorithm == FixedWindow.algorithm, has_costs=has_costs)

    @property
    def capacity(self) -> float:
        """The most that one call can cost; 0 if that is left to a plan."""
        return self.parsed.count

    def _rule(self, algorithm: str, option: int = 0) -> str:
        rate = self.parsed
        rule = f"{algorithm} {rate.integer_count} {rate.period} {option} {int(self.has_costs)}"
        return f"{rule} {rate.stored}" if rate.count % 1 else rule


@dataclass(frozen=True)
class LeakyBucket(RateLimit):
    """Evenly spaced, never more than N in any P. Saves nothing up while idle: for bursts see TokenBucket."""

    algorithm = "leaky_bucket"
    warmup: Duration | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        microseconds(self.warmup or 0, "warmup")

    @property
    def rule(self) -> str:
        return self._rule("leaky", microseconds(self.warmup or 0, "warmup"))


@dataclass(frozen=True)
class TokenBucket(RateLimit):
    """At most `burst + rate * w` in any time w, so more than N in some P: for a hard N see SlidingWindowLog."""

    algorithm = "token_bucket"
    burst: float | None = None
    refill: Literal["smooth", "interval"] = "smooth"

    def __post_init__(self) -> None:
        min_burst = 1 if self.has_costs else UNIT
        if self.burst is not None and self._stored_burst < min_burst:
            raise ConfigurationError(
                f"burst must be a number from {format_amount(min_burst)} to 1e12, not {brief(self.burst)}"
            )
        if self.refill not in ("smooth", "interval"):
            raise ConfigurationError(f'refill must be "smooth" or "interval", not {brief(self.refill)}')
        super().__post_init__()

    @property
    def capacity(self) -> float:
        return self._stored_burst or self.parsed.count

    @property
    def _stored_burst(self) -> int:
        """`burst` in thousandths, rounded down; 0 if it is None or invalid."""
        return int(parse_cost(self.burst) or 0)

    @property
    def rule(self) -> str:
        return self._rule(self.refill, self._stored_burst)


@dataclass(frozen=True)
class FixedWindow(RateLimit):
    """At most N in each window, so 2N across a boundary: SlidingWindowLog has no such edge.

    Windows are counted from the Unix epoch, or by the calendar of the zone `tz`, or from `start`.
    """

    algorithm = "fixed_window"
    tz: tzinfo | str | None = field(default=None, compare=False)
    start: date | str | None = field(default=None, compare=False)
    calendar: Calendar | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "calendar", Calendar.read(self.tz, self.start))

    @property
    def rule(self) -> str:
        return self._rule("fixed", (self.calendar.number * 100 if self.calendar else 0) + self.parsed.months)


@dataclass(frozen=True)
class SlidingWindowLog(RateLimit):
    """Never more than N in any P, bursts allowed. Up to 7 kB a key: SlidingWindowCounter is smaller."""

    algorithm = "sliding_window_log"

    @property
    def rule(self) -> str:
        return self._rule("log")


@dataclass(frozen=True)
class SlidingWindowCounter(RateLimit):
    """An estimate that takes each slot's traffic as even, so it can overshoot: SlidingWindowLog is exact."""

    algorithm = "sliding_window_counter"
    slots: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole(self.slots, "slots", 1, MAX_SLOTS)

    @property
    def rule(self) -> str:
        return self._rule("counter", self.slots)


ALGORITHMS: dict[str, type[Limit]] = {
    kind.algorithm: kind
    for kind in (LeakyBucket, TokenBucket, FixedWindow, SlidingWindowLog, SlidingWindowCounter, Concurrency)
}
