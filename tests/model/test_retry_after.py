import pickle
import time
from datetime import UTC, datetime, timedelta, timezone
from email import message_from_string
from email.utils import format_datetime, formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from governor import RetryAfter

OPENAI = {
    "x-ratelimit-limit-requests": "60",
    "x-ratelimit-remaining-requests": "59",
    "x-ratelimit-reset-requests": "6m0s",
    "x-ratelimit-limit-tokens": "150000",
    "x-ratelimit-remaining-tokens": "40",
    "x-ratelimit-reset-tokens": "12.5s",
}


@pytest.mark.parametrize(
    ("when", "seconds"),
    [
        (7, 7),
        (" 7.5 ", 7.5),
        (b"7", 7),
        (timedelta(minutes=1), 60),
        (1e99, 86_400),
        ("20ms", 0.02),
        ("500\u00b5s", 0.0005),
        ("6m0s", 360),
        ("2m59.56s", 179.56),
        ("1h 2m 3s", 3723),
        ("2 minutes", 120),
        ({"Retry-After": "7", "X-RateLimit-Reset": "99"}, 7),
        ({"retry-after": "1", "retry-after-ms": "250"}, 0.25),
        ({b"Retry-After": b"7"}, 7),
        (message_from_string("Retry-After: 7\n"), 7),
        ({"Retry-After": "soon", "RateLimit-Reset": "9"}, 9),
        ({"X-RateLimit-Reset-After": "2.5"}, 2.5),
        ({"RateLimit": "limit=10, remaining=0, reset=5"}, 5),
        ({"RateLimit": '"burst";r=0;t=5, "daily";r=90;t=4000'}, 5),
        (OPENAI, 12.5),
        (OPENAI | {"x-ratelimit-remaining-requests": "0", "x-ratelimit-remaining-tokens": "0"}, 360),
    ],
)
def test_lengths(when, seconds):
    refusal = RetryAfter(when)
    assert (refusal.seconds, refusal.backs_off) == (pytest.approx(seconds), False)


def create_headers(limit, remaining, reset, suffix=""):
    fields = {"limit": limit, "remaining": remaining, "reset": reset}
    return {f"x-ratelimit-{name}{suffix}": str(value) for name, value in fields.items()}


@pytest.mark.parametrize(
    ("headers", "expected_seconds"),
    [
        (create_headers(5000, 0, 3400), 3400),
        (create_headers(5000, 0, 3400) | {"Retry-After": "0", "X-GitHub-Request-Id": "1"}, 3400),
        ({"Retry-After-Ms": "0", "Retry-After": "5"}, 5),
        ({"Retry-After": "5, 9"}, 9),
        (create_headers("1, 15000", "0, 14000", "1, 1419704"), 1),
        (create_headers("1, 15000", "1, 0", "1, 7000"), 7000),
        (create_headers(1000, 20, "23h", "-requests") | create_headers(6000, 400, "56s", "-tokens"), 56),
        (create_headers(1000, 0, "23h", "-requests") | create_headers(6000, 400, "56s", "-tokens"), 82_800),
        ({"RateLimit": "default;a=0;w=30", "RateLimit-Policy": "default;q=100;w=60"}, 30),
        ({"RateLimit": '"a, b;w=9";a=0;w=30;pk=:dD0x:, "day";a=7;w=4000'}, 30),
        ({"RateLimit": '"minute"; a=0; w=30, "hour"; a=0; w=900'}, 900),
    ],
)
def test_the_reset_of_an_exhausted_quota_applies(headers, expected_seconds):
    error = RetryAfter(headers)
    assert (error.seconds, error.backs_off) == (expected_seconds, False)


@pytest.mark.parametrize(
    ("headers", "expected_seconds"),
    [
        (create_headers(5000, 4890, 3400), 1),
        (create_headers(5000, 1, 3400), 1),
        (create_headers(5000, 4890, 3400) | {"X-GitHub-Request-Id": "1"}, 60),
        (create_headers(14_400, 3, "23h", "-requests"), 1),
        (create_headers(10**6, 50_000, "9h", "-tokens-day"), 1),
        (create_headers(6000, 5000, "10s", "-tokens"), 1),
        (create_headers(-1, -1, 0, "-tokens"), 1),
        (create_headers(-1, -1, 3400), 1),
        (create_headers(100, 0, 0), 1),
        (create_headers(100, 0, 1_600_000_000), 1),
        ({"X-RateLimit-Remaining": "9", "X-RateLimit-Reset": "3400"}, 1),
        ({"RateLimit": '"day";a=90;w=4000'}, 1),
        ({"RateLimit": '"burst";r=0, "day";r=90;t=4000'}, 1),
    ],
)
def test_any_other_reset_is_replaced_by_back_off(headers, expected_seconds):
    error = RetryAfter(headers)
    assert (error.seconds, error.backs_off) == (expected_seconds, True)


def test_the_named_limit_picks_its_header():
    assert RetryAfter(OPENAI, limit="requests").seconds == 360


def test_times():
    later = datetime.now(UTC) + timedelta(seconds=100)
    forms = [
        later,
        format_datetime(later, usegmt=True),
        later.strftime("%a %b %d %H:%M:%S %Y"),
        later.strftime("%Y-%m-%dT%H:%M:%SZ"),
        later.strftime("%Y-%m-%dt%H:%M:%S.123456789z"),
        later.astimezone(timezone(timedelta(hours=-8))).isoformat(),
        later.timestamp(),
        str(int(later.timestamp())),
        int(later.timestamp() * 1000),
        {"X-RateLimit-Reset": str(int(later.timestamp()))},
        {"x-rate-limit-reset": int(later.timestamp())},
        {"anthropic-ratelimit-input-tokens-reset": later.isoformat()},
    ]
    assert [when for when in forms if not 90 < RetryAfter(when).seconds < 101] == []


def test_a_time_is_read_on_the_vendors_clock():
    theirs = int(time.time()) - 3600
    headers = {"Date": formatdate(theirs, usegmt=True), "X-RateLimit-Reset": str(theirs + 30)}
    assert RetryAfter(headers).seconds == pytest.approx(30, abs=1)


@pytest.mark.parametrize(
    ("when", "seconds"),
    [(unreadable, 1) for unreadable in (None, "", "soon", "nan", "5 bananas", object(), {}, {"Server": "7"})]
    + [(past, 1) for past in (0, "0", "0s", timedelta(0), -3, 1_600_000_000, "2020-01-01T00:00:00Z")]
    + [({name: "0"}, 1) for name in ("Retry-After", "Retry-After-Ms", "X-RateLimit-Reset")],
)
def test_what_says_nothing_backs_off(when, seconds):
    refusal = RetryAfter(when)
    assert (refusal.seconds, refusal.backs_off) == (seconds, True)


def test_it_survives_pickling():
    refusal = RetryAfter(limit="tokens", everyone=True)
    assert vars(pickle.loads(pickle.dumps(refusal))) == vars(refusal)


garbled = st.text() | st.text('0123456789-:.TZhms e+,;=rtaw"', max_size=25)
header_names = st.sampled_from([*OPENAI, "date", "retry-after", "ratelimit", "ratelimit-policy"])


@settings(max_examples=500)
@given(garbled | st.dictionaries(header_names, garbled) | st.lists(st.tuples(header_names, garbled)))
def test_no_reply_can_raise(when):
    assert 0 < RetryAfter(when).seconds <= 86_400
