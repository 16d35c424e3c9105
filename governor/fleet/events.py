"""What the dispatcher hears, and what it asks for. Times are seconds on the monotonic clock."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from governor.fleet.job import Work
from governor.store.records import Offer, Outcome, Reply, Ticket, Turn, Unused


class Cause(Enum):
    """Why the gate did not let a task run to its end."""

    LIMIT = auto()
    RETRY_AFTER = auto()
    TROUBLE = auto()
    """Redis did not decide."""
    GONE = auto()
    """Its ticket was not this attempt's to use."""


class Arrived(NamedTuple):
    """A message that is likely to wait, and so has not been to the gate."""

    job: str
    work: Work


class Deferred(NamedTuple):
    job: str
    lease: str
    work: Work
    cause: Cause
    acknowledged: bool = False
    slots: str = ""
    """The attempt's demand, if it may hold slots or an unused charge."""
    unused: str = ""
    """The id of a call to the gate whose charge must be handed back."""
    delay: float = 0.0
    """Seconds to stay away, where Redis is not keeping the task waiting."""


class Settled(NamedTuple):
    """Celery has acknowledged a message that was lent to this worker."""

    job: str


class Ended(NamedTuple):
    job: str
    lease: str
    outcome: Outcome
    slots: str = ""
    awaited: bool = True
    """Until Redis hears of it, a crash would run the task again."""


class Withdrawn(NamedTuple):
    """An attempt was called off before it reached the gate."""

    job: str


class Unrunnable(NamedTuple):
    """This worker cannot make a request of the message: it lacks the task, say."""

    job: str
    message: object


class Published(NamedTuple):
    job: str
    confirmed: bool
    """If not, the copy may still arrive."""


class Expiring(NamedTuple):
    """The broker will not let these messages be kept for longer."""

    jobs: Sequence[str]
    renew_at: float = 0.0


class Confirmed(NamedTuple):
    """The broker has taken the acknowledgements of these tickets' messages."""

    tickets: Sequence[str]


class Consuming(NamedTuple):
    queues: frozenset[str]


class Disconnected(NamedTuple):
    voided: Sequence[str]
    """The jobs whose messages are the broker's again."""


class Closing(NamedTuple):
    pass


class Rung(NamedTuple):
    """Redis has something for this worker."""


class Replied(NamedTuple):
    reply: Reply


class Failed(NamedTuple):
    """The call to the line failed."""

    may_have_run: bool


Event = (
    Arrived
    | Deferred
    | Settled
    | Ended
    | Unused
    | Withdrawn
    | Unrunnable
    | Published
    | Expiring
    | Confirmed
    | Consuming
    | Disconnected
    | Closing
    | Rung
    | Replied
    | Failed
)


class Load(NamedTuple):
    """The state of the pool, and of Redis, at one moment."""

    offer: Offer = Offer()
    ends: int = 0
    """How many tasks that must fail it takes."""
    full: bool = False
    """It can start nothing until a task ends."""
    halted: bool = False
    """It will start nothing even then."""
    stragglers: bool = False
    """Tasks that arrived earlier are on their way to the gate, and may yet join the line."""
    outage: bool = False
    running: Mapping[str, str] = {}
    """For a heartbeat: the lease of each attempt that has reached the gate, and its demand if it has slots."""
    stuck: bool = False
    """Every place has a task that is taking long, so its turns are better used elsewhere."""


class Start(NamedTuple):
    job: str
    lease: str
    message: object
    at: float | None = None
    """When it should call the gate, if it has a turn that is on time."""
    ticket: Ticket | None = None
    demand: str = ""
    """The line's, for a message from the line."""
    lent: bool = False
    verdict: str = ""
    unasked: bool = False
    """Redis is away, and the task's policies allow it to run."""
    keys: str = ""
    """With `at`: the same for tasks that must keep their order."""
    delivery_count: int | None = None
    """What the task is to see, if that is known."""
    turn: Turn | None = None


class Withdraw(NamedTuple):
    """Call an attempt off, unless it has reached the gate; and then the later ones with its `keys` too."""

    lease: str


class Disposal(Enum):
    KEEP = auto()
    """It will wait here, so it must not stand in the way of other messages."""
    ACKNOWLEDGE = auto()
    REJECT = auto()
    REQUEUE = auto()
    """As Celery's `reject(requeue=True)` does, which on Redis is to the back of the queue."""
    RELEASE = auto()
    """Back to the broker, as when a channel closes."""
    REDELIVER = auto()
    """Back to the broker, to be delivered again at once."""
    LEAVE_UNSETTLED = auto()
    """Celery may yet settle it. Otherwise it goes back at its visibility timeout, or when the connection closes."""
    ABANDON = auto()
    """The broker has delivered it to somebody else."""


class Dispose(NamedTuple):
    job: str
    how: Disposal
    confirm: str = ""
    """A ticket for `Confirmed`."""


class Marks(NamedTuple):
    """What a copy carries, so that it is known for what it is."""

    ticket: str
    copy: int
    doubtful: bool
    tried: str


class DeliveryHistory(NamedTuple):
    """What a copy carries, since the broker counts its deliveries from zero."""

    delivery_count: int
    rejection: Disposal | None = None
    """`REJECT` or `REQUEUE`: what Celery did with the parked task, for the next worker to do with the copy."""


class Publish(NamedTuple):
    job: str
    message: object
    marks: Marks | None = None
    delay: float = 0.0
    history: DeliveryHistory | None = None
    is_spill: bool = False


class Announce(NamedTuple):
    """A task has joined the line."""

    name: str
    task_id: str
    policies: tuple[str, ...]


class Passed(NamedTuple):
    """A task that was expected to wait need not."""

    policies: tuple[str, ...]


class Tight(NamedTuple):
    """Whether Redis is short of memory."""

    tight: bool


Effect = Start | Withdraw | Dispose | Publish | Announce | Passed | Tight
