"""An attempt: one try at taking a request through the pool and the gate."""

from dataclasses import dataclass, field
from typing import Any

from governor.app.catalog import Binding
from governor.errors import GovernorError
from governor.fleet.events import Marks, Start
from governor.fleet.gate import Item
from governor.model.demand import Demand
from governor.store.records import Outcome

NO_DEMAND = Demand([])


@dataclass(eq=False, slots=True)
class Attempt:
    job: str
    lease: str
    start: Start | None = None
    """None for a task that comes straight from the broker."""
    request: Any = None
    queue: str = ""
    since: int = 0
    """When it arrived, on Redis's clock."""
    binding: Binding | None = None
    demand: Demand = NO_DEMAND
    level: str = ""
    items: tuple[str, list[Item]] | None = None
    error: GovernorError | None = None
    expires: float | None = None
    marks: Marks | None = None
    broker_count: int = 0
    """Earlier deliveries of this message, as the broker counts them."""
    delivery_count: int = 0
    """Earlier deliveries of its task, across copies."""
    unasked: bool = False
    """Redis is known to be away, and its policies allow it to run."""
    leads_group: bool = False
    due: float = 0.0
    """When it was to be handed to the pool."""
    in_pool: bool = False
    at_gate: bool = False
    """The pool has a place for it, and it can no longer be called off."""
    outcome: Outcome | None = None
    """What Celery did with a message from the line."""
    is_unsettled: bool = False
    """It has ended, and Celery had done nothing with its message by then."""
    _token: list[bool] = field(default_factory=lambda: [True])

    @property
    def allow(self) -> bool:
        return self.binding is not None and self.binding.allow

    @property
    def from_line(self) -> bool:
        return self.start is not None and self.start.ticket is not None and self.start.ticket.parked

    @property
    def is_open(self) -> bool:
        return bool(self._token)

    def claim(self) -> bool:
        """The pool claims it to run it, and the dispatcher to call it off. Of all threads, only the first succeeds."""
        try:
            return self._token.pop()
        except IndexError:
            return False

    def take_over_expiry(self) -> None:
        """Celery would revoke a task that expires as it waits, and leave its chain hanging; we fail it."""
        if self.request.expires:
            self.expires, self.request.expires = self.request.expires.timestamp(), None
