import pytest
from celery.utils.time import rate as celery_rate
from hypothesis import given, settings
from hypothesis import strategies as st

from governor import ConfigurationError
from governor.model.rates import Rate, microseconds


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("10/s", "10/s"),
        (" 100 PER Minute ", "100/m"),
        ("100\u00a0/\u00a0min", "100/m"),
        ("3/10s", "3/10s"),
        ("3 per 10 seconds", "3/10s"),
        ("0.5/s", "1/2s"),
        ("100_000/d", "100000/d"),
        ("1e3/H", "1000/h"),
        ("\uff15/s", "5/s"),
        ("5/500ms", "5/0.5s"),
        ("10", "10/s"),
        ("10/", "10/s"),
        (2.5, "2.5/s"),
        ("1,000/day", "1000/d"),
        ("1,234,567.5/h", "1234567.5/h"),
        ("10k/min", "10000/m"),
        ("1.5K / MIN", "1500/m"),
        ("2M/min", "2000000/m"),
        ("500 RPM", "500/m"),
        ("500rpd", "500/d"),
        ("2M TPM", "2000000/m"),
        ("50 QPS", "50/s"),
        ("10 req/s", "10/s"),
        ("10 MSG/s", "10/s"),
        ("10r/m", "10/m"),
        ("100 requests per minute", "100/m"),
        ("5k calls an hour", "5000/h"),
        ("100 every 10 seconds", "100/10s"),
        ("1 per 1,000 ms", "1/s"),
        ("2000/month", "2000/31d"),
    ],
)
def test_spellings(typed, clean):
    assert str(Rate.parse(typed)) == clean


@pytest.mark.parametrize(
    "bad",
    [
        "",
        "fast",
        "0/s",
        "-1/s",
        "nan",
        "inf/s",
        "1/0s",
        "1/moon",
        "10/5",
        "1e13/s",
        "1/999d",
        "9" * 9999,
        None,
        True,
        "10 million/s",
        "2m/min",
        "10 MB/s",
        "1,00,000/d",
        "10 every",
        "10 rpm/s",
        "10 requests every",
    ],
)
def test_bad_rates_are_refused(bad):
    with pytest.raises(ConfigurationError, match="rate"):
        Rate.parse(bad)


@pytest.mark.parametrize(
    ("typed", "one", "other"),
    [
        ("1,5/s", "1.5/s", "15/s"),
        ("0,500/s", "0.500/s", "0500/s"),
        ("1000/M", "1000/min", "1000/month"),
        ("10 per 3M", "10 per 3min", "10 per 3month"),
    ],
)
def test_what_could_mean_two_things_is_refused_with_both(typed, one, other):
    with pytest.raises(ConfigurationError, match=f"'{one}' or '{other}'"):
        Rate.parse(typed)
    assert Rate.parse(one) != Rate.parse(other)


def test_a_duration_in_capital_m_is_refused_too():
    with pytest.raises(ConfigurationError, match="'5min' or '5month'"):
        microseconds("5M", "max_wait")


@given(st.floats(0.01, 1e9), st.sampled_from(["", "/s", "/m", "/h"]))
def test_agrees_with_celery_and_with_its_own_text(count, unit):
    rate = Rate.parse(f"{count}{unit}")
    assert rate.per_second == pytest.approx(celery_rate(f"{count}{unit}"), rel=1e-3)
    assert Rate.parse(str(rate)).per_second == pytest.approx(rate.per_second)


@settings(max_examples=500)
@given(st.text() | st.text("0123456789._e+-/ ,kMsmhdper", max_size=12))
def test_any_text_is_a_rate_or_a_clear_error(text):
    try:
        assert Rate.parse(text).per_second > 0
    except ConfigurationError as error:
        assert "rate" in str(error)
