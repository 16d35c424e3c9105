"""A worker governs its tasks, or it stops."""

import pytest

from governor import Governor
from lab.process import until
from tests.support import IMPORTS, assert_held, await_waiting, celery, failure, one_task, sample

BYPASS = """
@staticmethod
def bypass(task, app, consumer):
    return lambda message, body, ack, reject, callbacks: task(*message.payload[0])

@app.task(Strategy=bypass)
def call(n): record(n)
"""
HOOKS = f"""{IMPORTS}
class Unique(GovernedTask):
    def on_failure(self, error, task_id, args, kwargs, info): record(args[0], "on_failure")
    def after_return(self, state, value, task_id, args, kwargs, info): record(args[0], state)

@app.task(base=Unique, policy=Policy("api", LeakyBucket("1/h")))
def call(n): record(n)

signals.task_failure.connect(lambda args, **_: record(args[0], "task_failure"), weak=False)
"""


@pytest.mark.parametrize(
    "moved",
    [
        "from celery.worker.control import Panel; del Panel.data['terminate']",
        "import sys; sys.modules['governor.fleet.gate'] = None",
        "from celery.worker.consumer import Tasks; Tasks.start = lambda step, consumer: None",
    ],
    ids=["command", "import", "step"],
)
def test_an_error_while_we_install_ourselves_stops_the_worker(fleet, moved):
    fleet.define(one_task('LeakyBucket("1/m")') + moved)
    fleet.send("call", range(5))
    assert fleet.launch().popen.wait(60) != 0
    assert fleet.seen() == []


@pytest.mark.parametrize("match", ['tasks=["tasks.call"]', 'queues=["celery"]'])
def test_a_task_whose_strategy_goes_round_intake_stops_the_worker(fleet, redis, match):
    fleet.define(f'{IMPORTS}Governor(app, [Policy("api", LeakyBucket("1/m"), {match})])\n{BYPASS}')
    fleet.send("call", range(5))
    worker = fleet.launch()
    assert worker.popen.wait(60) != 0
    assert "'tasks.call' is under the policy 'api', but its Strategy" in worker.log()
    assert (fleet.seen(), redis.client.llen("celery")) == ([], 5)


def test_other_strategies_are_left_alone_or_governed(fleet):
    wrapping = "from celery.worker.strategy import default\ndef wrapping(*args): return default(*args)\n"
    source = wrapping + one_task('LeakyBucket("20/s")', "Strategy=staticmethod(wrapping)")
    fleet.define(source + BYPASS.replace("call(n): record(n)", "free(n): record(n, 'free')"))
    fleet.start(1)
    fleet.send("free", [0])
    fleet.send("call", range(30))
    assert_held(fleet, 30, 20)
    assert fleet.seen("free") == ["0"]


def test_a_worker_whose_release_thread_dies_stops_and_gives_its_tasks_back(fleet, redis):
    trap = """
from governor.fleet.dispatcher import Dispatcher
def tick(self, load, now, tick=Dispatcher.tick):
    if os.path.exists("fail"):
        os.remove("fail")
        raise KeyError("a bug")
    return tick(self, load, now)
Dispatcher.tick = tick
"""
    fleet.define(one_task('LeakyBucket("1/h")') + trap, governor_park=False)
    [worker] = fleet.start(1)
    fleet.send("call", range(5))
    await_waiting(fleet, 4)
    (fleet.folder / "fail").touch()
    assert worker.popen.wait(60) != 0
    assert "the release thread failed" in worker.log()
    assert redis.client.llen("celery") == 4


def test_settings_may_be_text_as_from_the_environment(fleet):
    fleet.define(one_task('LeakyBucket("20/s")'), task_acks_late="true", governor_park="yes", governor_keep=" 99 ")
    fleet.start(1)
    fleet.send("call", range(30))
    assert_held(fleet, 30, 20)


@pytest.mark.parametrize("who", ["a worker", "the command", "the next worker"])
def test_purge_runs_the_hooks_of_a_parked_task_once(fleet, who):
    fleet.define(HOOKS)
    [worker] = fleet.start(1)
    results = fleet.send("call", range(4), ignore_result=False)
    await_waiting(fleet, 3)
    fleet.wait(1)
    if who != "a worker":
        worker.stop()
    if who == "the command":
        assert celery(fleet, "governor", "purge", "api", "--yes").returncode == 0
    else:  # this process does not have the task's code
        assert Governor(fleet.app).purge("api") == 3
    purged = {str(n) for n in range(4)} - set(fleet.seen())
    assert {type(failure(results[int(n)])).__name__ for n in purged} == {"Purged"}
    if who == "the next worker":
        fleet.start(1)
    for hook in ("on_failure", "FAILURE", "task_failure"):
        until(lambda hook=hook: sorted(fleet.seen(hook)) == sorted(purged), what=hook)


@pytest.mark.parametrize("way", sample("base class", chaos=["queue policy", "policy file"]))
def test_a_worker_governs_with_every_import_lazy(fleet, way):
    plain = "@app.task\ndef call(n): record(n)\n"
    if way == "base class":
        fleet.define(one_task('LeakyBucket("20/s")'))
    elif way == "queue policy":
        imports = "from governor import Governor, LeakyBucket, Policy\n"
        fleet.define(imports + plain + 'Governor(app, [Policy("api", LeakyBucket("20/s"), queues=["celery"])])')
    else:
        policy = '[policy.api]\nqueues = ["celery"]\nlimits = [{ algorithm = "leaky_bucket", rate = "20/s" }]'
        (fleet.folder / "p.toml").write_text(policy)
        fleet.define(plain, governor_policy_file="p.toml")
    fleet.start(1, env={"PYTHON_LAZY_IMPORTS": "all"})
    fleet.send("call", range(40))
    assert_held(fleet, 40, 20)
