"""What goes to the scripts, and what comes back. Fields typed `int` that hold a time are microseconds, on Redis's
clock; those typed `float` are seconds, on this machine's monotonic one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple, NotRequired, TypedDict

encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
FULL = "Redis has no memory left for the limiter"


class Ruling(StrEnum):
    """The gate's word."""

    OK = auto()
    WAIT = auto()
    QUEUE = auto()
    """Others come first."""
    NEVER = auto()
    """The cost can never fit."""
    UNDECLARED = auto()
    """Redis lacks a limit's rule."""
    GONE = auto()
    """The ticket is not this attempt's to use."""


_RULINGS = {ruling.value: ruling for ruling in Ruling}


class Answer(NamedTuple):
    outcome: Ruling
    time: int
    """When Redis decided; or, for an admission that has a `wait`, the end of that."""
    wait: int
    remaining: float
    limit: str
    policy: str
    """With `limit`, what refused."""
    uncharged: Sequence[str] = ()
    """The shadow policies that would have refused."""

    @classmethod
    def parse(cls, reply: bytes) -> Answer:
        head, *uncharged = reply.decode().split("\n")
        outcome, time, wait, remaining, limit, policy = head.split(" ", 5)
        amount = int(remaining) if remaining.isdecimal() else float(remaining)
        return cls(_RULINGS[outcome], int(time), int(wait), amount, limit, policy, uncharged)


class Ticket(NamedTuple):
    """What an attempt that has a turn shows at the gate."""

    id: str
    owner: str
    parked: bool = False
    rerun: bool = False
    """It runs again if its worker dies."""
    inherited: bool = False
    """The demand is the line's, since this worker has no policy for the task."""
    ending: bool = False
    """The task is to fail, so nothing is charged."""
    copy: int = 0
    remember: int = 0
    """Seconds within which another copy of its message might turn up."""
    ahead: int = 0
    """The longest wait that the gate may admit it for; it then keeps that wait itself."""
    redelivery_timeout: int = 0
    """Seconds for which a parked task stays with a worker that is silent but still connected."""


Predecessors = tuple[tuple[str, str], ...]
"""The lease and the demand of each earlier task of one key whose admission is undecided."""


class Ask(NamedTuple):
    """A call to the gate. Repeating one with the same `id` is harmless."""

    demand: str
    id: str
    lease: str = ""
    """Names the slots that it takes; with none, it keeps no slot."""
    lane: str = ""
    ticket: Ticket | None = None
    stale: int | None = None
    """For one that was admitted and overslept: the time of the charge to hand back, or 0."""
    predecessors: Predecessors | None = None

    def command(self) -> tuple[object, ...]:
        """The script's name and arguments."""
        order = () if self.predecessors is None else (encode(self.predecessors) if self.predecessors else "[]",)
        if self.ticket:
            return "enter", self.demand, self.id, self.lease, encode(self.ticket._asdict()), *order
        return "ask", self.demand, self.lane, self.id, self.lease, "" if self.stale is None else self.stale, *order


class Unused(NamedTuple):
    """A call to the gate whose charge, if it made any, is handed back. Repeating that is harmless."""

    demand: str
    call: str
    made: int = 0
    """When it was charged, if that is known. Otherwise Redis can tell only for a few seconds."""


class Arrival(TypedDict):
    """A task or caller that joins the line."""

    id: str
    owner: str
    """The job that it is, so that repeating the call is harmless."""
    demand: str
    lane: str
    home: str
    group: str
    dest: str
    since: int
    rank: int
    """Lower goes first."""
    copy: int
    """Which copy of its message this is; 0 for the producer's."""
    scope: NotRequired[str]
    """Of its broker."""
    delivery_count: NotRequired[int]
    """Its earlier deliveries, if the last one counts. It does not if the task still has an entry or a position."""
    must_replay: NotRequired[bool]
    """If the last delivery counts, the broker's own count is below `delivery_count`."""
    labels: NotRequired[Sequence[str]]
    weight: NotRequired[float]
    may_pass: NotRequired[bool]
    """If it need not wait, say so instead of taking it."""
    again: NotRequired[bool]
    """Its message came from the line, and returns to its place."""
    known: NotRequired[bool]
    """This job has stood in line before."""
    tried: NotRequired[str]
    """The lease of an attempt that may have passed the gate, yet must run again."""
    front: NotRequired[bool]
    redelivered: NotRequired[bool]
    remember: NotRequired[int]
    """For a message to park: seconds within which the broker might redeliver it."""
    keeper: NotRequired[str]
    """For a message to lend."""
    caller: NotRequired[bool]
    expires: NotRequired[int]
    chord_expires: NotRequired[int]
    chords: NotRequired[Sequence[str]]
    about: NotRequired[Sequence[str]]
    """The task's id, name and queue, which Redis could not otherwise tell of a kept one."""
    verdict: NotRequired[str]
    """It is to fail. It joins only because another copy of its message may be about."""


class Standing(StrEnum):
    """The line's word on an arrival."""

    IN_LINE = auto()
    PASS = auto()
    """It need not wait."""
    OVERFLOW = auto()
    CLASH = auto()
    """Another task has this ticket's id."""
    GONE = auto()
    """The task is parked, has started or has a later copy, so this message is not needed."""
    REJECTED = auto()
    """A borrower ran the task, which rejected its message."""
    TAKEN = auto()
    """The broker has delivered this very message to somebody else."""
    LENT = auto()
    """The line has a lent copy; keep the message until that has started."""
    NO_ROOM = auto()
    """Redis has room for a ticket, but not for the message."""
    FULL = auto()
    REPLAY = auto()
    """Have the broker deliver it again, so that the broker's count catches up with the task's."""


