"""Every way to put a task under a limit, on every pool."""

import psutil
import pytest
from celery import chain, chord, chunks, group, xmap, xstarmap
from celery.events.state import State

from tests.support import IMPORTS, assert_held, assert_ran_once, await_waiting, celery, failure, one_task, status

QUEUE_POLICY = f"""{IMPORTS}
Governor(app, policies=[Policy("api", LeakyBucket("20/s"), queues=["mail.*"])])

@app.task
def call(n):
    record(n)

@app.task
def plain(n):
    record(n, "plain")
"""
SPAWN = (
    "import billiard\nbilliard.set_start_method('spawn', force=True)\nos.environ['FORKED_BY_MULTIPROCESSING'] = '1'\n"
)


def test_rate_limit_holds_for_the_fleet_and_keeps_order(either_fleet):
    fleet = either_fleet
    fleet.define(IMPORTS + '@app.task(base=GovernedTask, rate_limit="20 per second")\ndef call(n): record(n)')
    fleet.start(2, "-l", "info")
    fleet.send("call", range(60))
    assert_held(fleet, 60, 20)
    assert max(abs(int(n) - index) for index, n in enumerate(fleet.seen())) < 25, fleet.seen()
    assert "ERROR" not in fleet.log()
    assert 1 <= fleet.log().count("Policy 'tasks.call' is holding tasks") <= 2


@pytest.mark.parametrize("pool", ["prefork", "spawn", "threads", "gevent", "solo"])
def test_a_queue_policy_governs_plain_tasks(fleet, pool):
    fleet.define(SPAWN * (pool == "spawn") + QUEUE_POLICY)
    fleet.start(2, "-Q", "mail.bulk,celery", "-P", pool.replace("spawn", "prefork"))
    fleet.send("call", range(50), queue="mail.bulk")
    fleet.send("plain", range(30))
    assert_held(fleet, 50, 20)
    assert len(fleet.seen("plain")) == 30
    assert status(fleet)["admitted"] in range(50, 70)  # a charge that went stale is made again
    if pool == "spawn":
        assert any("spawn_main" in " ".join(child.cmdline()) for child in children(fleet.workers[0]))


def children(worker):
    return psutil.Process(worker.popen.pid).children()


def test_other_bases_and_overrides_cannot_skip_the_gate(fleet):
    fleet.define(f"""{IMPORTS}
from celery import Task, shared_task
from celery.contrib.django.task import DjangoTask

api = Policy("api", LeakyBucket("20/s"))
app.task_cls = GovernedTask
Governor(app, [api, Policy("named", TokenBucket("1000/s"), tasks=["tasks.by_*"])])

class Flasky(Task):
    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)

class Overriding(GovernedTask):
    def before_start(self, task_id, args, kwargs):
        record(args[0], "before")

    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)

class Django(GovernedTask, DjangoTask): pass
class Mixed(Flasky, GovernedTask): pass

@app.task(policy="api")
def by_class(n): record(n)

@shared_task(base=GovernedTask, policy=api)
def shared(n): record(n)

@app.task(base=Overriding, policy=api)
def overriding(n): record(n)

@app.task(base=Django, policy=api)
def django(n):
    assert django.delay_on_commit
    record(n)

@app.task(base=Mixed, policy=api)
def mixed(n, depth=0):
    return record(n) if depth else mixed(n, 1)
""")
    fleet.start()
    for name in ("by_class", "shared", "overriding", "django", "mixed"):
        fleet.send(name, [f"{name}{n}" for n in range(10)])
    assert_held(fleet, 50, 20)
    assert set(fleet.seen("before")) == {f"overriding{n}" for n in range(10)}
    assert status(fleet, "named")["admitted"] >= 10


def test_slow_hooks_do_not_bunch_the_bodies(fleet):
    fleet.define(
        one_task('LeakyBucket("10/s")')
        + "signals.task_prerun.connect(lambda **_: time.sleep(-time.time() % 0.5), weak=False)"
    )
    fleet.start(2, "-c", "4")
    fleet.send("call", range(12))
    assert_held(fleet, 12, 3, window=0.3)


