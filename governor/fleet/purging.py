"""A worker's part in `purge`: only it sees the arguments of the tasks that it keeps, and of those that arrive."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from governor.app.catalog import catalog_of
from governor.app.selector import Selector, parameters_of
from governor.errors import GovernorError
from governor.fleet.attempt import Attempt
from governor.fleet.job import Job, Phase
from governor.model.demand import Demand, stored_name
from governor.model.policy import Policy
from governor.store.purges import Answer, Purge, Purges
from governor.store.store import Store
from governor.threads import start_thread

BATCH = 500  # messages read for one answer
JOINING = 2.0  # seconds for tasks that have arrived to reach the line, where the operator can see them
logger = logging.getLogger("governor")


class Purging:
    def __init__(self, app: Any, store: Store) -> None:
        self._app, self._purges = app, Purges(store)
        self._known: dict[str, tuple[Purge, Selector]] = {}
        self._standing: list[tuple[Purge, Selector]] = []

    @property
    def is_idle(self) -> bool:
        return not (self._standing and any(self._purges.seconds_left(purge) > 0 for purge, _ in self._standing))

    def verdict(self, attempt: Attempt) -> str:
        """From intake: why a task must fail, if it must."""
        request = attempt.request
        for purge, selector in self._standing:
            for policy in attempt.binding.policies if attempt.binding and self._purges.seconds_left(purge) > 0 else ():
                ours = policy.name == purge.policy and _has_key(policy, attempt.demand, purge.key)
                if ours and selector.matches(request.type, request.args, request.kwargs):
                    return f"purged {purge.policy}"
        return ""

    def refresh(self) -> list[Purge]:
        """Calls Redis. Returns the purges that are new to this worker."""
        old, purges = self._known, self._purges.read()
        self._known = {one.id: old.get(one.id) or (one, Selector(self._app, one.where)) for one in purges}
        self._standing = [pair for pair in self._known.values() if self._purges.seconds_left(pair[0]) > 0]
        return [purge for purge in purges if purge.id not in old]

    def answer(self, purge: Purge, holder: str, jobs: Sequence[Job]) -> None:
        """In a thread of its own, since to read every kept message takes seconds."""
        start_thread("purge", partial(self._answer, purge, holder, jobs))

    def _answer(self, purge: Purge, holder: str, jobs: Sequence[Job]) -> None:
        deadline, joining = time.monotonic() + JOINING, [job for job in jobs if job.phase is Phase.JOINING]
        while (joining := [job for job in joining if job.phase is Phase.JOINING]) and time.monotonic() < deadline:
            time.sleep(0.02)
        kept = [job for job in jobs if purge.where and job.work and purge.policy in job.work.policies]
        selector = Selector(self._app, purge.where)
        try:
            for first in range(0, len(kept), BATCH):
                some = [job for job in kept[first : first + BATCH] if job.phase]
                found = [(job.ticket, selector.matches_message(job.described.message)) for job in some]
                tickets, unreadable = [t for t, matches in found if matches], sum(m is None for _, m in found)
                self._purges.answer(purge, Answer(holder, tickets, unreadable, last=False))
            tasks = catalog_of(self._app).tasks() if purge.where else ()
            self._purges.answer(purge, Answer(holder, parameters=parameters_of(tasks)))
        except GovernorError as error:
            logger.warning("This worker could not tell a purge which of its tasks match: %s", error)


def _has_key(policy: Policy, demand: Demand, key: str) -> bool:
    """`key` is NAME=DIGEST, a bare digest, or "" for any."""
    name, _, digest = key.rpartition("=")
    for entry in demand.entries:
        if entry.policy == policy.name and not entry.shadow:
            keys = {policy.fair_name: entry.keys[-1]} if policy.fair_name else {}
            keys |= {
                policy.key_names.get(limit, ""): one.key
                for limit, one in zip(policy.limits, entry.charges, strict=True)
            }
            return not key or any(own == digest and name in ("", stored_name(whose)) for whose, own in keys.items())
    return False
