"""Starts every thread of the package, so that none can fail silently, and shares objects between threads."""

import logging
import threading
from collections.abc import Callable, Hashable
from functools import update_wrapper

logger = logging.getLogger("governor")


def start_thread(
    name: str, target: Callable[[], object], on_failure: Callable[[Exception], None] | None = None
) -> threading.Thread:
    """Runs `target` on a daemon thread named `governor-<name>`.

    An exception that ends the thread is logged, and then passed to `on_failure`, which must release whatever depends
    on the thread. Omit `on_failure` only if nothing waits for the thread without a timeout.
    """

    def run_supervised() -> None:
        try:
            target()
        except Exception as error:
            logger.critical("celery-governor: the %s thread failed.", name, exc_info=True)
            if on_failure:
                on_failure(error)

    thread = threading.Thread(target=run_supervised, daemon=True, name=f"governor-{name}")
    thread.start()
    return thread


class SharedInstances[**P, T]:
    """Like `functools.cache` for positional arguments, but threads that race for the first call get one instance."""

    def __init__(self, create: Callable[P, T]) -> None:
        self._create = create
        self._instances: dict[Hashable, T] = {}
        update_wrapper(self, create)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return self._instances[args]
        except KeyError:
            return self._instances.setdefault(args, self._create(*args, **kwargs))

    def clear(self) -> None:
        self._instances.clear()
