"""Where a fixed window begins: a time zone, and the start of a billing cycle."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from difflib import get_close_matches
from functools import cache, lru_cache
from hashlib import blake2b
from zoneinfo import ZoneInfo, available_timezones

from governor.errors import ConfigurationError
from governor.model.rates import brief

YEARS_BACK, YEARS_AHEAD = 2, 8  # of a zone's changes that Redis is told of
_DAY = 86_400
_EPOCH = datetime(1970, 1, 1)
_OFFSET = re.compile(r"(?:utc|gmt)? ?([+-])([01]?\d|2[0-3])(?::?([0-5]\d))?", re.IGNORECASE)


@dataclass(frozen=True)
class Calendar:
    zone: tzinfo
    start: datetime | None
    """As the zone's clocks show it."""

    @classmethod
    def read(cls, tz: tzinfo | str | None, start: date | str | None) -> Calendar | None:
        """Without `tz`, a `start` that has a zone or an offset lends it. None stands for the Unix epoch."""
        if start is None:
            return None if tz is None else cls(_zone(tz), None)
        moment = _moment(start)
        zone = _zone(tz if tz is not None else moment.tzinfo or UTC)
        return cls(zone, moment.astimezone(zone).replace(tzinfo=None) if moment.tzinfo else moment)

    @property
    def number(self) -> int:
        """Names it in a rule."""
        zone = self.zone.key if isinstance(self.zone, ZoneInfo) else self.zone.utcoffset(None)
        return 1 + int.from_bytes(blake2b(f"{zone} {self.start}".encode(), digest_size=5).digest())

    def describe(self, year: int) -> str:
        """What calendar.lua needs in the years around this one."""
        offset = (self.start or datetime(2024, 1, 1)).replace(tzinfo=self.zone).utcoffset() or timedelta()
        fields: dict[str, object] = {"offset": offset.total_seconds(), "changes": _changes(self.zone, year)}
        if start := self.start:
            wall = (start - _EPOCH) // timedelta(microseconds=1)
            fields |= {"start": wall, "month": (start.year - 1970) * 12 + start.month - 1, "day": start.day - 1}
        return json.dumps(fields, separators=(",", ":"))


@lru_cache(maxsize=1024)
def _changes(zone: tzinfo, year: int) -> list[int]:
    """Unix times, each followed by the zone's offset from then on, in seconds. `zoneinfo` has no list of them."""

    def offset(moment: int) -> int:
        return int((datetime.fromtimestamp(moment, zone).utcoffset() or timedelta()).total_seconds())

    first, last = (int(datetime(y, 1, 1, tzinfo=UTC).timestamp()) for y in (year - YEARS_BACK, year + YEARS_AHEAD))
    changes = [first, offset(first)]
    for after in range(first, last, _DAY):
        if offset(after) != changes[-1]:
            before = after - _DAY
            while after - before > 1:
                middle = (before + after) // 2
                before, after = (middle, after) if offset(middle) == changes[-1] else (before, middle)
            changes += after, offset(after)
    return changes


def _zone(value: object) -> tzinfo:
    if isinstance(value, tzinfo):
        name = getattr(value, "key", None) or getattr(value, "zone", None)  # zoneinfo's, and pytz's
        if not name and (offset := value.utcoffset(None)) is not None:
            return timezone(offset)
        value = name or value
    if not isinstance(value, str):
        raise ConfigurationError(f'a time zone must be a name such as "Europe/Paris" or a ZoneInfo, not {brief(value)}')
    text = value.strip()
    if match := _OFFSET.fullmatch(text):
        return timezone(int(match[1] + "1") * timedelta(hours=int(match[2]), minutes=int(match[3] or 0)))
    spelling = text[:100].lower().replace(" ", "_")
    if spelling in ("utc", "z"):
        return UTC
    if spelling in _names():
        return ZoneInfo(_names()[spelling])
    cities = {known.rpartition("/")[2]: name for known, name in _names().items()} | _names()
    near = get_close_matches(spelling, cities, n=1, cutoff=0.8)
    advice = f"did you mean {cities[near[0]]!r}?" if near else 'give its IANA name, such as "America/Los_Angeles"'
    raise ConfigurationError(f"unknown time zone {brief(value)}; {advice}")


@cache
def _names() -> dict[str, str]:
    """Without `localtime`, which differs from one machine to the next."""
    return {name.lower(): name for name in sorted(available_timezones()) if name != "localtime"}


def _moment(value: object) -> datetime:
    moment = value
    if isinstance(value, str):
        with suppress(ValueError):
            moment = datetime.fromisoformat(re.sub(r" ?(UTC|Z)$", "Z", value.strip().upper()))
    elif isinstance(value, date) and not isinstance(value, datetime):
        moment = datetime(value.year, value.month, value.day)
    if not isinstance(moment, datetime) or not 1900 <= moment.year < 2200:
        wanted = 'a date or a datetime from 1900 to 2199, like "2031-01-31" or "2031-01-31T09:00"'
        raise ConfigurationError(f"start must be {wanted}, not {brief(value)}")
    return moment
