"""The shared assertion helpers, on synthetic start times: each accepts a correct run and rejects a faulty one."""

import random

import pytest

from lab.fleet import Fleet
from tests.contract.judge import assert_no_worse_than_celery, assert_used
from tests.support import SLACK, assert_held, assert_ran_once, assert_within, overlap


def make_even_times(rate, count):
    return [index / rate for index in range(count)]


def make_burst_times(size, period, count):
    return [index // size * period for index in range(count)]


def add_jitter(times, max_seconds):
    generator = random.Random(0)
    return sorted(at + generator.uniform(0, max_seconds) for at in times)


def add_stalls(times, seconds, indexes):
    return [at + seconds * sum(index >= first for first in indexes) for index, at in enumerate(times)]


@pytest.fixture
def make_fleet(tmp_path):
    """Builds a fleet with no workers, whose record file holds the given (time, task) pairs."""

    def make(starts, ends=()):
        records = {"start": starts, "end": ends}
        lines = [f"{at} 1 {kind} {task}\n" for kind, pairs in records.items() for at, task in pairs]
        (tmp_path / "records").write_text("".join(lines))
        return Fleet(tmp_path)

    return make


@pytest.mark.parametrize("times", [make_even_times(20, 400), make_burst_times(20, 1, 400)], ids=["even", "bursts"])
def test_limit_check_accepts_a_run_at_the_limit_with_jitter(times):
    assert_within(add_jitter(times, SLACK * 0.99), 20)


OVERSHOOTS = {
    "10% over": make_even_times(22, 50),
    "2% over": make_even_times(20.4, 200),
    "early bursts": make_burst_times(20, 0.92, 60),
    "one too many": make_burst_times(21, 9, 21),
    "over, then idle": [*make_even_times(22, 50), 60],
}


@pytest.mark.parametrize("case", OVERSHOOTS)
def test_limit_check_rejects_an_overshoot(case):
    with pytest.raises(AssertionError, match="started in"):
        assert_within(OVERSHOOTS[case], 20)


@pytest.mark.parametrize("count", [0, 1, 20])
def test_limit_check_rejects_input_that_cannot_exceed_the_limit(count):
    with pytest.raises(ValueError, match=f"{count} start times cannot exceed limit=20"):
        assert_within([0] * count, 20)


def test_assert_held_checks_the_limit(make_fleet):
    fleet = make_fleet([(0, "a"), (0, "b"), (0, "c")])
    with pytest.raises(AssertionError, match="3 started in 1 s"):
        assert_held(fleet, 3, 2)
    with pytest.raises(ValueError, match="cannot exceed"):
        assert_held(fleet, 3, 3)


@pytest.mark.parametrize("tasks", ["aba", "abc"], ids=["duplicate", "unexpected task"])
def test_assert_ran_once_rejects_an_extra_start(make_fleet, tasks):
    with pytest.raises(AssertionError):
        assert_ran_once(make_fleet(enumerate(tasks)), 2)


FULL_UTILIZATION = {
    "99%": make_even_times(19.8, 2000),
    "jitter": add_jitter(make_even_times(20, 50), 0.02),
    "one short stall": add_stalls(make_even_times(20, 50), 0.2, [25]),
}
LOW_UTILIZATION = {
    "68%": make_even_times(13.6, 50),
    "97%": make_even_times(19.4, 50),
    "97% with jitter": add_jitter(make_even_times(19.4, 50), 0.005),
    "one long stall": add_stalls(make_even_times(20, 50), 0.5, [25]),
    "repeated short stalls": add_stalls(make_even_times(20, 400), 0.1, range(40, 400, 40)),
}


@pytest.mark.parametrize("case", FULL_UTILIZATION)
def test_utilization_check_accepts_the_full_rate(case):
    assert_used(FULL_UTILIZATION[case], 20)


@pytest.mark.parametrize("case", LOW_UTILIZATION)
def test_utilization_check_rejects_a_shortfall(case):
    with pytest.raises(AssertionError, match=r"steady rate|stalls lost"):
        assert_used(LOW_UTILIZATION[case], 20)


def test_utilization_check_rejects_too_few_start_times():
    with pytest.raises(ValueError, match="10 start times are too few"):
        assert_used(make_even_times(20, 10), 20)


def test_delivery_check_allows_only_the_given_loss_count(make_fleet):
    fleet = make_fleet([(0, 0), (1, 1)])
    assert_no_worse_than_celery(fleet, 3, [], may_lose=1)
    with pytest.raises(AssertionError, match="2 of 4 never started"):
        assert_no_worse_than_celery(fleet, 4, [], may_lose=1)


def test_delivery_check_allows_a_duplicate_only_after_an_interruption(make_fleet):
    fleet = make_fleet([(10, 0), (30, 0)])
    assert_no_worse_than_celery(fleet, 1, [(11, 12)], may_lose=0)
    for interruptions in ([], [(5, 6)], [(20, 21)]):
        with pytest.raises(AssertionError, match="started again"):
            assert_no_worse_than_celery(fleet, 1, interruptions, may_lose=0)


def test_overlap_counts_concurrent_bodies(make_fleet):
    assert overlap(make_fleet([(0, "a"), (1, "b"), (4, "c")], [(2, "a"), (3, "b"), (5, "c")])) == 2
