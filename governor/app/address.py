"""The limiter's Redis, as Celery's settings and ours describe it."""

import json
import math
import socket
from collections.abc import Callable, Iterable
from typing import Any

from celery.app.defaults import DEFAULTS
from celery.utils.imports import symbol_by_name
from celery.utils.serialization import strtobool
from kombu.utils.url import url_to_parts

from governor.errors import ConfigurationError
from governor.model.rates import brief
from governor.store.address import Address, Node

Options = dict[str, Any]

_SERVERS, _SOCKETS = ("redis", "rediss", "sentinel"), ("redis+socket", "socket", "unix")
_NO_REDIS = "the limiter needs Redis, and neither the broker nor the result backend is Redis: set governor_redis_url"
_BACKEND_SETTINGS = {
    "ssl": "redis_backend_use_ssl",
    "username": "redis_username",
    "password": "redis_password",
    "credential_provider": "redis_backend_credential_provider",
    "socket_timeout": "redis_socket_timeout",
    "socket_connect_timeout": "redis_socket_connect_timeout",
    "socket_keepalive": "redis_socket_keepalive",
    "health_check_interval": "redis_backend_health_check_interval",
}


def of_limiter(conf: Any, url: object, ours: Options) -> Address:
    """From `governor_redis_url` and `governor_redis_options`; with no URL, from the broker or else the backend."""
    if not url:
        if address := of_broker(conf, ours, conf.broker_write_url) or _of_backend(conf, ours):
            return address
        raise ConfigurationError(_NO_REDIS)
    options: Options = {}
    if url == conf.broker_write_url:
        options = conf.broker_transport_options | {"ssl": conf.broker_use_ssl}
    elif str(url).startswith("sentinel"):
        shared = (conf.result_backend_transport_options or {}) | conf.broker_transport_options
        options = {name: shared[name] for name in ("master_name", "sentinel_kwargs") if name in shared}
    if address := _address(url, options | ours, ours, "governor_redis_url"):
        return address
    raise ConfigurationError("governor_redis_url must start with redis://, rediss://, sentinel:// or unix://")


def of_broker(conf: Any, ours: Options, url: object) -> Address | None:
    options = conf.broker_transport_options | {"ssl": conf.broker_use_ssl}
    return _address(url, options, ours, "broker_url")


def is_among(limiter: Address, broker: Address) -> bool:
    """Any server of the broker's failover list counts, since each is trusted with tasks. Of ours, only the first."""
    if (limiter.path, limiter.master) != (broker.path, broker.master):
        return False
    ours = limiter.nodes if limiter.master else limiter.nodes[:1]
    return set(ours) <= set(broker.nodes) or bool(_resolved(ours) & _resolved(broker.nodes))


def _resolved(nodes: Iterable[Node]) -> set[tuple[Any, ...]]:
    try:
        return {found[4][:2] for node in nodes for found in socket.getaddrinfo(*node)}
    except OSError:
        return set()


def _of_backend(conf: Any, ours: Options) -> Address | None:
    url = conf.result_backend
    if url in ("redis", "redis://"):
        url = f"redis://{conf.redis_host or 'localhost'}:{conf.redis_port or 6379}/{conf.redis_db or 0}"
    options = {option: conf.get(name) for option, name in _BACKEND_SETTINGS.items()}
    for option in _SOCKET_READERS:  # Celery's default timeout, of two minutes, is not the user's choice
        if option in options and options[option] == DEFAULTS.get(_BACKEND_SETTINGS[option]):
            del options[option]
    return _address(url, options | (conf.result_backend_transport_options or {}), ours, "result_backend")


def _address(url: object, options: Options, ours: Options, what: str) -> Address | None:
    """The URL overrides `options`. The socket options in `ours` override both."""
    urls = url.split(";") if isinstance(url, str) else url if isinstance(url, list | tuple) else []
    scheme = urls[0].partition("://")[0].lower() if urls else ""
    if scheme not in _SERVERS + _SOCKETS:
        return None
    try:
        parts: list[Any] = [url_to_parts(one.strip()) for one in urls if one.strip()]
        first = parts[0]
        options = options | first.query
        db = options.get("virtual_host", options.get("db")) or (scheme in _SERVERS and first.path) or 0
        login = {
            "db": int(str(db).strip("/") or 0),
            "username": first.username or options.get("username"),
            "password": first.password or options.get("password"),
            "client_name": options.get("client_name"),
        }
    except ValueError:
        # No word of the URL: a password with a stray character ends up in any part of it.
        raise ConfigurationError(f"{what} cannot be read; percent-encode any / ? # or @ in its password") from None
    if provider := options.get("credential_provider"):
        provider = symbol_by_name(provider)() if isinstance(provider, str) else provider
        login |= {"credential_provider": provider, "username": None, "password": None}
    prefix = options.get("global_keyprefix") or ""
    sockets = _socket_options(options | ours)
    if scheme in _SOCKETS:
        sockets = {name: value for name, value in sockets.items() if "keepalive" not in name}
        return Address(path=f"/{first.path}", options=login | sockets, key_prefix=prefix)
    if scheme == "sentinel" and not options.get("master_name"):
        raise ConfigurationError(f"{what} names sentinels but no master: add ?master_name=NAME")
    tls = _tls(options)
    port = 26379 if scheme == "sentinel" else 6379
    return Address(
        nodes=tuple((part.hostname or "localhost", part.port or port) for part in parts),
        tls=scheme == "rediss" or bool(tls or options.get("ssl")),
        options=login | tls | sockets,
        master=options["master_name"] if scheme == "sentinel" else None,
        sentinel_options=options.get("sentinel_kwargs") or {},
        key_prefix=prefix,
    )


def _tls(options: Options) -> Options:
    """From `broker_use_ssl` or its like, then from the URL, in redis-py's spelling."""
    tls = dict(options["ssl"]) if isinstance(options.get("ssl"), dict) else {}
    tls |= {name: value for name, value in options.items() if name.startswith("ssl_")}
    if isinstance(wanted := tls.get("ssl_cert_reqs"), str):
        tls["ssl_cert_reqs"] = wanted.lower().removeprefix("cert_")
    if isinstance(check := tls.get("ssl_check_hostname"), str):
        tls["ssl_check_hostname"] = check.lower() != "false"
    return tls


def _socket_options(options: Options) -> Options:
    """Any of them may come as text, from a URL or the environment. Empty or zero means unset."""
    found = {}
    for name, (read, wanted) in _SOCKET_READERS.items():
        if (value := options.get(name)) not in (None, ""):
            try:
                found[name] = read(value)
            except ValueError, TypeError, AttributeError:
                raise ConfigurationError(f"the Redis option {name} must be {wanted}, not {brief(value)}") from None
    return {name: value for name, value in found.items() if value is False or value}


def _seconds(value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(value)
    return float(value)


def _keepalive_options(value: Any) -> dict[int, int]:
    given = json.loads(value) if isinstance(value, str) else value
    return {int(getattr(socket, str(name), name)): int(number) for name, number in given.items()}


_SOCKET_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "socket_timeout": (_seconds, "a number of seconds"),
    "socket_connect_timeout": (_seconds, "a number of seconds"),
    "health_check_interval": (_seconds, "a number of seconds"),
    "socket_keepalive": (lambda value: bool(strtobool(value)), "True or False"),
    "socket_keepalive_options": (_keepalive_options, "a mapping such as {socket.TCP_KEEPIDLE: 60}"),
}
