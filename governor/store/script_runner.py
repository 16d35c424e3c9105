"""Runs the bundled scripts. Each call carries the journal's position, so none runs on data that was rolled back."""

import json
import logging
import math
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from typing import Any

from governor.errors import Outage, StoreError
from governor.store import loops
from governor.store.async_link import AsyncLink
from governor.store.connection import Link
from governor.store.failures import NoReply
from governor.store.journal import Journal
from governor.store.scripts import Script, script

MIN_IDEMPOTENCY_TTL_SECONDS = 5
MAX_RECOVERIES = 3  # in one call
REPLAY_BATCH_SIZE = 200
logger = logging.getLogger("governor")


class ScriptRunner:
    """`clock` replaces Redis's own, in microseconds."""

    def __init__(self, link: Link, prefix: str, clock: Callable[[], int] | None) -> None:
        self._link, self._prefix, self._clock, self._journal = link, prefix, clock, Journal()
        self._idempotency_ttl_ms = math.ceil(1000 * max(MIN_IDEMPOTENCY_TTL_SECONDS, link.locator.max_retry_delay))
        self._recovery_locks: dict[int, threading.Lock] = {}  # by process id, since a fork may copy a held lock

    def run(self, name: str, arguments: Sequence[object], *, repeat: bool = True) -> Any:
        bundle = script(name)
        for _ in range(MAX_RECOVERIES):
            epoch = self._journal.epoch
            try:
                reply = self._evaluate(bundle, self._journal.format_position(), arguments, repeat)
                return self._journal.record_reply(reply)
            except StoreError as error:
                _raise_unless_epoch_ended(error, bundle)
            self._recover(epoch, may_have_run=repeat)
        raise self._build_unstable_error()

    async def run_async(self, name: str, arguments: Sequence[object]) -> Any:
        """For a script that is safe to run twice."""
        bundle, link = script(name), loops.stay().keep(self._link, lambda: AsyncLink(self._link))
        for _ in range(MAX_RECOVERIES):
            epoch, context = self._journal.epoch, self._format_context(self._journal.format_position())
            try:
                reply = await link.evaluate(
                    bundle.sha, bundle.source, "1", self._prefix, context, *arguments, marks_load=True
                )
                return self._journal.record_reply(reply)
            except StoreError as error:
                _raise_unless_epoch_ended(error, bundle)
            await loops.aside(partial(self._recover, epoch, may_have_run=True))
        raise self._build_unstable_error()

    def _evaluate(self, bundle: Script, position: str, arguments: Sequence[object], repeat: bool) -> Any:
        context = self._format_context(position)
        return self._link.evaluate(
            bundle.sha, bundle.source, "1", self._prefix, context, *arguments, repeat=repeat, marks_load=True
        )

    def _format_context(self, position: str) -> str:
        return f"{self._clock() if self._clock else ''} {self._idempotency_ttl_ms} {position}"

    def _recover(self, ended_epoch: int, *, may_have_run: bool) -> None:
        """`may_have_run` says that the interrupted call may have been a repeat, whose first try had an effect."""
        with self._recovery_locks.setdefault(os.getpid(), threading.Lock()):
            if self._journal.epoch != ended_epoch:  # another thread has recovered
                return
            try:
                self._replay_journal(ended_epoch)
            except Outage as error:
                raise (NoReply if may_have_run else Outage)(str(error)) from None

    def _replay_journal(self, ended_epoch: int) -> None:
        result = self._run_recover(0, ended_epoch, [], [])
        epoch, lost_after, restored, deficits = int(result["epoch"]), int(result["lost_after"]), set(), set()
        batches = [(batch, ()) for batch in batched(self._journal.get_controls(), REPLAY_BATCH_SIZE, strict=False)]
        charges = self._journal.get_charges(epoch, lost_after)
        for controls, records in [*batches, *(((), one) for one in batched(charges, REPLAY_BATCH_SIZE, strict=False))]:
            result = self._run_recover(epoch, ended_epoch, controls, records)
            if result is None:  # this epoch has ended too, so the caller's next try starts again
                return
            restored.update(result["restored"])
            deficits.update(result["deficit"])
        self._journal.enter_epoch(epoch)
        _log_rollback(restored, deficits)

    def _run_recover(self, epoch: int, ended_epoch: int, controls: Sequence[bytes], charges: Sequence[bytes]) -> Any:
        bundle, arguments = script("recover"), (ended_epoch, len(controls), *controls, *charges)
        try:
            return json.loads(self._evaluate(bundle, f"0 {epoch} {2**53}", arguments, True)[0])
        except StoreError as error:
            _raise_unless_epoch_ended(error, bundle)
            return None

    def _build_unstable_error(self) -> NoReply:
        return NoReply(f"Redis at {self._link.address} lost data {MAX_RECOVERIES} times during one call")


def _raise_unless_epoch_ended(error: StoreError, bundle: Script) -> None:
    if isinstance(error, Outage):
        raise error from None
    if "EPOCH_ENDED" not in str(error):
        raise StoreError(bundle.locate(str(error))) from None


def _log_rollback(restored: set[str], deficits: set[str]) -> None:
    if restored:
        logger.warning(
            "Redis lost recent writes, as in a rollback to a snapshot or a replica. This process restored the "
            "charges, pauses and overrides that it knew. Policies: %s",
            ", ".join(map(repr, sorted(restored))),
        )
    if deficits:
        logger.error(
            "Redis lost recent writes, as in a rollback to a snapshot or a replica. Charges that no process restores "
            "count against every key of their limit; `celery governor resume POLICY` lifts that. Policies: %s",
            ", ".join(map(repr, sorted(deficits))),
        )
