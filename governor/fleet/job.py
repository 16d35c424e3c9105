"""A job: a task that has had to wait, for as long as this worker has a part in it."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from governor.store.records import Outcome, Turn

HOPS_AT_ONCE = 160


class Custody(Enum):
    """Where the task survives if this worker dies now."""

    BROKER = auto()
    """Its message is unacknowledged."""
    LINE = auto()
    """Redis has its message, parked or lent."""
    MEMORY = auto()
    """Nowhere. Its body began, so its message was acknowledged, and then it raised `RetryAfter`."""
    VOID = auto()
    """The broker has taken its message back, while an attempt was under way."""


class Phase(Enum):
    """What happens to it next."""

    JOINING = auto()
    """Redis is to be told of it, for the first time or again."""
    WAITING = auto()
    """Its ticket is in line, and its message is kept here."""
    LENT = auto()
    """Redis has a copy of its message, for any worker to start."""
    STARTING = auto()
    """An attempt is counting down, queued in the pool, or running."""
    HOPPING = auto()
    """A copy of its message is being published."""
    UNSETTLED = auto()
    """Its attempt has ended, and Celery has yet to acknowledge or reject the message from the line."""


class Row(NamedTuple):
    custody: set[Custody]
    next: set[Phase]
    """A job may also leave the worker from any phase."""


LIFE = {
    Phase.JOINING: Row({Custody.BROKER, Custody.LINE, Custody.MEMORY}, set(Phase) - {Phase.UNSETTLED}),
    Phase.WAITING: Row({Custody.BROKER, Custody.MEMORY}, {Phase.JOINING, Phase.STARTING, Phase.HOPPING}),
    Phase.LENT: Row({Custody.BROKER}, {Phase.JOINING, Phase.HOPPING}),
    Phase.STARTING: Row(set(Custody), {Phase.JOINING, Phase.WAITING, Phase.HOPPING, Phase.UNSETTLED}),
    Phase.HOPPING: Row(set(Custody), {Phase.JOINING}),
    Phase.UNSETTLED: Row({Custody.LINE}, {Phase.HOPPING}),
}


class Route(NamedTuple):
    """What may be done with the messages of one queue."""

    queue: str
    parks: bool = False
    shared: bool = True
    """Other workers can consume it."""
    takes_copies: bool = True
    remember: int = 86_400
    """Seconds within which the broker might redeliver a message."""
    resets_delivery_count: bool = False
    renews_by_requeue: bool = False
    """These two are as in `QueueTraits`."""


class BrokerProfile(NamedTuple):
    """What the dispatcher knows of the worker's broker."""

    get_scope: Callable[[], str]
    get_destinations: Callable[[str], Sequence[str]]
    """Of a queue that is consumed. It does no I/O for those."""
    dead_letters: bool = False
    """Rejecting a message may do more than delete it, so the broker must see every rejection."""


@dataclass(slots=True)
class Work:
    """A task, as intake read it from its message."""

    route: Route
    message: object
    """Bytes, if it can be sent to Redis."""
    name: str
    task_id: str
    ticket: str
    since: int
    """When it arrived, on Redis's clock."""
    demand: str
    policies: tuple[str, ...]
    lane: str
    """Where it will wait, unless it is lent or its queue's messages cannot be parked for now."""
    home: str
    labels: Sequence[str] = ()
    rank: int = 0
    allow: bool = False
    particulars: Mapping[str, object] | None = None
    """Fields of its `Arrival` that only the line reads, such as `expires` and `about`."""
    hop: float = math.inf
    """Seconds until the broker must have a fresh copy."""
    redelivered: bool = False
    """Or it has had a copy published: either way, a message that the line has seen may be this task."""
    copy: int = 0
    doubtful: bool = False
    """Another message of the same task may exist."""
    tried: str = ""
    """The lease of an attempt that may have passed the gate, if Redis has not heard since that it must run again.
    From a copy, it is the publisher's `Job.tried`."""
    level: str = ""
    weight: float = 1.0
    delivery_count: int = 0
    """Earlier deliveries of the task, across copies. Redis subtracts those in which it only waited."""
    must_replay: bool = False
    """The broker's own count for this message is lower than `delivery_count`."""
    must_republish: bool = False
    """It may not be kept: it has used some of its deliveries, or it `is_spill`."""
    is_spill: bool = False


@dataclass(eq=False, slots=True)
class Job:
    id: str
    custody: Custody
    ticket: str
    work: Work | None = None
    """None for a message from the line, unless the gate defers it."""
    phase: Phase | None = None
    lent: bool = False
    """In the line's custody: its message is on loan from its keeper. Joining: it is to be lent."""
    known: bool = False
    """It has stood in line under this ticket."""
    came_back: bool = False
    """The broker redelivered its message, perhaps from a worker that died after the gate."""
    maybe_parked: bool = False
    """Its message went to Redis, and no answer came."""
    parks: bool = False
    kept: bool = False
    may_pass: bool = False
    front: bool = False
    not_before: float = 0.0
    hop_at: float = math.inf
    hops: int = 0
    lease: str = ""
    """Of its latest attempt."""
    has_turn: bool = False
    since: float = 0.0
    """When it entered its phase, or when its turn is due."""
    turn: Turn | None = None
    """For a message from the line, which may have to go back to the broker."""
    fallback: Outcome = Outcome.RETURNED
    """What Redis is told of a message from the line, if the broker does not confirm its copy."""

    @property
    def described(self) -> Work:
        assert self.work is not None, "only a starting job may lack its work"
        return self.work

    @property
    def may_have_double(self) -> bool:
        """Only the first delivery of a producer's message surely has none. A copy's original may yet come back."""
        work = self.described
        return self.maybe_parked or work.doubtful or work.redelivered or work.copy > 0

    @property
    def tried(self) -> str:
        """For a copy of its message: which start, if the line remembers one, does not count. See `arrivals.lua`."""
        work = self.described
        if not self.came_back or (self.known and work.tried):
            return work.tried
        return f"{'*' if work.tried else work.copy}/{work.since}"


class Jobs:
    """Every job: by id, by phase and by when it hops. A move that `LIFE` does not list is a bug, and raises."""

    def __init__(self) -> None:
        self.by_id: dict[str, Job] = {}
        self._by_phase: dict[Phase, dict[str, Job]] = {phase: {} for phase in Phase}
        self._hops: list[tuple[float, str]] = []

    def __getitem__(self, phase: Phase) -> dict[str, Job]:
        return self._by_phase[phase]

    def move(self, job: Job, phase: Phase, now: float) -> None:
        if job.custody not in LIFE[phase].custody or (job.phase and phase not in LIFE[job.phase].next):
            raise AssertionError(f"a job in {job.custody} cannot go from {job.phase} to {phase}")
        if job.phase:
            del self._by_phase[job.phase][job.id]
        job.phase, job.since = phase, now
        self.by_id[job.id] = self._by_phase[phase][job.id] = job

    def drop(self, job: Job) -> None:
        if job.phase:
            del self.by_id[job.id], self._by_phase[job.phase][job.id]
            job.phase = None

    def hop_at(self, job: Job, at: float) -> None:
        job.hop_at = at
        if at < math.inf:
            heapq.heappush(self._hops, (at, job.id))

    def next_hop(self) -> float:
        return self._hops[0][0] if self._hops and len(self[Phase.HOPPING]) < HOPS_AT_ONCE else math.inf

    def due_hops(self, now: float) -> Iterator[Job]:
        while self.next_hop() <= now:
            at, job_id = heapq.heappop(self._hops)
            if (job := self.by_id.get(job_id)) and job.hop_at == at:
                yield job
