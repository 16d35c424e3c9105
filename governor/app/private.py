"""Every use of a name that Celery does not promise to keep. tests/fleet/test_private.py guards each."""

import sys
import time
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NoReturn

import celery.app.trace
from celery.concurrency.prefork import TaskPool as Prefork
from celery.concurrency.solo import TaskPool as Solo
from celery.exceptions import TaskRevokedError
from celery.utils.functional import maybe_list
from celery.utils.imports import symbol_by_name
from celery.worker import state, strategy
from celery.worker.control import Panel
from celery.worker.request import Request

_state: Any = state
_Request: Any = Request
Callback = Callable[..., Any]
# Results last for `result_expires`, which may be longer than a chord does, or unlimited. `EXPIRE GT` needs Redis 7.
_EXTEND_TTL = """local ttl = redis.call('TTL', KEYS[1])
if ttl >= 0 and ttl < tonumber(ARGV[1]) then redis.call('EXPIRE', KEYS[1], ARGV[1]) end"""


# The consumer


def intercept_requests(consumer: Any, intake: Callable[[Any], None]) -> Callable[[Any], None]:
    """Routes requests that are ready to run, countdowns that ended included. Returns the way on to the pool."""
    to_pool: Callable[[Any], None] = consumer.on_task_request
    consumer.on_task_request = intake
    return to_pool


def reaches_intake(consumer: Any, task: Any) -> bool:
    """Whether the task's `Strategy` hands its requests to the worker, as Celery's own does."""
    if symbol_by_name(task.Strategy) is strategy.default:
        return True
    names: set[str] = set()

    class Watched:
        def __getattr__(self, name: str) -> Any:
            names.add(name)
            return getattr(consumer, name)

    handler = task.start_strategy(consumer.app, Watched())
    return "on_task_request" in {*names, *getattr(getattr(handler, "__code__", None), "co_names", ())}


def guard_strategy(consumer: Any, name: str, check: Callable[[Any], None]) -> None:
    """Has `check` see each of the task's messages first."""
    handler = consumer.strategies[name]

    def guarded(message: Any, *rest: Any, **options: Any) -> Any:
        check(message)
        return handler(message, *rest, **options)

    consumer.strategies[name] = guarded


def disable_own_rate_limit(worker: Any, governed: Callable[[Any], bool]) -> None:
    """Before the consumer exists: it reads each `rate_limit` as it is made, and knows fewer spellings than we do."""
    base = symbol_by_name(worker.consumer_cls)

    def bucket_for_task(consumer: Any, task: Any) -> Any:
        return None if governed(task) else base.bucket_for_task(consumer, task)

    worker.consumer_cls = type(base.__name__, (base,), {"bucket_for_task": bucket_for_task})


def deliver(consumer: Any, message: Any, ack: Callback, reject: Callback) -> None:
    """Hands a message to the worker as if the broker had. It has been through Celery's own rate limit already."""
    payload = None if "task" in message.headers else message.decode()  # protocol 1 has no headers
    name = (payload or message.headers)["task"]
    handler, bucket = consumer.strategies[name], consumer.task_buckets.pop(name, None)
    try:
        handler(message, payload, ack, reject, consumer.on_task_message)
    finally:
        consumer.task_buckets[name] = bucket


def is_reconnecting(consumer: Any) -> bool:
    """Why its steps are being stopped, if the worker itself is not."""
    return bool(consumer.blueprint.human_state() == consumer.controller.blueprint.human_state() == "running")


def has_shared_prefetch(consumer: Any) -> bool:
    """Whether one prefetch covers the whole channel, so that a change to it takes effect at once."""
    [step] = [step for step in consumer.steps if hasattr(step, "qos_global")]
    return bool(step.qos_global(consumer))


def note_acknowledged(consumer: Any) -> None:
    """After a lost connection Celery lowers the prefetch, and raises it again as messages are acknowledged."""
    if not consumer._maximum_prefetch_restored:
        consumer._restore_prefetch_count_after_connection_restart(None)


def on_soft_shutdown(consumer: Any, callback: Callable[[], None]) -> None:
    """The worker then sleeps in a signal handler, before it stops any step."""
    controller = consumer.controller
    sleep = controller.wait_for_soft_shutdown

    def announce_and_sleep() -> None:
        callback()
        sleep()

    controller.wait_for_soft_shutdown = announce_and_sleep


