"""`observe`, and what an adaptive policy makes of refusals, one step at a time."""

import time
from datetime import UTC, datetime

import pytest

from governor import (
    Concurrency,
    DemandError,
    FixedWindow,
    LeakyBucket,
    RetryAfter,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from tests.store.bench import Bench, S

ALGORITHMS = [TokenBucket, FixedWindow, SlidingWindowLog, SlidingWindowCounter]


def call(bench, **arguments):
    bench.now += 1000
    assert bench.ask(**arguments).outcome == "ok"
    return bench.grant


def throttle_twice(bench, headers=None, **arguments):
    """A single 429 does not lower the rate."""
    for _ in range(2):
        bench.now += 1000
        if wait := bench.ask(**arguments).wait:
            bench.now += wait
            call(bench, **arguments)
        bench.grant.hold(RetryAfter(headers or 1e-6))


def flow(bench, seconds, **arguments):
    """Calls a second, for a backlog that is never refused."""
    ends, count = bench.now + seconds * S, 0
    while bench.now < ends:
        answer = bench.ask(**arguments)
        count += answer.outcome == "ok"
        bench.now += min(answer.wait, ends - bench.now)
    return count / seconds


def generic(left, reset=30, most=100):
    return {"X-RateLimit-Limit": most, "X-RateLimit-Remaining": left, "X-RateLimit-Reset": reset}


def openai(name, left, reset, most=100):
    return {f"x-ratelimit-{k}-{name}": v for k, v in (("limit", most), ("remaining", left), ("reset", reset))}


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("kind", ALGORITHMS)
def test_the_budget_comes_down_less_the_calls_admitted_since_and_is_back_at_the_reset(shared_redis, kind, adaptive):
    bench = Bench(shared_redis, kind("100/m"), adaptive=adaptive)
    grants = [call(bench) for _ in range(24)]
    grants[19].observe(generic(10))
    assert bench.admitted(50) == 6
    assert bench.ask().wait == pytest.approx(30 * S, abs=S / 10)
    assert bench.at(31).admitted(50) == 50


def test_a_leaky_bucket_stops_when_the_vendor_has_nothing_left(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("10/s"))
    call(bench).observe(remaining=5, reset="4s")
    assert flow(bench, 3) * 3 == 5


@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"RateLimit": "limit=100, remaining=7, reset=30"},
        lambda: {"RateLimit": '"daily";r=900;t=4000, "burst";r=7;t=30', "RateLimit-Policy": '"burst";q=100;w=60'},
        lambda: {"RateLimit-Limit": "100, 100;w=60", "RateLimit-Remaining": "7", "RateLimit-Reset": "30"},
        lambda: {b"x-rate-limit-remaining": b" 7 ", b"x-rate-limit-reset": str(int(time.time()) + 30).encode()},
        lambda: {"X-RateLimit-Remaining-Minute": "7", "X-RateLimit-Remaining-Hour": "1,000"},
        lambda: {"X-RateLimit-Remaining": "7"},
        lambda: openai("requests", 7, "55.8s"),
        lambda: {
            "anthropic-ratelimit-requests-limit": "100",
            "anthropic-ratelimit-requests-remaining": "7",
            "anthropic-ratelimit-requests-reset": datetime.fromtimestamp(time.time() + 56, UTC).isoformat(),
        },
    ],
)
def test_each_vendors_headers_reach_the_limit_that_counts_calls(shared_redis, headers):
    bench = Bench(shared_redis, TokenBucket("9000/m", cost="n"), TokenBucket("100/m", name="requests"), Concurrency(9))
    call(bench, n=5).observe(headers())
    assert bench.admitted(50, n=5) == 7


def test_a_bucket_that_the_vendor_has_emptied_refills_at_the_vendors_rate(shared_redis):
    bench = Bench(shared_redis, TokenBucket("600/m", name="requests"))
    call(bench).observe(openai("requests", 0, "1m0s", most=300))
    assert flow(bench, 10) == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize("cost", ["tokens", "input_tokens"])
def test_tokens_go_by_name_and_a_refund_that_the_vendor_may_have_counted_adds_nothing(shared_redis, cost):
    bench = Bench(shared_redis, TokenBucket("100/m"), TokenBucket("9000/m", cost=cost))
    grant = call(bench, **{cost: 4000})
    grant.observe(openai(cost.replace("_", "-"), 1000, "53s", most=9000))
    grant.settle(**{cost: 10})
    assert bench.admitted(50, **{cost: 100}) == 10


def test_a_limit_may_be_named_or_be_the_quotas_size(shared_redis, caplog):
    bench = Bench(shared_redis, TokenBucket("100/m"), TokenBucket("9000/m", cost="points"))
    call(bench, points=1).observe(generic(50), limit="points")
    assert bench.admitted(9, points=20) == 2
    call(bench, points=1).observe(limit=100, remaining="3", reset=30)
    assert bench.admitted(9, points=1) == 3
    bench.grant.observe(limit="pionts", remaining=0)
    assert "did you mean 'points'" in caplog.text
    with pytest.raises(DemandError, match="headers"):
        bench.grant.observe("remaining: 0")


