"""Keeps the tasks of one key in arrival order between this worker's intake and their admission.

The wait queue orders its own entries, but not the tasks that are in the pool, or on their way to or from Redis.
`KeyOrder` tracks those. An attempt that reaches the pool behind a deferred task of its key is deferred too. Otherwise
its admission check names the earlier attempts that are undecided, and `predecessors.lua` puts it behind them.
"""

import math
import threading
import time
from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from operator import attrgetter

from governor.admit.admission import BLOCKED
from governor.fleet.attempt import Attempt
from governor.model.demand import Demand
from governor.store.records import Predecessors

ENTRY_TIMEOUT_SECONDS = 2.0  # for an admission check or an enqueue request whose result is never reported here
MAX_PREDECESSORS = 16
MAX_DIVERTED_COUNT = 64


@dataclass(eq=False, slots=True)
class _Entry:
    job_id: str
    key: str
    arrived_at: int
    """Microseconds on Redis's clock."""
    sequence_number: int
    attempt: Attempt | None
    """None while the task is on its way to the wait queue."""
    is_deferred: bool = False
    expires_at: float = math.inf


@dataclass(slots=True)
class _KeyQueue:
    entries: list[_Entry] = field(default_factory=list)
    """By `arrived_at`."""
    diverted_count: int = 0
    """Tasks that `must_enqueue` has diverted since a task of the key last had to wait."""


