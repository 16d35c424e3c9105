"""A shadow policy has no effect on the order of starts."""

import pytest

from governor import LeakyBucket, Policy
from tests.store.bench import Bench


@pytest.mark.parametrize(
    ("key", "options"), [(None, {"fair_by": "tenant"}), ("tenant", {}), (None, {"fair_by": "tenant", "weight": "n"})]
)
@pytest.mark.parametrize("real_key", [None, "region"])
def test_shadow_policy_does_not_change_start_order(shared_redis, key, options, real_key):
    def get_start_order(*shadows):
        bench = Bench(shared_redis, LeakyBucket("20/s"), fair_by=real_key)
        bench.deploy(*shadows, *bench.policies)
        for index, tenant in enumerate("aaaabbbcab"):
            bench.park(f"{tenant}{index}", tenant=tenant, region=index // 7, n=index + 1)
        return bench.work(1)

    expected = get_start_order()
    assert len(expected) == 10
    assert get_start_order(Policy("trial", LeakyBucket("1/s", key=key), shadow=True, **options)) == expected