class Joined(NamedTuple):
    standing: Standing
    detail: str = ""
    """For an overflow, its cause and policy. Otherwise its delivery count, if that is not the arrival's."""


class Outcome(StrEnum):
    """How an attempt at a ticket ended. `attempts.lua` has what each does."""

    ENDED = auto()
    REJECTED = auto()
    RETURNED = auto()
    """The task must wait again, at its position."""
    REQUEUED = auto()
    """Celery rejected its message with `requeue`."""
    UNSETTLED = auto()
    """Celery has neither acknowledged nor rejected its message, though it still may. Redis is never told this."""
    LOST = auto()
    """Nobody knows how far it got."""
    LEFT = auto()
    """The message is back with the broker, and its place is kept."""


class Finish(TypedDict, total=False):
    ticket: str
    owner: str
    outcome: Outcome
    lent: bool
    is_repeat: bool
    """Redis may have heard this before, and lost it."""
    demand: str
    """With `lease`: frees its slots."""
    lease: str
    unheard: str
    """The id of a call to the gate whose charge, if it made any, is handed back."""
    made: int
    """As in `Unused`."""


class Renewal(TypedDict, total=False):
    ticket: str
    owner: str
    lent: bool
    demand: str
    lease: str


class Offer(NamedTuple):
    """What a process can start."""

    free: int = 0
    """Turns that it can start on time."""
    late: int = 0
    """Turns that it can queue behind other tasks, if nobody has a free place."""
    gap: int = 0
    """The least time between starts that its pool can keep up."""
    lead: int = 0
    """How long before its time a turn must be given."""


@dataclass
class Report:
    """A process's news. With no `holder` it only reports and plans."""

    holder: str | bool = False
    number: int = 0
    """Counts a holder's calls."""
    queues: Sequence[str] = ()
    left: Sequence[str] = ()
    """Queues that it no longer consumes."""
    offer: Offer = Offer()  # noqa: RUF009 - it is immutable
    ends: int = 0
    """How many tasks that must fail it takes."""
    kept: int = 0
    """How many tickets the line should have whose messages it keeps."""
    arrivals: Sequence[Arrival] = ()
    messages: Sequence[bytes] = ()
    finishes: Sequence[Finish] = ()
    renewals: Sequence[Renewal] = ()
    restore: bool = False
    """Redis may have lost the leases that it renews."""
    confirm: Sequence[str] = ()
    """Tickets whose messages the broker will not deliver again."""
    lent: Sequence[str] = ()
    lend: int = 0
    """How many more it would lend, to the queues in `lend_to`."""
    lend_to: Sequence[str] = ()
    beat: bool = False
    liveness_timeout: int = 0
    """With `beat`: seconds for which the client counts as alive, if Redis cannot see its subscription."""
    running: str | bool = False
    unseen: Sequence[tuple[str, str]] = ()
    """Policies and queues of which it takes in no more."""
    plan: bool = True
    wants_poll: bool = False
    may_reap: bool = False
    """It has been connected for long enough to call others dead."""
    leaving: bool = False
    answered_number: int = 0
    """The latest `number` that Redis answered. If Redis has a lower one, it has lost writes."""


class Turn(NamedTuple):
    ticket: str
    owner: str
    at: float
    """When to call the gate."""
    late: bool
    lent: bool
    verdict: str
    """Why the task must end instead of run, if it must."""
    demand: str
    message: bytes
    """Empty for a kept ticket."""
    delivery_count: int | None = None
    """Unknown for an entry that was stored without one."""
    is_interrupted: bool = False
    """Its last run ended with its worker's death, which its broker has yet to count."""
    flow: str = ""
    """The entry's flow and priority class."""
    arrived_at: int = 0


class Fate(StrEnum):
    """Of a lent ticket that has left the line."""

    DONE = auto()
    REJECTED = auto()
    REQUEUED = auto()
    MISSING = auto()


class Reply(NamedTuple):
    busy: bool
    """Some task waits somewhere."""
    more: bool
    """Call again now."""
    ends: bool
    """More tasks are waiting to fail."""
    stranger: bool
    """Redis had not heard of the holder, or has lost some of its calls."""
    lacking: bool
    """The line lacks some of its kept tickets."""
    tight: bool
    """Redis is short of memory; known only if there were arrivals."""
    free: int
    """What is left of its offer."""
    poll_at: float | None
    joined: list[Joined]
    turns: list[Turn]
    borrowing: list[str]
    """Queues whose workers have a place for a lent task."""
    wanted: list[tuple[str, str]]
    """Tickets to lend, with their owners."""
    fates: list[tuple[str, Fate]]
    purges: str = ""
    """Changes whenever the purges in which workers have a part do."""
    is_subscribed: bool = True
    """False if a heartbeat found no subscriber on the client's liveness channel."""

    def leaves_poll(self, sent: Report) -> bool:
        """Whether the holder has a time to poll, which may have come during the call. Else enough others have."""
        return bool(self.poll_at) or not sent.wants_poll
