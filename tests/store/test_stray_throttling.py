"""A 429 that the vendor's quota does not explain, and the second one that shows it to be real."""

from itertools import product

import pytest

from governor import FixedWindow, LeakyBucket, Policy, RetryAfter, SlidingWindowLog, TokenBucket
from lab.simulation import Scene, Simulation
from tests.store.bench import Bench, S
from tests.store.test_hearing import call, flow
from worker.quotas import Bucket, Window

RATES = [(LeakyBucket, 20, 60), (SlidingWindowLog, 2, 1), (LeakyBucket, 5, 1), (TokenBucket, 40, 1)]
CASES = [
    pytest.param(*rate, vendor, style, marks=[pytest.mark.chaos] if rate[1] / rate[2] > 2 else [])
    for rate, vendor, style in product(RATES, [Bucket, Window], ["", "openai", "ietf"])
]


@pytest.mark.parametrize(("algorithm", "count", "period", "vendor", "style"), CASES)
def test_a_stray_429_costs_under_a_tenth_of_the_next_minute(shared_redis, algorithm, count, period, vendor, style):
    scene = Scene(vendor(count, period), style, share=1, replies=(0.05, 0.4), stray_times=(10,), ends=75)
    policy = Policy("api", algorithm(f"{count}/{period}s", name="requests"), adaptive=True)
    run = Simulation(shared_redis.port, policy, scene).run()
    throttled_at = next(call.at for call in run.calls if call.at >= 10 and not call.served)
    assert run.used(throttled_at, throttled_at + 60) > 0.9


@pytest.mark.parametrize("limit", [TokenBucket("600/m"), FixedWindow("600/m"), FixedWindow("600/d")])
def test_a_stray_429_does_not_forfeit_the_burst(shared_redis, limit):
    bench = Bench(shared_redis, limit, adaptive=True)
    call(bench).hold(RetryAfter())
    assert round(flow(bench, 15) * 15) >= 599


@pytest.mark.parametrize(("interval_seconds", "min_share"), [(20, 0.85), (70, 0.95)])
def test_occasional_429s_do_not_add_up(shared_redis, interval_seconds, min_share):
    bench, rates = Bench(shared_redis, LeakyBucket("2/s"), adaptive=True), []
    for _ in range(4):
        while wait := bench.ask().wait:
            bench.now += wait
        bench.grant.hold(RetryAfter(0.2))
        rates.append(flow(bench, interval_seconds))
    assert min(rates) > min_share * 2


def test_a_second_429_lowers_the_rate_to_that_of_the_calls_in_between(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("20/s"), adaptive=True)
    call(bench).hold(RetryAfter(1))
    assert flow(bench, 4) == 15
    bench.now += S // 20
    call(bench).hold(RetryAfter(1))
    bench.now += S
    assert flow(bench, 2) == pytest.approx(14.5, abs=1)
