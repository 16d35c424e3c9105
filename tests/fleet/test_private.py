"""The names that `private.py`, `transports.py` and `brokers/` borrow. When one moves, the failure here says which."""

import inspect

import amqp
import kombu
import pytest
from celery.app import autoretry, trace
from celery.backends.redis import RedisBackend
from celery.concurrency.asynpool import AsynPool
from celery.worker import WorkController, state, strategy
from celery.worker.consumer import Consumer, Tasks
from celery.worker.control import Panel
from celery.worker.request import Request
from kombu.asynchronous.semaphore import LaxBoundedSemaphore
from kombu.transport import SQS, redis, virtual

NAMES = {
    state: "task_ready task_reserved requests reserved_requests all_total_count revoked revoked_stamps should_stop",
    Request: "execute_using_pool _context _on_ack on_reject acknowledged time_start _already_cancelled",
    Consumer: "bucket_for_task _restore_prefetch_count_after_connection_restart",
    Tasks: "qos_global",
    WorkController: "wait_for_soft_shutdown",
    trace: "build_tracer _localized fast_trace_task",
    kombu.Consumer: "_basic_consume cancel_by_queue",
    virtual.QoS: "_delivered _dirty",
    virtual.Channel: "_reset_cycle",
    redis.QoS: "pipe_or_acquire unacked_key unacked_index_key visibility_timeout",
    redis.Channel: "pool _brpop_read _in_poll _do_restore_message _update_queue_cycle",
    SQS.Channel: "_resolve_queue_url _update_queue_cache _queue_cache _schedule_queue canonical_queue_name sqs "
    "wait_time_seconds fetch_message_attributes get_message_attributes",
    amqp.Channel: "send_method confirm_select",
}


@pytest.mark.parametrize("owner", NAMES, ids=lambda owner: owner.__name__)
def test_the_names_exist(owner):
    assert [name for name in NAMES[owner].split() if not hasattr(owner, name)] == []


def test_the_commands_exist():
    assert {"revoke", "terminate", "revoke_by_stamped_headers", "rate_limit"} <= Panel.data.keys()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (strategy.default, "handle = consumer.on_task_request"),
        (strategy.default, "get_bucket = consumer.task_buckets.__getitem__"),
        (strategy.default, "def task_message_handler(message, body, ack, reject, callbacks"),
        (Consumer.on_close, "self.pool.flush()"),
        (AsynPool.on_job_ready, "self._mark_worker_as_available(inqW_fd)"),
        (AsynPool._create_process_handlers, "busy_workers.discard(inq)"),
        (AsynPool._create_write_handlers, "fileno_to_inq = self._fileno_to_inq"),
        (LaxBoundedSemaphore.__init__, "self._waiting"),
        (LaxBoundedSemaphore.acquire, "(callback, partial_args, partial_kwargs)"),
        (WorkController._process_task_sem, "(self._process_task, req)"),
        (redis.QoS.ack, "self._remove_from_indices(delivery_tag).execute()"),
        (redis.QoS._remove_from_indices, "zrem(self.unacked_index_key, delivery_tag)"),
        (redis.QoS._remove_from_indices, "hdel(self.unacked_key, delivery_tag)"),
        (redis.MultiChannelPoller.on_poll_start, "channel.qos.can_consume()"),
        (AsynPool.flush, "if not job._accepted"),
        (AsynPool._create_write_handlers, "job._write_to = proc"),
        (redis.Channel.__init__, "'BRPOP': self._brpop_read"),
        (redis.Channel._brpop_start, "self._q_for_pri(queue, pri) for pri in self.priority_steps"),
        (redis.QoS.append, "dumps([message._raw, EX, RK])"),
        (kombu.Consumer._basic_consume, "self._receive_callback"),
        (Consumer.apply_eta_task, "self.on_task_request(task)"),
        (Consumer.__init__, "self._maximum_prefetch_restored"),
        (WorkController._process_task, "except TaskRevokedError"),
        (Request.execute_using_pool, "args=(self._type, task_id, self._request_dict"),
        *((Request.execute_using_pool, f" {name}callback=") for name in ("", "accept_", "error_", "timeout_")),
        (Request.on_accepted, "self.acknowledge()"),
        (kombu.Queue.consume, "callback=callback"),
        (kombu.Consumer._basic_consume, "self._active_tags.get(queue.name)"),
        (kombu.common.QoS.set, "self.callback(prefetch_count="),
        (virtual.Channel.basic_consume, "self._active_queues.append(queue)"),
        (SQS.Channel._put, "c.send_message(**kwargs)"),
        (amqp.Channel._on_basic_ack, "self.events['basic_ack']"),
        (amqp.Channel._on_basic_deliver, "self.callbacks[consumer_tag]"),
        (autoretry.add_autoretry_behaviour, "task._orig_run(*args, **kwargs)"),
        (trace.trace_task, "task.__trace__"),
        (trace.fast_trace_task, "(0, Rstr, T)"),
        (RedisBackend.on_chord_part_return, "get_key_for_group(gid, '.j')"),
    ],
    ids=lambda value: getattr(value, "__qualname__", ""),
)
def test_celery_still_does_what_we_rely_on(function, words):
    assert words in inspect.getsource(function)
