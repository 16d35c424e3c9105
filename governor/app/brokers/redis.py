"""kombu's Redis transport. tests/fleet/test_private.py guards the private names that this uses."""

import math
import time
from collections.abc import Sequence
from typing import Any

from kombu.utils.json import loads

from governor.app.brokers.base import AckModel, MessageHandle, QueueTraits, VisibilityAdapter, clamp_priority
from governor.store.store import nonce

IDENTITY_KEY = "_kombu.governor.identity"
_CLAIM_IDENTITY = "redis.call('SET', KEYS[1], ARGV[1], 'NX') return redis.call('GET', KEYS[1])"


class RedisAdapter(VisibilityAdapter):
    def __init__(self, app: Any, connection: Any) -> None:
        super().__init__(app, connection)
        if not connection.transport_options.get("ack_emulation", True):
            self.ack_model, self.max_extra_prefetch = AckModel.POPPED, 0

    def claim_identity(self, candidate: str, expected: str) -> str:
        with self._use_producer() as producer, producer.channel.conn_or_acquire() as client:
            key = producer.channel.global_keyprefix + IDENTITY_KEY
            return str(client.eval(_CLAIM_IDENTITY, 1, key, candidate).decode())

    def inspect_queue(self, queue: str) -> QueueTraits:
        traits, exchange = super().inspect_queue(queue), self._app.amqp.queues[queue].exchange
        if exchange is not None and exchange.type == "fanout":  # a subscription, with no list to publish to
            return traits._replace(can_publish=False, is_shared=False)
        return traits

    def get_hold_seconds(self, message: Any, queue: str, unacked_count: int) -> float:
        return math.inf

    def get_rank(self, priority: object) -> int:
        return clamp_priority(priority)

    def get_message_id(self, message: Any, queue: str, is_parked: bool) -> str:
        if not self.get_traits(queue).can_publish:  # each subscriber's message is a task of its own
            return nonce()
        return str(message.delivery_tag or "") if is_parked else ""

    def set_delivery_count(self, request: Any, queue: str, count: int) -> None:
        super().set_delivery_count(request, queue, count)
        for headers in (request.message.headers, request.request_dict):  # kombu sets a header too
            if count:
                headers["redelivered"] = True
            else:
                headers.pop("redelivered", None)

    def get_visibility_timeout(self, queue: str) -> float:
        return self.visibility_seconds

    def extend_visibility(self, queue: str, handles: Sequence[MessageHandle], seconds: float) -> Sequence[str]:
        delivered_at = time.time() + seconds - self.visibility_seconds
        with self._use_producer() as producer, (qos := producer.channel.qos).pipe_or_acquire() as pipe:
            pipe.zadd(qos.unacked_index_key, {handle.tag: delivered_at for handle in handles}, xx=True).execute()
        return ()

    def acknowledge(self, queue: str, handles: Sequence[MessageHandle]) -> None:
        tags = [handle.tag for handle in handles]
        with self._use_producer() as producer, (qos := producer.channel.qos).pipe_or_acquire() as pipe:
            pipe.zrem(qos.unacked_index_key, *tags).hdel(qos.unacked_key, *tags).execute()

    reject = acknowledge

    def requeue(self, queue: str, handles: Sequence[MessageHandle]) -> None:
        self._restore_messages(queue, handles, to_back=True)

    def release(self, queue: str, handles: Sequence[MessageHandle]) -> None:
        self._restore_messages(queue, handles, to_back=False)

    def _restore_messages(self, queue: str, handles: Sequence[MessageHandle], *, to_back: bool) -> None:
        tags = [handle.tag for handle in handles]
        with self._use_producer() as producer, (qos := producer.channel.qos).pipe_or_acquire() as pipe:
            for tag in tags:
                pipe.hget(qos.unacked_key, tag)
            for record in filter(None, pipe.execute()):
                producer.channel._do_restore_message(loads(record)[0], "", queue, pipe, to_back)
            pipe.zrem(qos.unacked_index_key, *tags).hdel(qos.unacked_key, *tags).execute()
