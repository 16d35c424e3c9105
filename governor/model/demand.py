"""A demand: what one call asks of every limit over it, worked out from its arguments."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Literal, NamedTuple
from urllib.parse import quote

from governor.errors import ConfigurationError, DemandError
from governor.model.amounts import parse_cost
from governor.model.keys import MAX_KEY, digest, key_text, label
from governor.model.limits import ALGORITHMS, MAX_CONCURRENCY, Arguments, Limit, Plan, RateLimit, Source
from governor.model.policy import Policy

LEAST_WEIGHT, MOST_WEIGHT = 1e-6, 1e12
_SLOTS = f"a whole number from 1 to {MAX_CONCURRENCY:,}"


class Charge(NamedTuple):
    limit: str
    """The limit's name, as `stored_name` spells it."""
    key: str
    """The key's digest, or "" for a limit that has none."""
    cost: float | Literal[False]
    """Thousandths, or False for a concurrency slot."""
    plan: str = ""
    """The rate that the call brings for its key, as `Rate.stored`. It is left out of the text if there is none."""
    send_time: str = ""
    """With a `plan`: "@" and the time at which the call was sent. Queue entries are stored without it."""


class Entry(NamedTuple):
    policy: str
    keys: list[str]
    """The digests of the limits' keys and then of fair_by's; see `_listed`."""
    charges: list[Charge]
    shadow: bool


Found = dict[tuple[str, str], tuple[str, Source]]
"""A call's keys under one policy: from each one's name and digest to its text and source."""


class Demand:
    """`text` is the stored form: a JSON list of entries, one for each policy."""

    def __init__(self, entries: list[Entry], shown: Sequence[Found] = (), fair: str = "", weight: float = 1.0) -> None:
        self.entries, self.weight = entries, weight
        self.text = _encode([_row(entry) for entry in entries])
        self.policies = tuple([entry.policy for entry in entries if not entry.shadow])
        """The names of the policies that can make it wait."""
        self.has_slots = any(charge.cost is False for entry in entries for charge in entry.charges)
        self.has_key_rates = any(charge.plan for entry in entries for charge in entry.charges)
        self._shown = shown
        self._fair = fair
        self._lanes: dict[str, str] = {}

    @classmethod
    def of(cls, policies: Sequence[Policy], arguments: Arguments) -> Demand:
        entries, shown, fair, weight = [], [], "", 1.0
        for policy in policies:
            found: Found = {}
            try:
                charges = [
                    Charge(
                        stored_name(name),
                        _key(limit.key, policy.key_names.get(name), arguments, found),
                        _cost(limit.cost, arguments) if isinstance(limit, RateLimit) else False,
                        _plan(limit, limit.plan, arguments) if limit.plan else "",
                    )
                    for name, limit in policy.limits.items()
                ]
                fair_key = _key(policy.fair_by, policy.fair_name, arguments, found)
                fair += "" if policy.shadow else fair_key
                if policy.weight is not None and not policy.shadow:
                    weight *= _weight(policy.weight, arguments)
            except DemandError as error:
                if policy.shadow:
                    continue
                raise DemandError(f"policy {policy.name!r}: {error}") from None
            entries.append(Entry(policy.name, _listed(found), charges, policy.shadow))
            shown.append(found)
        return cls(entries, shown, fair, weight)

    @classmethod
    def parse(cls, text: str | bytes, weight: float = 1.0) -> Demand:
        rows = json.loads(text)
        entries = [Entry(name, keys, [Charge(*c) for c in charges], shadow) for name, keys, charges, shadow in rows]
        return cls(entries, weight=weight)

    def with_send_time(self, microseconds: int) -> Demand:
        """Return a copy whose per-key rates date from `microseconds`, unless they already have a send time."""
        if not self.has_key_rates:
            return self

        def add_time(charge: Charge) -> Charge:
            return charge._replace(send_time=charge.send_time or f"@{microseconds}") if charge.plan else charge

        entries = [entry._replace(charges=list(map(add_time, entry.charges))) for entry in self.entries]
        return Demand(entries, self._shown, self._fair, self.weight)

    @property
    def labels(self) -> list[str]:
        return [", ".join(f"{name}={label(*key)}" for (name, _), key in found.items()) for found in self._shown]

    def home(self, queue: str) -> str:
        """Tasks with one home keep their order; homes take turns."""
        return digest(queue + (self._fair or "".join(self._keys())))

    def lane(self, origin: str) -> str:
        """Tasks in one lane differ only in cost, so only the first needs a look."""
        if origin not in self._lanes:
            shape = [origin]
            for entry in self.entries:
                shape += (entry.policy, "?" * entry.shadow, *entry.keys, *[c.limit + c.key for c in entry.charges])
            self._lanes[origin] = digest("\n".join(shape))
        return self._lanes[origin]

    def _keys(self) -> Iterator[str]:
        return (key for entry in self.entries if not entry.shadow for key in dict.fromkeys(entry.keys))


