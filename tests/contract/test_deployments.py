"""Deployments with separate brokers share a limiter's budgets, but never messages or revocations."""

from contextlib import closing

import pytest
from celery import Celery

from governor import Governor
from governor.app.brokers import create_adapter
from governor.app.brokers.scopes import BrokerScopes
from governor.app.settings import store_of
from lab.process import until
from tests.contract.judge import AMQP, GATED, on, stop_all
from tests.support import assert_ran_once, await_waiting, one_task

RECORD_HOST = "record(n); record(self.request.hostname, 'host')"


def get_destination(url, limiter, **settings):
    app = Celery("site", broker=url, set_as_current=False)
    app.conf.update(governor_redis_url=limiter.url, **settings)
    with closing(create_adapter(app)) as adapter:
        scopes = BrokerScopes(app, adapter, store_of(app))
        scopes.resolve_identity(["jobs"])
        return scopes.get_destinations("jobs")[0]


@pytest.mark.parametrize("is_parked", [False, pytest.param(True, marks=pytest.mark.chaos)], ids=["held", "parked"])
def test_a_task_never_starts_in_another_deployment(fleet, redis, new_redis, is_parked):
    source, settings = one_task('LeakyBucket("40/s")', body=RECORD_HOST) + GATED, {"governor_park": is_parked}
    fleet.define(source, broker_url=new_redis().url, governor_redis_url=redis.url, **settings)
    fleet.start(1)
    Governor(fleet.app).pause("api")
    fleet.send("call", range(20))
    await_waiting(fleet, 20)
    fleet.send("blocker", range(2))
    fleet.wait(2, "blocker")
    production_url = fleet.settings["broker_url"]
    fleet.define(source + f"app.conf.broker_url = {new_redis().url!r}")
    fleet.start(1)
    Governor(fleet.app).resume("api")
    fleet.define(source + f"app.conf.broker_url = {production_url.replace('127.0.0.1', 'localhost')!r}")
    fleet.start(1)
    assert_ran_once(fleet, 20)
    assert set(fleet.seen("host")) == {"w2@lab"}


def test_a_revocation_stays_in_its_deployment(fleet, redis, new_redis):
    source, staging_url = one_task('LeakyBucket("40/s")'), new_redis().url
    fleet.define(source, broker_url=new_redis().url, governor_redis_url=redis.url)
    fleet.start(1)
    Governor(fleet.app).pause("api")
    fleet.send("call", [0], task_id="order-7")
    await_waiting(fleet, 1)
    fleet.define(source + f"app.conf.broker_url = {staging_url!r}")
    fleet.start(1)
    staging = Celery(broker=staging_url, set_as_current=False)
    staging.control.revoke("order-7")
    staging.control.revoke_by_stamped_headers({"batch": "7"})
    until(lambda: redis.client.keys("*:revoked") and redis.client.keys("*:stamps:*"), what="both revocations")
    fleet.define(source)
    stop_all(fleet)
    fleet.start(1)
    fleet.task("plain", 0).stamp(batch="7").apply_async()
    Governor(fleet.app).resume("api")
    assert_ran_once(fleet, 1)
    fleet.wait(1, "plain")


@on(*AMQP[:2])
def test_a_rabbitmq_virtual_host_has_one_identity_under_any_address(broker, redis):
    url = broker.server.url
    broker.server.ctl("add_vhost", broker.queue)
    broker.server.ctl("set_permissions", "-p", broker.queue, "guest", ".*", ".*", ".*")
    assert get_destination(url, redis) == get_destination(url.replace("127.0.0.1", "localhost"), redis)
    assert get_destination(url, redis) != get_destination(url[:-1] + broker.queue, redis)


@on("sqs", quick="sqs")
def test_an_sqs_queue_is_known_by_its_url(broker, redis):
    urls = [broker.server.create_queue(f"{broker.queue}-{name}-jobs", 10) for name in "ab"]
    by_url = [{"predefined_queues": {"jobs": {"url": url}}} for url in urls]
    by_prefix = [{"queue_name_prefix": f"{broker.queue}-{name}-"} for name in "ab"]
    first, second, *rest = (
        get_destination(broker.server.url, redis, broker_transport_options=broker.server.options | options)
        for options in (*by_url, *by_prefix)
    )
    assert first != second and rest == [first, second]


@pytest.mark.chaos
def test_parked_tasks_outlive_their_brokers_data(fleet, redis, new_redis):
    server = new_redis()
    fleet.define(
        one_task('LeakyBucket("40/s")'), broker_url=server.url, governor_redis_url=redis.url, governor_park=True
    )
    fleet.start(1)
    Governor(fleet.app).pause("api")
    fleet.send("call", range(10))
    await_waiting(fleet, 10)
    stop_all(fleet)
    server.client.flushall()
    fleet.start(1)
    Governor(fleet.app).resume("api")
    assert_ran_once(fleet, 10)