class KeyOrder:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}
        self._queues: dict[str, _KeyQueue] = {}
        self._sequence_numbers = count()
        self._purge_at = 0.0

    def must_enqueue(self, attempt: Attempt) -> bool:
        """Whether a task from the broker would overtake an earlier one of its key by going straight to the pool.

        A diverted task diverts the next in turn. `MAX_DIVERTED_COUNT` ends that for a key that is under its limits.
        """
        if not (self._queues and _is_ordered(attempt)):
            return False
        key = _get_key(attempt)
        with self._lock:
            if not (queue := self._queues.get(key)):
                return False
            latest = queue.entries[-1]
            if (latest.attempt and latest.attempt.in_pool) or latest.expires_at < time.monotonic():
                return False
            queue.diverted_count += 1
            return queue.diverted_count <= MAX_DIVERTED_COUNT

    def add_start(self, attempt: Attempt) -> None:
        """The dispatcher has created `attempt`, which has no request yet."""
        turn = attempt.start and attempt.start.turn
        with self._lock:
            previous = self._entries.get(attempt.job)
            if turn and not turn.verdict:
                self._insert(attempt.job, turn.flow + _parse_keys(turn.demand), turn.arrived_at, attempt)
                self._queues[self._entries[attempt.job].key].diverted_count = 0
            elif previous:
                self._insert(attempt.job, previous.key, previous.arrived_at, attempt)

    def add_to_pool(self, attempt: Attempt) -> None:
        if not _is_ordered(attempt):
            return self.remove(attempt)
        key = _get_key(attempt)
        with self._lock:
            if not attempt.start:
                self._insert(attempt.job, key, attempt.since, attempt)
            elif (entry := self._entries.get(attempt.job)) and entry.attempt is attempt and entry.key != key:
                self._insert(attempt.job, key, entry.arrived_at, attempt)  # it was enqueued under another definition
                self._entries[attempt.job].sequence_number = entry.sequence_number

    def begin_check(self, attempt: Attempt) -> Predecessors | None:
        """The pool has claimed `attempt`. Returns its predecessors or `BLOCKED`; None if its order does not matter."""
        now, predecessors = time.monotonic(), []
        with self._lock:
            if not (entry := self._entries.get(attempt.job)) or entry.attempt is not attempt:
                return None
            entry.expires_at = now + ENTRY_TIMEOUT_SECONDS
            for earlier in self._queues[entry.key].entries:
                if earlier is entry:
                    break
                if earlier.expires_at < now:
                    continue
                if earlier.is_deferred:
                    return BLOCKED
                if not (other := earlier.attempt):
                    continue
                was_issued_first = earlier.sequence_number < entry.sequence_number
                if other.at_gate or (was_issued_first and other.in_pool):
                    # The scheduler has ordered two scheduled starts. If one waited for the other it would miss its own
                    # time and hold a pool slot, and so would each that follows.
                    if not (_is_scheduled(other) and _is_scheduled(attempt)):
                        predecessors.append(other)
                elif was_issued_first or (_is_scheduled(other) and not _is_scheduled(attempt)):
                    return BLOCKED
        del predecessors[MAX_PREDECESSORS // 2 : -MAX_PREDECESSORS // 2]  # keeps the oldest and the newest
        return tuple([(other.lease, other.demand.text) for other in predecessors])

    def record_enqueuing(self, attempt: Attempt, *, is_deferred: bool) -> None:
        """The task of `attempt` is on its way to the wait queue, until `confirm_enqueued` names its job."""
        with self._lock:
            if entry := self._entries.get(attempt.job):
                entry.attempt = None
            elif not attempt.start and _is_ordered(attempt):
                entry = self._insert(attempt.job, _get_key(attempt), attempt.since, None)
            else:
                return
            entry.is_deferred, entry.expires_at = is_deferred, time.monotonic() + ENTRY_TIMEOUT_SECONDS

    def find_later_starts(self, job_id: str) -> list[str]:
        """Returns the leases of the dispatcher's attempts that would overtake the deferred task of `job_id`."""
        with self._lock:
            if not (entry := self._entries.get(job_id)) or not entry.is_deferred:
                return []
            entries = self._queues[entry.key].entries
            attempts = [later.attempt for later in entries[entries.index(entry) :]]
        return [attempt.lease for attempt in attempts if attempt and attempt.start]

    def confirm_enqueued(self, job_ids: Iterable[str]) -> None:
        now = time.monotonic()
        with self._lock:
            for job_id in job_ids:
                if (entry := self._entries.get(job_id)) and not entry.attempt:
                    self._delete(entry)
            if now > self._purge_at:
                self._purge_at = now + ENTRY_TIMEOUT_SECONDS
                for expired in [entry for entry in self._entries.values() if entry.expires_at < now]:
                    self._delete(expired)

    def remove(self, attempt: Attempt) -> None:
        """`attempt` was admitted, or has ended."""
        with self._lock:
            if (entry := self._entries.get(attempt.job)) and entry.attempt is attempt:
                self._delete(entry)

    def _insert(self, job_id: str, key: str, arrived_at: int, attempt: Attempt | None) -> _Entry:
        previous = self._entries.get(job_id)
        entry = _Entry(job_id, key, arrived_at, next(self._sequence_numbers), attempt)
        insort(self._queues.setdefault(key, _KeyQueue()).entries, entry, key=_get_arrival_time)
        if previous:  # only now, so that its queue keeps `diverted_count`
            self._delete(previous)
        self._entries[job_id] = entry
        return entry

    def _delete(self, entry: _Entry) -> None:
        entries = self._queues[entry.key].entries
        entries.remove(entry)
        del self._entries[entry.job_id]
        if not entries:
            del self._queues[entry.key]


_get_arrival_time = attrgetter("arrived_at")


def _is_ordered(attempt: Attempt) -> bool:
    """Under `max_waiting=0` a deferral would fail the task, and nothing waits that it could overtake."""
    may_wait = attempt.binding is not None and attempt.binding.may_wait
    return may_wait and bool(attempt.demand.policies) and not (attempt.error or attempt.unasked)


def _is_scheduled(attempt: Attempt) -> bool:
    return attempt.start is not None and attempt.start.turn is not None


def _get_key(attempt: Attempt) -> str:
    """The names of limits are left out, so that the key survives a deploy that changes them."""
    return attempt.demand.home(attempt.queue) + attempt.level + _format_keys(attempt.demand)


def _format_keys(demand: Demand) -> str:
    return "".join([f"\n{entry.policy}:{''.join(entry.keys)}" for entry in demand.entries if not entry.shadow])


@lru_cache(maxsize=256)
def _parse_keys(demand_text: str) -> str:
    return _format_keys(Demand.parse(demand_text))
