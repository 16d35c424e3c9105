import compileall
import os
import shutil
import uuid
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

import pytest
from celery import Celery, _state
from hypothesis import HealthCheck, Phase, settings
from pytest_celery import (
    CeleryBackendCluster,
    CeleryBrokerCluster,
    CeleryTestBackend,
    CeleryTestBroker,
    CeleryTestContainer,
    CeleryTestWorker,
    CeleryWorkerCluster,
)

from lab.servers import RABBITMQ, SQS, RabbitMQ, Redis
from tests.brokers import KINDS
from tests.warm import WarmFleet

pytest.register_assert_rewrite("tests.support", "tests.contract.judge")
settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("EXAMPLES", 25)),
    derandomize=True,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
)
settings.register_profile(
    "chaos",
    max_examples=int(os.environ.get("EXAMPLES", 200)),
    derandomize=False,
    deadline=None,
    phases=list(Phase),
    print_blob=True,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_sessionstart(session):
    """Workers write no bytecode, so each would compile the package anew."""
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(Path(__file__).parent.parent / "governor", quiet=1)


class Local(CeleryTestContainer):
    """A local process where pytest-celery expects a container."""

    def __init__(self, process):
        self.process = process

    @property
    def celeryconfig(self):
        return {"url": self.process.url, "host_url": self.process.url}

    def logs(self):
        return self.process.log()


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


@pytest.fixture(autouse=True)
def forget_shared_tasks():
    """Celery gives each task to every later app, where its policies would show in another test's status."""
    before = set(_state._on_app_finalizers)
    yield
    _state._on_app_finalizers.intersection_update(before)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def new_redis(stack, tmp_path):
    return lambda *options, **how: stack.enter_context(Redis(tmp_path, *options, **how))


@pytest.fixture
def redis(new_redis):
    return new_redis()


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("shared")) as server:
        yield server


def start_rabbitmq(folder, config="", version=3):
    require((RABBITMQ[version] / "rabbitmq-server").exists(), f"RabbitMQ {version}")
    return RabbitMQ(folder, config, version)


@pytest.fixture
def new_rabbitmq(stack, tmp_path):
    return lambda config="", version=3: stack.enter_context(start_rabbitmq(tmp_path, config, version))


@pytest.fixture(scope="session")
def rabbitmq(tmp_path_factory):
    with start_rabbitmq(tmp_path_factory.mktemp("shared")) as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq4(tmp_path_factory):
    with start_rabbitmq(tmp_path_factory.mktemp("shared"), version=4) as server:
        yield server


@pytest.fixture(scope="session")
def sqs(tmp_path_factory):
    require(find_spec("moto"), "moto")
    with SQS(tmp_path_factory.mktemp("shared")) as server:
        yield server


@pytest.fixture
def broker(request, fleet, redis):
    """Gives `fleet` a queue of its own on the kind of broker that the test's parameter names; Redis by default."""
    kind = getattr(request, "param", "redis")
    fixture, make = KINDS[kind]
    fleet.settings["governor_redis_url"] = redis.url
    with closing(make(kind, request.getfixturevalue(fixture), fleet)) as broker:
        yield broker


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each xdist process starts servers of its own, so the quick tests that need a slow server go to one process."""
    for item in items:
        kind = item.callspec.params.get("broker") if hasattr(item, "callspec") else None
        needs = {*item.fixturenames, KINDS[kind if kind in list(KINDS) else "redis"][0]}
        if (slow := sorted(needs & {"rabbitmq", "rabbitmq4", "sqs"})) and not item.get_closest_marker("chaos"):
            item.add_marker(pytest.mark.xdist_group(slow[0]))


@pytest.fixture
def faketime():
    require(shutil.which("faketime"), "faketime")


@pytest.fixture
def app(shared_redis):
    """An app with budgets of its own, and no worker."""
    app = Celery(broker=shared_redis.url, set_as_current=False)
    app.conf.governor_namespace = uuid.uuid4().hex
    return app


@pytest.fixture
def celery_broker_cluster(redis):
    return CeleryBrokerCluster(CeleryTestBroker(Local(redis)))


@pytest.fixture
def celery_backend_cluster(redis):
    return CeleryBackendCluster(CeleryTestBackend(Local(redis)))


@pytest.fixture
def celery_worker_cluster(celery_setup_app, celery_setup_config, tmp_path):
    """One node stands for all of the workers, which each test starts when it has written their app."""
    with WarmFleet(tmp_path, celery_setup_app, **celery_setup_config) as fleet:
        yield CeleryWorkerCluster(CeleryTestWorker(Local(fleet), celery_setup_app))
        print(fleet.log()[-6000:])


@pytest.fixture
def fleet(celery_setup):
    return celery_setup.worker.container.process


@pytest.fixture(params=["parked", "held"])
def either_fleet(request, fleet):
    fleet.settings["governor_park"] = request.param == "parked"
    return fleet
