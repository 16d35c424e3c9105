import pytest

from governor import FixedWindow, Governor, LeakyBucket, Policy
from lab.servers import Redis
from tests.dashboard.line import TASKS, Line
from tests.warm import WarmFleet


@pytest.fixture(autouse=True)
def no_options_from_outside(monkeypatch):
    for name in ("PASSWORD", "HOSTS"):
        monkeypatch.delenv(f"GOVERNOR_DASHBOARD_{name}", raising=False)


@pytest.fixture
def limiter(app):
    """With no worker."""
    return Governor(
        app, policies=[Policy("api", LeakyBucket("10/s"), FixedWindow("100/d", key="tenant", name="daily"))]
    )


@pytest.fixture(scope="package")
def line(tmp_path_factory):
    """One worker for all of the tests, each of which has a policy of its own."""
    folder = tmp_path_factory.mktemp("line")
    with Redis(folder) as redis, WarmFleet(folder, broker_url=redis.url) as fleet:
        fleet.define(TASKS)
        fleet.start(1)
        yield Line(fleet)
