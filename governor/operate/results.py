"""What the commands return. Times are seconds, and a key is text such as `tenant=7`, masked if it looks secret."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict


class LimitStatus(TypedDict):
    name: str
    algorithm: str
    rate: str
    """As defined."""
    override: str | None
    """The one for all keys."""
    learned: str | None
    """What an adaptive policy has learned that the vendor allows, while that is lower."""
    also: list[str]
    """The rates of other live definitions, which hold too."""
    keyed: bool
    key_name: str | None
    costs: bool
    """Whether it counts a cost, such as tokens, and not tasks."""
    in_force: str
    """The override, or else the rate; for the key that was given, its own override or plan."""
    per_second: float | None
    """That, as a number; None for a concurrency, or a plan that is not known."""
    used: float | None
    """With the next two, in the limit's own units; None for a keyed limit, unless a key was given."""
    remaining: float | None
    resets_in: float | None
    """Until all of it is free again; None for a concurrency too."""


class KeyCount(TypedDict):
    key: str
    waiting: int


class Override(TypedDict):
    limit: str
    key: str | None
    rate: str


class Hold(TypedDict):
    kind: Literal["pause", "retry_after", "purge"]
    """A `purge` fails the matching tasks that arrive, and holds nothing."""
    key: str | None
    seconds: float | None
    """None until it is resumed."""


class PolicyStatus(TypedDict):
    name: str
    key: str | None
    """The key that was asked for. It narrows every figure but the totals, rates, `running` and `oldest_wait`."""
    shadow: bool
    in_use: bool
    retired: bool
    limits: list[LimitStatus]
    binding: str | None
    """The name of the limit that the most tasks wait for, or "hold"."""
    rate: float
    history: list[int]
    """Starts in each of the last 60 seconds, oldest first."""
    waiting: int
    eligible: int
    """Those of `waiting` that no hold, spent limit or lack of slots keeps from starting."""
    in_broker: int | None
    """Messages of its queues that no worker has taken in; None if the broker does not say."""
    unseen: list[str]
    """Queues of which some worker takes in no more."""
    running: int
    oldest_wait: float
    time_to_drain: float | None
    busiest_keys: list[KeyCount]
    overrides: list[Override]
    holds: list[Hold]
    state_lost: float | None
    admitted: int
    refunded: int
    """Admissions that were refunded, and that later ones have not yet offset. `admitted` excludes them."""
    deferred: int
    overflowed: int
    would_have_waited: int
    waited_seconds: float
    waits: dict[str, int]


class Status(TypedDict):
    policies: list[PolicyStatus]


class _Record(Mapping[str, Any]):
    """Its fields can be read by subscript too, as those of `status` are, and `dict(record)` is its JSON."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


@dataclass(frozen=True)
class Waiting(_Record):
    """A task that waits, or a caller of `acquire`."""

    id: str | None
    """With `task` and `queue`: None for a caller, and for a task that a worker of 0.1.0 keeps."""
    task: str | None
    queue: str | None
    key: str | None
    policies: list[str]
    waited: float
    state: Literal["waiting", "starting", "failing"]
    custody: Literal["parked", "kept", "caller"]


@dataclass(frozen=True)
class Found(Waiting):
    ahead: int
    """How many will start before it, of those that wait for the same limit."""
    eta: float | None
    """Until it starts; None if that is unknown."""
    blocked_by: str | None
    """A limit's name; or "pause", "retry_after" or "workers". None once it has its turn."""
    blocking_policy: str | None


class Page(list[Waiting]):
    """Pass `cursor` to `waiting` for the next page. It is None on the last."""

    def __init__(self, tasks: Iterable[Waiting], cursor: str | None) -> None:
        super().__init__(tasks)
        self.cursor = cursor


@dataclass(frozen=True)
class Selection(_Record):
    """What a purge would fail."""

    count: int
    busiest_keys: list[KeyCount]
    unreadable: int
    """Tasks whose arguments `where` could not read. They stay."""
