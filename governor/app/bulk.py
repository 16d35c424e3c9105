"""Takes governed tasks from a Redis broker for less than kombu does, which wins back what the limiter costs.

Like `transports.py`, it uses names that kombu does not promise to keep.
"""

import time
from collections.abc import Callable
from typing import Any

from kombu.transport import virtual
from kombu.utils.json import loads

from governor.app.transports import QUEUE, RECEIVED_AT
from governor.store.connection import pack
from governor.store.failures import FAILURES

BATCH = 16
RUN = 50  # messages in a row from one queue; kombu takes queues in turn, so the others are empty
TAKEN_AT = "governor_taken_at"  # on a message: when it left its queue, on the monotonic clock

# Does what kombu does for each: pops it, and notes it as unacknowledged. What it cannot read is left to kombu,
# and so is a large message, which costs more to decode here than the round trips that it would save.
# KEYS: the hash and the index of unacknowledged messages, then the queue's lists by priority. ARGV: how many, time.
_TAKE = """
local taken = {}
local function note(item)
  local properties = cjson.decode(item).properties
  local tag, route = properties.delivery_tag, properties.delivery_info
  local record = '[' .. item .. ',' .. cjson.encode(route.exchange) .. ',' .. cjson.encode(route.routing_key) .. ']'
  redis.call('ZADD', KEYS[2], ARGV[2], tag)
  redis.call('HSET', KEYS[1], tag, record)
end
for i = 3, #KEYS do
  while #taken < tonumber(ARGV[1]) do
    local item = redis.call('LINDEX', KEYS[i], -1)
    if not item then break end
    if #item > 2 ^ 13 or not pcall(note, item) then return taken end
    redis.call('RPOP', KEYS[i])
    taken[#taken + 1] = item
  end
end
return taken
"""


def read_in_batches(consumer: Any, latest: Callable[[], tuple[str | None, bool]], has_work: Callable[[], bool]) -> None:
    """After each message that kombu reads, in two round trips, takes a batch of its queue, within the prefetch.

    `latest` names that queue if a batch may follow, and says whether one is due even if other queues have messages.
    While the pool `has_work` queued, room is left to gather.
    No BRPOP is out when a batch is taken, so the messages keep their order.
    """
    channel = consumer.channel
    if "BRPOP" not in getattr(channel, "handlers", ()) or not channel.ack_emulation or consumer.no_ack:
        return
    qos, previous, run = channel.qos, None, 0
    read_one, has_room, acknowledge_slowly = channel.handlers["BRPOP"], qos.can_consume, qos.ack

    def read(**options: Any) -> Any:
        nonlocal previous, run
        latest()  # forgets what came by another way
        result = read_one(**options)
        queue, flooded = latest()
        previous, run = queue, run + 1 if queue == previous else 0
        if queue and (flooded or run >= RUN) and queue in channel.active_queues:
            room = qos.can_consume_max_estimate()
            if (most := BATCH if room is None else min(room, BATCH)) > 1:
                messages = _take(channel, queue, most)
                run *= bool(messages)
                for message in messages:
                    consumer._receive_callback(message)
        return result

    def may_read() -> bool:
        if run < RUN or not (previous and qos.prefetch_count) or channel._in_poll or not has_work():
            return bool(has_room())
        return bool(qos.can_consume_max_estimate() > min(qos.prefetch_count // 2, BATCH))

    def acknowledge(delivery_tag: str) -> None:
        if previous and _forget(channel, delivery_tag):
            virtual.QoS.ack(qos, delivery_tag)
        else:
            acknowledge_slowly(delivery_tag)

    channel.handlers["BRPOP"], qos.can_consume, qos.ack = read, may_read, acknowledge


def _forget(channel: Any, tag: str) -> bool:
    """kombu's two commands, without the client and the pipeline that it builds for each. False if they failed."""
    pool, qos, prefix = channel.pool, channel.qos, channel.global_keyprefix
    commands = [pack(("HDEL", prefix + qos.unacked_key, tag)) + pack(("ZREM", prefix + qos.unacked_index_key, tag))]
    try:
        connection = pool.get_connection()
        try:
            connection.send_packed_command(commands)
            connection.read_response()
            connection.read_response()
        except BaseException:
            connection.disconnect()  # a reply may be unread
            raise
        finally:
            pool.release(connection)
    except FAILURES:
        return False
    return True


def _take(channel: Any, queue: str, most: int) -> list[Any]:
    """All are the channel's before any is delivered, so that it restores the rest if the worker stops midway."""
    qos = channel.qos
    lists = dict.fromkeys(channel._q_for_pri(queue, step) for step in channel.priority_steps)
    keys = [channel.global_keyprefix + key for key in (qos.unacked_key, qos.unacked_index_key, *lists)]
    with channel.conn_or_acquire() as client:
        items = client.eval(_TAKE, len(keys), *keys, most, time.time())
    now, messages = time.monotonic(), [channel.Message(loads(item), channel=channel) for item in items]
    for message in messages:
        message.delivery_info[QUEUE], message.delivery_info[RECEIVED_AT] = queue, now
        setattr(message, TAKEN_AT, now)
        virtual.QoS.append(qos, message, message.delivery_tag)
    return messages
