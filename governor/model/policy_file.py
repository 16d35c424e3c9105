"""Policies from a TOML file, through the same constructors as policies in code."""

import inspect
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from governor.errors import ConfigurationError
from governor.model.limits import ALGORITHMS, Limit
from governor.model.policy import Policy, unknown

MAX_BYTES = 4 * 2**20
_CHOICES = ("refill", "on_outage")


def load_policies(path: str | Path) -> list[Policy]:
    with _at(str(path)):
        try:
            if Path(path).stat().st_size > MAX_BYTES:
                raise ConfigurationError("the file is over 4 MiB")
            document = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ConfigurationError(error.strerror) from None
        except UnicodeDecodeError:
            raise ConfigurationError("the file is not UTF-8; save it as UTF-8") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise ConfigurationError(f"not valid TOML: {error}") from None
        tables = _fields(document, {"policy"}, "table").get("policy")
        if not tables or not isinstance(tables, dict):
            raise ConfigurationError("no [policy.NAME] table")
        return [_policy(name, table) for name, table in tables.items()]


def _policy(name: str, table: object) -> Policy:
    with _at(f"policy {name!r}"):
        if isinstance(table, dict) and "limits" not in table and any(isinstance(v, dict) for v in table.values()):
            raise ConfigurationError('no limits; a name with a dot needs quotes, as in [policy."mail.bulk"]')
        fields = _fields(table, set(inspect.signature(Policy).parameters) - {"name"}, "field")
        rows = fields.pop("limits", [])
        limits = [_limit(place, row) for place, row in enumerate(rows if isinstance(rows, list) else [rows], 1)]
    return Policy(name, *limits, **fields)


def _limit(place: int, row: object) -> Limit:
    with _at(f"limits, entry {place}"):
        every = {name for kind in ALGORITHMS.values() for name in inspect.signature(kind).parameters}
        fields = _fields(row, every | {"algorithm"}, "field")
        if "algorithm" not in fields:
            raise ConfigurationError("the field 'algorithm' is missing")
        kind = ALGORITHMS[_spelling(fields.pop("algorithm"), set(ALGORITHMS), "algorithm")]
        parameters = inspect.signature(kind).parameters
        for name in fields.keys() - parameters.keys():
            raise ConfigurationError(f"{kind.algorithm} has no field {name!r}; it has {', '.join(parameters)}")
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty and name not in fields:
                raise ConfigurationError(f"the field {name!r} is missing")
        return kind(**fields)


def _fields(table: object, known: set[str], what: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ConfigurationError("must be a table of fields")
    fields = {}
    for written, value in table.items():
        if (name := _spelling(written, known, what)) in fields:
            raise ConfigurationError(f"the {what} {name!r} is given twice")
        if isinstance(value, str):
            value = value.strip().lower() if name in _CHOICES else value.strip()
        fields[name] = value
    return fields


def _spelling(written: object, known: set[str], what: str) -> str:
    """The known name that `written` is, but for letter case, spaces, hyphens and underscores."""
    bare = re.sub(r"[\s_-]", "", str(written)).lower()
    for name in known:
        if name.replace("_", "") == bare:
            return name
    raise ConfigurationError(unknown(what, written, known))


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except ConfigurationError as error:
        raise ConfigurationError(f"{place}: {error}") from None
