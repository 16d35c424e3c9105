"""Counts and costs as Redis stores them: thousandths of a unit, with up to six decimal places."""

import math
from decimal import Decimal
from numbers import Real

UNIT = 1000
MAX_COUNT = 10**12  # in thousandths this still fits a Lua number exactly
BILLION = 10**9
_BILLIONTHS_PER_THOUSANDTH = BILLION // UNIT


def parse_billionths(value: object) -> int | None:
    """Return `value` in billionths, rounded up, or None if it is not a finite number from 0 to 1e12."""
    if not isinstance(value, int | Real | Decimal | str) or isinstance(value, bool):
        return None
    try:
        number = float(value)
    except ValueError, OverflowError:
        return None
    if not 0 <= number <= MAX_COUNT:
        return None
    # Digits past the 15th, or below 1e-15, are floating-point error: 0.1 + 0.2 costs 0.3. A positive cost is never 0.
    return max(math.ceil(Decimal(f"{round(number, 15):.15g}") * BILLION), int(number > 0))


def parse_cost(value: object) -> float | None:
    """Return `value` in thousandths, rounded up to nine decimal places, or None if `parse_billionths` rejects it."""
    if type(value) is int and 0 <= value <= MAX_COUNT:
        return value * UNIT
    billionths = parse_billionths(value)
    return None if billionths is None else to_thousandths(billionths)


def to_thousandths(billionths: int) -> float:
    """The result is an `int` if it is integral, so that it serializes without a decimal point."""
    quotient, remainder = divmod(billionths, _BILLIONTHS_PER_THOUSANDTH)
    return billionths / _BILLIONTHS_PER_THOUSANDTH if remainder else quotient


def to_billionths(thousandths: float) -> int:
    return round(Decimal(repr(thousandths)) * _BILLIONTHS_PER_THOUSANDTH)


def to_units(thousandths: float) -> float:
    """Convert a stored amount to the limit's own units, to nine decimal places. An integral result is an `int`."""
    billionths = to_billionths(thousandths)
    return billionths / BILLION if billionths % BILLION else billionths // BILLION


def format_amount(thousandths: float) -> str:
    """Format a stored amount in the limit's own units, without an exponent."""
    return f"{Decimal(repr(to_units(thousandths))):f}"
