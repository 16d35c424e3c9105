"""`find`, `list` and `purge` on real workers, and what other tools see of a wait."""

import json
import sqlite3
import time
from collections import Counter
from contextlib import closing
from itertools import count

import pytest

from governor import Governor, LeakyBucket, Policy, TokenBucket
from lab.process import until
from tests.operate.test_answers import run
from tests.support import await_waiting, failure, one_task, status

CAMPAIGN = "n, tenant='', campaign=0"


def test_find_list_and_purge_by_argument(either_fleet):
    fleet, governor = either_fleet, Governor(either_fleet.app)
    fleet.define(one_task('LeakyBucket("1000/s"), fair_by="tenant"', parameters=CAMPAIGN))
    fleet.start()
    governor.pause("api")
    results = fleet.send("call", [(n, "ab"[n % 2], 41 + n % 3) for n in range(30)], ignore_result=False)
    await_waiting(fleet, 30)

    found = json.loads(run(fleet.app, f"find {results[21].id} --json").stdout)
    assert found["ahead"] == pytest.approx(21, abs=5) and found["custody"] == (
        "parked" if fleet.settings["governor_park"] else "kept"
    )
    assert [found[field] for field in ("task", "queue", "key", "blocked_by", "eta")] == [
        "tasks.call",
        "celery",
        "tenant=b",
        "pause",
        None,
    ]
    first = governor.waiting("api", key="a", limit=10)
    rest = governor.waiting("api", key="a", cursor=first.cursor)
    assert sorted(task.id for task in first + rest) == sorted(result.id for result in results[::2])
    assert (len(first), rest.cursor) == (10, None)

    asked = run(fleet.app, "purge api --where campaign=42", input="n\n").stdout
    assert all(words in asked for words in ("tenant=a (5)", "tenant=b (5)", "Fail 10 tasks?"))
    assert governor.purge("api", key="a", where={"campaign": 42}, dry_run=True) == 5
    assert governor.purge("api", where={"campaign": 42}, duration="10m") == 10
    assert {type(failure(result)).__name__ for result in results[1::3]} == {"Purged"}
    late = [fleet.task("call", 100 + n, campaign=n).delay() for n in (42, 43)]
    assert type(failure(late[0])).__name__ == "Purged"
    assert {"kind": "purge", "key": "campaign=42", "seconds": pytest.approx(600, abs=60)} in status(fleet)["holds"]

    assert governor.stop_purge("api", where={"campaign": "42"}) == 1 and governor.resume("api")
    fleet.send("call", [(200, "a", 42)])
    fleet.wait(22)
    assert {int(n) for n in fleet.seen()} == {n for n in range(30) if n % 3 != 1} | {143, 200}
    assert governor.find(results[21].id) is None


def test_a_lasting_purge_catches_tasks_that_would_not_wait_and_reaches_a_new_worker(fleet):
    fleet.define(one_task('TokenBucket("100000/s"), fair_by="tenant"'))
    Governor(fleet.app, [Policy("api", TokenBucket("100000/s"), fair_by="tenant")])
    assert "Until `purge --stop`" in run(fleet.app, "purge api --key a --for 1h --yes").stdout
    results = fleet.send("call", list(enumerate("ab" * 100)), ignore_result=False)
    fleet.start(1)
    fleet.wait(100)
    assert {type(failure(result)).__name__ for result in results[::2]} == {"Purged"}
    assert all(int(n) % 2 for n in fleet.seen())


def test_where_decodes_only_what_the_app_accepts(fleet):
    fleet.define(one_task('LeakyBucket("1/s")', parameters=CAMPAIGN), accept_content=["json", "pickle"])
    [worker] = fleet.start(1)
    governor = Governor(fleet.app)
    governor.pause("api")
    for serializer in ("json", "pickle"):
        fleet.task("call", 1, campaign=42).apply_async(serializer=serializer)
    await_waiting(fleet, 2)
    assert governor.select("api", where={"campaign": 42}).count == 2
    fleet.app.conf.accept_content = ["json"]
    selection = governor.select("api", where={"campaign": 42})
    assert (selection.count, selection.unreadable, worker.alive) == (1, 1, True)


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("policy", "seconds", "cause"),
    [
        ('LeakyBucket("20/s"), fair_by="tenant"', 0, "rate"),
        ('Concurrency(3), LeakyBucket("100/s"), fair_by="tenant"', 0.15, "concurrency"),
        ('Concurrency(1, key="tenant")', 0.15, "concurrency-per-tenant"),
        ('LeakyBucket("200/s"), fair_by="tenant"', 0.2, "workers"),
    ],
)
def test_the_estimate_holds_on_real_workers(either_fleet, policy, seconds, cause):
    fleet, governor = either_fleet, Governor(either_fleet.app)
    fleet.define(one_task(policy, body=f"record(n); time.sleep({seconds})"))
    fleet.start()
    governor.pause("api")
    results = fleet.send("call", list(enumerate("a" * 200 + "b" * 120 + "c" * 120)))
    await_waiting(fleet, 440)
    governor.resume("api")
    time.sleep(5)
    found, asked_at = governor.find(results[420].id), time.time()
    until(lambda: "420" in fleet.seen(), 90)
    [started] = [record.at for record in fleet.records() if record.n == "420"]
    print(f"ETA {found.eta:.2f} s, took {started - asked_at:.2f} s")
    assert (found.eta, found.blocked_by) == (pytest.approx(started - asked_at, rel=0.2), cause)


