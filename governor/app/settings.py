"""The `governor_…` settings."""

from functools import cache
from typing import Any

from celery.app.utils import Settings

from governor.app import address
from governor.errors import ConfigurationError
from governor.model.limits import check_name
from governor.model.rates import brief
from governor.store.address import Address
from governor.store.store import Store
from governor.threads import SharedInstances


def setting(app: Any, name: str) -> Any:
    value = app.conf.get(f"governor_{name}")
    return (value.strip() or None) if isinstance(value, str) else value


def switch(app: Any, name: str) -> bool | None:
    """A setting that is on, off or unset. It may come as text, from the environment."""
    value = setting(app, name)
    if value is None or isinstance(value, bool):
        return value
    words = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
    if str(value).lower() not in words:
        raise ConfigurationError(f"governor_{name} must be True or False, not {brief(value)}")
    return words[str(value).lower()]


def is_enabled(app: Any) -> bool:
    """It is read at each use, so a test may change it. Celery's `worker_disable_rate_limits` has no say."""
    conf = app.conf
    if isinstance(conf, Settings):  # it is usually unset, and Celery is slow to find that out
        names = _spellings("governor_enabled", conf.prefix)
        if not any(name in source for source in conf.maps or () for name in names):
            return True
    return switch(app, "enabled") is not False


@cache
def _spellings(name: str, prefix: str | None) -> set[str]:
    return {name, (prefix + name).lower(), (prefix + name).upper()} if prefix else {name}


@SharedInstances
def store_of(app: Any) -> Store:
    namespace = setting(app, "namespace") or "governor"
    check_name(namespace, "governor_namespace")
    return Store(limiter_address(app), namespace)


def limiter_address(app: Any) -> Address:
    return address.of_limiter(app.conf, setting(app, "redis_url"), setting(app, "redis_options") or {})


def limiter_is_broker(app: Any, broker_url: object) -> bool:
    """Whether the limiter's server is one that `broker_url` names, whichever database each has."""
    limiter, broker = limiter_address(app), address.of_broker(app.conf, {}, broker_url)
    return broker is not None and address.is_among(limiter, broker)
