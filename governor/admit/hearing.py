"""What a vendor says of its quota, passed on to the fleet."""

import logging
from collections import OrderedDict
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from governor.admit.naming import charges_named, limits_for
from governor.errors import DemandError, StoreError
from governor.model.demand import Charge, Demand, Entry
from governor.model.header_fields import Headers, is_headers
from governor.model.policy import unknown
from governor.model.rates import SECOND, UNIT
from governor.model.retry_after import LONGEST_HOLD, RetryAfter
from governor.model.vendor import Quota, When, quota_of, quotas_in
from governor.store.records import Answer
from governor.store.store import Store, encode

LONG_HOLD = 60  # seconds; a longer hold is logged
LONGEST_RESET = 367 * 86_400  # seconds; a later one is garbled
REMEMBERED = 4096

logger = logging.getLogger("governor")
_observed: OrderedDict[tuple[str, int, int], int] = OrderedDict()
"""When each recent admission last observed. A task's next reply is to a call that it made after that."""


class Hearing:
    """For one admitted call. With no `answer`, nothing was charged."""

    def __init__(self, store: Store, entries: list[Entry], answer: Answer | None) -> None:
        self._store, self._entries, self._answer = store, entries, answer
        self._binding = [entry for entry in entries if not entry.shadow]

    def hold(self, refusal: RetryAfter) -> bool:
        """Holds the policies for as long as the vendor asked, and learns. Returns whether there was any to hold.

        Where the refusal gave no time, its `seconds` become those of the fleet's back-off.
        """
        if not (held := self._to_hold(refusal)):
            return False
        length = not refusal.backs_off and round(refusal.seconds * SECOND)
        charged = self._answer.time if self._answer else False
        rows = [(e.policy, "" if refusal.everyone else c.key, c.limit) for e, charges in held for c in charges]
        min_back_off = round(refusal.min_back_off_seconds * SECOND)
        actions = [("hold", *row, length, charged, min_back_off) for row in rows]
        longest = max(self._store.run("adjust", encode(actions)))
        refusal.seconds = longest / SECOND if refusal.backs_off else refusal.seconds
        for policy in sorted({row[0] for row in rows}) if refusal.seconds > LONG_HOLD else ():
            whose = "one key" if all(key for name, key, _ in rows if name == policy) else "every task"
            logger.warning("RetryAfter holds %s of policy %r for %.0f s", whose, policy, refusal.seconds)
        news = [
            _news(entry, refusal.quotas, refusal.limit) | {"refused": _refused(entry, charges, refusal, longest)}
            for entry, charges in held
        ]
        _, _, aside = self._tell(news, charged)
        refusal.counts, refusal.aside = not aside, aside / SECOND
        return True

    def observe(
        self,
        headers: Headers | None = None,
        *,
        limit: str | float | None = None,
        remaining: float | str | None = None,
        reset: When | None = None,
    ) -> None:
        """Brings the budget down to what the vendor says is left. `limit` is a limit's name, or the quota's size."""
        if not (headers is None or is_headers(headers)):
            raise DemandError(f"cannot observe a {type(headers).__name__}: give the reply's headers")
        name = limit if isinstance(limit, str) and (self._has(limit) or not limit.strip().isdecimal()) else None
        if name is not None and not self._has(name):
            return _warn_once(f"observe: {unknown('limit', name, self._names())}")
        quotas = quota_of(limit if name is None else None, remaining, reset)
        quotas += [] if headers is None else quotas_in(headers)
        if not (quotas and self._binding):
            return None
        charged = self._answer.time if self._answer else 0
        admission = (self._store.prefix, id(self._entries), charged)
        earlier = _observed.pop(admission, None) if self._answer else None
        try:
            news = [_news(entry, quotas, name) for entry in self._binding]
            now, matched, _ = self._tell(news, earlier or charged, again=earlier is not None)
        except StoreError as error:  # the work is done, and failing it now would repeat it
            return logger.warning("What the vendor said of its quota was not recorded: %s", error)
        _observed[admission] = now
        if len(_observed) > REMEMBERED:
            _observed.popitem(last=False)
        if not matched:
            policy = self._binding[0].policy
            _warn_once(f"observe: no limit of policy {policy!r} matches these headers; name one, or give `limit`")
        return None

    def _tell(self, news: list[dict[str, Any]], at: int, again: bool = False) -> list[int]:
        call = {"at": at, "remaining": self._answer.remaining if self._answer else 0, "again": again}
        return list(self._store.run("hear", encode(_given(call | {"at": at or None, "policies": news}))))

    def _has(self, limit: str) -> bool:
        return any(charges_named(entry, limit) for entry in self._entries)

    def _names(self) -> set[str]:
        return {unquote(charge.limit) for entry in self._binding for charge in entry.charges}

    def _to_hold(self, refusal: RetryAfter) -> list[tuple[Entry, list[Charge]]]:
        """Each policy, with the charges whose keys to hold; one with no key stands for the whole policy."""
        if refusal.limit and self._has(refusal.limit):
            return [(entry, named) for entry in self._binding if (named := charges_named(entry, refusal.limit))]
        if refusal.limit:  # the vendor has still refused, so hold as if no limit had been named
            logger.warning("RetryAfter: %s", unknown("limit", refusal.limit, self._names()))
        return [(entry, [c for c in entry.charges if c.key] or entry.charges[:1]) for entry in self._binding]


