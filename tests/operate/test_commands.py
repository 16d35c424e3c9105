import json
import os
import subprocess
import sys
from urllib.request import urlopen

import pytest
from celery import chain, chord

from governor import Governor
from lab.process import Process, free_port, listens, until
from tests.support import IMPORTS, assert_held, assert_ran_once, await_waiting, celery, failure, one_task, status


def run(fleet, *arguments, **options):
    return celery(fleet, "governor", *arguments, env=os.environ | {"COLUMNS": "80"}, **options)


def backlog(fleet, policy='LeakyBucket("1/h", key="tenant")', tenants="aaaab"):
    fleet.define(one_task(policy))
    [worker] = fleet.start(1)
    fleet.send("call", list(enumerate(tenants)))
    fleet.wait(len(set(tenants)))
    await_waiting(fleet, len(tenants) - len(set(tenants)))
    return worker


def test_status_with_no_worker_up(fleet):
    odd = "[red]x\x1b"
    backlog(fleet, tenants=[odd] * 4 + ["sk-live-123"] * 2).stop()
    assert "to 2/h" in run(fleet, "set", "api", "2").stdout
    run(fleet, "pause", "api", "--key", "b", "--for", "5m")
    [policy] = json.loads(run(fleet, "status", "--json").stdout)["policies"]
    assert (policy["name"], policy["waiting"], policy["binding"], policy["admitted"]) == (
        "api",
        4,
        "rate-per-tenant",
        2,
    )
    assert policy["oldest_wait"] > 0
    text = run(fleet, "status").stdout
    assert max(map(len, text.splitlines())) <= 80
    for words in ("2/h rate-per-tenant ◀", "defined as 1/h", "key tenant=b: paused for", r"[red]x\x1b (3)"):
        assert words in text
    assert "sk-live" not in text


def test_overrides_and_pauses_reach_the_fleet_and_survive_a_restart(fleet):
    backlog(fleet, tenants="aaaabbb").stop()
    assert run(fleet, "set", "api", "50", "per", "second", "--key", "a").returncode == 0
    run(fleet, "pause", "api")
    fleet.start(1)
    assert (len(fleet.seen()), status(fleet)["holds"][0]["kind"]) == (2, "pause")
    run(fleet, "resume", "api")
    await_waiting(fleet, 2)
    run(fleet, "unset", "api", "--key", "a")
    fleet.send("call", [(8, "a"), (9, "a")])
    until(lambda: status(fleet)["waiting"] >= 3)
    assert status(fleet)["overrides"] == []


def test_purge_asks_first_and_leaves_nothing_hanging(either_fleet):
    fleet = either_fleet
    worker = backlog(fleet, tenants="abb")
    tail = chain(fleet.task("call", 1, "a").on_error(fleet.task("errback")), fleet.task("plain")).delay()
    body = chord([fleet.task("call", 2, "a"), fleet.task("plain", 3)], fleet.task("plain")).delay()
    await_waiting(fleet, 3)
    fleet.wait(1, "plain")
    if fleet.settings["governor_park"]:
        worker.stop()
    assert run(fleet, "purge", "api", input="n\n").returncode != 0
    assert status(fleet)["waiting"] == 3
    assert "Purged 2 tasks" in run(fleet, "purge", "api", "--key", "tenant=a", "--yes").stdout
    assert type(failure(tail)).__name__ == "Purged"
    assert "Purged" in repr(failure(body))
    fleet.wait(1, "errback")
    assert "Purged 1 tasks" in run(fleet, "purge", "api", input="y\n").stdout
    assert status(fleet)["waiting"] == 0


def test_requeue_is_the_way_out(fleet):
    backlog(fleet, tenants=[str(n % 150) for n in range(400)]).stop()
    assert "Requeued 250 tasks" in run(fleet, "requeue", "api").stdout
    fleet.define("@app.task\ndef call(n, tenant): record(n)")
    fleet.start(1)
    assert_ran_once(fleet, 400)


def test_check(fleet, redis):
    fleet.define(one_task('LeakyBucket("1/s")'))
    assert run(fleet, "check").returncode == 0
    redis.client.config_set("maxmemory-policy", "volatile-lru")
    policies = (
        'Policy("a", LeakyBucket(1), queues=["typo"]), Policy("b", LeakyBucket(1, key="user"), queues=["celery"])'
    )
    source = IMPORTS + f"Governor(app, [{policies}])\n@app.task\ndef call(n): pass"
    fleet.define(source, broker_transport_options={"visibility_timeout": 5})
    result = run(fleet, "check")
    assert result.returncode == 1
    for words in ("volatile-lru", "'a' matches no task", "unknown argument 'user'", "visibility_timeout is 5 s"):
        assert words in result.stdout
    fleet.start(1, "-Q", "typo")
    assert "matches no task" not in run(fleet, "check").stdout
    redis.kill()
    assert "cannot be asked" in run(fleet, "check").stdout


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("status apy", "did you mean 'api'"),
        ("set api fast --limit rate", "'fast' is not a rate"),
        ("set api 5", "several limits"),
        ("set api 5/s --limit rat", "did you mean 'rate'"),
        ("set api 5/s --limit concurrency", "whole number"),
        ("set api 5/s --key a", "only a limit with a key"),
        ("pause api --key a", "it has no keys"),
        ("pause api --for ever", "'ever'"),
        ("resume api", "cannot be asked"),
    ],
)
def test_a_mistake_gets_one_clear_line(fleet, redis, command, words):
    fleet.define(one_task('LeakyBucket("1/s"), Concurrency(1)'))
    if command.startswith("resume"):
        redis.kill()
    result = run(fleet, *command.split())
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and words in line


def test_metrics(fleet, redis, stack):
    backlog(fleet, tenants=["secret"] * 4)
    Governor(fleet.app).set("api", "3/s", key="secret")
    await_waiting(fleet, 0)
    port = free_port()
    command = [sys.executable, "-m", "celery", "-A", "tasks", "governor", "metrics", "--port", str(port)]
    exporter = stack.enter_context(Process(command, fleet.folder / "exporter"))
    until(lambda: listens(port) and "http://127.0.0.1" in exporter.log())
    text = urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    for line in ("admitted_total{} 4", "deferred_total{} 3", "waiting{} 0", "running{} 0", "wait_seconds_count{} 4"):
        assert "governor_" + line.format('{policy="api"}') in text
    assert "secret" not in text
    redis.kill()
    assert "governor_up 0" in urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()


def test_the_plug_in_imports_nothing_heavy():
    code = "import sys, governor.operate.cli; print({'redis', 'rich', 'celery.worker'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_reports_mask_the_limiters_password(fleet):
    fleet.define("", governor_redis_url="redis://:hunter2@127.0.0.1:1")
    report = celery(fleet, "report").stdout
    assert "governor_redis_url" in report and "hunter2" not in report


def test_a_policy_file_is_enough(fleet):
    (fleet.folder / "p.toml").write_text(
        '[policy.api]\ntasks = ["tasks.*"]\nlimits = [{algorithm="leaky_bucket", rate="20/s"}]'
    )
    fleet.define("@app.task\ndef call(n): record(n)", governor_policy_file="p.toml")
    fleet.start()
    fleet.send("call", range(40))
    assert_held(fleet, 40, 20)
