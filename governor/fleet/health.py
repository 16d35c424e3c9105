"""Whether Redis can be asked, and log lines for changes of state rather than for tasks."""

import logging
import time
from collections.abc import Iterable, Mapping

from governor.errors import Outage
from governor.store.declarer import BEAT

CALM = 5.0  # seconds without trouble, or without waiting, before the log says that it is over
logger = logging.getLogger("governor")


class Health:
    def __init__(self) -> None:
        self.trouble: Exception | None = None
        self.outage = False
        """Two rounds in a row have failed to reach Redis; one dropped connection must not open the gate."""
        self._well_since = time.monotonic()
        self._complaints: dict[type, float] = {}
        self._holding: dict[str, float] = {}

    def well_for(self, beats: float) -> bool:
        return self.trouble is None and time.monotonic() - self._well_since > beats * BEAT

    def note(self, trouble: Exception | None) -> None:
        """The outcome of one round of release."""
        self.outage = isinstance(trouble, Outage) and isinstance(self.trouble, Outage)
        self.trouble = trouble
        if trouble:
            self._well_since = time.monotonic()
            if self.outage or not isinstance(trouble, Outage):
                self.complain(trouble)
        elif Outage in self._complaints and time.monotonic() - self._well_since > CALM:
            del self._complaints[Outage]
            logger.warning("Redis answers the limiter again.")

    def complain(self, trouble: Exception, what: str = "Governed tasks are held") -> None:
        """At most once a minute for each kind of error."""
        now = time.monotonic()
        if now - self._complaints.get(type(trouble), -60.0) < 60:
            return
        self._complaints[type(trouble)] = now
        if isinstance(trouble, Outage):
            self._well_since = now
            logger.warning("%s. Each policy's on_outage applies until it is back.", str(trouble).rstrip("."))
        else:
            logger.error("%s: %s: %s", what, type(trouble).__name__, trouble)

    def note_holding(self, policies: Iterable[str]) -> None:
        for name in policies:
            if name not in self._holding:
                logger.info("Policy %r is holding tasks.", name)
            self._holding[name] = time.monotonic()

    def note_waiting(self, waiting: Mapping[str, int]) -> None:
        self.note_holding(name for name, count in waiting.items() if count)
        for name, last in list(self._holding.items()):
            if time.monotonic() - last > CALM:
                del self._holding[name]
                logger.info("Policy %r is no longer holding tasks.", name)