_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@lru_cache(maxsize=256)
def keys_of(demand: str) -> str:
    """The same for demands that differ only in cost."""
    return Demand.parse(demand).lane("")


@lru_cache(maxsize=4096)
def stored_name(limit: str) -> str:
    return quote(limit, safe="")


def _row(entry: Entry) -> tuple[object, ...]:
    charges = [charge if charge.send_time else charge[: 4 if charge.plan else 3] for charge in entry.charges]
    return entry.policy, entry.keys, charges, entry.shadow


def _listed(found: Found) -> list[str]:
    """A digest for each name, so that (1, 1, 2) differs from (1, 2, 2); or just one, if all are the same."""
    keys = [key for _, key in found]
    return keys[:1] if len(keys) > 1 and len(set(keys)) == 1 else keys


def _key(source: Source | None, name: str | None, arguments: Arguments, found: Found) -> str:
    if source is None or name is None:
        return ""
    value = _read(source, arguments, "key")
    try:
        text = key_text(value)
    except TypeError, ValueError, RecursionError:
        raise DemandError(f"{_describe(source, 'key')} is a {type(value).__name__}, which has no stable text") from None
    if len(text) > MAX_KEY:
        raise DemandError(f"{_describe(source, 'key')} has {len(text):,} characters; the most is {MAX_KEY:,}")
    found[name, key := digest(text)] = text, source
    return key


def _cost(source: Source | float, arguments: Arguments) -> float:
    value = _read(source, arguments, "cost") if isinstance(source, str) or callable(source) else source
    if (cost := parse_cost(value)) is None:
        wanted = "a number from 0 to 1e12, and not negative"
        raise DemandError(f"{_describe(source, 'cost')} must be {wanted}; got {_seen(value)}")
    return cost


def _plan(limit: Limit, plan: Plan, arguments: Arguments) -> str:
    what, wanted = ("rate", 'a rate such as "10/s"') if isinstance(limit, RateLimit) else ("concurrency", _SLOTS)
    value = _read(plan, arguments, what)
    if isinstance(value, str | Real | Decimal):
        with suppress(ConfigurationError, ValueError):
            return _stored_plan(limit.algorithm, str(value), limit.has_costs)
    raise DemandError(f"{_describe(plan, what)} must return {wanted}; got {_seen(value)}")


@lru_cache(maxsize=4096)
def _stored_plan(algorithm: str, text: str, has_costs: bool) -> str:
    return ALGORITHMS[algorithm].read(text, has_costs).stored


def _weight(source: Source, arguments: Arguments) -> float:
    value, weight = _read(source, arguments, "weight"), math.nan
    with suppress(TypeError, ValueError, OverflowError):
        weight = float(value)  # type: ignore[arg-type]
    if isinstance(value, bool) or not LEAST_WEIGHT <= weight <= MOST_WEIGHT:
        raise DemandError(f"{_describe(source, 'weight')} must be a number from 1e-6 to 1e12; got {_seen(value)}")
    return weight


def _seen(value: object) -> str:
    """Text could be a secret."""
    return repr(value) if isinstance(value, float) else f"this {type(value).__name__}"


def _read(source: Source, arguments: Arguments, what: str) -> object:
    try:
        if callable(source):
            return source(arguments)
        value: object = arguments
        for step in source.split("."):
            if isinstance(value, (dict, Mapping)):  # a dict is told much sooner
                value = value[step]
            elif isinstance(value, list | tuple) and step.isdecimal():
                value = value[int(step)]
            else:
                value = getattr(value, step)
    except Exception as error:
        # Only the error's type: its text may quote an argument.
        cause = f"raised {type(error).__name__}" if callable(source) else "is not in the arguments"
        raise DemandError(f"{_describe(source, what)} {cause}") from None
    return value


def _describe(source: object, what: str) -> str:
    return f"the {what} function {getattr(source, '__name__', '')}" if callable(source) else f"the {what} {source!r}"
