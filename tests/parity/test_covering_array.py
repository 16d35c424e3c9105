"""The scenarios cover every valid pair of values, and the values are settings that exist."""

from itertools import combinations, product

from celery.app.defaults import DEFAULTS
from kombu.transport import redis

from tests.parity.cases import CASES
from tests.parity.covering_array import build_covering_array
from tests.parity.dimensions import DIMENSIONS, REDIS, Value
from tests.parity.test_scenarios import SCENARIOS


def is_valid(row):
    return all(
        row[other] in allowed
        for dimension, name in row.items()
        for other, allowed in DIMENSIONS[dimension][name].requires.items()
        if other in row
    )


def get_pairs(rows):
    return {frozenset(pair) for row in rows for pair in combinations(row.items(), 2)}


def test_every_valid_pair_is_in_a_scenario():
    """An exhaustive search, which shares no code with the generator, finds no valid row with an uncovered pair."""
    constrained = {dimension for dimension, values in DIMENSIONS.items() for value in values.values() if value.requires}
    constrained |= {other for values in DIMENSIONS.values() for value in values.values() for other in value.requires}

    def has_valid_row(row):
        if not is_valid(row):
            return False
        dimension = next((dimension for dimension in DIMENSIONS if dimension in constrained - row.keys()), None)
        return dimension is None or any(has_valid_row(row | {dimension: name}) for name in DIMENSIONS[dimension])

    all_pairs = {
        frozenset(zip(dimensions, names, strict=True))
        for dimensions in combinations(DIMENSIONS, 2)
        for names in product(*(DIMENSIONS[dimension] for dimension in dimensions))
    }
    assert all(is_valid(scenario) and scenario.keys() == DIMENSIONS.keys() for scenario in SCENARIOS)
    assert [dict(pair) for pair in all_pairs - get_pairs(SCENARIOS) if has_valid_row(dict(pair))] == []


def test_every_value_is_in_a_scenario():
    for dimension, values in DIMENSIONS.items():
        assert {scenario[dimension] for scenario in SCENARIOS} == values.keys()


def test_each_case_meets_every_value_that_it_applies_to():
    missing = []
    for name, case in CASES.items():
        covered = {item for scenario in SCENARIOS if case.applies_to(scenario) for item in scenario.items()}
        for dimension, values in DIMENSIONS.items():
            for value in values:
                variants = (type(scenario)(scenario | {dimension: value}) for scenario in SCENARIOS)
                if (dimension, value) not in covered and any(
                    is_valid(row) and case.applies_to(row) for row in variants
                ):
                    missing.append((name, dimension, value))
    assert missing == []


def test_a_pair_that_no_row_can_contain_is_left_out():
    dimensions = {
        "a": {"a0": Value({"c": {"c0"}}), "a1": Value()},
        "b": {"b0": Value({"c": {"c1"}}), "b1": Value()},
        "c": {"c0": Value(), "c1": Value()},
    }
    rows = {"".join(row.values()) for row in build_covering_array(dimensions)}
    assert {"a0b1c0", "a1b0c1"} <= rows <= {"a0b1c0", "a1b0c1", "a1b1c0", "a1b1c1"}


def test_settings_and_requirements_name_what_exists():
    for values in DIMENSIONS.values():
        for value in values.values():
            assert all(name in DEFAULTS or name.startswith("governor_") for name in value.settings)
            assert all(allowed <= DIMENSIONS[other].keys() for other, allowed in value.requires.items())
            if value.requires.get("broker", set()) >= REDIS:
                assert value.transport_options.keys() <= set(redis.Channel.from_transport_options)
