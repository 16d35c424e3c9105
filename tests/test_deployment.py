"""`worker/`, the compose file and the demo."""

import signal
import subprocess
import sys

import psutil
import pytest
import yaml

from lab.deployment import ROOT, deployment
from lab.process import Process, free_port, listens, until

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


@pytest.mark.chaos
def test_llm_calls_get_no_429_and_finish_when_the_quota_is_halved(tmp_path):
    with deployment(tmp_path) as site:
        site.vendor("/quota", grace=0.4)  # other tests share the cores
        site.summarise(150)
        assert site.await_served("llm", 150)["refused"] == 0
        site.summarise(100)
        site.await_served("llm", 170)
        site.vendor("/quota", share=0.5)
        stats = site.await_served("llm", 250)
        assert stats["served"] == 250 and 0 < stats["refused"] < 30
        assert not any("ERROR" in worker.log() for worker in site.workers)


def test_the_commands_of_the_compose_file(tmp_path, stack):
    assert all("healthcheck" in service for service in SERVICES.values())
    assert all(port.startswith("127.0.0.1:") for service in SERVICES.values() for port in service.get("ports", ()))
    site = stack.enter_context(deployment(tmp_path, redis_options=tuple(SERVICES["redis"]["command"][1:])))
    site.vendor("/quota", grace=0.4)
    for n in range(30):
        site.app.send_task("worker.tasks.send_mail", [f"{n}@example.com", "hello"], queue="mail")
    assert site.await_served("mail", 30)["refused"] == 0
    site.app.send_task("worker.tasks.summarise", ["spent", "text", 200])
    site.summarise(5)
    site.await_served("llm", 5)
    until(lambda: any("VendorError" in worker.log() for worker in site.workers), what="the spent account to fail")

    def run(command):
        process = Process([sys.executable, "-m", *command], tmp_path / "command", site.env)
        assert process.popen.wait(60) == 0, process.log()

    run(SERVICES["worker"]["healthcheck"]["test"][1].replace("celery@$$(hostname)", "w0@lab").split())
    run("celery -A worker.app governor check".split())  # noqa: SIM905
    port = free_port()
    metrics = [word.replace("0.0.0.0", "127.0.0.1") for word in SERVICES["metrics"]["command"]]
    stack.enter_context(Process([sys.executable, "-m", *metrics, "--port", str(port)], tmp_path / "metrics", site.env))
    until(lambda: listens(port))
    subprocess.run(
        [sys.executable, "-c", SERVICES["metrics"]["healthcheck"]["test"][3].replace("9809", str(port))], check=True
    )


def test_interrupting_the_demo_leaves_nothing_running(tmp_path, stack):
    demo = stack.enter_context(
        Process([sys.executable, "-m", "lab.demo"], tmp_path / "demo", {"PYTHONPATH": str(ROOT)})
    )
    family = until(lambda: len(found := psutil.Process(demo.popen.pid).children(recursive=True)) >= 17 and found, 60)
    demo.popen.send_signal(signal.SIGINT)
    assert demo.popen.wait(30) != 0
    until(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in family), 10)