def disable_restore_after_collect(connection: Any) -> None:
    """Celery collects a lost connection and then closes it. If the first attempt left unacknowledged messages, kombu
    tries to restore them with no connection parameters, and the `AttributeError` stops the worker.
    """
    collect = connection.collect

    def collect_and_disable_restore(*args: Any, **kwargs: Any) -> None:
        try:
            collect(*args, **kwargs)
        finally:
            if channel := connection._default_channel:
                channel.do_restore = False

    connection.collect = collect_and_disable_restore


def stop_worker() -> None:
    """From any thread: a warm shutdown, with a failure for its exit code."""
    _state.should_stop = 1


def replace_command(name: str, wrap: Callable[[Callback], Callback]) -> None:
    command = Panel.data[name]
    Panel.data[name] = wrapper = wrap(original := getattr(command, "governor_original", command))
    vars(wrapper)["governor_original"] = original


# The pool


def pool_size(consumer: Any) -> int:
    """After `pool_grow`, Celery counts processes up to 5 s before it starts them. An autoscaler starts them at once."""
    if most := getattr(consumer.controller, "max_concurrency", None):
        return int(most)
    size = int(consumer.pool.num_processes or 1)
    return min(size, len(consumer.pool._pool._pool) or 1) if has_processes(consumer) else size


def has_processes(consumer: Any) -> bool:
    return isinstance(consumer.pool, Prefork)


def runs_tasks_singly(consumer: Any) -> bool:
    """Whether each of the pool's processes runs one task at a time."""
    return isinstance(consumer.pool, Prefork | Solo)


def get_time_limit_errors() -> tuple[type[BaseException], ...]:
    """What a pool raises in a task at its hard time limit. Only gevent's does, and that is no `Exception`."""
    pool_module = sys.modules.get("celery.concurrency.gevent")
    return (timeout_class,) if (timeout_class := getattr(pool_module, "Timeout", None)) else ()


def on_flush(consumer: Any, dropped: Callable[[set[str]], None]) -> None:
    """Celery forgets the jobs that no process has accepted when it stops or loses its broker.

    One that a process already has would run unheard, and so run again. This spares those, and names the other tasks.
    """
    if not (has_processes(consumer) and (flush := consumer.pool.flush)):
        return
    jobs = consumer.pool._pool._cache

    def flush_unwritten() -> None:
        unaccepted = [job for job in list(jobs.values()) if not job._accepted]
        for job in unaccepted:
            job._accepted = job._write_to is not None
        unwritten = {job.correlation_id for job in unaccepted if not job._accepted}
        try:
            flush()
        finally:
            for job in unaccepted:
                job._accepted = False
            dropped(unwritten)

    consumer.pool.flush = flush_unwritten


def pass_over_retiring(consumer: Any) -> None:
    """Celery hands tasks to a process that has run its last, where they lie for a second and miss their turns."""
    if not (consumer.hub and has_processes(consumer) and (most := consumer.controller.max_tasks_per_child)):
        return
    pool = consumer.pool._pool
    free = pool._mark_worker_as_available

    def free_unless_retiring(pipe: int) -> None:
        process = pool._fileno_to_inq.get(pipe)
        if process:
            process.governor_tasks = getattr(process, "governor_tasks", 0) + 1
        if not process or process.governor_tasks != most:  # else its exit frees it
            free(pipe)

    pool._mark_worker_as_available = free_unless_retiring


def reserve(consumer: Any, request: Any) -> None:
    """Counts a request as the pool's again, and lets an autoscaler see it."""
    _state.task_reserved(request)
    for callback in consumer.on_task_message:
        callback(request)


def unreserve(request: Any) -> None:
    _state.task_ready(request)


def reserved() -> list[Any]:
    return list(_state.requests.copy().values())


def count_reserved() -> int:
    """The requests that the pool is running, or has queued."""
    return len(_state.reserved_requests)


def watch_pool(consumer: Any) -> Callable[[], bool]:
    """Tells whether a request is queued for a process. Other pools do not wake the event loop as they take one."""
    if not (consumer.hub and has_processes(consumer)):
        return lambda: False
    queued = consumer.controller.semaphore._waiting
    return lambda: bool(queued)


