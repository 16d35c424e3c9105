"""`weight`, `urgent` and `reserve`, as people write them."""

import pytest

from governor import Concurrency, ConfigurationError, DemandError, FixedWindow, LeakyBucket, Policy, TokenBucket
from governor.model.demand import Demand
from governor.model.policy_file import load_policies


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf"), None, "gold", True, [2], 10**400])
def test_a_bad_weight_is_that_calls_error(weight):
    policy = Policy("p", LeakyBucket(1), fair_by="tenant", weight="plan")
    with pytest.raises(DemandError, match="policy 'p': the weight 'plan' must be a number"):
        Demand.of([policy], {"tenant": 1, "plan": weight})
    assert Demand.of([policy], {"tenant": 1, "plan": " 2.5"}).weight == 2.5


@pytest.mark.parametrize(
    ("limit", "reserve"),
    [
        (Concurrency(1), 0.1),
        (FixedWindow("10/d"), 0.95),
        (TokenBucket("100/s", burst=1), 0.2),
        (TokenBucket("100/s", cost=90), 0.2),
    ],
)
def test_a_reserve_must_leave_room_for_a_task(limit, reserve):
    with pytest.raises(ConfigurationError, match="no room for one ordinary task"):
        Policy("p", limit, reserve=reserve)


@pytest.mark.parametrize("reserve", [1, 20, -0.1, "a fifth", float("nan"), None, True])
def test_a_reserve_is_a_share(reserve):
    with pytest.raises(ConfigurationError, match="reserve must be a share"):
        Policy("p", FixedWindow("100/d"), reserve=reserve)


def test_they_work_in_the_policy_file(tmp_path):
    (path := tmp_path / "policies.toml").write_text(
        '[policy.p]\nlimits = [{algorithm = "fixed_window", rate = "10/d"}]\n'
        'fair_by = "tenant"\nweight = "plan"\nurgent = "*.reset"\nreserve = "90 %"\n'
    )
    [policy] = load_policies(path)
    assert policy == Policy("p", FixedWindow("10/d"), fair_by="tenant", weight="plan", urgent=["*.reset"], reserve=0.9)
    assert [policy.is_urgent(*where) for where in [("a.reset", "q"), ("a", "q.reset"), ("a", "q")]] == [
        True,
        True,
        False,
    ]
