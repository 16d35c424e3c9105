"""One worker starts the tasks of one key in the order in which it received them."""

import pytest

from governor import Governor, LeakyBucket, Policy
from governor.fleet.attempt import Attempt
from governor.fleet.events import Start
from governor.fleet.key_order import KeyOrder
from governor.model.demand import Demand
from governor.store.records import Turn
from tests.contract.judge import assert_used, stop_all
from tests.support import await_waiting, one_task, sample

BODY = "record(f'{tenant} {n}'); time.sleep(0.02)"


def get_start_order(fleet):
    """Returns the task numbers of each key, in the order of their starts."""
    numbers_by_key = {}
    for key, number in map(str.split, fleet.seen()):
        numbers_by_key.setdefault(key, []).append(int(number))
    return numbers_by_key


@pytest.mark.parametrize(
    ("limit", "pool", "is_parked"),
    sample(
        ('Concurrency(1, key="tenant")', "prefork", True),
        ('LeakyBucket("5/s", key="tenant")', "threads", False),
        chaos=[
            ('Concurrency(1, key="tenant")', "prefork", False),
            ('Concurrency(1, key="tenant")', "threads", True),
            ('Concurrency(1, key="tenant")', "gevent", False),
            ('Concurrency(1, key="tenant")', "eventlet", True),
            ('TokenBucket("5/s", burst=1, key="tenant")', "prefork", True),
            ('SlidingWindowLog("1/0.2s", key="tenant")', "gevent", True),
            ('LeakyBucket("20/s", key="tenant")', "solo", True),
        ],
    ),
)
def test_tasks_of_one_key_start_in_order(fleet, limit, pool, is_parked):
    key_count, task_count = 40, 4
    fleet.define(one_task(limit, body=BODY), governor_park=is_parked)
    fleet.start(1, "--pool", pool, "--concurrency", "4")
    fleet.send("call", [(number, key) for key in range(key_count) for number in range(task_count)])
    fleet.wait(key_count * task_count)
    assert get_start_order(fleet) == {str(key): list(range(task_count)) for key in range(key_count)}


@pytest.mark.parametrize("pool", sample("prefork", chaos=["threads", "gevent"]))
def test_tasks_under_their_limit_are_not_deferred(fleet, pool):
    source = one_task('Concurrency(40, key="tenant")')
    source += "from governor.signals import task_deferred\n"
    source += "task_deferred.connect(lambda task_id, **_: record(task_id, 'deferred'), weak=False)\n"
    fleet.define(source)
    fleet.start(1, "--pool", pool, "--concurrency", "4")
    fleet.send("call", [(number, "a") for number in range(200)])
    fleet.wait(200)
    assert fleet.seen("deferred") == []


SHARED = 'LeakyBucket("20/s", name="shared")'
PER_KEY = 'LeakyBucket("10/s", key="tenant", name="per-key")'


@pytest.mark.parametrize(
    ("old_policy", "new_policy", "is_parked"),
    sample(
        (SHARED, f"{SHARED}, {PER_KEY}", True),
        chaos=[
            (SHARED, f"{SHARED}, {PER_KEY}", False),
            (f"{SHARED}, {PER_KEY}", SHARED, True),
            (PER_KEY, PER_KEY.replace("per-key", "renamed"), True),
            (PER_KEY, PER_KEY.replace("per-key", "renamed"), False),
            (PER_KEY, 'Concurrency(1, key="tenant")', True),
            (SHARED, f'{SHARED}, fair_by="tenant"', True),
            (f'{SHARED}, fair_by="tenant"', f'{SHARED}, fair_by="cost"', True),
        ],
    ),
)
def test_a_deploy_keeps_the_order_of_each_key(fleet, old_policy, new_policy, is_parked):
    governor, keys = Governor(fleet.app), "ab"
    fleet.define(one_task(old_policy, body=BODY), governor_park=is_parked)
    fleet.start(1)
    governor.pause("api")
    fleet.send("call", [(number, key) for number in range(10) for key in keys])
    await_waiting(fleet, 20)
    stop_all(fleet)
    fleet.define(one_task(new_policy, body=BODY))
    fleet.start(1)
    fleet.send("call", [(number, key) for number in range(10, 20) for key in keys])
    await_waiting(fleet, 40)
    governor.resume("api")
    fleet.wait(40)
    assert get_start_order(fleet) == {key: list(range(20)) for key in keys}


@pytest.mark.chaos
def test_slow_hooks_waste_none_of_the_rate_on_order(fleet):
    hook = "signals.task_prerun.connect(lambda **_: time.sleep(0.3), weak=False)\n"
    fleet.define(one_task('LeakyBucket("10/s")') + hook)
    fleet.start(1, "--concurrency", "10")
    fleet.send("call", range(120))
    fleet.wait(120)
    assert_used(fleet.times()[40:], 10)  # by then the worker has learned how long its hooks take


def test_a_scheduled_start_never_waits_for_another():
    """Each would miss its own time and hold a pool slot, and the rate would collapse."""
    order, demand = KeyOrder(), Demand.of([Policy("api", LeakyBucket("10/s"))], {})
    attempts = []
    for index, name in enumerate("ab"):
        turn = Turn(name, name, 0, False, False, "", demand.text, b"", flow="flow", arrived_at=index)
        attempts.append(Attempt(name, name, Start(name, name, b"", turn=turn), demand=demand, in_pool=True))
        order.add_start(attempts[-1])
    assert [order.begin_check(attempt) for attempt in attempts] == [(), ()]