def _news(entry: Entry, quotas: list[Quota], limit: str | None) -> dict[str, Any]:
    """Each quota, with the limits that it could mean. One that has no name is for `limit`, or else counts calls."""
    readings = []
    for quota in quotas:
        reset, unnamed = quota.reset, entry.charges if limit is None else charges_named(entry, limit)
        if reset and not (abs(reset.seconds) <= LONGEST_RESET and (reset.stamp or reset.seconds >= 0)):
            continue
        reading = {
            "limits": limits_for(entry, quota.name) if quota.name else [charge.limit for charge in unnamed],
            "counts_calls": not quota.name and limit is None,
            "left": round((quota.left or 0) * UNIT, 6),
            "most": quota.most and round(quota.most * UNIT, 6),
            "refills": quota.refills,
            "reset": reset and round(min(reset.seconds, LONGEST_HOLD) * SECOND),
            "period": quota.period_seconds and round(quota.period_seconds * SECOND),
            "stamp": reset and reset.stamp,
            "slack": SECOND if reset and reset.rounded else 0,
        }
        readings.append(_given(reading))
    return {"demand": Demand([entry]).text, "readings": readings}


def _refused(entry: Entry, held: list[Charge], refusal: RetryAfter, length: int) -> dict[str, Any]:
    """The limits that could be too fast, and the one whose key is held."""
    rates = [charge for charge in entry.charges if charge.cost is not False]
    keyed = bool(held[0].key) and not refusal.everyone
    suspects = [charge.limit for charge in rates if bool(charge.key) == keyed] or [charge.limit for charge in rates]
    named = [charge.limit for charge in charges_named(entry, refusal.limit or "") if charge in rates]
    # A daily quota can be half spent for hours, so its level is no evidence unless it is exhausted.
    depleted = [
        quota
        for quota in refusal.quotas
        if quota.is_exhausted or (quota.share_left < 0.5 and not (quota.reset and quota.reset.seconds > LONG_HOLD))
    ]
    spent = [limit for quota in depleted[:1] for limit in limits_for(entry, quota.name)]
    limits = named or [limit for limit in spent if limit in suspects] or suspects
    return {"limits": limits, "held": keyed and max(held, key=lambda c: c in rates).limit, "length": length}


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    """Lua takes JSON's null for true."""
    return {name: value for name, value in fields.items() if value is not None}


@lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    logger.warning(message)
