"""Lets Redis tell a blocked client from a dead one. `liveness.lua` is the other side.

A task that never yields stops its process's heartbeats, just as a crash does. But only a crash closes the process's
TCP connections, so each client keeps one subscribed to a channel of its own, on which nothing is ever published.
"""

import os
import threading
import time
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from redis.exceptions import ResponseError

from governor.errors import StoreError
from governor.store.failures import FAILURES
from governor.store.store import Store, nonce

RETRY_SECONDS = 60.0  # between attempts on a server that refuses or hides subscriptions
_subscriptions: WeakSet[LivenessSubscription] = WeakSet()


def create_lease_id(client_id: str) -> str:
    """Returns a unique id that names `client_id`, so that Redis can check that client before it expires the lease."""
    return f"{nonce()}@{client_id}"


class LivenessSubscription:
    def __init__(self, store: Store, client_id: str) -> None:
        self._store, self._channel = store, f"{store.prefix}alive:{client_id}"
        self._lock = threading.Lock()
        self._borrowed: tuple[Any, Any] | None = None  # a pool, and the subscribed connection from it
        self._retry_at = 0.0
        _subscriptions.add(self)

    @property
    def is_due(self) -> bool:
        """Whether `ensure_subscribed` would call Redis."""
        return not self._borrowed and time.monotonic() >= self._retry_at

    def ensure_subscribed(self) -> None:
        with self._lock:
            if self.is_due:
                with suppress(*FAILURES):  # the next `sync` reports the outage, and that there is no subscriber
                    self._subscribe()

    def resubscribe(self) -> None:
        """Call this when Redis reports no subscriber, as it does after a restart or a failover."""
        if time.monotonic() >= self._retry_at:
            self.close()
            self.ensure_subscribed()

    def close(self) -> None:
        borrowed, self._borrowed = self._borrowed, None
        if borrowed:
            pool, connection = borrowed
            connection.disconnect()
            pool.release(connection)

    def _subscribe(self) -> None:
        link = self._store.link
        pool = link.locator.pool(("EXISTS", self._channel), time.monotonic())
        connection = pool.get_connection()
        self._borrowed, is_visible = (pool, connection), False
        try:
            connection.send_command("SUBSCRIBE", self._channel, check_health=False)
            connection.read_response(push_request=True)
            is_visible = bool(self._store.run("is_subscribed", self._channel))
            if not is_visible:
                self._retry_at = time.monotonic() + RETRY_SECONDS
        except ResponseError:  # an ACL user may lack the command or the channel
            self._retry_at = time.monotonic() + RETRY_SECONDS
        except StoreError:
            pass
        finally:
            if not is_visible:
                self.close()


def _close_inherited_sockets() -> None:
    """A child that outlived its parent would otherwise keep the parent's leases. redis-py leaves the parent's open."""
    for subscription in _subscriptions:
        borrowed, subscription._borrowed = subscription._borrowed, None
        if borrowed:
            borrowed[1].disconnect()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_sockets)
