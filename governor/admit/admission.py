"""The one routine by which tasks, items of a `map` and callers are admitted.

It does no I/O. It yields steps, and a driver carries each out and sends back its result, or throws its error.
"""

import time
from urllib.parse import unquote

from governor.admit.steps import Sleep, Steps
from governor.errors import DemandError, Outage
from governor.model.demand import Demand
from governor.model.rates import SECOND
from governor.store.clock import Offset
from governor.store.records import Answer, Ask, Predecessors, Ruling, Ticket
from governor.store.store import nonce

FRESH = 0.015  # seconds; work that starts later than this after its charge could crowd the next
PATIENCE = 0.05  # seconds that a call with a turn may sleep at the gate
AHEAD = 0.01  # seconds; it is admitted for a wait this short, since others would ask again at the same moment
RECHARGES = 3
PREDECESSOR_TIMEOUT_SECONDS = 0.25  # for the earlier tasks of its key to be decided; then a task is deferred
PREDECESSOR_LIMIT = "@order"  # in place of a limit's name, in a response that waits for them
BLOCKED: Predecessors = (("", ""),)
"""In place of a task's predecessors, if one of them cannot be admitted first."""


class Lag:
    """How late an event loop reads replies. A busy one is always late, which delays every start alike."""

    def __init__(self) -> None:
        self._recent, self._noted_at = [0.0] * RECHARGES, 0.0

    def usual(self, sent: float, charged: float) -> float:
        """Notes a reply that has just been read. Calls that were out together count once, as one stall delays all."""
        if sent >= self._noted_at:
            self._noted_at = time.monotonic()
            self._recent = [*self._recent[1:], self._noted_at - charged]
        return min(self._recent)


class Admission:
    """One attempt at the gate. `steps` may run again, to make sure that the charge is still fresh."""

    def __init__(
        self,
        demand: str,
        offset: Offset,
        *,
        lease: str = "",
        lane: str = "",
        ticket: Ticket | None = None,
        allow: bool = False,
        lag: Lag | None = None,
        predecessors: Predecessors | None = None,
    ) -> None:
        """`allow` lets it through, uncharged, in an outage. `lag` is that of the event loop that drives it."""
        self._demand, self._offset, self._lease, self._lane, self._ticket = demand, offset, lease, lane, ticket
        self._allow, self._lag, self._predecessors = allow, lag, predecessors
        self.answer: Answer | None = None
        """The charge that stands; none if it was let through in an outage."""
        self.refusal: Answer | None = None
        self.outage: Outage | None = None
        self.entered = False
        """Redis has admitted it, and so has used its ticket and leased its slots."""
        self.unused = ""
        """The id of a call whose charge must be handed back, unless it is admitted."""
        self.recharge: Ask | None = None
        """An unanswered call that hands back a stale charge."""
        self._fresh_until = 0.0

    def preset(self, answer: Answer, fresh_until: float) -> None:
        """Takes a charge that was made for it elsewhere."""
        self.answer, self.entered, self._fresh_until = answer, True, fresh_until

    @property
    def is_fresh(self) -> bool:
        return self.outage is not None or time.monotonic() <= self._fresh_until

    def steps(self, patience: float) -> Steps[bool]:
        """Returns whether the work may start now. Sleeps through waits that fit in `patience` seconds."""
        try:
            if not self.entered:
                if self._predecessors == BLOCKED:
                    return False
                ticket, trip = self._ticket, self._offset.most - self._offset.least
                if ticket:
                    ticket = ticket._replace(ahead=int(min(max(trip, AHEAD), patience) * SECOND))
                # Later tasks of its key know only its lease, and look for the idempotency record under that id.
                call_id = nonce() if self._predecessors is None else self._lease
                ask = Ask(self._demand, call_id, self._lease, self._lane, ticket, predecessors=self._predecessors)
                if not (yield from self._insist(ask, patience)):
                    return False
            for _ in range(RECHARGES):
                if self.is_fresh or not self.answer or not (rates := self._rates()):
                    return True
                stale, self.answer = self.answer, None
                if not (
                    yield from self._insist(Ask(rates, nonce(), lane=self._lane, stale=stale.time), PATIENCE, stale)
                ):
                    return False
            return self.is_fresh
        except Outage as error:
            # A parked task must be marked in Redis before it runs, or it would be given another turn.
            exclusive = self._ticket is not None and (self._ticket.parked or self._ticket.remember > 0)
            if not self._allow or (exclusive and not self.entered):
                raise
            self.answer, self.outage = None, error
            return True

    def _insist(self, ask: Ask, patience: float, stale: Answer | None = None) -> Steps[bool]:
        first_sent = time.monotonic()
        while True:
            self.unused, self.recharge, sent = ask.id, ask if ask.stale else None, time.monotonic()
            answer: Answer = yield ask
            self.recharge = None
            if answer.outcome is Ruling.OK:
                # A slow reply makes a charge stale. Its usual travel does not, since that delays every start alike.
                charged = min(max((answer.time - answer.wait) / SECOND - self._offset.least, sent), time.monotonic())
                usual = self._lag.usual(sent, charged) if self._lag else 0
                due = charged + answer.wait / SECOND
                self.preset(stale._replace(time=answer.time) if stale else answer, due + usual + FRESH)
                if answer.wait:
                    yield Sleep(due - time.monotonic())
                return True
            self.unused, self.refusal = "", answer
            if answer.outcome is Ruling.NEVER:
                limit = unquote(answer.limit)
                raise DemandError(f"policy {answer.policy!r}: the cost can never fit in the limit {limit!r}")
            if answer.outcome is Ruling.WAIT and answer.limit == PREDECESSOR_LIMIT:
                if (elapsed := sent - first_sent) > PREDECESSOR_TIMEOUT_SECONDS:
                    return False
                yield Sleep(max(answer.wait / SECOND, elapsed / 4))
                continue
            if answer.outcome is not Ruling.WAIT or answer.wait > patience * SECOND:
                return False
            wait = answer.wait / SECOND
            patience -= max(wait, 0.001)
            yield Sleep(wait - (self._offset.most - self._offset.least))
            if ask.stale:
                ask = ask._replace(id=nonce(), stale=0)

    def _rates(self) -> str:
        """The part of the demand that can go stale: not slots, and not shadows."""
        entries = Demand.parse(self._demand).entries
        rates = [e._replace(charges=[c for c in e.charges if c.cost]) for e in entries if not e.shadow]
        return Demand(rates).text if any(entry.charges for entry in rates) else ""
