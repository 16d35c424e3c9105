"""The limits that answer to a name: "tokens" takes in "tokens-per-tenant" and "tokens-2"."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

from governor.model.demand import Charge, Entry


def answering(names: Iterable[str], name: str) -> set[str]:
    return {one for one in names if re.fullmatch(rf"{re.escape(name)}(-per-.+|-\d+)?", one)}


def charges_named(entry: Entry, name: str) -> list[Charge]:
    """The charge of the limit with this very name, or else those of the limits that answer to it."""
    charges = {unquote(charge.limit): charge for charge in entry.charges}
    return [charges[one] for one in ([name] if name in charges else sorted(answering(charges, name)))]


def limits_for(entry: Entry, quota: str) -> list[str]:
    """Every limit that a vendor's quota could mean. A cost's name has underscores where a header has hyphens."""
    spelt = {charge.limit: unquote(charge.limit).lower().replace("_", "-") for charge in entry.charges}
    names = answering(spelt.values(), quota)
    return [limit for limit, name in spelt.items() if name in names]
