"""Celery closes a lost broker connection twice, and the second attempt must not stop the worker."""

from kombu import Connection
from redis import ConnectionError as RedisConnectionError

from governor.app import private


def test_closing_a_collected_connection_with_unacknowledged_messages_succeeds(redis, monkeypatch):
    def raise_connection_error():
        raise RedisConnectionError

    connection = Connection(redis.url)
    queue = connection.SimpleQueue("tasks")
    queue.put({})
    queue.get_nowait()
    channel = connection.default_channel
    private.disable_restore_after_collect(connection)
    with monkeypatch.context() as patch:
        patch.setattr(channel, "_close_clients", raise_connection_error)
        connection.collect()
    assert not channel.closed
    connection.close()
    assert channel.closed
    assert redis.client.hlen("unacked") == 1
