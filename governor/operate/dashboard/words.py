"""Figures and users' text, as the pages write them. The templates escape all of it."""

import re
from collections.abc import Callable

from governor.model.keys import digest
from governor.operate.results import LimitStatus
from governor.operate.view import counted, format_count, printable

_UNITS = ((86_400, "d"), (3600, "h"), (60, "m"), (1, "s"))
_STAND_IN = re.compile(r"\*\*\*[\w-]{6}|(^|=)#[\w-]{6}$|.{57}\.\.\.$")


def each_key(keys: str) -> list[str]:
    """A task with several keys is shown as `tenant=7, endpoint=3`."""
    return re.split(r", (?=[\w.-]+=)", keys)


def is_stand_in(key: str) -> bool:
    """Whether `status` has masked the key or cut it short. Handed back, it would name another key."""
    return bool(_STAND_IN.search(key))


def is_nameable(key: str | None) -> bool:
    """Whether a link or a button can name the key by the text that `status` shows."""
    return bool(key and key == key.strip() and key.isprintable() and not (is_stand_in(key) or key.endswith("=None")))


def number(value: float | None) -> str:
    if value is None:
        return "?"
    return f"{value:,.0f}" if abs(value) >= 10 else f"{round(value, 1):g}" if abs(value) >= 1 else format_count(value)


def pace(per_second: float) -> str:
    length, unit = next((one for one in reversed(_UNITS) if not 0 < per_second * one[0] < 1), _UNITS[0])
    return f"{number(per_second * length)}/{unit}"


def span(seconds: float | None) -> str:
    """In its two largest units, as in "2h 5m"."""
    if seconds is None:
        return "unknown"
    left, parts = round(seconds), list[str]()
    for length, unit in _UNITS:
        count, left = divmod(left, length)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(parts[:2]).strip() or ("<1s" if seconds > 0 else "0s")


def rate(written: str) -> str:
    return re.sub(r"^\d+", lambda digits: f"{int(digits[0]):,}", written)


def in_force(limit: LimitStatus) -> str:
    written = rate(limit["learned"] or limit["in_force"])
    return f"{written} at once" if limit["algorithm"] == "concurrency" and written[0].isdigit() else written


FILTERS: dict[str, Callable[..., object]] = {
    write.__name__: write for write in (printable, each_key, number, counted, pace, span, rate, in_force, digest)
}
