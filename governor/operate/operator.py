"""The operator's half of `Governor`: a method for each command.

With `governor_enabled = False` there is nothing to read or to change, and no method calls Redis.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, wraps
from typing import Any, cast
from wsgiref.types import WSGIApplication

from governor.app.catalog import catalog_of
from governor.app.settings import is_enabled, store_of
from governor.errors import ConfigurationError
from governor.model.limits import check_whole
from governor.model.policy import Policy, unknown
from governor.model.rates import Duration
from governor.operate import drain, extras, find, purge, status
from governor.operate.backlog import Backlog
from governor.operate.check import Finding, findings
from governor.operate.results import Found, Page, Selection, Status
from governor.operate.roster import Place, Roster
from governor.operate.status import State
from governor.store.declarer import Declarer
from governor.store.names import Key
from governor.store.overrides import Overrides
from governor.store.store import Store

_DECLARED_AT_ONCE = 20


def _when_off[Method: Callable[..., Any]](nothing: Callable[[], Any]) -> Callable[[Method], Method]:
    def decorate(method: Method) -> Method:
        @wraps(method)
        def call(self: Operator, /, *args: Any, **kwargs: Any) -> Any:
            return method(self, *args, **kwargs) if is_enabled(self.app) else nothing()

        return cast(Method, call)

    return decorate


class Operator:
    """A key is `{"tenant": 7}`, or a bare value where only one name is possible."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self._catalog = catalog_of(app)
        self._backlog = Backlog(app, self._catalog)
        self._declared = frozenset[str]()

    @_when_off(lambda: Status(policies=[]))
    def status(self, policy: Policy | str | None = None, *, key: object = None) -> Status:
        """What `status --json` prints. A `key` with no policy gives each policy that has such a key."""
        states = [status.state(self._store, self._known(policy))] if policy is not None else self._states()
        known, rows = self._backlog.queues(), []
        for state, which in _with_key(states, key):
            rows.append((state.status(which), state.queues | known.get(state.name, set()), which))
        lengths = self._backlog.lengths({queue for _, queues, _ in rows for queue in queues})
        lasting = purge.standing(self._store)
        for row, queues, which in rows:
            row["in_broker"] = sum(map(lengths.__getitem__, queues)) if queues <= lengths.keys() else None
            row["holds"] += [hold for one, hold in lasting if one.policy == row["name"] and purge.touches(one, which)]
        return Status(policies=[row for row, _, _ in rows])

    @_when_off(lambda: None)
    def find(self, task_id: object) -> Found | None:
        """Where a task waits, and for how long yet. None if it is still with the broker, or has started."""
        found = find.find(self._store, str(getattr(task_id, "id", task_id)))
        if found and found.key and len(found.policies) == 1:
            return replace(found, key=status.state(self._store, found.policies[0]).named(found.key))
        return found

    @_when_off(lambda: Page((), None))
    def waiting(self, policy: Policy | str, *, key: object = None, limit: int = 50, cursor: str | None = None) -> Page:
        """A page of the tasks that have yet to get their turn. The page's `cursor` leads to the next."""
        check_whole(limit, "a page's limit", 1, 10_000)
        state = status.state(self._store, self._known(policy))
        roster = Roster(self._store, state.name, state.names.member(state.names.read(key)))
        ids, place = roster.page(limit, Place.of(cursor) if cursor else None)
        tasks = (row.waiting() for row in roster.rows(ids))
        return Page((replace(one, key=one.key and state.named(one.key)) for one in tasks), place and place.cursor)

    @_when_off(str)
    def set(self, policy: Policy | str, rate: str | float, *, limit: str | None = None, key: object = None) -> str:
        """Overrides a limit for the fleet, or for one key. Returns its name.

        A bare number keeps the period that is in force, which `status` shows.
        """
        return self._overrides(policy).set(rate, limit, key, own_period=True)

    @_when_off(int)
    def unset(self, policy: Policy | str, *, limit: str | None = None, key: object = None) -> int:
        """Returns how many overrides it removed. One for a key goes only if that key is given."""
        name = self._known(policy)
        before = status.state(self._store, name).overridden
        Overrides(self._store, name).unset(limit, key)
        return len(before - status.state(self._store, name).overridden)

    @_when_off(bool)
    def pause(self, policy: Policy | str, *, key: object = None, duration: Duration | None = None) -> bool:
        """Holds tasks. A `duration` never shortens a pause that is in force.

        Returns False for a key that has no waiting task and no use on record. The pause holds all the same.
        """
        state = status.state(self._store, self._known(policy))
        Overrides(self._store, state.name).pause(key, duration)
        return key is None or state.has_seen(state.names.read(key))

    @_when_off(bool)
    def resume(self, policy: Policy | str, *, key: object = None) -> bool:
        """Ends a pause, a `RetryAfter` hold, or the caution after Redis lost its state; never a purge.

        Returns whether there was any.
        """
        state = status.state(self._store, self._known(policy))
        held = state.is_held(state.names.read(key))
        Overrides(self._store, state.name).resume(key)
        return held

    @_when_off(lambda: None)
    def reset(self, policy: Policy | str) -> None:
        """Starts the budgets of all of its keys afresh, and forgets what it has learned of the vendor."""
        name = self._known(policy)
        cursor = self._store.run("reset", name, 0)
        while cursor != b"0":
            cursor = self._store.run("reset", name, cursor)

    @_when_off(lambda: Selection(0, [], 0))
    def select(
        self, policy: Policy | str, *, key: object = None, where: Mapping[str, object] | None = None
    ) -> Selection:
        """What `purge` would fail."""
        return purge.Purger(self.app, self._store, self._known(policy), key, where).select()

    @_when_off(int)
    def purge(
        self,
        policy: Policy | str,
        *,
        key: object = None,
        where: Mapping[str, object] | None = None,
        duration: Duration | None = None,
        dry_run: bool = False,
        progress: Callable[[int], None] | None = None,
    ) -> int:
        """Fails the waiting tasks with `Purged`, and returns their number.

        `where` selects by arguments. With `duration`, matching tasks that arrive in that time fail too.
        """
        length = purge.read_duration(duration)
        purger = purge.Purger(self.app, self._store, self._known(policy), key, where)
        return purger.select().count if dry_run else purger.run(length, progress)

    @_when_off(int)
    def stop_purge(self, policy: Policy | str, *, key: object = None, where: Mapping[str, object] | None = None) -> int:
        """Ends the policy's purges that have a `duration`, and returns their number.

        With `key` or `where`, it ends only the purges that were given those values.
        """
        state = status.state(self._store, self._known(policy))
        return purge.stop(self._store, state.name, state.names.read(key), where)

    @_when_off(int)
    def requeue(self, policy: Policy | str, *, progress: Callable[[int], None] | None = None) -> int:
        """Hands the parked tasks back to the broker, and returns their number."""
        return drain.requeue(self.app, self._store, self._known(policy), progress)

    def check(self) -> list[Finding]:
        """What would hurt in production; nothing if all is well."""
        return findings(self.app)

    def dashboard(self, allow_changes: bool = False) -> WSGIApplication:
        """The dashboard, to mount behind your own login. It needs the `dashboard` extra."""
        with extras.needing("dashboard"):
            from governor.operate.dashboard import application
        return application(self, allow_changes)

    @cached_property
    def _store(self) -> Store:
        return store_of(self.app)

    @cached_property
    def _reader(self) -> Declarer:
        return Declarer(self._store, "reader")

    def _states(self) -> list[State]:
        local, stored = self._catalog.policies(), status.names(self._store)
        new = [local[name] for name in local.keys() - self._declared.intersection(stored)]
        for first in range(0, len(new), _DECLARED_AT_ONCE):
            self._reader.declare(new[first : first + _DECLARED_AT_ONCE])
        self._declared = frozenset(local)
        states = status.states(self._store, sorted({*local, *stored}))
        return [state for state in states if state.name in local or not state.is_forgotten]

    def _known(self, policy: Policy | str) -> str:
        """The name of a policy that this app has, or that Redis has from another app or an earlier deploy."""
        local = {} if isinstance(policy, Policy) else self._catalog.policies(reload=True)
        if isinstance(policy, Policy) or policy in local:
            policy = self._catalog.named(policy)
            self._reader.declare([policy])
            return policy.name
        if policy not in (stored := status.names(self._store)):
            raise ConfigurationError(unknown("policy", policy, {*local, *stored}))
        return policy

    def _overrides(self, policy: Policy | str) -> Overrides:
        return Overrides(self._store, self._known(policy))


def _with_key(states: list[State], key: object) -> list[tuple[State, Key]]:
    """Those of the policies that can have the key."""
    found, refusal = [], ConfigurationError("no policy has such a key")
    for state in states:
        try:
            found.append((state, state.names.read(key)))
        except ConfigurationError as error:
            refusal = error if len(states) == 1 else refusal
    if key is not None and not found:
        raise refusal
    return found