def test_waiting_changes_nothing_about_a_task(either_fleet):
    fleet = either_fleet
    fleet.define(
        f"""{IMPORTS}
class Watched(GovernedTask):
    def on_retry(self, *args):
        record(0, "retry")

@app.task(base=Watched, policy=Policy("api", LeakyBucket("4/s")), bind=True, max_retries=0)
def call(self, n, secret):
    record(n)
    r = self.request
    return [r.id, r.retries, r.parent_id, r.root_id, r.argsrepr, r.headers, r.timelimit, r.expires, secret,
            r.delivery_info["priority"], r.delivery_info["routing_key"], r.get("compression")]
""",
        accept_content=["json", "msgpack", "pickle"],
    )
    fleet.start(1, "-Q", "side", "-l", "info")
    options = {"queue": "side", "priority": 3, "headers": {"trace": "t"}, "argsrepr": "(hidden)", "time_limit": 50}
    options |= {"expires": 99, "compression": "zlib", "ignore_result": False}
    results = [
        fleet.send("call", [(n, "s3cret")], serializer=serializer, **options)[0]
        for n, serializer in enumerate(["json", "msgpack", "pickle"] * 2)
    ]
    for result in results:
        *seen, expires, secret, priority, queue, compression = result.get(30)
        assert seen == [result.id, 0, None, result.id, "(hidden)", {"trace": "t"}, [50, None]]
        assert expires and (secret, priority, queue, compression) == ("s3cret", 3, "side", "application/x-gzip")
    assert status(fleet)["deferred"] >= 4
    assert fleet.seen("retry") == []


def test_protocol_1_and_countdowns(fleet):
    fleet.define(one_task('LeakyBucket("10/s")'), task_protocol=1)
    fleet.start(1)
    fleet.send("call", range(15), countdown=0.5)
    assert_held(fleet, 15, 10)


def test_a_users_own_retry_is_charged_again(fleet):
    body = "record(f'{n}.{self.request.retries}')\n    if not self.request.retries: raise self.retry(countdown=0)"
    fleet.define(one_task('LeakyBucket("20/s")', "max_retries=1", body))
    fleet.start()
    fleet.send("call", range(20))
    assert_held(fleet, 40, 20)


def test_canvases_complete(either_fleet):
    fleet = either_fleet
    fleet.define(one_task('LeakyBucket("20/s")') + "@app.task\ndef total(ns): return sum(ns)")
    fleet.start()
    grouped = group(fleet.task("call", n) for n in range(10)).delay()
    chorded = chord([fleet.task("call", n) for n in range(10, 20)], fleet.task("total")).delay()
    chained = chain(fleet.task("call", 7), *[fleet.task("call") for _ in range(4)]).delay()
    assert (grouped.get(30), chorded.get(30), chained.get(30)) == (list(range(10)), 145, 7)


@pytest.mark.parametrize("prelude", ["", SPAWN], ids=["fork", "spawn"])
def test_map_starmap_and_chunks_are_limited(fleet, prelude):
    fleet.define(prelude + one_task('LeakyBucket("20/s"), TokenBucket("99/s", key="tenant")'))
    fleet.start()
    call = fleet.task("call")
    results = [
        xmap(call, range(10), app=fleet.app).delay(),
        xstarmap(call, [(n, "a") for n in range(10, 20)], app=fleet.app).delay(),
        chunks(call, [(n,) for n in range(20, 40)], 5, app=fleet.app).apply_async(),
    ]
    assert_held(fleet, 40, 20)
    assert results[0].get(10) == list(range(10))


@pytest.mark.parametrize(
    ("bound", "options", "message"),
    [("max_waiting=0", {}, "max_waiting"), ("max_wait=5", {}, "max_wait"), ("", {"expires": 5}, "`expires`")],
)
def test_overflow_fails_the_task_and_all_that_follows(either_fleet, bound, options, message):
    fleet = either_fleet
    fleet.define(
        one_task(f'LeakyBucket("1/m"), {bound}', "autoretry_for=(Exception,)")
        + "from governor.signals import task_overflowed\n"
        + "task_overflowed.connect(lambda task_id, **_: record(task_id, 'signal'), weak=False)"
    )
    fleet.start(1)
    fleet.send("call", [0])
    fleet.wait(1)
    head = fleet.task("call", 1).set(**options).on_error(fleet.task("errback"))
    tail = chain(head, fleet.task("plain")).delay()
    body = chord([fleet.task("call", 2).set(**options), fleet.task("plain", 3)], fleet.task("plain")).delay()
    error = failure(tail)
    assert type(error).__name__ == "Overflow" and message in str(error) and "'api'" in str(error)
    assert "Overflow" in repr(failure(body))
    fleet.wait(1, "errback")
    assert (fleet.seen(), fleet.seen("errback"), len(fleet.seen("signal"))) == (["0"], ["Overflow"], 2)


