"""Purges in which workers have a part: what an operator asks of them, and what they answer."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from governor.errors import ConfigurationError
from governor.model.rates import SECOND
from governor.store.store import Store, encode

PATIENCE = 6.0  # seconds for a worker's next answer; one that is silent for longer has lost its tickets anyway


class Purge(NamedTuple):
    id: str
    policy: str
    key: str = ""
    """As `names.matches` takes it."""
    where: Mapping[str, Sequence[str]] = {}
    """For each argument, the digests of the values that match."""
    label: str = ""
    ends: int = 0
    """Until this time of Redis's, matching tasks fail as they arrive."""


class Answer(NamedTuple):
    holder: str
    tickets: Sequence[str] = ()
    """Some that it keeps, whose arguments match."""
    unreadable: int = 0
    last: bool = True
    parameters: Mapping[str, Sequence[str]] = {}
    """Each task's positional ones, for an operator whose app lacks the task."""


class Purges:
    def __init__(self, store: Store) -> None:
        self._store = store

    def post(self, purge: Purge, length: int = 0) -> dict[str, int]:
        """Returns the workers that are to answer, and how many tasks each keeps."""
        request = {"id": purge.id, "policy": purge.policy, "length": length, "purge": encode(purge[:-1])}
        if (workers := self._store.run("purges", "post", encode(request))) is None:
            raise ConfigurationError(
                f"policy {purge.policy!r} has a process of celery-governor 0.1.0, which cannot fail tasks as they "
                "arrive: upgrade it first, or pause the policy and purge without a duration"
            )
        return {holder.decode(): kept for holder, kept in workers}

    def read(self) -> list[Purge]:
        """Those that have lately ended too, since they may still want an answer."""
        rows = (row.split(b" ", 1) for row in self._store.timed("purges", "read", "{}"))
        return [Purge(*json.loads(fields))._replace(ends=int(ends)) for ends, fields in rows]

    def standing(self) -> list[Purge]:
        return [purge for purge in self.read() if self.seconds_left(purge) > 0]

    def seconds_left(self, purge: Purge) -> float:
        return (purge.ends - self._store.now()) / SECOND

    def withdraw(self, purges: Sequence[Purge]) -> None:
        self._store.run("purges", "withdraw", encode({"ids": [purge.id for purge in purges]}))

    def answer(self, purge: Purge, answer: Answer) -> None:
        self._store.run("purges", "answer", encode({"id": purge.id, "answer": encode(answer)}))

    def answers(self, purge: Purge, workers: Mapping[str, int]) -> Iterator[Answer]:
        """Until each worker has given its last. For one that stays silent, all that it keeps counts as unreadable."""
        awaited, deadline = dict(workers), time.monotonic() + PATIENCE
        while awaited and time.monotonic() < deadline:
            if found := self._store.link.call("BLPOP", f"{self._store.prefix}answers:{purge.id}", 1, blocks=1):
                yield (answer := Answer(*json.loads(found[1])))
                deadline = time.monotonic() + PATIENCE
                if answer.last:
                    awaited.pop(answer.holder, None)
        yield from (Answer(holder, unreadable=kept) for holder, kept in awaited.items())
