from decimal import Decimal
from operator import itemgetter

import pytest

from governor import Concurrency, ConfigurationError, DemandError, LeakyBucket, Policy, TokenBucket
from governor.model.demand import Demand
from governor.store.server import Server

PLAN = itemgetter("plan")


def demand(kind, plan):
    return Demand.of([Policy("api", kind(PLAN, key="k"))], {"k": 1, "plan": plan})


@pytest.mark.parametrize(
    ("kind", "typed", "clean"),
    [
        (LeakyBucket, " 1,000 RPM", "1000/m"),
        (LeakyBucket, Decimal(5), "5/s"),
        (Concurrency, "4", 4),
        (Concurrency, 4.0, 4),
    ],
)
def test_spellings(kind, typed, clean):
    assert demand(kind, typed).text == demand(kind, clean).text == Demand.parse(demand(kind, clean).text).text


@pytest.mark.parametrize("kind", [LeakyBucket, Concurrency])
@pytest.mark.parametrize("plan", [None, True, 0, -1, "sk-secret", "0/s", [1], float("nan"), 10**13, "9" * 9999])
def test_a_bad_plan_fails_its_call_and_is_not_quoted(kind, plan):
    with pytest.raises(DemandError, match=r"policy 'api': the \w+ function .*must return") as error:
        demand(kind, plan)
    assert "secret" not in str(error.value)


def test_a_function_that_raises_fails_its_call():
    with pytest.raises(DemandError, match="raised KeyError"):
        Demand.of([Policy("api", LeakyBucket(PLAN, key="k"))], {"k": 1})


@pytest.mark.parametrize("kind", [LeakyBucket, Concurrency])
def test_a_plan_needs_a_key_and_does_not_split_its_lane(kind):
    with pytest.raises(ConfigurationError, match="needs a key"):
        kind(PLAN)
    assert demand(kind, 1).lane("q") == demand(kind, 2).lane("q")
    assert kind(PLAN, key="k") == kind(PLAN, key="k") != kind(itemgetter("other"), key="k")


def test_what_is_known_without_the_plan_is_checked_at_definition():
    Policy("api", TokenBucket(PLAN, key="k", cost=500), Concurrency(PLAN, key="k"), reserve=0.9)
    with pytest.raises(ConfigurationError, match="never fit"):
        TokenBucket(PLAN, burst=5, key="k", cost=6)


def test_a_server_that_evicts_anything_is_refused():
    assert "noeviction" in Server("allkeys-lru", True).fault([Policy("api", LeakyBucket(PLAN, key="k"))])
