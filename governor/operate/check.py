"""What would hurt in production."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from kombu.exceptions import OperationalError

from governor.app.brokers import create_adapter
from governor.app.brokers.base import AckModel, describe_restriction
from governor.app.catalog import Catalog, catalog_of
from governor.app.settings import is_enabled, store_of, switch
from governor.app.task import check_arguments
from governor.errors import GovernorError, Outage, StoreError
from governor.model.policy import Policy
from governor.operate.rehearsal import rehearse_worker
from governor.store.server import Server, parking


class Finding(NamedTuple):
    fault: bool
    """False for what is only worth knowing."""
    text: str


def findings(app: Any) -> list[Finding]:
    found: list[Finding] = []
    for part in (_policies, _switch, _redis, _broker):
        try:
            for finding in part(app, catalog_of(app)):
                found.append(finding)
        except GovernorError as error:
            found.append(Finding(True, str(error)))
    return list(dict.fromkeys(found))


def _policies(app: Any, catalog: Catalog) -> Iterator[Finding]:
    policies = catalog.policies(reload=True)
    queues, used = set(app.amqp.queues), set[Policy]()
    for task in catalog.tasks():
        queue = usual_queue(app, task)
        queues.add(queue)
        try:
            over = catalog.over(task, queue)
            used.update(over)
            check_arguments(task, over)
        except GovernorError as error:
            yield Finding(True, str(error))
    for policy in policies.values():
        if policy in used or any(map(policy.covers_queue, queues)):
            continue
        if policy.queues and any(map(policy.covers_queue, _consumed_queues(app))):
            continue
        if policy.queues or policy.tasks:
            yield Finding(True, f"policy {policy.name!r} matches no task, and no queue that is configured or consumed")
        else:
            yield Finding(False, f"policy {policy.name!r} matches no task; only `acquire` and `try_acquire` can use it")


def _consumed_queues(app: Any) -> list[str]:
    """Those of live workers: a queue may be named only by `-Q` and `apply_async`."""
    try:
        with app.connection_for_write() as connection:
            replies = app.control.inspect(connection=connection.ensure_connection(max_retries=0)).active_queues()
    except OperationalError:
        return []
    return [queue["name"] for queues in (replies or {}).values() for queue in queues]


def usual_queue(app: Any, task: Any) -> str:
    options = {"queue": queue} if (queue := getattr(task, "queue", None)) else {}
    try:
        return str(app.amqp.router.route(options, task.name, (), {}, task)["queue"].name)
    except Exception:  # a router that needs the call's arguments
        return ""


def _switch(app: Any, _: Catalog) -> Iterator[Finding]:
    if not is_enabled(app):
        yield Finding(False, "governor_enabled is False, so every limit is off, and Redis was not checked")


def _redis(app: Any, catalog: Catalog) -> Iterator[Finding]:
    if not is_enabled(app):
        return
    server = Server.of(store_of(app))
    if fault := server.fault(catalog.policies().values()):
        yield Finding(True, fault)
        return
    if eviction := server.describe_eviction():
        yield Finding(server.evicts_anything, eviction)
    if not server.append_only:
        yield Finding(
            False, "Redis has appendonly off: a crash loses recent parked tasks, and counts that no worker knows"
        )
    try:
        rehearse_worker(store_of(app))
    except Outage:
        raise
    except StoreError as error:
        yield Finding(True, f"a worker's scripts fail on this server: {error}")


def _broker(app: Any, _: Catalog) -> Iterator[Finding]:
    if not is_enabled(app):
        return
    broker = create_adapter(app)
    if broker.visibility_seconds < 30:
        text = f"visibility_timeout is {broker.visibility_seconds:g} s: a countdown that long is delivered twice"
        yield Finding(True, text)
    parks = parking(switch(app, "park"), broker.is_limiter, Server.of(store_of(app)))
    if fault := broker.get_fault(parks):
        yield Finding(True, fault)
    elif not parks and broker.ack_model is AckModel.POPPED:
        text = f"the {broker.driver} broker forgets what it delivers, so other tasks wait behind a governed backlog"
        yield Finding(False, f"{text}; see governor_park")
    elif not parks and broker.max_unacked:
        text = f"each worker keeps up to {broker.max_unacked:,} waiting messages of a queue, unacknowledged"
        yield Finding(False, f"parking is off: {text}; see governor_park")
    with closing(broker):
        for queue in app.amqp.queues:
            try:
                if (traits := broker.inspect_queue(queue)).restriction:
                    yield Finding(False, describe_restriction(queue, traits))
            except Exception as error:  # the broker is down, or no worker has declared the queue yet
                yield Finding(False, f"the queue {queue!r} was not checked: {type(error).__name__}")
