"""The dashboard as the compose file and the demo run it."""

import re
import signal
import subprocess
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import psutil
import pytest

from lab.deployment import ROOT
from lab.process import Process, free_port, listens, until
from tests.test_deployment import SERVICES


def test_the_service_of_the_compose_file(shared_redis, tmp_path, stack):
    service, port = SERVICES["dashboard"], str(free_port())
    env = {"REDIS_URL": shared_redis.url, "PYTHONPATH": str(ROOT), "GOVERNOR_DASHBOARD_PASSWORD": "sesame"}
    assert service["environment"].keys() == env.keys() - {"PYTHONPATH"}
    command = [word.replace("0.0.0.0", "127.0.0.1") for word in service["command"]]
    stack.enter_context(Process([sys.executable, "-m", *command, "--port", port], tmp_path / "log", env))
    until(lambda: listens(int(port)))
    subprocess.run([sys.executable, "-c", service["healthcheck"]["test"][3].replace("9810", port)], check=True)
    url = f"http://127.0.0.1:{port}/"
    with pytest.raises(HTTPError, match="401"):
        urlopen(url)
    page = urlopen(Request(url, headers={"Authorization": "Basic OnNlc2FtZQ=="})).read().decode()
    assert "policy?name=mail" in page and "Read-only" in page


@pytest.mark.chaos
def test_the_demo_stays_busy_until_it_is_interrupted(tmp_path, stack):
    command = [sys.executable, "-m", "lab.demo", "--dashboard"]
    demo = stack.enter_context(Process(command, tmp_path / "log", {"PYTHONPATH": str(ROOT)}))
    stack.callback(demo.stop)  # killing it would leave its fleet behind
    url = until(lambda: re.search(r"http://\S+", demo.log()), 90)[0]
    for state in ("Paused", "At its limit", "Quota spent"):
        until(lambda state=state: state in urlopen(url).read().decode(), 90, state)
    family = psutil.Process(demo.popen.pid).children(recursive=True)
    demo.stop(signal.SIGINT)
    until(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in family), 10)
