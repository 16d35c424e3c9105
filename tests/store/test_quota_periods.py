"""Headers for a quota whose period is much longer than the limit's, such as Groq's daily requests."""

import pytest

from governor import FixedWindow, LeakyBucket, RetryAfter, TokenBucket
from tests.store.bench import Bench, S
from tests.store.test_hearing import call, generic, openai

DAY_SECONDS = 86_400


def create_groq_headers(size, used, _elapsed_seconds=0):
    return openai("requests", size - used, f"{used * DAY_SECONDS / size:.2f}s", most=size)


def create_window_headers(size, used, elapsed_seconds):
    return generic(size - used, round(400 - elapsed_seconds), most=size)


def create_ietf_headers(size, used, elapsed_seconds):
    state = f'"day";a={size - used};w={round(250 - elapsed_seconds)}'
    return [("RateLimit", state), ("RateLimit-Policy", f'"day";q={size};w={DAY_SECONDS}')]


@pytest.mark.parametrize("create_headers", [create_groq_headers, create_window_headers, create_ietf_headers])
@pytest.mark.parametrize(("size", "used"), [(14_400, 0), (14_400, 9000), (1000, 0), (1000, 850), (100, 0)])
def test_a_daily_quota_does_not_lower_a_per_minute_limit(shared_redis, create_headers, size, used):
    bench = Bench(shared_redis, LeakyBucket("30/m", name="requests"), adaptive=True)
    for index in range(70):
        call(bench.at(2.01 * index)).observe(create_headers(size, used + index + 1, 2.01 * index))


@pytest.mark.parametrize("adaptive", [False, True])
def test_an_exhausted_daily_quota_stops_calls(shared_redis, adaptive):
    bench = Bench(shared_redis, TokenBucket("30/m", name="requests"), adaptive=adaptive)
    call(bench).observe(create_groq_headers(1000, 997))
    assert bench.admitted(9) == 3
    assert bench.ask().wait == pytest.approx(86.4 * S, rel=0.01)


@pytest.mark.parametrize(
    ("minute_remaining", "day_remaining", "expected_count"), [(20, 50, 20), (20, 6, 6), (2, 90, 2)]
)
def test_quotas_of_both_periods_apply_to_one_limit(shared_redis, minute_remaining, day_remaining, expected_count):
    bench = Bench(shared_redis, TokenBucket("30/m"))
    call(bench).observe(
        [
            ("RateLimit", f'"minute";a={minute_remaining};w=40'),
            ("RateLimit", f'"day";a={day_remaining};w=9000'),
            ("RateLimit-Policy", '"minute";q=30;w=60, "day";q=1000;w=86400'),
        ]
    )
    assert bench.admitted(29) == expected_count
    assert bench.at(61).admitted(99) == min(30, day_remaining - expected_count)


def test_a_daily_quota_goes_to_the_daily_limit(shared_redis):
    limits = TokenBucket("30/m", name="requests"), FixedWindow("14000/d", name="requests-per-day")
    bench = Bench(shared_redis, *limits)
    call(bench).observe(create_groq_headers(14_400, 2))
    [record] = [key for key in bench.stored() if key.startswith("heard:")]
    assert "requests-per-day" in record


@pytest.mark.parametrize(
    ("extra_headers", "expected"), [({}, [1, 2, 4]), ({"X-GitHub-Request-Id": "1"}, [60, 120, 240])]
)
@pytest.mark.parametrize("headers", [generic(4890, 3400, 5000), generic(0, 0), {"Retry-After": "0"}])
def test_without_a_usable_reset_the_hold_backs_off(shared_redis, headers, extra_headers, expected):
    bench, hold_seconds = Bench(shared_redis, TokenBucket("99/s")), []
    for _ in expected:
        call(bench).hold(RetryAfter(headers | extra_headers))
        hold_seconds.append(bench.ask().wait / S)
        bench.now += round(hold_seconds[-1] * S)
    assert hold_seconds == expected
