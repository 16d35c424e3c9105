"""The part of a policy's limits that is kept for urgent work."""

import math
from collections.abc import Mapping
from contextlib import suppress

from governor.errors import ConfigurationError
from governor.model.amounts import UNIT, parse_cost, to_billionths
from governor.model.limits import Concurrency, LeakyBucket, Limit, RateLimit
from governor.model.rates import brief


def read_reserve(value: float | str, limits: Mapping[str, Limit]) -> float:
    """Reads 0.2 or "20%", and checks that it leaves room for ordinary work."""
    text, share = str(value).strip(), math.nan
    with suppress(ValueError):
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= share < 1:
        raise ConfigurationError(f'reserve must be a share from 0 to below 1, like 0.2 or "20%", not {brief(value)}')
    for name, limit in limits.items():
        size, cost = _size_and_cost(limit)
        if size and to_billionths(size * (1 - share)) < to_billionths(cost):
            raise ConfigurationError(
                f"a reserve of {share:g} leaves {size * (1 - share) / UNIT:g} of the limit {name!r}, "
                "which is no room for one ordinary task"
            )
    return share


def _size_and_cost(limit: Limit) -> tuple[float, float]:
    """What a limit can save up, if that is known here, and the minimum cost of one task."""
    if isinstance(limit, Concurrency):
        return 0 if limit.plan else limit.n * UNIT, UNIT
    if not isinstance(limit, RateLimit) or isinstance(limit, LeakyBucket):
        return 0, 0
    return limit.capacity, 0 if isinstance(limit.cost, str) else parse_cost(limit.cost) or 0