def test_flower_sees_no_retry_and_its_prefetch_gauge_ends_at_zero(either_fleet):
    import flower.options  # noqa: F401 - it defines what the metrics read
    from flower.events import EventsState

    fleet, state = either_fleet, EventsState()
    body = "os.path.exists('refused') or refuse(); record(n)"
    refuse = "def refuse(): open('refused', 'w'); raise RetryAfter(0.1)"
    fleet.define(one_task('LeakyBucket("20/s")', body=body) + refuse)
    fleet.start(2, "-E")
    with fleet.app.connection() as connection:
        receiver = fleet.app.events.Receiver(connection, handlers={"*": state.event})
        looks = count()  # it subscribes in its first
        receiver.on_iteration = lambda: (
            next(looks) == 1 and fleet.send("call", range(40)) + fleet.send("plain", range(5))
        )
        for _ in receiver.itercapture(timeout=30, wakeup=False):
            kinds = sum(state.counter.values(), Counter())
            if kinds["task-succeeded"] == 45 <= kinds["task-received"]:
                break
    assert {kind for kind in kinds if kind.startswith("task")} == {"task-received", "task-started", "task-succeeded"}
    assert kinds["task-received"] == 45
    assert Counter(task.name for task in state.tasks.values()) == {"tasks.call": 40, "tasks.plain": 5}
    assert not any(task.eta for task in state.tasks.values() if task.name == "tasks.plain")
    [gauge] = state.metrics.number_of_prefetched_tasks.collect()
    assert {sample.value for sample in gauge.samples} == {0}


def test_a_refused_task_keeps_its_name_in_django_celery_results(fleet):
    setup = f"""
import django, django.conf, django.core.management
database = {{"ENGINE": "django.db.backends.sqlite3", "NAME": {str(fleet.folder / "db")!r}}}
django.conf.settings.configure(INSTALLED_APPS=["django_celery_results"], DATABASES={{"default": database}}, USE_TZ=True)
django.setup()
django.core.management.call_command("migrate", verbosity=0)
django.db.connection.close()
app.conf.update(result_backend="django-db", result_extended=True, task_track_started=True)
"""
    fleet.define(setup + one_task('LeakyBucket("1/s")', body="raise RetryAfter(600)"))
    fleet.start(1)
    fleet.send("call", [7], ignore_result=False)
    await_waiting(fleet, 1)
    with closing(sqlite3.connect(fleet.folder / "db")) as database:
        rows = database.execute("SELECT status, task_name, worker FROM django_celery_results_taskresult").fetchall()
    assert rows == [("PENDING", "tasks.call", "w0@lab")]


@pytest.mark.chaos
@pytest.mark.parametrize("broker", ["rabbitmq3", "rabbitmq4-quorum", "sqs"], indirect=True)
def test_on_other_brokers(fleet, broker):
    fleet.define(one_task('LeakyBucket("1/h"), queues=[app.conf.task_default_queue]', parameters=CAMPAIGN))
    policies = [Policy("api", LeakyBucket("1/h"), queues=[broker.queue]), Policy("no", LeakyBucket(1), queues=["none"])]
    governor = Governor(fleet.app, policies)
    governor.pause("api")
    results = broker.send("call", [(n, "", n % 2) for n in range(6)])
    until(lambda: [one["in_broker"] for one in governor.status()["policies"]] == [6, 0])
    fleet.start(1)
    await_waiting(fleet, 6)
    assert (status(fleet)["in_broker"], governor.find(results[3].id).task) == (0, "tasks.call")
    assert governor.purge("api", where={"campaign": 1}) == 3
    assert {task.id for task in governor.waiting("api")} == {result.id for result in results[::2]}
    if hasattr(broker.server, "create_queue"):
        assert not broker.server.client.list_queues(QueueNamePrefix="none").get("QueueUrls")
