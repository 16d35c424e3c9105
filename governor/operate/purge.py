"""Which tasks a purge means. Parked ones are read here; workers are asked about those that they keep."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from governor.app.selector import Selector, read_where
from governor.errors import ConfigurationError
from governor.model.rates import Duration, microseconds
from governor.operate import drain, status
from governor.operate.results import Hold, KeyCount, Selection
from governor.operate.roster import Roster, Row
from governor.store.names import Key
from governor.store.purges import Purge, Purges
from governor.store.store import Store, nonce


class Purger:
    def __init__(self, app: Any, store: Store, policy: str, key: object, where: object) -> None:
        self._app, self._store, self._purges = app, store, Purges(store)
        self._state = status.state(store, policy)
        self._key = self._state.names.read(key)
        digests, labels = ({}, []) if where is None else read_where(where)
        label = ", ".join(filter(None, [self._key.label, *labels]))
        self._purge = Purge(nonce(), policy, self._state.names.member(self._key), digests, label)
        self._unreadable = 0

    def select(self) -> Selection:
        if not self._purge.where:
            state = self._state.status(self._key)
            return Selection(state["waiting"], state["busiest_keys"], 0)
        labels = {row.ticket: row.label for rows in self._matching(0) for row in rows}
        busiest = Counter(filter(None, labels.values())).most_common(5)
        keys = [KeyCount(key=self._state.named(label), waiting=count) for label, count in busiest]
        return Selection(len(labels), keys, self._unreadable)

    def run(self, length: int, progress: drain.Progress) -> int:
        purge, tickets = self._purge, None
        if purge.where:
            tickets = ([row.ticket for row in rows] for rows in self._matching(length))
        elif length:
            list(self._purges.answers(purge, self._purges.post(purge, length)))
        return drain.purge(self._app, self._store, purge.policy, purge.key, progress, tickets)

    def _matching(self, length: int) -> Iterator[list[Row]]:
        """The workers come first: from their answer on, nothing that a lasting purge matches can join the line."""
        purge, roster = self._purge, Roster(self._store, self._purge.policy, self._purge.key)
        selector = Selector(self._app, purge.where)
        for answer in self._purges.answers(purge, self._purges.post(purge, length)):
            selector.parameters |= answer.parameters
            self._unreadable += answer.unreadable
            yield [row for row in roster.rows(answer.tickets) if row.state != "ended"]
        if not length:
            self._purges.withdraw([purge])
        for ids in roster.everything():
            parked = (row for row in roster.rows(ids, bodies=True) if row.message and row.state != "ended")
            found = [(row._replace(message=b""), selector.matches_message(row.message)) for row in parked]
            self._unreadable += sum(matches is None for _, matches in found)
            yield [row for row, matches in found if matches]


def read_duration(duration: Duration | None) -> int:
    length = 0 if duration is None else microseconds(duration, "a purge's duration")
    if duration is not None and not length:
        raise ConfigurationError("a purge's duration must be above 0; leave it out to fail only what waits now")
    return length


def standing(store: Store) -> list[tuple[Purge, Hold]]:
    """The purges that last, each as `status` shows it."""
    purges = Purges(store)
    return [
        (one, Hold(kind="purge", key=one.label or None, seconds=purges.seconds_left(one))) for one in purges.standing()
    ]


def touches(purge: Purge, key: Key) -> bool:
    return not key.digest or purge.key in ("", key.digest, key.named)


def stop(store: Store, policy: str, key: Key, where: object) -> int:
    """Stops the purges that were given this `key` and these `where` values, and perhaps more. Returns their count."""
    expected = {} if where is None else read_where(where)[0]

    def is_selected(purge: Purge) -> bool:
        has_key = not key.digest or purge.key in (key.digest, key.named)
        return has_key and all(set(digests) & set(purge.where.get(name, ())) for name, digests in expected.items())

    return stop_matching(store, policy, is_selected)


def stop_matching(store: Store, policy: str, predicate: Callable[[Purge], bool]) -> int:
    """Returns only when the workers have acknowledged, so that no task that is sent afterwards fails."""
    purges = Purges(store)
    selected = [one for one in purges.standing() if one.policy == policy and predicate(one)]
    if selected:
        purges.withdraw(selected)
        barrier = Purge(nonce(), policy)
        list(purges.answers(barrier, purges.post(barrier)))
        purges.withdraw([barrier])
    return len(selected)
