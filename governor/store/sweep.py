"""Drives the sweep that converts each key's state after a keyed limit has changed."""

import logging
import math
import time

from governor.errors import StoreError
from governor.store.store import Store
from governor.threads import start_thread

logger = logging.getLogger("governor")


def sweep(store: Store, seconds: float = math.inf) -> bool:
    """Returns False if time ran out. After an error it stops: the cursor is in Redis, and any beat takes it up."""
    deadline = time.monotonic() + seconds
    try:
        while store.run("sweep"):
            if time.monotonic() > deadline:
                return False
    except StoreError as error:
        logger.warning("Some keys are not yet converted to a limit's new rule: %s", error)
    return True


def sweep_aside(store: Store) -> None:
    """For a thread with other work. The sweep walks the whole database, which can take seconds."""
    if not sweep(store, 0.02):
        start_thread("sweep", lambda: sweep(store))
