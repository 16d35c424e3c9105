"""Quick pools whose tasks have keys or costs of their own, and are admitted several in a call."""

import signal

import pytest

from governor.store.scripts import script
from lab.process import until
from tests.fleet.test_advances import stage
from tests.proxy import Proxy
from tests.support import one_task, sample, status

# A charge that is not handed back keeps its task waiting for a day.
ONCE = 'SlidingWindowLog("1/d", key="n")'
# Batches of the greatest size, however slow the machine is.
ALWAYS = "from governor.fleet import batches\nbatches.REACH = batches.NEAR = 10\n"
DEEP = ("-c", "1", "--prefetch-multiplier", "16")


def assert_batched(redis):
    assert redis.client.script_exists(script("batch").sha) == [True]


def test_costs_are_charged_to_the_last_and_no_further(fleet, redis):
    fleet.define(ALWAYS + one_task('SlidingWindowLog("45000/d", cost="n")', body="record(n); time.sleep(0.003)"))
    land = stage(fleet, redis, 400)
    fleet.start(2)
    land()
    until(lambda: sum(map(int, fleet.seen())) > 45_000 - 400)
    until(lambda: len(fleet.seen()) + status(fleet)["waiting"] == 400)
    assert sum(map(int, fleet.seen())) <= 45_000
    assert_batched(redis)


@pytest.mark.chaos
def test_a_task_that_is_late_for_its_charge_is_not_refused_because_of_it(fleet, redis):
    hook = "signals.task_prerun.connect(lambda args, **_: time.sleep(0.03 * (args[0] % 50 == 49)), weak=False)\n"
    fleet.define(ALWAYS + one_task(f"{ONCE}, max_wait=0", body="record(n); time.sleep(0.03 * (n % 20 == 0))") + hook)
    land = stage(fleet, redis, 300)
    fleet.start(1, *DEEP)
    land()
    fleet.wait(300)
    assert_batched(redis)


@pytest.mark.parametrize("end", sample("stop", chaos=["revoke"]))
def test_a_task_that_does_not_start_after_all_gets_its_charge_back(fleet, redis, end):
    body = """record(n); time.sleep(0.003)
    if not os.path.exists("go") and len(app.backend.client.keys("*:state:*")) > n + 2:
        record(n, "blocked")
        while not os.path.exists("go"): time.sleep(0.01)"""
    fleet.define(ALWAYS + one_task(f"{ONCE}, max_wait=0", body=body), result_backend=redis.url)
    [worker] = fleet.start(1, *DEEP)
    tasks = fleet.send("call", range(200), queue="staged", routing_key="celery")
    redis.client.rename("staged", "celery")
    fleet.wait(1, "blocked")
    charged = int(fleet.seen("blocked")[0]) + 1
    if end == "stop":
        worker.popen.send_signal(signal.SIGTERM)
        until(lambda: redis.client.llen("celery") == 200 - charged)
        (fleet.folder / "go").touch()
        fleet.start(1)
    else:
        fleet.app.control.revoke(tasks[charged].id, reply=True, limit=1)
        (fleet.folder / "go").touch()
        fleet.wait(199)
        assert str(charged) not in fleet.seen()
        fleet.send("call", [charged])
    fleet.wait(200)
    assert len(fleet.seen()) == 200


@pytest.mark.chaos
def test_a_lost_reply_leaves_no_charge(fleet, new_redis, stack):
    sha, lost = script("batch").sha.encode(), []

    def answer(command, forward):
        reply = forward()
        return lost.append(command) if sha in command and not reply.startswith(b"-") and not lost else reply

    fleet.define(ALWAYS + one_task(ONCE), governor_redis_url=stack.enter_context(Proxy(new_redis().port, answer)).url)
    fleet.send("call", range(600))
    fleet.start(1, *DEEP)
    fleet.wait(600)
    assert lost
    assert len(fleet.seen()) == 600
