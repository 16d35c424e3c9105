"""Values that 0.1.0 computed. Workers of two releases share a budget and a line only while these agree."""

import pytest

from governor import Concurrency, FixedWindow, LeakyBucket, Policy, SlidingWindowCounter, SlidingWindowLog, TokenBucket
from governor.admit.places import arrival
from governor.model.demand import Demand
from governor.model.keys import digest, key_text

KEYS = [7, "7", 7.0, None, "가", b"\xff", ("a", 1), {"b": 1, "a": 2}]
LIMITS = [
    LeakyBucket("10/s"),
    LeakyBucket("0.5/s", warmup="1m", cost="n"),
    TokenBucket("100 per minute", burst=5),
    TokenBucket("3/10s", refill="interval"),
    FixedWindow("100000/d"),
    SlidingWindowLog("2.5/h"),
    SlidingWindowCounter("9/w", slots=7),
    Concurrency(3),
]
SHARED = Policy("api", LeakyBucket("10/s"))
KEYED = Policy("hooks", Concurrency(2, key="endpoint"), TokenBucket("9/s", key="tenant", cost="n", name="a b"))
FAIR = Policy("llm", LeakyBucket("1/s", key=lambda a: a["endpoint"]), fair_by="tenant")
TRIAL = Policy("trial", FixedWindow("5/m", key="tenant"), shadow=True)
CALLS = [
    ([SHARED], 7, 8),
    ([KEYED], 7, 8),
    ([KEYED], 7, 7),
    ([FAIR], 7, 8),
    ([FAIR], 7, 7),
    ([SHARED, KEYED, TRIAL], 7, 8),
]


def placed(policies, tenant, endpoint):
    demand = Demand.of(policies, {"tenant": tenant, "endpoint": endpoint, "n": 2.5})
    fields = arrival(demand, ticket="", owner="", queue="mail", dest="scope:mail", since=0)
    return fields["lane"], fields["home"], fields["group"], demand.text


def test_key_digests():
    assert [digest(key_text(key)) for key in KEYS] == [
        "J4mgXVKfeVNYbAgD",
        "J4mgXVKfeVNYbAgD",
        "J4mgXVKfeVNYbAgD",
        "WFhctHLQC_SaHS_a",
        "je-zuseTaNNWLyMz",
        "b8TT00Ec5edqDLtD",
        "jaqEDwGXDHk6kyTK",
        "WhjzLQoQza1SZKiQ",
    ]


def test_rules():
    assert [limit.rule for limit in LIMITS] == [
        "leaky 10000 1000000 0 0",
        "leaky 500 1000000 60000000 1",
        "smooth 100000 60000000 5000 0",
        "interval 3000 10000000 0 0",
        "fixed 100000000 86400000000 0 0",
        "log 2500 3600000000 0 0",
        "counter 9000 604800000000 7 0",
        "slots 3000 0 0 0",
    ]


PLACES = [
    ("8wVGNg3Lqa1MrxQT", "lYg1wBlDneRH74A7", "VTZM8jsNeGJfBV2y", '[["api",[],[["rate","",1000]],false]]'),
    (
        "KCqi-X4KalAXRzV2",
        "Phvqmxsg88IYR8fB",
        "_NyXitVBWaqe_OyU",
        '[["hooks",["LjDD8c09yaCiEdYn","J4mgXVKfeVNYbAgD"],[["concurrency-per-endpoint","LjDD8c09yaCiEdYn",false],["a%20b","J4mgXVKfeVNYbAgD",2500]],false]]',
    ),
    (
        "_-i4EQHz38amE6zk",
        "YH4F2931BCWt0su2",
        "_NyXitVBWaqe_OyU",
        '[["hooks",["J4mgXVKfeVNYbAgD"],[["concurrency-per-endpoint","J4mgXVKfeVNYbAgD",false],["a%20b","J4mgXVKfeVNYbAgD",2500]],false]]',
    ),
    (
        "oXLz6quIYaX6eva-",
        "YH4F2931BCWt0su2",
        "9e7ZACtIp_so5eWZ",
        '[["llm",["LjDD8c09yaCiEdYn","J4mgXVKfeVNYbAgD"],[["rate-per-key","LjDD8c09yaCiEdYn",1000]],false]]',
    ),
    (
        "McYO7N8pJkE3wNXf",
        "YH4F2931BCWt0su2",
        "9e7ZACtIp_so5eWZ",
        '[["llm",["J4mgXVKfeVNYbAgD"],[["rate-per-key","J4mgXVKfeVNYbAgD",1000]],false]]',
    ),
    (
        "VVtfhBqCbZlDCWVL",
        "Phvqmxsg88IYR8fB",
        "dhKNiUk6S-hC3fJ8",
        '[["api",[],[["rate","",1000]],false],["hooks",["LjDD8c09yaCiEdYn","J4mgXVKfeVNYbAgD"],[["concurrency-per-endpoint","LjDD8c09yaCiEdYn",false],["a%20b","J4mgXVKfeVNYbAgD",2500]],false],["trial",["J4mgXVKfeVNYbAgD"],[["rate-per-tenant","J4mgXVKfeVNYbAgD",1000]],true]]',
    ),
]


@pytest.mark.parametrize(("call", "place"), list(zip(CALLS, PLACES, strict=True)))
def test_lanes_homes_groups_and_demands(call, place):
    assert placed(*call) == place
