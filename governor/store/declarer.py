"""Keeps Redis told of a process's policies, and notices when Redis has forgotten them."""

import logging
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal

from governor.errors import ConfigurationError, StoreError
from governor.model.demand import stored_name
from governor.model.keys import digest
from governor.model.limits import FixedWindow, Limit
from governor.model.policy import Policy
from governor.model.rates import SECOND, UNIT, Rate
from governor.store import names
from governor.store.server import Server
from governor.store.store import Store, encode
from governor.store.sweep import sweep_aside

BEAT = 2.0  # seconds between declarations; Redis gives up on a definition after four of them
LONGEST_SPARED = 30.0  # seconds; only by declaring does a process learn that Redis has lost its state
logger = logging.getLogger("governor")


class Declarer:
    """A reader, such as the command line, only fills in what Redis lacks."""

    def __init__(self, store: Store, role: Literal["worker", "caller", "reader"]) -> None:
        self._store, self._role = store, role
        self._born: dict[str, int] = {}
        self._rows: dict[str, dict[str, Any]] = {}
        self._server, self._server_known_until = Server(), 0.0
        self._patient_until = self._declared_at = 0.0
        self._logged_eviction_at = 0

    def declare(self, policies: Sequence[Policy], *, settled: bool = False) -> dict[str, int]:
        """Returns how many tasks wait under each."""
        try:
            return self._declare(policies, settled)
        except StoreError:  # after an outage every definition looks dead, so the others get time to come back
            self._patient_until = time.monotonic() + 2 * BEAT
            raise

    def is_spared(self, policies: Sequence[Policy]) -> bool:
        """Whether another process has just declared the very same, as in a large fleet one always has."""
        if time.monotonic() > self._declared_at + LONGEST_SPARED or any(p.name not in self._born for p in policies):
            return False
        key = f"{self._store.prefix}declared:{digest(' '.join(self._rows[p.name]['id'] + p.name for p in policies))}"
        try:
            return not self._store.link.call("SET", key, "", "NX", "PX", 250)
        except StoreError:  # a full Redis still takes a declaration
            return False

    def _declare(self, policies: Sequence[Policy], settled: bool) -> dict[str, int]:
        if time.monotonic() > self._server_known_until:
            self._server, self._server_known_until = Server.of(self._store), time.monotonic() + 5 * BEAT
        first = any(policy.name not in self._born for policy in policies)
        if first and self._role != "reader" and (fault := self._server.fault(policies)):
            raise ConfigurationError(fault)
        if policies and not self._born and self._role == "worker" and (risk := self._server.describe_eviction()):
            logger.warning("%s.", risk)
        request = {"role": self._role, "first": first, "settled": settled, "eviction": self._server.evicted_keys}
        rest = {"patient": time.monotonic() < self._patient_until, "policies": [self._row(p) for p in policies]}
        calendars = self._calendars(policies)
        answers, must_sweep, evicted_at = self._store.timed("declare", encode(request | rest | calendars))
        if calendars != (right := self._calendars(policies)):  # this machine's clock is in another year than Redis's
            self._store.run("declare", encode(request | {"settled": False, "policies": []} | right))
        if must_sweep and self._role != "reader":
            sweep_aside(self._store)
        self._log_eviction(evicted_at)
        waiting, forgotten, self._declared_at = {}, [], time.monotonic()
        for policy, (born, lost, count) in zip(policies, answers, strict=True):
            self._born[policy.name], waiting[policy.name] = born, count
            if lost:
                forgotten.append(policy.name)
        if forgotten:
            logger.error(
                "Redis lost the limiter's state, with any parked tasks. Unless a policy has "
                'on_outage="allow", its budget counts as spent; `celery governor resume POLICY` lifts that. '
                "Policies: %s",
                ", ".join(map(repr, forgotten)),
            )
        return waiting

    def _log_eviction(self, evicted_at: int) -> None:
        """Logs a recent eviction, at most once a minute."""
        if evicted_at > max(self._logged_eviction_at + 60 * SECOND, self._store.now() - 60 * SECOND):
            self._logged_eviction_at = evicted_at
            logger.error(
                "Redis has evicted some of the limiter's keys. A budget that was evicted counts as spent, and waiting "
                "tasks are enqueued again. Set maxmemory-policy to noeviction."
            )

    def _calendars(self, policies: Sequence[Policy]) -> dict[str, object]:
        limits = (limit for policy in policies for limit in policy.limits.values())
        calendars = {limit.calendar for limit in limits if isinstance(limit, FixedWindow) and limit.calendar}
        year = datetime.fromtimestamp(self._store.now() // SECOND, UTC).year
        return {"calendars": {one.number: one.describe(year) for one in calendars}} if calendars else {}

    def _row(self, policy: Policy) -> dict[str, Any]:
        if policy.name not in self._rows:
            spec = {
                "limits": [_describe(name, limit) for name, limit in policy.limits.items()],
                "shadow": policy.shadow,
                "bounds": [policy.max_waiting, policy.max_wait],
            } | {name: value for name in ("adaptive", "reserve") if (value := getattr(policy, name))}
            self._rows[policy.name] = {
                "name": policy.name,
                "spec": encode(spec),
                "names": names.describe(policy),
                "id": digest(encode([spec, names.describe(policy)])),
                "limits": {stored_name(name): limit.rule for name, limit in policy.limits.items()},
                "max_waiting": "" if policy.max_waiting is None else str(policy.max_waiting),
                "max_wait": "" if policy.max_wait is None else str(policy.max_wait),
                "reserve": str(policy.reserve or ""),
                "adaptive": "1" * policy.adaptive,
                "cautious": policy.on_outage == "defer",
            }
        return self._rows[policy.name] | {"born": self._born.get(policy.name, False)}


def _describe(name: str, limit: Limit) -> dict[str, object]:
    return {
        "name": name,
        "algorithm": limit.algorithm,
        "rate": rate_text(Rate.of_rule(limit.rule)),
        "keyed": limit.key is not None,
        "rule": limit.rule,
    }


def rate_text(rate: Rate) -> str:
    """As `status` shows a rule's rate. Slots have no period, and a rate that is left to plans has no count."""
    return str(rate if rate.period else rate.count // UNIT) if rate.count else "by plan"
