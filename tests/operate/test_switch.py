"""`governor_enabled = False`, and the examples in docs/testing.md."""

import asyncio
import os
import subprocess
import sys

import pytest
from celery import Celery

from governor import ConfigurationError, DemandError, Governor, LeakyBucket, Policy, settle
from lab.servers import redis_binary
from tests.operate.test_answers import run
from tests.support import IMPORTS, one_task
from tests.test_docs import blocks

APP, OFF, ON = blocks("docs/testing.md")
SHARED = """
import pytest
from celery import shared_task
from governor import GovernedTask

pytest_plugins = ["celery.contrib.pytest"]

@shared_task(base=GovernedTask, rate_limit="1/h")
def double(n):
    return 2 * n

@pytest.fixture(scope="session")
def celery_config():
    return {"governor_enabled": False}

def test_it(celery_worker):
    assert [double.delay(n).get(timeout=10) for n in range(3)] == [0, 2, 4]
"""


@pytest.mark.parametrize(
    "example", [OFF, ON, pytest.param(SHARED, marks=pytest.mark.chaos)], ids=["off", "on", "shared"]
)
def test_the_examples(tmp_path, example):
    (tmp_path / "shop.py").write_text(APP)
    (tmp_path / "test_shop.py").write_text(example.replace('"redis-server"', repr(redis_binary())))
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=90
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_callers_and_commands_need_no_redis():
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.governor_enabled = " False"
    governor, call = Governor(app, [Policy("api", LeakyBucket("1/h", key="tenant"))]), ("api", {"tenant": 7})

    async def ask():
        async with governor.acquire(*call) as grant:
            grant.spend(rate=1)
        return await governor.try_acquire_async(*call)

    for _ in range(2):
        with governor.acquire(*call, timeout=0):
            settle(rate=2)
        assert governor.try_acquire(*call) and asyncio.run(ask())
    governor.reset("api")
    assert (governor.status(), governor.find("x"), governor.purge("api")) == ({"policies": []}, None, 0)
    assert "governor_enabled is False" in run(app, "pause api").stderr
    assert run(app, "check").exit_code == 0
    with pytest.raises(DemandError, match="'tenant' is not in the arguments"):
        governor.try_acquire("api")
    app.conf.governor_enabled = "maybe"
    with pytest.raises(ConfigurationError, match="must be True or False"):
        governor.try_acquire(*call)


def test_a_worker_says_that_limits_are_off_and_still_retries_a_refusal(fleet, new_redis):
    (gone := new_redis()).kill()
    body = "record(n if self.request.retries else refuse())"
    source = one_task('LeakyBucket("1/h")', 'rate_limit="1/h"', body) + "def refuse(): raise RetryAfter(0.1)"
    fleet.define(IMPORTS + source, governor_enabled=False, governor_redis_url=gone.url)
    [worker] = fleet.start(1)
    fleet.send("call", range(5))
    fleet.wait(5, seconds=20)
    assert "every limit is off" in worker.log()
