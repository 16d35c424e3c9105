"""Celery's remote control, made to reach the line. Commands run on the loop, so they leave Redis to release."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.utils.functional import maybe_list

from governor.app import private
from governor.app.brokers.scopes import BrokerScopes
from governor.app.catalog import Catalog
from governor.app.task import has_fleet_rate, means_no_limit, takes_fleet_rate
from governor.errors import GovernorError
from governor.fleet.loop import Loop
from governor.fleet.release import Release
from governor.model.keys import digest
from governor.model.rates import MAX_COUNT, Rate
from governor.store.overrides import Overrides
from governor.store.store import Store

Command = Callable[..., Any]


class Control:
    def __init__(
        self, app: Any, catalog: Catalog, store: Store, scopes: BrokerScopes, loop: Loop, release: Release
    ) -> None:
        self._scopes = scopes
        self._app, self._catalog, self._store, self._loop = app, catalog, store, loop
        self._later, self._declare, self._refresh_at = release.add_chore, release.declare, 0.0
        release.before_declaring = self._refresh
        private.replace_command("revoke", self._by_id)
        private.replace_command("terminate", self._by_id)
        private.replace_command("revoke_by_stamped_headers", self._by_stamp)
        private.replace_command("rate_limit", self._rate_limit)

    def _refresh(self) -> None:
        """Learns what other workers were told."""
        if time.monotonic() >= self._refresh_at:
            for name in self._store.rated():
                if takes_fleet_rate(task := self._app.tasks.get(name)) and name not in self._catalog.policies():
                    self._catalog.give_rate(task)
            self._revoke([], [])
            self._refresh_at = time.monotonic() + 60

    def _revoke(self, ids: list[str], stamps: list[str]) -> None:
        """Celery keeps revocations in worker memory for three hours. A parked task can outlast both."""
        scopes = list(dict.fromkeys((self._scopes.scope, self._scopes.unidentified_scope)))
        known = self._store.revoke(scopes, [digest(str(task_id)) for task_id in ids], stamps)
        self._loop.call(private.revoke_stamps, [json.loads(stamp) for stamp in known])

    def _by_id(self, original: Command) -> Command:
        def command(state: Any, **arguments: Any) -> Any:
            ids = list(maybe_list(arguments.get("task_id")) or ())
            for first in range(0, len(ids), 100):
                self._later(partial(self._revoke, ids[first : first + 100], []))
            return original(state, **arguments)

        return command

    def _by_stamp(self, original: Command) -> Command:
        def command(state: Any, **arguments: Any) -> Any:
            reply = original(state, **arguments)
            stamps = [json.dumps(stamp, default=str) for stamp in private.revoked_stamps()]
            self._later(partial(self._revoke, [], stamps))
            return reply

        return command

    def _rate_limit(self, original: Command) -> Command:
        def command(state: Any, task_name: str, rate_limit: Any, **arguments: Any) -> Any:
            task = state.app.tasks.get(task_name)
            if task is None or not takes_fleet_rate(task):
                return original(state, task_name, rate_limit, **arguments)
            if not has_fleet_rate(task) and task_name in self._catalog.policies():
                return {"error": f"a policy is named {task_name!r} too; change it with `celery governor set`"}
            try:
                rate = Rate.parse(MAX_COUNT if means_no_limit(rate_limit) else rate_limit)
            except GovernorError as error:
                return {"error": str(error)}
            if has_fleet_rate(task) or not means_no_limit(rate_limit):
                self._later(partial(self._set_rate, task, str(rate)))
            return {"ok": "new rate limit set for the whole fleet"}

        return command

    def _set_rate(self, task: Any, rate: str) -> None:
        if not has_fleet_rate(task):
            self._store.note_rated(task.name)
            self._catalog.give_rate(task)
        self._declare()
        Overrides(self._store, task.name).set(rate)
