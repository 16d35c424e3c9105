"""Live changes to one policy. They are checked against the definition in force, not the caller's own."""

import json
from dataclasses import replace
from typing import Any

from governor.errors import ConfigurationError
from governor.model.demand import stored_name
from governor.model.limits import Concurrency, FixedWindow
from governor.model.policy import unknown
from governor.model.rates import Duration, Rate, bare_count, brief, microseconds, rule_has_costs
from governor.store.names import Key, Names
from governor.store.store import Store, encode
from governor.store.sweep import sweep

Described = dict[str, Any]
"""A limit, as the policy's `spec` has it."""


class Overrides:
    def __init__(self, store: Store, policy: str) -> None:
        self._store, self._policy = store, policy

    def set(self, rate: str | float, limit: str | None = None, key: object = None, *, own_period: bool = False) -> str:
        """Returns the limit's name. A bare number is per second, as in Celery, unless `own_period` is set."""
        chosen, which, override = self.resolve_override(rate, limit, key, own_period=own_period)
        self._change("set", [chosen], which, override.stored, which.label)
        return str(chosen["name"])

    def resolve_override(
        self, rate: str | float, limit: str | None, key: object, *, own_period: bool
    ) -> tuple[Described, Key, Rate]:
        """Returns the limit, key and rate that `set` would store for these arguments."""
        limits, which = self._limits(limit, key)
        count = bare_count(rate)
        slots = int(count) if count is not None and count.denominator == 1 else None
        if slots is None:
            limits = [one for one in limits if one["algorithm"] != Concurrency.algorithm] or limits
        if len(limits) > 1:
            choice = ", ".join(repr(one["name"]) for one in limits)
            raise ConfigurationError(f"policy {self._policy!r} has several limits; name one of {choice} with --limit")
        [chosen] = limits
        if chosen["algorithm"] != Concurrency.algorithm:
            like = self._get_rate_in_force(chosen, which) if own_period and count else None
            is_calendar, has_costs = chosen["algorithm"] == FixedWindow.algorithm, rule_has_costs(chosen["rule"])
            return chosen, which, Rate.parse(rate, like, calendar=is_calendar, has_costs=has_costs)
        if slots is None:
            raise ConfigurationError(f"{chosen['name']!r} is a concurrency: give a whole number, not {brief(rate)}")
        return chosen, which, Concurrency.read(slots)

    def unset(self, limit: str | None = None, key: object = None) -> None:
        self._change("unset", *self._limits(limit, key))

    def pause(self, key: object = None, duration: Duration | None = None) -> None:
        length = False if duration is None else microseconds(duration, "a pause")
        names = self._names()
        which = names.read(key)
        if self._store.run("adjust", encode([("pause", self._policy, names.member(which), length, which.label)]))[0]:
            raise ConfigurationError(
                f"policy {self._policy!r} has keys of several names, and a process of celery-governor 0.1.0 that "
                "cannot tell them apart: upgrade it first, or pause the whole policy"
            )

    def resume(self, key: object = None) -> None:
        which = self._names().read(key)
        self._store.adjust(*(("resume", self._policy, member) for member in {which.named, which.digest}))

    def stored_key(self, key: object) -> str:
        """What `names.matches` takes: "" for None, which stands for the whole policy."""
        names = self._names()
        return names.member(names.read(key))

    def _change(self, action: str, limits: list[Described], key: Key, *rest: str) -> None:
        rows = [(action, self._policy, key.digest, stored_name(one["name"]), one["keyed"], *rest) for one in limits]
        self._store.adjust(*rows)
        if not key.digest and any(one["keyed"] for one in limits):
            sweep(self._store)

    def _field(self, name: str) -> bytes | None:
        value: bytes | None = self._store.link.call("HGET", f"{self._store.prefix}policy:{self._policy}", name)
        return value

    def _names(self) -> Names:
        return Names(self._policy, self._field("keynames"))

    def _get_rate_in_force(self, limit: Described, key: Key) -> Rate:
        """For its period: the override of `key`, the override of all keys, the key's own rate, or the definition."""
        name = stored_name(limit["name"])
        if override := self._field(f"set:{name}:{key.digest}") or self._field(f"set:{name}:"):
            return Rate.from_stored(override.decode())
        live = (self._field(f"live:{name}") or b"").decode()
        periods = {replace(Rate.of_rule(rule), count=0) for rule in [limit["rule"], *live.split(",")] if rule}
        if Rate(0, 0) in periods:
            usage = json.loads(self._store.run("usage", self._policy, encode([name]), key.digest)).get(name)
            if key.digest and len(periods) == 1 and usage and not usage["guessed"]:
                return Rate(0, *map(int, usage["rate"][1:]))
            raise ConfigurationError(
                f'each key of {limit["name"]!r} has a rate of its own: give the period, as in "45/m"'
            )
        if len(periods) > 1:
            raise ConfigurationError(f"{limit['name']!r} has live definitions with different periods: give the period")
        return periods.pop()

    def _limits(self, name: str | None, key: object) -> tuple[list[Described], Key]:
        """The limits that fit a name and a key, either of which may be None."""
        if (spec := self._field("spec")) is None:
            raise ConfigurationError(f"Redis does not know the policy {self._policy!r}")
        limits: list[Described] = json.loads(spec)["limits"]
        if name is not None and name not in (known := [one["name"] for one in limits]):
            raise ConfigurationError(f"policy {self._policy!r}: {unknown('limit', name, known)}")
        limits = [one for one in limits if name in (None, one["name"]) and (key is None or one["keyed"])]
        if not limits:
            raise ConfigurationError(f"policy {self._policy!r}: only a limit with a key can be set for one key")
        names = self._names()
        which = names.read(key, {names.of[one["name"]] for one in limits if one["name"] in names.of})
        if which.name and not (limits := [one for one in limits if names.of.get(one["name"]) == which.name]):
            whose = "no limit is" if name is None else f"the limit {name!r} is not"
            raise ConfigurationError(f"policy {self._policy!r}: {whose} keyed by {which.name!r}")
        return limits, which
