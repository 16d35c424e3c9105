"""Emptying a line. A ticket goes only after its task has been dealt with, so an interruption loses nothing."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.app.task import Context
from kombu.serialization import prepare_accept_content

from governor.app import private
from governor.app.brokers import create_adapter
from governor.app.brokers.base import BrokerAdapter
from governor.app.brokers.scopes import BrokerScopes
from governor.app.message import Parcel
from governor.errors import GovernorError, StoreError, error_of
from governor.store.records import Finish, Outcome, Report, Turn
from governor.store.store import Store

Progress = Callable[[int], None] | None
Batches = Iterable[Sequence[str]] | None


def purge(app: Any, store: Store, policy: str, key: str, progress: Progress, tickets: Batches = None) -> int:
    """Workers end the tasks. Those parked in a queue that has no worker are ended here."""
    accept, verdict = prepare_accept_content(app.conf.accept_content), f"purged {policy}"

    def fail(parcel: Parcel) -> Outcome:
        message = parcel.message(accept)
        try:
            request = private.request_of(app, message)
        except Exception:  # this process lacks the task, or may not decode it: the next worker does the rest
            task_id = message.headers.get("id") or message.properties.get("correlation_id")
            if not message.headers.get("ignore_result"):
                context = Context(parcel.properties | parcel.headers, id=task_id)
                app.backend.store_result(task_id, error_of(verdict), states.FAILURE, request=context)
            return Outcome.RETURNED
        _fail(request, error_of(verdict))
        return Outcome.ENDED

    with closing(create_adapter(app)) as broker:
        try:
            scopes = _read_scopes(app, store, broker)
        except StoreError:
            raise
        except Exception:  # the broker is down, so the tasks are left for its workers to end
            scopes = []
    recall = partial(store.recall, policy, key, scopes, verdict)
    return _drain(store, recall() if tickets is None else chain.from_iterable(map(recall, tickets)), fail, progress)


def _fail(request: Any, error: GovernorError) -> None:
    """As a worker would. Unique-task libraries free their locks in these hooks."""
    task, context, call = request.task, private.context(request), (request.id, request.args, request.kwargs)
    try:
        raise error
    except GovernorError:
        info = ExceptionInfo()
    task.backend.mark_as_failure(request.id, error, request=context, store_result=request.store_errors)
    task.push_request(vars(context))
    try:
        with suppress(Exception):  # the task has ended, whatever its hooks do
            task.on_failure(error, *call, info)
        fields = {"task_id": request.id, "args": request.args, "kwargs": request.kwargs}
        signals.task_failure.send(task, exception=error, traceback=error.__traceback__, einfo=info, **fields)
        with suppress(Exception):
            task.after_return(states.FAILURE, error, *call, info)
    finally:
        task.pop_request()


def requeue(app: Any, store: Store, policy: str, progress: Progress) -> int:
    broker = create_adapter(app)

    def publish(parcel: Parcel) -> Outcome:
        broker.publish([parcel])
        return Outcome.ENDED

    with closing(broker):
        try:
            scopes = _read_scopes(app, store, broker)
        except StoreError:
            raise
        except Exception as error:
            raise GovernorError(f"no task was requeued, since the broker did not answer: {error}") from error
        return _drain(store, store.recall(policy, "", scopes, None), publish, progress)


def _read_scopes(app: Any, store: Store, broker: BrokerAdapter) -> list[str]:
    scopes = BrokerScopes(app, broker, store)
    scopes.resolve_identity(app.amqp.queues)
    return scopes.get_all_scopes()


def _drain(
    store: Store, batches: Iterable[tuple[int, list[Turn]]], end: Callable[[Parcel], Outcome], progress: Progress
) -> int:
    total = 0
    for condemned, turns in batches:
        outcomes: dict[str, Outcome] = {}
        try:
            for turn in turns:
                outcomes[turn.ticket] = end(Parcel.unpack(turn.message))
        except Exception as error:
            done = total + len(outcomes)
            raise GovernorError(f"stopped after {done} tasks, with the rest still in line: {error}") from error
        finally:
            rows = [
                Finish(ticket=t.ticket, owner=t.owner, outcome=outcomes.get(t.ticket, Outcome.RETURNED)) for t in turns
            ]
            if rows:
                store.sync(Report(finishes=rows, plan=False))
        total += condemned + len(turns)
        if progress:
            progress(total)
    return total
