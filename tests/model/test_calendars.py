from datetime import UTC, date, datetime, time, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest

from governor import ConfigurationError, FixedWindow, SlidingWindowLog
from governor.model.policy_file import load_policies

PACIFIC = ZoneInfo("America/Los_Angeles")


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ({"tz": " america/los angeles "}, {"tz": PACIFIC}),
        ({"tz": "utc"}, {"tz": UTC}),
        ({"tz": ZoneInfo("UTC")}, {"tz": UTC}),
        ({"tz": "UTC-3:30"}, {"tz": timezone(-timedelta(hours=3.5))}),
        ({"start": date(2027, 1, 31)}, {"start": datetime(2027, 1, 31, tzinfo=UTC)}),
        ({"start": "2027-01-31 09:00 UTC"}, {"start": datetime(2027, 1, 31, 9)}),
        ({"start": datetime(2027, 1, 31, tzinfo=PACIFIC)}, {"tz": PACIFIC, "start": "2027-01-31"}),
        ({"tz": PACIFIC, "start": "2027-01-31T08:00Z"}, {"tz": PACIFIC, "start": "2027-01-31"}),
    ],
)
def test_spellings_of_one_calendar(typed, clean):
    assert FixedWindow("1/d", **typed) == FixedWindow("1/d", **clean)
    assert FixedWindow("1/d", **typed).rule == FixedWindow("1/d", **clean).rule != FixedWindow("1/d").rule


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tz": "America/Los_Angles"}, "did you mean 'America/Los_Angeles'"),
        ({"tz": "Berlin"}, "did you mean 'Europe/Berlin'"),
        *(({"tz": name}, "unknown time zone") for name in ("PST", "", "America", "localtime", "../x", "x" * 9999)),
        ({"tz": -8}, "time zone must be"),
        *(({"start": start}, "start must be") for start in ("31/01/2027", "2027-02-30", 15, time(9), datetime.min)),
        ({"rate": "10 per 1.5 months"}, "whole number of months"),
        ({"rate": "10 per 13 months"}, "366 days"),
    ],
)
def test_a_bad_calendar_is_refused_at_definition(options, message):
    with pytest.raises(ConfigurationError, match=message):
        FixedWindow(**{"rate": "1/d"} | options)


def test_only_a_fixed_window_counts_in_months():
    assert [str(kind("9 per 3 Months").parsed) for kind in (FixedWindow, SlidingWindowLog)] == ["9/3months", "9/93d"]
    assert str(SlidingWindowLog("9/year").parsed) == "9/366d"


@pytest.mark.parametrize("start", ["2027-01-31", '"2027-01-31"', "2027-01-31T00:00:00", "2027-01-31T08:00:00Z"])
def test_in_the_policy_file(tmp_path, start):
    limit = f'{{algorithm = "fixed_window", rate = "1M/month", tz = "America/Los_Angeles", start = {start}}}'
    (tmp_path / "p.toml").write_text(f"[policy.api]\nlimits = [{limit}]")
    assert load_policies(tmp_path / "p.toml")[0].limits["rate"] == FixedWindow("1M/month", PACIFIC, date(2027, 1, 31))
