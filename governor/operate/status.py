"""A policy's state, read from Redis alone, as plain data."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from governor.model.amounts import to_units
from governor.model.demand import stored_name
from governor.model.limits import Concurrency
from governor.model.rates import SECOND, Rate, rule_has_costs
from governor.operate.binding import reconsider
from governor.operate.drain_estimate import estimate_drain
from governor.operate.reading import PolicyReading, read_policies
from governor.operate.results import Hold, KeyCount, LimitStatus, Override, PolicyStatus
from governor.operate.throughput import get_current_rate
from governor.store.declarer import BEAT, rate_text
from governor.store.names import Key, Names
from governor.store.store import Store, encode

_OPEN_ENDED = 2**52
_PLAN_PERIOD = 86_400 * SECOND  # a guess, since each key has its own


class State:
    """One reading of a policy."""

    def __init__(self, store: Store, reading: PolicyReading) -> None:
        self._store, self.name, self._now = store, (name := reading.name), reading.now
        self._reading, self._reply, self._fields = reading, reading.reply, reading.fields
        self._spec = json.loads(self._fields.get("spec", '{"limits": [], "shadow": false}'))
        stored = self._fields.get("keynames")
        self.names, key_names = (
            Names(name, stored.encode() if stored else None),
            json.loads(stored or "{}").get("all", ()),
        )
        self._key_names = [unquote(key_name) for key_name in key_names]
        self._sole_name = self._key_names[0] if len(key_names) == 1 else None

    @property
    def queues(self) -> set[str]:
        """Some that its tasks have come from."""
        return {queue for queue in (*self._reply.unseen, self._reply.queue) if queue}

    @property
    def is_forgotten(self) -> bool:
        """No worker has it any more, and nothing waits under it."""
        return "orphan" in self._fields and not self._count("waiting")

    @property
    def overridden(self) -> set[str]:
        return {field for field in self._fields if field.startswith("set:")}

    def status(self, key: Key | None = None) -> PolicyStatus:
        """`key` narrows it."""
        reading, count, key = self._reading, self._count, key or Key()
        keys = self._keys(key)
        waiting = sum(one["waiting"] for one in keys) if key.digest else count("waiting")
        drain = estimate_drain(self._store, reading, waiting, self.names.member(key) if key.digest else "")
        status = PolicyStatus(
            name=self.name,
            key=key.label or None,
            shadow=self._spec["shadow"],
            in_use=count("vouched") > self._now - 4 * BEAT * SECOND,
            retired="orphan" in self._fields,
            limits=self._limits(key),
            binding=drain.bottleneck,
            rate=get_current_rate(reading.history),
            history=reading.history,
            waiting=waiting,
            eligible=drain.eligible_count,
            in_broker=None,
            unseen=sorted(self._reply.unseen),
            running=self._reply.running,
            oldest_wait=reading.oldest_wait if waiting else 0.0,
            time_to_drain=drain.seconds,
            busiest_keys=keys[:5],
            overrides=list(self._overrides(key)),
            holds=self._holds(key),
            state_lost=(self._now - count("lost")) / SECOND if self._is_cautious() else None,
            admitted=count("admitted") - count("refunded"),
            refunded=count("refunded"),
            deferred=count("deferred"),
            overflowed=count("overflowed"),
            would_have_waited=count("shadowed"),
            waited_seconds=count("waited_ms") / 1000,
            waits={field[7:]: int(value) for field, value in self._fields.items() if field.startswith("waited:")},
        )
        return reconsider(status)

    def has_seen(self, key: Key) -> bool:
        """Whether the key waits, or has a use or an override on record."""
        used = any(figures["seen"] for figures in self._usage(key).values())
        return used or any(self._keys(key)) or any(one["key"] for one in self._overrides(key))

    def is_held(self, key: Key) -> bool:
        """Whether that very key, or with none the whole policy, has something for `resume` to end."""
        wary = self._is_cautious() or self._count("heard") > self._now
        return bool(self._ends({key.digest, key.named})) or (wary and not key.digest)

    def named(self, label: str) -> str:
        """0.1.0 stored a key's text without its name."""
        only = self._sole_name
        return f"{only}={label}" if only and not label.startswith(f"{only}=") else label

    def _count(self, field: str) -> int:
        return int(self._fields.get(field, 0))

    def _keys(self, key: Key) -> list[KeyCount]:
        rows = self._combinations(key) if key.digest else self._reply.keys
        return [KeyCount(key=self.named(label), waiting=n) for label, n in sorted(rows, key=lambda row: -row[1])]

    def _combinations(self, key: Key) -> Iterator[tuple[str, int]]:
        """Tasks are counted by all of their keys together, so with several names a key may be in many counts."""
        call, counts = self._store.link.call, f"{self._store.prefix}waiting:{self.name}"
        if self._sole_name:
            yield from [(key.label, int(float(count)))] if (count := call("ZSCORE", counts, key.digest)) else ()
            return
        cursor, found = None, {}
        while cursor != b"0":
            cursor, rows = call("ZSCAN", counts, cursor or 0, "MATCH", f"*{key.digest}*", "COUNT", 1000)
            labels = call("HMGET", f"{self._store.prefix}labels:{self.name}", *rows[::2]) if rows else ()
            for member, count, label in zip(rows[::2], rows[1::2], labels, strict=True):
                text = (label or b"").decode(errors="replace")
                if f", {key.label}, " in f", {text}, " or f"{key.name}=" not in text:
                    found[member] = text, int(float(count))
        yield from found.values()

    def _usage(self, key: Key) -> dict[str, dict[str, Any]]:
        keyed = [one["name"] for one in self._spec["limits"] if one["keyed"] and self._has_key(one["name"], key)]
        if not (key.digest and keyed):
            return {}
        usage: dict[str, dict[str, Any]] = json.loads(
            self._store.run("usage", self.name, encode([stored_name(name) for name in keyed]), key.digest)
        )
        return usage

    def _has_key(self, limit: str, key: Key) -> bool:
        return key.name in (None, self.names.of.get(limit))

    def _limits(self, key: Key) -> list[LimitStatus]:
        usage = self._reply.usage | self._usage(key)
        return [self._limit(limit, usage.get(stored_name(limit["name"])), key) for limit in self._spec["limits"]]

    def _limit(self, limit: dict[str, Any], figures: dict[str, Any] | None, key: Key) -> LimitStatus:
        name, stored, rule = limit["name"], stored_name(limit["name"]), limit["rule"]
        override = self._fields.get(f"set:{stored}:")
        chosen = (self._has_key(name, key) and self._fields.get(f"set:{stored}:{key.digest}")) or override
        rate = Rate.from_stored(chosen) if chosen else Rate.of_rule(rule)
        if figures and not rate.count and not figures["guessed"]:
            rate = Rate(figures["rate"][0], *map(int, figures["rate"][1:]))
        known = figures if figures and rate.count else {}
        learned = known.get("learned")
        live = self._fields.get(f"live:{stored}", "").split(",")
        return LimitStatus(
            name=name,
            algorithm=limit["algorithm"],
            rate=limit["rate"],
            override=rate_text(Rate.from_stored(override)) if override else None,
            learned=_rounded(Rate(learned, int(known["rate"][1]))) if learned else None,
            also=[rate_text(Rate.of_rule(other)) for other in live if other and other != rule],
            keyed=limit["keyed"],
            key_name=self.names.of.get(name),
            costs=rule_has_costs(rule),
            in_force=rate_text(rate),
            per_second=rate.per_second if rate.period else None,
            used=to_units(figures["used"]) if figures else None,
            remaining=to_units(known["left"]) if known else None,
            resets_in=figures["resets"] / SECOND if figures and limit["algorithm"] != Concurrency.algorithm else None,
        )

    def _overrides(self, key: Key) -> Iterator[Override]:
        for field in sorted(self.overridden):
            _, limit, digest = field.split(":")
            if not (digest and key.digest) or (digest == key.digest and self._has_key(unquote(limit), key)):
                label = self._fields.get(f"label:{field}", "") if digest else None
                yield Override(limit=unquote(limit), key=label, rate=rate_text(Rate.from_stored(self._fields[field])))

    def _holds(self, key: Key) -> list[Hold]:
        flat = list(self._reply.holds)
        ends = self._ends({"", key.digest, key.named}) if key.digest else dict(zip(flat[::2], flat[1::2], strict=True))
        return [self._hold(member, float(end), key) for member, end in ends.items()]

    def _ends(self, keys: set[str]) -> dict[str, Any]:
        members = sorted(f"{kind}:{key}" for kind in ("pause", "retry") for key in keys)
        scores = self._store.link.call("ZMSCORE", f"{self._store.prefix}holds:{self.name}", *members)
        return {member: end for member, end in zip(members, scores, strict=True) if float(end or 0) > self._now}

    def _hold(self, member: str, ends: float, asked: Key) -> Hold:
        kind, _, key = member.partition(":")
        name, equals, digest = key.rpartition("=")
        label = self._fields.get(f"label:{member}", "")
        if kind == "retry" and name:  # the label is that of all of a task's keys
            label = next((part for part in self._split_label(label) if part.startswith(f"{unquote(name)}=")), "")
        label = asked.label or self.named(label or f"{unquote(name)}{equals}#{digest[:6]}")
        return Hold(
            kind="pause" if kind == "pause" else "retry_after",
            key=label if key else None,
            seconds=None if ends > _OPEN_ENDED else max(0.0, (ends - self._now) / SECOND),
        )

    def _split_label(self, label: str) -> list[str]:
        return re.split(f", (?=(?:{'|'.join(map(re.escape, self._key_names))})=)", label)

    def _is_cautious(self) -> bool:
        rates = [Rate.of_rule(one["rule"]) for one in self._spec["limits"] if one["algorithm"] != Concurrency.algorithm]
        longest = max((rate.period or _PLAN_PERIOD for rate in rates), default=0)
        return "lost" in self._fields and self._now < self._count("lost") + longest


def names(store: Store) -> list[str]:
    return sorted(name.decode() for name in store.link.call("SMEMBERS", store.prefix + "policies"))


def states(store: Store, policies: Sequence[str]) -> Iterator[State]:
    return (State(store, reading) for reading in read_policies(store, policies))


def state(store: Store, name: str) -> State:
    return next(states(store, [name]))


def read(store: Store, name: str) -> PolicyStatus:
    return state(store, name).status()


def _rounded(rate: Rate) -> str:
    return str(Rate(float(f"{rate.count:.3g}"), rate.period))
