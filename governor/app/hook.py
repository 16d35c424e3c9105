"""The signal hook. Celery swallows errors in signal handlers, so any error here must end the worker.

Every `celery` command imports this module, through our plug-in, so it stays light.
Importing it does nothing, since a lazy import that is never used never happens.
"""

import re
from functools import cache
from typing import Any

import celery.app.utils
from celery.signals import worker_init
from celery.utils.imports import symbol_by_name

_in_use = False


def use() -> None:
    """The app has imported `GovernedTask` or `Governor`."""
    global _in_use
    _in_use = True
    connect()
    symbol_by_name("governor.app.send_times:connect_signals")()


@cache
def connect() -> None:
    worker_init.connect(_install)
    # `celery report` and `inspect conf` mask passwords only in the URLs that they know.
    utils: Any = celery.app.utils
    utils.HIDDEN_SETTINGS = re.compile(f"{utils.HIDDEN_SETTINGS.pattern}|GOVERNOR_REDIS_URL", re.IGNORECASE)


def _install(sender: Any, **_: object) -> None:
    """A policy file is enough by itself."""
    try:
        if _in_use or sender.app.conf.get("governor_policy_file"):
            symbol_by_name("governor.fleet.step:install")(sender)
            symbol_by_name("governor.app.send_times:connect_worker_signals")(sender.app)
    except Exception as error:
        raise SystemExit(f"celery-governor could not install itself: {type(error).__name__}: {error}") from error