def queued(consumer: Any, most: int) -> list[Any]:
    """The requests that are next for a process."""
    semaphore = consumer.controller.semaphore
    return [args[0] for _, args, _ in islice(semaphore._waiting, most)] if semaphore else []


def count_accepted() -> int:
    return int(_state.all_total_count[0])


def count_running_since(seconds: float) -> int:
    before = time.time() - seconds
    return sum((request.time_start or before) < before for request in reserved())


def divert_execution(request: Any, execute: Callable[[Any, Any], Any]) -> None:
    """When the pool has a place for the request, `execute` is called with the two in place of Celery's own step."""

    def diverted(pool: object, **_: object) -> Any:
        del request.execute_using_pool  # breaks the cycle, so that the request is freed at once
        return execute(request, pool)

    request.execute_using_pool = diverted


execute: Callable[[Any, Any], Any] = _Request.execute_using_pool
"""Has a request hand itself to anything with a pool's `apply_async`. Raises `TaskRevokedError`."""


def give_place_away(request: Any) -> NoReturn:
    """From a diverted execution."""
    _state.task_ready(request)
    raise TaskRevokedError(request.id)  # the one way to have the worker give the place to the next


# Requests


def redirect_acknowledgement(request: Any, ack: Callback, reject: Callback) -> None:
    request._on_ack, request.on_reject = ack, reject


def is_cancelled(request: Any) -> bool:
    """Celery has killed the task, as it does after a lost connection, and expects the broker to redeliver it."""
    return bool(request._already_cancelled)


def revoke(task_id: str) -> None:
    _state.revoked.add(task_id)


def revoked_stamps() -> list[tuple[str, Any]]:
    return [(header, value) for header, values in _state.revoked_stamps.items() for value in maybe_list(values) or ()]


def revoke_stamps(stamps: Iterable[tuple[str, Any]]) -> None:
    for header, value in stamps:
        if value not in (values := maybe_list(_state.revoked_stamps.get(header)) or []):
            _state.revoked_stamps[header] = [*values, value]


def request_of(app: Any, message: Any) -> Any:
    """Outside a worker."""
    return _Request(message, app=app, task=app.tasks[message.headers["task"]])


def context(request: Any) -> Any:
    """The request as a result backend wants it, with its chain, chord and errbacks."""
    return request._context


def find_task(name: str, tracer: object) -> Any:
    """Where the tracer finds it. `current_app` changes when a task makes an app of its own."""
    trace: Any = celery.app.trace
    return (trace._localized[0] if tracer is trace.fast_trace_task else celery.current_app.tasks)[name]


def wrap_function(task: Any, wrapper: Callable[[Any], Any]) -> None:
    """Wraps the user's function, inside `autoretry_for` if the task has that. Call it before tracers are built."""
    name = "_orig_run" if hasattr(task, "_orig_run") else "run"
    setattr(task, name, wrapper(getattr(task, name)))


def wrap_body(task: Any, outer: Callable[[Any], Any], inner: Callable[[Any], Any], hostname: str) -> None:
    """Wraps `run`; and, under `autoretry_for`, the function inside it too."""
    if hasattr(task, "_orig_run"):
        task._orig_run = inner(task._orig_run)
    task.run = outer(task.run)
    trace: Any = celery.app.trace
    task.__trace__ = trace.build_tracer(task.name, task, task.app.loader, hostname, app=task.app)


def prolong_chord(backend: Any, chord: str, seconds: int) -> None:
    """Keeps a Redis backend's record of a chord, and the results that it will need, for at least `seconds` more."""
    keys = [backend.get_key_for_group(chord, suffix) for suffix in ("", ".j", ".t", ".s", ".d")]
    members = [saved] if (saved := backend.app.GroupResult.restore(chord, backend=backend)) else []
    while members:
        member = members.pop()
        keys.append(backend.get_key_for_task(member.id))
        members += getattr(member, "results", ())
    with backend.client.pipeline(transaction=False) as pipe:
        for key in keys:
            pipe.eval(_EXTEND_TTL, 1, key, seconds)
        pipe.execute()