def test_headers_that_match_no_limit_are_logged(shared_redis, caplog):
    bench = Bench(shared_redis, TokenBucket("100/m"))
    call(bench).observe(openai("tokens", 0, "1s"))
    assert "no limit of policy 'api'" in caplog.text
    assert bench.admitted(20) == 20


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("report", [generic, lambda left: openai("requests", left, "59s")], ids=["window", "bucket"])
def test_an_old_or_reordered_header_never_raises_the_budget(shared_redis, report, adaptive):
    bench = Bench(shared_redis, TokenBucket("100/m", name="requests"), adaptive=adaptive)
    old, newer, overtaking = call(bench), call(bench), call(bench)
    newer.observe(report(4))
    for grant in (old, newer, overtaking):
        grant.observe(report(90))
    assert bench.ask().remaining == 2


def test_a_later_call_may_bring_better_news_but_never_more_than_is_configured(shared_redis):
    bench = Bench(shared_redis, SlidingWindowLog("100/m"))
    call(bench).observe(generic(4))
    call(bench.at(5)).observe(generic(5000, 25, most=9000))
    assert bench.admitted(200) == 98


def test_a_task_that_makes_many_calls_does_not_count_its_own_twice(shared_redis):
    bench = Bench(shared_redis, FixedWindow("100/m", name="requests"))
    grant = call(bench)
    for n in range(20):
        grant.observe(generic(50 - n))
        bench.now += S // 10
        grant.spend(requests=1)
        bench.now += S // 10
    assert bench.admitted(100) in (29, 30)


@pytest.mark.parametrize(
    "headers",
    [
        *({"X-RateLimit-Remaining": left} for left in ("", "-1", "nan", "inf", "1e99", "0; DROP", "1,5", None)),
        *(generic(0, reset) for reset in ("soon", "-5", "inf", "9" * 400, "1e8")),
        *(generic(0, most=most) for most in ("0", "-3", "lots")),
        {"RateLimit": '"a";r=-1;t=5'},
        {"RateLimit": ";;=,"},
        {"X-RateLimit-Reset": "30"},
        {},
    ],
)
def test_garbled_headers_change_nothing(shared_redis, headers):
    bench = Bench(shared_redis, TokenBucket("100/m"), adaptive=True)
    call(bench).observe(headers)
    assert not any(key.startswith("heard") for key in bench.stored())
    assert bench.ask().remaining == 98


def test_each_key_hears_and_learns_for_itself(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("500/s"), LeakyBucket("20/s", key="k"), adaptive=True)
    call(bench, k=1).observe(remaining=0, reset=9)
    throttle_twice(bench.at(0.1), k=2)
    assert [round(flow(bench, 2, k=k), -1) for k in (1, 2, 3)] == [0, 10, 20]


@pytest.mark.parametrize(("adaptive", "rate"), [(True, 10), (False, 20)])
def test_refusals_that_were_in_flight_count_as_one(shared_redis, adaptive, rate):
    bench = Bench(shared_redis, TokenBucket("20/s"), adaptive=adaptive)
    for grant in [call(bench) for _ in range(20)]:
        bench.now += 1000
        grant.hold(RetryAfter(0.01))
    assert flow(bench, 2) == pytest.approx(rate, abs=1)


def test_a_refusal_slows_the_limit_that_its_headers_show_to_be_spent(shared_redis):
    bench = Bench(
        shared_redis, TokenBucket("40/s", name="requests"), TokenBucket("900/s", cost="tokens"), adaptive=True
    )
    headers = openai("requests", 30, "1s") | openai("tokens", 0, "1s") | {"retry-after-ms": "1"}
    throttle_twice(bench, headers, tokens=1)
    assert flow(bench, 1, tokens=1) > 60
    assert flow(bench, 2, tokens=100) < 6


def test_a_daily_total_beside_a_rate_is_not_what_is_slowed(shared_redis):
    bench = Bench(shared_redis, FixedWindow("5000/d"), LeakyBucket("20/s"), adaptive=True)
    throttle_twice(bench)
    assert flow(bench, 2) == pytest.approx(10, abs=1)


def test_a_healthy_vendor_leaves_the_burst_alone(shared_redis):
    bench = Bench(shared_redis, TokenBucket("600/m", name="requests"), adaptive=True)
    for second in range(30):
        call(bench.at(second)).observe(openai("requests", 599, "100ms", most=600))
    assert bench.at(30).admitted(500) == 500


def test_resume_forgets_what_was_heard(shared_redis):
    bench = Bench(shared_redis, TokenBucket("100/m", key="k"))
    call(bench, k=1).observe(remaining=0, reset="6h")
    assert bench.admitted(1, k=1) == 0
    bench.store.adjust(("resume", "api", ""))
    call(bench, k=2).observe(remaining=0, reset="6h")
    assert bench.admitted(9, k=1) == 9


def test_the_line_keeps_to_what_was_heard(shared_redis):
    bench = Bench(shared_redis, TokenBucket("100/m"))
    call(bench).observe(remaining=3, reset=2)
    for n in range(10):
        bench.park(f"t{n}")
    assert [len(bench.work(1.5)), len(bench.work(1))] == [3, 7]


def test_an_override_applies_at_once_after_the_rate_is_back(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("20/s"), adaptive=True)
    throttle_twice(bench)
    bench.at(60).overrides.set("100/s")
    assert flow(bench, 2) > 95


def test_a_keys_plan_is_the_ceiling_of_what_it_learns(shared_redis):
    bench = Bench(shared_redis, LeakyBucket(lambda a: a["plan"], key="k"), adaptive=True)
    throttle_twice(bench, k=1, plan="40/s")
    assert flow(bench, 2, k=1, plan="40/s") == pytest.approx(20, abs=2)
    assert flow(bench.at(60), 2, k=1, plan="40/s") == pytest.approx(40, abs=1.5)
