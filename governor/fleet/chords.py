"""A result backend forgets a chord after `result_expires`, and one whose members wait longer would hang.

On a Redis backend we keep its record alive. On others a member fails visibly before the record can go.
"""

import logging
import time
from typing import Any

from celery.backends.redis import RedisBackend

from governor.app import private
from governor.store.store import Store

logger = logging.getLogger("governor")


def chords_of(request: Any) -> list[str]:
    """The chords that depend on this task: its own, and those of whatever follows it."""
    context = private.context(request)
    found = {context.group} if context.chord and context.group else set()
    rest = [context.chord, context.chain, context.callbacks]
    while rest:
        node = rest.pop()
        if isinstance(node, list | tuple):
            rest += node
        elif isinstance(node, dict):
            options, parts = _get_mapping(node, "options"), _get_mapping(node, "kwargs")
            if options.get("chord") and isinstance(options.get("group_id"), str):
                found.add(options["group_id"])
            rest += [options.get("chord"), options.get("chain"), options.get("link")]
            if node.get("subtask_type"):
                rest += [parts.get("tasks"), parts.get("header"), parts.get("body")]
    return [chord for chord in found if isinstance(chord, str)]


def _get_mapping(signature: dict[str, Any], field: str) -> dict[str, Any]:
    """Celery runs a task whose callbacks are malformed, so they must not make it fail here."""
    return value if isinstance(value := signature.get(field), dict) else {}


class Chords:
    def __init__(self, app: Any, store: Store) -> None:
        self._app, self._store = app, store
        backend = app.backend
        self._life = float(getattr(backend, "chord_expires", None) or backend.prepare_expires(None) or 0)
        self.kept = isinstance(backend, RedisBackend) and self._life > 0
        self.longest_wait = 0.0 if self.kept else self._life * 0.9

    def keep_alive(self) -> None:
        while self.kept:
            pause = min(self._life / 4, 600)
            try:
                for chord in self._store.chords():
                    private.prolong_chord(self._app.backend, chord, int(self._life))
            except Exception as error:  # release reports an outage
                logger.debug("Chords were not prolonged: %s", type(error).__name__)
                pause = min(pause, 5)
            time.sleep(pause)
