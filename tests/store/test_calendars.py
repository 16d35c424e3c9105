"""Windows that follow a calendar, judged by `zoneinfo`."""

from calendar import monthrange
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from governor import FixedWindow, Policy, SlidingWindowLog
from governor.operate import status
from tests.store.ageing import Ageing
from tests.store.bench import Bench, S

EPOCH, TICK, HOUR, DAY = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1), 3600, 86_400
PACIFIC = "America/Los_Angeles"
# Havana, Santiago, Beirut, Cairo and the Azores change their clocks at midnight.
ZONES = f"""UTC {PACIFIC} America/Havana America/Santiago Asia/Beirut Africa/Cairo Atlantic/Azores America/Nuuk
    Australia/Lord_Howe Asia/Kathmandu Pacific/Kiritimati Africa/Casablanca Antarctica/Troll Europe/Dublin""".split()


def micros(moment, zone="UTC"):
    moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    return (moment.replace(tzinfo=ZoneInfo(zone)) - EPOCH) // TICK


def go(bench, moment, zone="UTC"):
    bench.now = micros(moment, zone)
    bench.declarer.declare(bench.policies)
    return bench


def reset(bench, **arguments):
    """Spends the window, and returns when Redis says that the next begins."""
    while (answer := bench.ask(**arguments)).outcome == "ok":
        pass
    return answer.time + answer.wait


