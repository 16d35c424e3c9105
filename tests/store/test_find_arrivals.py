"""`find` while other tasks go on arriving. An estimate is judged by when the task then starts."""

import json
import random
from itertools import count

import pytest

from governor import FixedWindow, LeakyBucket, TokenBucket
from governor.operate.find import find
from tests.store.bench import URGENT, Bench, S
from tests.store.test_drain_estimate import get_status
from tests.store.test_find import calls, send

MAIL = LeakyBucket("25/s"), FixedWindow("500000/d", name="daily")
STEP_SECONDS = 0.5


def assert_starts_as_estimated(bench, task_id, create_arrivals, warm_up_seconds=8):
    """`create_arrivals(step)` returns the arguments of the tasks that arrive in that half second."""
    serial = count()
    for step in range(200):
        if step * STEP_SECONDS == warm_up_seconds:
            eta, asked_at = find(bench.store, task_id).eta, bench.now
        send(bench, [(f"arrival{next(serial)}", arguments) for arguments in create_arrivals(step)])
        if any(f'"{task_id}"' in message for message in bench.work(STEP_SECONDS)):
            break
    assert eta == pytest.approx((bench.now - asked_at) / S, rel=0.2)


@pytest.mark.parametrize(
    "create_arrivals",
    [
        pytest.param(lambda step: [{"campaign": key} for key in "ab" * 3], id="two keys below their shares"),
        pytest.param(
            lambda step: [{"campaign": key} for key in "abcc" * 5],
            id="keys above their shares",
            marks=pytest.mark.chaos,
        ),
        pytest.param(lambda step: [{"campaign": f"{step}-{index}"} for index in range(6)], id="a new key for each"),
        pytest.param(lambda step: [{"campaign": "a", "level": URGENT}] * 7, id="urgent tasks"),
        pytest.param(
            lambda step: [{"campaign": "a"}] * 30 * (step % 6 == 0),
            id="a batch every three seconds",
            marks=pytest.mark.chaos,
        ),
        pytest.param(
            lambda step: [{"campaign": "a"}] * 10 * (step < 10),
            id="arrivals that have stopped",
            marks=pytest.mark.chaos,
        ),
        pytest.param(lambda step: [{"campaign": "a"}] * 60 * (step == 15), id="one batch"),
        pytest.param(lambda step: [{"campaign": "own"}] * 10, id="its own key", marks=pytest.mark.chaos),
    ],
)
def test_other_tasks_keep_arriving(shared_redis, create_arrivals):
    bench = Bench(shared_redis, *MAIL, fair_by="campaign")
    send(bench, calls("own", 270, campaign="own"))
    assert_starts_as_estimated(bench, "own269", create_arrivals)


@pytest.mark.chaos
def test_arrivals_with_random_counts_and_costs(shared_redis):
    bench, generator = Bench(shared_redis, TokenBucket("3000/s", cost="tokens"), fair_by="tenant"), random.Random(1)
    send(bench, calls("own", 130, tenant="own", tokens=300))

    def create_arrivals(step):
        task_count = generator.randint(0, 8)
        return [
            {"tenant": generator.choice("abc"), "tokens": generator.choice([50, 150, 400])} for _ in range(task_count)
        ]

    assert_starts_as_estimated(bench, "own129", create_arrivals, warm_up_seconds=10)


@pytest.mark.chaos
def test_the_demos_mail_policy(shared_redis):
    """Its producer sends more than can start until 600 tasks wait, and then only as many as start."""
    bench, generator = Bench(shared_redis, *MAIL, fair_by="campaign"), random.Random(2)
    sent, estimates, start_times = [], {}, {}
    for step in range(260):
        task_count = generator.randint(0, 35) if len(sent) - len(start_times) < 600 else 0
        batch = [(f"t{len(sent) + index}", {"campaign": generator.choice("abcc")}) for index in range(task_count)]
        send(bench, batch)
        sent += batch
        if step % 16 == 8 and 16 < step < 160:
            task_id = next(task_id for task_id, arguments in reversed(sent) if arguments["campaign"] == "c")
            estimates[task_id] = find(bench.store, task_id).eta, bench.now
        start_times |= {json.loads(message)[3]["id"]: bench.now for message in bench.work(STEP_SECONDS)}
    ratios = [eta * S / (start_times[task_id] - asked_at) for task_id, (eta, asked_at) in estimates.items()]
    print("estimate / wait:", [round(ratio, 2) for ratio in ratios])
    # The producer backs off after about 60 s, which the arrivals do not yet show at 60 s and at 68 s.
    assert ratios[:6] + ratios[8:] == pytest.approx([1] * 7, abs=0.2)
    assert ratios[6:8] == pytest.approx([1] * 2, abs=0.3)


def test_a_worker_that_loses_starts(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("10/s"))
    send(bench, calls("a", 120))

    def work_and_stall():
        bench.work(0.6)
        bench.now += 400_000

    for _ in range(10):
        work_and_stall()
    eta, drain_seconds, asked_at = find(bench.store, "a119").eta, get_status(bench)["time_to_drain"], bench.now
    while len(bench.started) < 120:
        work_and_stall()
    assert [eta, drain_seconds] == pytest.approx([(bench.started[-1] - asked_at) / S] * 2, rel=0.15)


def test_the_history_of_many_keys_is_bounded(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("1/s"), fair_by="tenant")
    send(bench, [(f"t{index}", {"tenant": index}) for index in range(300)])
    assert bench.redis.hlen(bench.store.prefix + "arrivals:api") <= 50
