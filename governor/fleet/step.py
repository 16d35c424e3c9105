"""The boot step that starts and stops a worker's parts, or stops a worker that would run ungoverned."""

import logging
from contextlib import suppress
from typing import Any

from celery import bootsteps
from celery.exceptions import WorkerShutdown

from governor.app import private
from governor.app.catalog import catalog_of
from governor.app.settings import is_enabled, store_of
from governor.app.task import has_fleet_rate
from governor.errors import ConfigurationError, GovernorError, Outage
from governor.fleet import unlimited
from governor.fleet.monitors import Monitors
from governor.fleet.parts import Parts

logger = logging.getLogger("governor")


def install(worker: Any) -> None:
    worker.app.steps["consumer"].add(GovernorStep)
    private.disable_own_rate_limit(worker, has_fleet_rate)


class GovernorStep(bootsteps.StartStopStep):
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        self._started = False
        try:
            self.enabled = self._assemble(consumer)
        except GovernorError as error:
            raise SystemExit(f"celery-governor: {error}") from None
        except Exception as error:
            raise SystemExit(f"celery-governor could not install itself: {type(error).__name__}: {error}") from error

    def _assemble(self, consumer: Any) -> bool:
        catalog = catalog_of(consumer.app)
        catalog.validate()
        if not is_enabled(consumer.app):
            unlimited.keep_retrying(catalog)
            logger.warning(unlimited.NOTICE)
            return False
        try:
            store = store_of(consumer.app)
        except ConfigurationError:
            if catalog.policies():
                raise
            return False  # nothing to govern, and no line that could hold tasks from an earlier deploy
        self._parts = Parts(consumer, catalog, store)
        self._monitors = Monitors(consumer, catalog)
        return True

    def start(self, consumer: Any) -> None:
        """Runs again after each lost broker connection."""
        try:
            if not self._started:
                self._parts.start()
                self._started = True
            self._monitors.connect()
            self._parts.connect()
        except GovernorError as error:
            if isinstance(error, Outage) and self._parts.broker.is_limiter:
                raise consumer.connection_errors[0](str(error)) from None  # Celery waits for its broker
            logger.critical("celery-governor: %s", error)
            raise WorkerShutdown(1) from None

    def stop(self, consumer: Any) -> None:
        with suppress(*consumer.connection_errors):
            self._monitors.flush()
        if self._started and private.is_reconnecting(consumer):
            self._parts.disconnect()
        elif self._started:
            self._parts.drain()

    def shutdown(self, consumer: Any) -> None:
        if self._started:
            self._started = False
            self._parts.drain()
            self._parts.close()