def test_a_bad_cost_or_key_fails_that_task_alone(fleet):
    fleet.define(one_task('TokenBucket("10/s", cost="cost", key=lambda a: a["tenant"].lower())'))
    fleet.start(1)
    calls = [(0, "a", 11), (1, "a", -1), (2, "a", float("nan")), (3, "a", "hunter2"), (4, None, 1)]
    for result in fleet.send("call", calls, ignore_result=False, argsrepr="()"):
        assert "policy 'api'" in str(failure(result))
    fleet.send("call", [(5, "a", 10)])
    assert_ran_once(fleet, 1)
    assert "hunter2" not in fleet.log()


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (one_task('LeakyBucket("1/s", key="tenat")'), {}, "did you mean 'tenant'"),
        (IMPORTS + '@app.task(base=GovernedTask, rate_limit="ten/s")\ndef call(): pass', {}, "'ten/s' is not a rate"),
        (IMPORTS + '@app.task(base=GovernedTask, policy="nope")\ndef call(): pass', {}, "unknown policy 'nope'"),
        (one_task('LeakyBucket("1/s")') + 'Governor(app, [Policy("api", LeakyBucket("2/s"))])', {}, "two different"),
        (one_task('LeakyBucket("1/s")'), {"broker_url": "memory://", "result_backend": None}, "set governor_redis_url"),
        (
            one_task('LeakyBucket("1/s")'),
            {"governor_redis_url": "redis://:hunter2@127.0.0.1:{port}"},
            "cannot be asked",
        ),
        (
            one_task('LeakyBucket("1/s")'),
            {"governor_redis_url": "redis://:hunter2/x@127.0.0.1:{port}"},
            "percent-encode",
        ),
    ],
    ids=["key", "rate", "name", "twins", "no redis", "unreachable", "url"],
)
def test_a_worker_that_would_run_ungoverned_does_not_start(fleet, new_redis, source, settings, message):
    (gone := new_redis()).kill()
    fleet.define(source, **{name: value and value.format(port=gone.port) for name, value in settings.items()})
    worker = fleet.launch()
    assert worker.popen.wait(60) != 0
    assert message in worker.log()
    assert "hunter2" not in worker.log()


def test_deferral_is_signalled_and_monitors_see_no_running_task(fleet, redis):
    fleet.define(
        one_task('LeakyBucket("1/m")', "track_started=True")
        + "from governor.signals import task_deferred\n"
        + "task_deferred.connect(lambda task_id, policies, **_: record(f'{task_id}{policies}', 'signal'), weak=False)"
    )
    fleet.start(1, "-E")
    fleet.app.control.ping(timeout=10, limit=1)  # by now the worker has made its own subscriptions
    state, results, others = State(), [], redis.client.pubsub_numpat()
    with fleet.app.connection() as connection:
        receiver = fleet.app.events.Receiver(connection, handlers={"*": state.event})

        def send_once_subscribed():  # on Redis that is only after the first wait for an event
            if not results and redis.client.pubsub_numpat() > others:
                results.extend(fleet.send("call", range(3), ignore_result=False, countdown=1))

        receiver.on_iteration = send_once_subscribed
        for _ in receiver.itercapture(timeout=20, wakeup=False):
            if sorted(task.state for task in state.tasks.values()) == ["RECEIVED", "RECEIVED", "SUCCESS"]:
                break
    await_waiting(fleet, 2)
    assert sorted(result.state for result in results) == ["PENDING", "PENDING", "SUCCESS"]
    assert set(fleet.seen("signal")) == {f"{result.id}('api',)" for result in results if result.state == "PENDING"}


def test_a_task_that_makes_an_app_of_its_own_stays_governed(fleet):
    fleet.define(one_task('LeakyBucket("20/s"), max_waiting=30', body='record(n); Celery(broker="memory://")'))
    fleet.start(1)
    fleet.send("call", range(25))
    assert_held(fleet, 25, 20)


def test_a_broker_that_has_no_event_loop(fleet, redis):
    (fleet.folder / "mail").mkdir()
    folders = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), str(fleet.folder / "mail"))
    options = {"broker_url": "filesystem://", "broker_transport_options": folders | {"polling_interval": 0.05}}
    fleet.define(one_task('LeakyBucket("10/s")'), worker_prefetch_multiplier=0, **options)
    fleet.send("call", range(20))
    fleet.start(1, "-P", "threads")
    assert_held(fleet, 20, 10)


def test_tasks_may_be_annotated_with_names_that_only_a_type_checker_imports(fleet):
    other = "\n@app.task\ndef ungoverned(user: User): ...\n"
    fleet.define(one_task('LeakyBucket("1/h", key="tenant")', parameters="n: Number, tenant: Tenant") + other)
    fleet.start(1)
    fleet.send("call", [(0, "a"), (1, "b")])
    fleet.wait(2)
    fleet.send("call", [(2, "a"), (3, "a")])
    await_waiting(fleet, 2)
    assert "Purged 1 " in celery(fleet, "governor", "purge", "api", "--where", "n=3", "--yes").stdout
    await_waiting(fleet, 1)
