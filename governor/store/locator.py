"""Finds the one server that holds our keys, with redis-py's Sentinel and Cluster clients, and keeps a pool for it."""

import inspect
import math
import threading
import time
from typing import Any

import redis
import redis.asyncio
from redis.backoff import NoBackoff
from redis.retry import Retry

from governor.errors import ConfigurationError, Outage
from governor.store.address import Address, Node
from governor.store.failures import FAILURES, sort_error

TIMEOUT = 1.0  # seconds, unless the user set another
_PLACE = ("host", "port", "path", "socket_connect_timeout")
_UNLIMITED = 2**31  # `Link` bounds the connections; redis-py would raise where a call should wait


def _secure(options: dict[str, Any]) -> Any:
    """`redis.asyncio` has fewer TLS options than the blocking client."""
    known = inspect.signature(redis.asyncio.SSLConnection).parameters
    for name in [name for name in options if name.startswith("ssl_") and name not in known]:
        if options.pop(name):
            raise ConfigurationError(f"the asyncio client of redis-py {redis.__version__} has no option {name}")
    connection = redis.asyncio.SSLConnection(**options)
    connection.ssl_context.get()  # reads the certificates
    return connection


class Locator:
    """Belongs to one process."""

    def __init__(self, address: Address) -> None:
        self._address = address
        timeout = self.timeout = address.options.get("socket_timeout", TIMEOUT)
        self._options = {"socket_timeout": timeout, "socket_connect_timeout": timeout} | address.options
        self._options |= {"protocol": 2, "max_connections": _UNLIMITED}
        # With this set, redis-py can ping in the midst of its greeting, and then reads each reply one call late.
        self.health_interval = self._options.pop("health_check_interval", 0)
        kind = redis.SSLConnection if address.tls else redis.Connection
        self._options["connection_class"] = redis.UnixDomainSocketConnection if address.path else kind
        self._lock = threading.Lock()
        self._node: Node | None = None
        self._pool: Any = None
        self._sentinel: Any = None
        self._cluster: Any = None
        self._key: str | bytes = ""
        self._trusted_until = self._looked_at = -math.inf
        self._failure: Exception | None = None

    @property
    def max_retry_delay(self) -> float:
        """Seconds from a command's run to that of its repeat, if the first reply is lost.

        The client waits for that reply, connects to look for the server, connects again, and may load the script.
        """
        return float(3 * self.timeout + 2 * self._options["socket_connect_timeout"])

    def pool(self, command: tuple[object, ...], now: float) -> Any:
        if now < self._trusted_until:
            return self._pool
        with self._lock:
            if self._looked_at <= now:  # else another call looked while this one waited, and its finding will do
                try:
                    self._look(command)
                    self._failure = None
                except FAILURES as error:
                    self._failure = error
                self._looked_at = time.monotonic()
            if self._failure:
                raise self._failure
            return self._pool

    def trusted(self, now: float) -> Any:
        """The pool, if it takes no looking for."""
        return self._pool if now < self._trusted_until else None

    def for_asyncio(self, pool: Any) -> Any:
        """An unopened connection to a pool's server, with no timeout for replies. What would block is done here."""
        options: dict[str, Any] = self._address.options | {"protocol": 2, "socket_timeout": None}
        options.pop("health_check_interval", None)
        options |= {name: value for name, value in pool.connection_kwargs.items() if name in _PLACE}
        if provider := options.pop("credential_provider", None):
            options["username"], options["password"] = (None, *provider.get_credentials())[-2:]
        if self._address.path:
            return redis.asyncio.UnixDomainSocketConnection(**options)
        return _secure(options) if self._address.tls else redis.asyncio.Connection(**options)

    def distrust(self) -> None:
        """Has the next call look for the server again, and connect anew."""
        self._trusted_until = -math.inf
        if self._pool:
            self._pool.disconnect(inuse_connections=False)

    def _look(self, command: tuple[object, ...]) -> None:
        address, lasts = self._address, math.inf
        if address.path:
            self._pool = self._pool or self._new_pool(path=address.path)
        elif address.master:
            self._turn_to(self._master())
            lasts = 1  # a demoted master goes on taking writes for a while, and they would be lost
        elif self._cluster:
            self._refresh_cluster()
            self._turn_to(self._owner(command))
        else:
            self._turn_to(address.nodes[0])
            if self._is_cluster():
                self._cluster = self._new_cluster()
                self._turn_to(self._owner(command))
        self._trusted_until = time.monotonic() + lasts

    def _master(self) -> Node:
        if self._sentinel is None:
            shared = {name: value for name, value in self._options.items() if name.startswith("socket_")}
            options = shared | self._address.sentinel_options | {"protocol": 2, "retry": Retry(NoBackoff(), 0)}
            kind: Any = redis.Sentinel
            self._sentinel = kind(self._address.nodes, sentinel_kwargs=options)
        host, port = self._sentinel.discover_master(self._address.master)
        return host, port

    def _is_cluster(self) -> bool:
        client: Any = redis.Redis(connection_pool=self._pool)
        try:
            return bool(client.execute_command("CLUSTER", "SLOTS"))
        except redis.ResponseError as error:
            if isinstance(sort_error(error, self._address), Outage):
                raise
            return False

    def _refresh_cluster(self) -> None:
        """Asks the nodes that were last seen, and then the configured endpoint, since all of them may have moved."""
        try:
            self._cluster.nodes_manager.initialize()
        except FAILURES:
            previous, self._cluster = self._cluster, self._new_cluster()
            previous.close()

    def _new_cluster(self) -> Any:
        host, port = self._address.nodes[0]
        options = {name: value for name, value in self._options.items() if name != "db"}
        # Given a URL, redis-py builds its nodes' pools from the options that ours take.
        url = f"redis://[{host}]:{port}" if ":" in host else f"redis://{host}:{port}"
        kind: Any = redis.RedisCluster
        return kind(url=url, require_full_coverage=False, **options)

    def _owner(self, command: tuple[object, ...]) -> Node:
        """All of our keys share a slot, so a command that names none goes where the last one went."""
        for key in command[3:4] if command[0] in ("EVAL", "EVALSHA") else command[1:2]:
            self._key = key if isinstance(key, bytes) else str(key)
        node = self._cluster.get_node_from_key(self._key)
        return node.host, node.port

    def _turn_to(self, node: Node) -> None:
        if node != self._node:
            old, self._pool, self._node = self._pool, self._new_pool(host=node[0], port=node[1]), node
            if old:
                old.disconnect(inuse_connections=False)

    def _new_pool(self, **place: Any) -> Any:
        # A retry of redis-py's own would repeat a script unseen.
        return redis.ConnectionPool(**self._options, **place, retry=Retry(NoBackoff(), 0))
