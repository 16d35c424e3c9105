"""What has become of each task, and which doubles and losses are to be forgiven."""

from dataclasses import dataclass, field
from enum import Enum


class Double(Enum):
    """Each of these lets a task end once more. Nothing else does."""

    UNACKNOWLEDGED = "its body began, and the broker took its message back before the acknowledgement"
    PREFETCHED = "the broker took its message back from a live worker that had yet to put it in line"
    LOST_ACKNOWLEDGEMENT = "it was acknowledged on a dead connection, which the worker went on trusting"
    UNREPORTED = "it came from the line, began, and its worker died or fell silent before it could acknowledge"
    TWIN = "it had to take a new ticket, as its twin had the same, and its message was then redelivered"
    UNCONFIRMED = "it went from the line back to the broker, which took it and did not confirm that"
    UNTRACED = "it was redelivered, copied and redelivered while Redis was away, so any earlier start may be its own"
    AMNESIA = "Redis lost its state after the task was lent, copied or redelivered"


@dataclass(eq=False)
class Task:
    name: str
    seconds: float = 0.0
    acks_late: bool = False
    plot: list[str] = field(default_factory=list)
    """What its first runs raise: "retry_after", "requeue" or "reject"."""
    expires: float | None = None
    sent: int = 0
    """More than one are twins: messages with one id and one body."""
    ended: int = 0
    begun: bool = False
    moved: bool = False
    """One of its messages was redelivered or copied, after which twins cannot be told apart."""
    lent: bool = False
    admitted_by: set[str] = field(default_factory=set)
    died: int = 0
    """How often a worker died with it, between its admission and its end. Without acks_late that is a loss."""
    cut_short: int = 0
    """With acks_late: how many of its ends do not count, since the worker died in the midst."""
    doubles: list[Double] = field(default_factory=list)

    @property
    def ticket(self):
        return self.name.ljust(24, "_")

    @property
    def is_over(self):
        return self.ended - self.cut_short + self.died >= (1 if self.moved else self.sent)

    @property
    def is_due(self):
        return self.ended < self.sent + len(self.doubles)

    def end(self):
        self.ended += 1

    def check(self):
        assert self.ended <= self.sent + len(self.doubles), f"a task ended too often: {self}"
