"""Each algorithm against a small model that knows only the promise."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from governor import FixedWindow, LeakyBucket, SlidingWindowCounter, SlidingWindowLog, TokenBucket
from tests.store.bench import EPOCH, Bench, S

N, P, BURST = 10, 10 * S, 6
RATE = "10/10s"


def in_window(starts, t, length):
    return sum(cost for at, cost in starts if t - length < at <= t)


def any_window(starts):
    return in_window(starts, starts[-1][0], P) <= N


def smooth_tokens(starts):
    last = starts[-1][0]
    return all(in_window(starts, last, last - at + 1) <= BURST + Fraction(N * (last - at), P) for at, _ in starts)


def interval_tokens(starts):
    first, last = starts[0][0], starts[-1][0]
    refills = [(last - first) // P - (at - first) // P for at, _ in starts]
    return all(
        in_window(starts, last, last - at + 1) <= BURST + N * n for (at, _), n in zip(starts, refills, strict=True)
    )


def epoch_window(starts):
    return sum(cost for at, cost in starts if at // P == starts[-1][0] // P) <= N


def weighted(slots):
    def holds(starts):
        length, t = P // slots, starts[-1][0]
        recent = sum(cost for at, cost in starts if at // length > t // length - slots)
        leaving = sum(cost for at, cost in starts if at // length == t // length - slots)
        return recent + int(leaving * (1 - Fraction(t % length, length))) <= N

    return holds


# name: how to make the limit, its promise, and whether it admits all that the promise allows
CASES = {
    "leaky": (lambda **o: LeakyBucket(RATE, **o), any_window, False),
    "warm leaky": (lambda **o: LeakyBucket(RATE, warmup=20, **o), any_window, False),
    "smooth": (lambda **o: TokenBucket(RATE, burst=BURST, **o), smooth_tokens, True),
    "interval": (lambda **o: TokenBucket(RATE, burst=BURST, refill="interval", **o), interval_tokens, True),
    "fixed": (lambda **o: FixedWindow(RATE, **o), epoch_window, True),
    "log": (lambda **o: SlidingWindowLog(RATE, **o), any_window, True),
    "counter": (lambda **o: SlidingWindowCounter(RATE, **o), weighted(1), True),
    "counter of 5": (lambda **o: SlidingWindowCounter(RATE, slots=5, **o), weighted(5), True),
}
every_case = pytest.mark.parametrize("case", CASES)
gaps = st.one_of(st.just(0), st.integers(0, S), st.integers(0, 2 * P))
calls = st.lists(st.tuples(gaps, st.integers(1, BURST), st.booleans()), min_size=5, max_size=40)


@every_case
@pytest.mark.parametrize("costs", [False, True])
@given(calls=calls)
def test_keeps_its_promise_and_admits_exactly_at_the_quoted_time(shared_redis, case, costs, calls):
    make, promise, tight = CASES[case]
    bench, starts = Bench(shared_redis, make(cost="n") if costs else make()), []
    for gap, cost, insists in calls:
        bench.now += gap
        cost = cost if costs else 1
        answer = bench.ask(n=cost)
        if answer.outcome != "ok":
            # A counter weighs in thousandths of a task, and a smooth bucket rounds a float up to a microsecond.
            rounding = P // 1000 if case.startswith("counter") else int(case == "smooth")
            assert not (tight and answer.wait > rounding and promise([*starts, (bench.now, cost)]))
            if not insists:
                continue
            bench.now += answer.wait - 1
            assert bench.ask(n=cost).outcome == "wait"
            bench.now += 1
            assert bench.ask(n=cost).outcome == "ok"
        starts.append((bench.now, cost))
        assert promise(starts)


@every_case
@given(
    calls=st.lists(
        st.tuples(gaps, st.integers(1, BURST), st.integers(0, 5), st.integers(0, 3)), min_size=5, max_size=40
    )
)
def test_refunds_never_mint(shared_redis, case, calls):
    make, promise, _ = CASES[case]
    bench, starts, unsettled = Bench(shared_redis, make(cost="n")), [], []
    for gap, estimate, true, backlog in calls:
        bench.now += gap
        if bench.ask(n=estimate).outcome == "ok":
            starts.append((bench.now, min(true, estimate)))
            unsettled.append((bench.grant, min(true, estimate)))
            assert promise(starts)
        while len(unsettled) > backlog:
            grant, cost = unsettled.pop(0)
            grant.settle(n=cost)


@every_case
@given(figures=st.lists(st.tuples(gaps, st.integers(0, 9)), min_size=2, max_size=5), cost=st.integers(1, BURST))
def test_settling_again_and_again_never_mints(shared_redis, case, figures, cost):
    make, promise, _ = CASES[case]
    bench = Bench(shared_redis, make(cost="n"))
    bench.ask(n=BURST)
    grant, starts = bench.grant, [(bench.now, min(BURST, *(figure for _, figure in figures)))]
    for gap, figure in figures:
        bench.now += gap
        grant.settle(n=figure)
        while bench.ask(n=cost).outcome == "ok":
            starts.append((bench.now, cost))
            assert promise(starts)


@pytest.mark.parametrize("limit", [TokenBucket, FixedWindow, SlidingWindowLog, SlidingWindowCounter])
def test_the_latest_figure_counts(shared_redis, limit):
    bench = Bench(shared_redis, limit("100/d", cost="n"))
    bench.ask(n=30)
    grant = bench.grant
    for second, figure in enumerate([10, 50, 70, 20, 20, 0, 5]):
        bench.at(second)
        grant.settle(n=figure)
        assert bench.ask(n=0).remaining == 100 - figure


@every_case
def test_a_refund_is_usable_and_counts_once(shared_redis, case):
    bench = Bench(shared_redis, CASES[case][0](cost="n"))
    bench.ask(n=6)
    grant = bench.grant
    assert bench.ask(n=5).outcome == "wait"
    grant.settle(n=0)
    assert bench.ask(n=6).outcome == "ok"
    grant.settle(n=0)
    assert bench.ask(n=5).outcome == "wait"


@every_case
def test_an_overrun_becomes_debt(shared_redis, case):
    bench = Bench(shared_redis, CASES[case][0](cost="n"))
    bench.ask(n=1)
    bench.grant.settle(n=25)
    assert bench.ask(n=1).wait >= P


def test_refunds_after_a_burst_all_come_back(shared_redis):
    bench, grants = Bench(shared_redis, TokenBucket("1000/d", cost="n")), []
    for n in range(50):
        bench.at(n / 1000).ask(n=20)
        grants.append(bench.grant)
    for grant in grants:
        grant.settle(n=2)
    assert bench.ask(n=0).remaining == 900


@pytest.mark.parametrize(("limit", "admitted"), [(FixedWindow, 20), (SlidingWindowLog, 10), (SlidingWindowCounter, 11)])
def test_ten_calls_on_each_side_of_a_boundary(shared_redis, limit, admitted):
    bench = Bench(shared_redis, limit(RATE))
    assert bench.at(9.9).admitted(10) + bench.at(10.1).admitted(10) == admitted


@pytest.mark.parametrize("limit", [LeakyBucket, TokenBucket, FixedWindow, SlidingWindowLog, SlidingWindowCounter])
@pytest.mark.parametrize(("rate", "per_second", "calls"), [("1/m", 1 / 60, 100), ("7/s", 7, 200), ("500/s", 500, 1500)])
def test_an_eager_caller_gets_the_rate(shared_redis, limit, rate, per_second, calls):
    bench = Bench(shared_redis, limit(rate))
    for _ in range(calls):
        while (answer := bench.ask()).outcome != "ok":
            bench.now += answer.wait
    assert (bench.now - EPOCH) / S * per_second * 0.98 <= calls


def test_a_long_log_stays_small_and_within_its_limit(shared_redis):
    bench, starts = Bench(shared_redis, SlidingWindowLog("1500/s")), []
    for _ in range(4000):
        bench.now += 400
        if bench.ask().outcome == "ok":
            starts.append(bench.now)
    assert len(starts) > 2000
    assert all(later - at >= S for at, later in zip(starts, starts[1500:], strict=False))
    assert bench.redis.strlen(bench.store.prefix + "state:api:rate:") < 6500


def test_warmup_climbs_to_the_rate_and_cools_when_idle(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("20/s", warmup="4s"))

    def starts_in_a_second():
        ends, count = bench.now + S, 0
        while bench.now < ends:
            answer = bench.ask()
            count += answer.outcome == "ok"
            bench.now += 0 if answer.outcome == "ok" else answer.wait
        return count

    climb = [starts_in_a_second() for _ in range(6)]
    assert climb == sorted(climb)
    assert climb[0] <= 7 and climb[-1] == 20
    bench.now += 5 * S
    assert starts_in_a_second() <= 7