def openings(zone, count, unit, start, near):
    if unit == "months":
        start = start or datetime(1970, 1, 1)
        first = start.year * 12 + start.month - 1
        months = [m for m in range((near.year - 2) * 12, (near.year + 6) * 12) if (m - first) % count == 0]
        dates = [(month // 12, month % 12 + 1) for month in months]
        walls = [start.replace(year, month, min(start.day, monthrange(year, month)[1])) for year, month in dates]
    else:
        length = timedelta(**{unit: count})
        start = start or datetime(1970, 1, 1 if length % timedelta(weeks=1) else 5)
        walls = [start + ((near - start) // length + step) * length for step in range(-9, 15)]
    return [micros(wall, zone) for wall in walls]


@st.composite
def places(draw):
    """A zone and a time, most often just before its clocks change."""
    zone, near = draw(st.sampled_from(ZONES)), draw(st.datetimes(datetime(2027, 2, 1), datetime(2110, 1, 1)))
    days = [near + timedelta(days=day) for day in range(draw(st.sampled_from([1, 300, 300])))]
    return zone, next(
        (day for day in days if micros(day + timedelta(2), zone) - micros(day, zone) != 2 * DAY * S), near
    )


spans = st.sampled_from([(1, "days")] * 3 + [(2, "days"), (6, "hours"), (1, "weeks"), (2, "weeks")])
spans |= st.tuples(st.sampled_from([1, 1, 3, 5, 12]), st.just("months"))
starts = st.none() | st.datetimes(datetime(1999, 1, 1), datetime(2040, 1, 1)).map(lambda start: start.replace(fold=0))
starts |= st.builds(datetime, st.just(2024), st.just(1), st.integers(28, 31), st.integers(0, 2), st.just(30))


@settings(max_examples=5 * settings.default.max_examples)
@given(place=places(), span=spans, start=starts)
@example(place=("UTC", datetime(2100, 1, 30)), span=(1, "months"), start=datetime(2024, 1, 29))
@example(place=(PACIFIC, datetime(2028, 1, 30)), span=(1, "months"), start=datetime(2027, 1, 31, 9))
@example(place=(PACIFIC, datetime(2028, 2, 1)), span=(12, "months"), start=datetime(2024, 2, 29))
@example(place=("America/Havana", datetime(2027, 3, 13)), span=(1, "days"), start=None)  # no midnight
@example(place=("America/Havana", datetime(2027, 11, 6)), span=(1, "days"), start=None)  # two of them
def test_windows_begin_when_zoneinfo_says(shared_redis, place, span, start):
    (zone, near), (count, unit) = place, span
    bench = go(Bench(shared_redis, FixedWindow(f"2 per {count} {unit}", zone, start, key="k")), near)
    for step, opening in enumerate([at for at in openings(zone, count, unit, start, near) if at > bench.now][:4]):
        assert (bench.admitted(3, k="old"), reset(bench, k="old")) == (2, opening)
        bench.now = opening - 1
        assert (bench.admitted(1, k="old"), reset(bench, k=step)) == (0, opening)
        bench.now = opening


@pytest.mark.parametrize(
    ("limit", "ends"),
    [
        (FixedWindow("1/month"), "2027-03-01"),
        (FixedWindow("1/31d"), "2027-02-14"),  # 673 periods from the epoch
        (FixedWindow("1/year"), "2028-01-01"),
        (FixedWindow("1/week"), "2027-02-11"),
        (FixedWindow("1/week", "UTC"), "2027-02-15"),
        (FixedWindow("1/month", start="2026-12-01T00:00+09:00"), "2027-02-28 15:00"),
        (FixedWindow("1/month", "Asia/Tokyo", "2026-11-30T15:00Z"), "2027-02-28 15:00"),
        (FixedWindow("1/h", "Asia/Kathmandu"), "2027-02-10 12:15"),
        (FixedWindow("1/10s", start="2031-07-01 00:00:03.5"), "2027-02-10 12:00:03.5"),
    ],
)
def test_where_a_window_ends(shared_redis, limit, ends):
    assert reset(go(Bench(shared_redis, limit), "2027-02-10 12:00")) == micros(ends)


def test_the_hour_that_is_repeated_has_its_own_short_windows(shared_redis):
    bench = go(Bench(shared_redis, FixedWindow("1/30m", PACIFIC)), "2027-11-07 00:30", PACIFIC)
    for _ in range(6):
        began, bench.now = bench.now, reset(bench)
        assert bench.now - began == 1800 * S


def test_waiting_tasks_start_at_the_reset_after_decades(shared_redis):
    bench = go(Bench(shared_redis, FixedWindow("2/d", PACIFIC, key="k")), "2061-07-04 23:59:58", PACIFIC)
    for n in range(5):
        bench.park(f"t{n}", k=1)
    assert bench.work(4) == ["t0", "t1", "t2", "t3"]
    assert bench.started[2:] == [micros("2061-07-05", PACIFIC)] * 2


def test_a_clock_that_steps_back_grants_no_day_twice(shared_redis):
    bench = go(Bench(shared_redis, FixedWindow("2/d", PACIFIC)), "2027-06-01 23:00", PACIFIC)
    assert bench.admitted(3) == 2
    go(bench, "2027-06-01 22:00", PACIFIC)
    assert go(bench, "2027-06-01 23:30", PACIFIC).admitted(3) == 0
    assert go(bench, "2027-06-02 00:00", PACIFIC).admitted(3) == 2


def test_an_override_keeps_the_calendar_and_the_count(redis):
    bench = go(Bench(redis, FixedWindow("30/month", PACIFIC, "2026-01-31")), "2027-02-10")
    bench.admitted(20)
    bench.overrides.set(45, own_period=True)
    assert (bench.admitted(99), reset(bench)) == (25, micros("2027-02-28", PACIFIC))
    [limit] = status.read(bench.store, "api")["limits"]
    assert (limit["rate"], limit["override"]) == ("30/month", "45/month")
    go(bench, "2027-02-20").overrides.set("5/day")
    assert (bench.admitted(9), reset(bench)) == (5, micros("2027-02-20", PACIFIC))
    bench.overrides.unset()
    assert (bench.admitted(9), reset(bench)) == (0, micros("2027-02-28", PACIFIC))
    assert go(bench, "2027-02-28", PACIFIC).admitted(99) == 30


def test_an_override_in_months_follows_the_calendar(shared_redis):
    bench = go(Bench(shared_redis, FixedWindow("5/d")), "2027-02-10")
    bench.overrides.set("7/month")
    assert reset(bench) == micros("2027-03-01")


@pytest.mark.parametrize("old", [FixedWindow("9/d"), FixedWindow("9/d", "Asia/Tokyo"), SlidingWindowLog("9/d")])
def test_moving_to_a_calendar_keeps_what_was_used_today(redis, old):
    bench = go(Ageing(redis, old), "2027-02-10 09:00", PACIFIC)
    bench.admitted(6)
    bench.replace(FixedWindow("9/d", PACIFIC))
    assert (bench.sleep(20).admitted(9), reset(bench)) == (3, micros("2027-02-11", PACIFIC))


def test_a_rolling_deploy_leaves_first_the_rule_that_the_last_release_understands(shared_redis):
    bench = Bench(shared_redis, old := FixedWindow("9/d"))
    bench.deploy(Policy("api", FixedWindow("2/d", PACIFIC)))
    assert bench.admitted(9) == 2
    assert bench.redis.hget(bench.store.prefix + "policy:api", "limit:rate").decode() == old.rule


def test_a_key_lasts_through_a_long_day_and_then_expires(redis):
    bench = go(Ageing(redis, FixedWindow("2/d", PACIFIC, key="k")), "2027-11-07", PACIFIC)
    bench.admitted(2, k=1)
    assert bench.sleep(25 * HOUR - 1).admitted(1, k=1) == 0
    assert not any(key.startswith("state:") for key in bench.sleep(10).stored())


def test_a_refund_counts_only_in_its_own_month(shared_redis):
    bench = go(Bench(shared_redis, FixedWindow("100/month", cost="n")), "2027-02-28 23:00")
    bench.ask(n=50)
    february = bench.grant
    go(bench, "2027-03-01").ask(n=100)
    march = bench.grant
    february.settle(n=0)
    assert bench.admitted(1, n=1) == 0
    go(bench, "2027-03-31 23:00")
    march.settle(n=70)
    assert bench.admitted(9, n=10) == 3


def test_an_overrun_is_paid_off_month_by_month(shared_redis):
    bench = go(Bench(shared_redis, FixedWindow("100/month", cost="n")), "2027-01-20")
    bench.ask(n=1)
    bench.grant.settle(n=350)
    assert reset(bench, n=10) == micros("2027-04-01")
    assert go(bench, "2027-04-01").admitted(9, n=10) == 5


@pytest.mark.parametrize(("spent", "fitting"), [(2, 4), (0, 6)])
def test_max_wait_refuses_only_what_cannot_start_in_time(shared_redis, spent, fitting):
    bench = go(Bench(shared_redis, FixedWindow("2/month"), max_wait="29d"), "2027-01-31 12:00")
    bench.admitted(spent)
    standings = [bench.park(f"t{n}") for n in range(fitting + 1)]
    assert standings == ["in_line"] * fitting + ["overflow max_wait api"]


def test_a_new_period_inherits_nothing_from_the_local_day_before(redis):
    bench = go(Bench(redis, FixedWindow("9000/month", PACIFIC)), "2027-02-09 21:00", PACIFIC)
    for _ in range(200):
        bench.ask()
        bench.now += 100 * S
    bench.overrides.set("100/day")
    assert bench.admitted(99) == 8  # 108 calls came before midnight
