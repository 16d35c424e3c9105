"""When each algorithm is back to full."""

import pytest

from governor import Concurrency, FixedWindow, LeakyBucket, Policy, SlidingWindowCounter, SlidingWindowLog, TokenBucket
from governor.store.scripts import script
from tests.store.bench import Bench, S


def resets_in(bench):
    """Runs the modules of usage.lua under another ending."""
    bundle = script("usage")
    source = "\n".join(bundle.source.splitlines()[: bundle.starts["usage"] - 1])
    source += """
    local buckets = require('buckets')
    local policy = buckets.read_demand(cjson.decode(ARGV[2]), buckets.open_bucket)[1]
    return require('usage').resets_in(policy.charges[1].bucket)"""
    return bench.redis.eval(source, 1, bench.store.prefix, bench.now, bench.demand(n=1).text) / S


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [
        (LeakyBucket("10/m"), 5.0025),
        (LeakyBucket("10/m", cost="n"), 59),
        (TokenBucket("10/m"), 17),
        (TokenBucket("10/m", refill="interval"), 59),
        (FixedWindow("10/m"), 49),
        (FixedWindow("10/d", "America/Los_Angeles"), 86_400 - 11),
        (SlidingWindowLog("10/m"), 59),
        (SlidingWindowCounter("10/m"), 49 + 40),
        (Concurrency(1), 0),
    ],
)
def test_the_time_until_a_limit_is_full_again(shared_redis, limit, seconds):
    bench = Bench(shared_redis, limit).at(10)
    assert resets_in(bench) == 0
    bench.admitted(3, n=1)
    assert resets_in(bench.at(11)) == pytest.approx(seconds, abs=0.05)
    assert resets_in(bench.at(11.1 + seconds)) == 0


def test_with_two_live_rules_it_is_the_later(shared_redis):
    bench = Bench(shared_redis, FixedWindow("10/m"))
    bench.deploy(Policy("api", FixedWindow("9000/h")))
    bench.ask()
    assert resets_in(bench.at(1)) == 3599
