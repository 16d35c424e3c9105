"""HTTP header syntax: the containers that clients return, and fields whose value is a list."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeIs, runtime_checkable

MAX_FIELD_LENGTH = 8192
"""Of one line's name plus value. A longer line is ignored, which bounds the time to parse it."""

_LIST_MEMBER = re.compile(r'(?:"(?:\\.|[^"\\])*"|[^,"])+')
_PARAMETER = re.compile(r'(?:"(?:\\.|[^"\\])*"|[^;"])+')
# Neither a thousands separator nor the comma after an HTTP date's weekday separates two values.
_VALUE_SEPARATOR = re.compile(r"(?<=\d),(?= |\d+;)|(?<=[smhZT]),")


@runtime_checkable
class HeaderItems(Protocol):
    """Not `Mapping`, which the headers of urllib and of some other clients are not."""

    def items(self) -> Iterable[tuple[Any, Any]]: ...


Headers = HeaderItems | Sequence[Sequence[str | bytes]]


def is_headers(value: object) -> TypeIs[Headers]:
    """Whether `value` has `items()`, or is a list or tuple of (name, value) pairs."""
    if isinstance(value, list | tuple):
        return all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value)
    return isinstance(value, HeaderItems)


def normalize_headers(headers: Headers) -> dict[str, str]:
    """Returns the fields by lowercase name. The lines of a repeated field are joined with commas."""
    lines: dict[str, list[str]] = {}
    for raw_name, raw_value in headers.items() if isinstance(headers, HeaderItems) else headers:
        name = decode_text(raw_name).lower().replace("_", "-")
        for line in map(decode_text, raw_value if isinstance(raw_value, list | tuple) else [raw_value]):
            if len(name) + len(line) <= MAX_FIELD_LENGTH:
                lines.setdefault(name, []).append(" ".join(line.split()))  # also unfolds a continuation line
    return {name: ", ".join(values) for name, values in lines.items()}


def split_values(field: str) -> list[str]:
    """Splits a list of numbers, durations or dates, such as `1, 15000`."""
    return [value.strip() for value in _VALUE_SEPARATOR.split(field)]


def parse_list(field: str) -> list[tuple[str, dict[str, str]]]:
    """Parses a structured list, such as `"burst";r=0;t=5, "daily";r=90`, into each member's value and parameters."""
    members = []
    for member in _LIST_MEMBER.findall(field):
        value, *parameters = _PARAMETER.findall(member) or [""]
        pairs = (parameter.partition("=") for parameter in parameters)
        members.append((value.strip(' "'), {key.strip().lower(): text.strip(' "') for key, _, text in pairs}))
    return members


def decode_text(value: object) -> str:
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip()
