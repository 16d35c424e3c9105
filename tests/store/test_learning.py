"""An adaptive policy against a vendor whose quota is halved, or shared, and then comes back."""

from itertools import product

import pytest

from governor import FixedWindow, LeakyBucket, Policy, SlidingWindowCounter, SlidingWindowLog, TokenBucket
from lab.fleet import peak
from lab.simulation import Scene, Simulation
from worker.quotas import Bucket, Window

ALGORITHMS = [TokenBucket, LeakyBucket, FixedWindow, SlidingWindowLog, SlidingWindowCounter]
QUICK = [(LeakyBucket, Window, 1, "", ""), (TokenBucket, Bucket, 1, "openai", "even")]
CASES = [
    pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.chaos])
    for n, rest in enumerate(product([Bucket, Window], [1, 60], ["", "openai", "anthropic", "ietf"], ["", "even"]))
    for case in [next((one for one in QUICK if one[1:] == rest), (ALGORITHMS[n % 5], *rest))]
]


def assert_followed(run, settled):
    scene = run.scene
    most_refused, least_used = (0.01, 0.95) if scene.style else (0.03, 0.85)
    assert run.refused(settled, scene.returns) <= most_refused
    assert run.used(settled, scene.returns) >= least_used
    assert run.used(scene.returns + 60, scene.ends) >= 0.95


@pytest.mark.parametrize(("algorithm", "vendor", "period", "style", "rival"), CASES)
def test_it_follows_the_quota_down_and_back(shared_redis, algorithm, vendor, period, style, rival):
    count, shrinks, returns, ends = (20, 5, 55, 123) if period == 1 else (360, 60, 300, 480)
    scene = Scene(
        vendor(count, period), style, rival=rival, replies=(1, 5), shrinks=shrinks, returns=returns, ends=ends
    )
    policy = Policy("api", algorithm(f"{count}/{period}s", name="requests"), adaptive=True)
    run = Simulation(shared_redis.port, policy, scene).run()
    assert_followed(run, shrinks + max(10, period))
    if algorithm in (LeakyBucket, SlidingWindowLog):
        assert peak([call.at for call in run.calls], period - 0.01) <= count


@pytest.mark.chaos
@pytest.mark.parametrize(("vendor", "style"), list(product([Bucket, Window], ["", "openai"])))
def test_tokens_that_are_estimated_and_then_settled(shared_redis, vendor, style):
    scene = Scene(vendor(120_000, 60), style, replies=(1, 5), costs=(100, 200, 300, 700), overestimate=2)
    scene.shrinks, scene.returns, scene.ends = 60, 300, 480
    policy = Policy("api", TokenBucket("120k/m", cost="tokens"), adaptive=True)
    assert_followed(Simulation(shared_redis.port, policy, scene).run(), 120)
