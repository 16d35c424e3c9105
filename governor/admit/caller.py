"""Waiting in line from code that is not a task. Like admission it is written as steps, for either driver."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Token
from functools import partial

from governor.admit.admission import PATIENCE, Admission, Lag
from governor.admit.blocking import drive
from governor.admit.grant import NOTHING, Grant, grants
from governor.admit.places import CALLERS, arrival
from governor.admit.steps import Errand, Listen, News, Sleep, Steps, Visit
from governor.admit.waiters import Waiter, waiters_of
from governor.errors import AcquireTimeout, GovernorError, Outage, StoreError
from governor.model.demand import Demand
from governor.store import loops
from governor.store.failures import NoReply
from governor.store.liveness import create_lease_id
from governor.store.records import Ask, Finish, Outcome, Report, Ruling, Ticket
from governor.store.store import Store, nonce

RETRY = 0.2  # seconds between tries, in an outage


class Caller:
    """One call. `vouch(force)` tells Redis of the policies, if that is forced or `is_due()`."""

    started = False
    lag: Lag | None = None
    """That of the event loop, if one drives its steps."""
    grant = NOTHING
    _ticket, _since, _lease = "", 0, ""
    _admission: Admission | None = None
    _token: Token[tuple[Grant, ...]]

    def __init__(
        self,
        store: Store,
        demand: Demand,
        *,
        allow: bool,
        vouch: Callable[[bool], None],
        is_due: Callable[[], bool] = lambda: True,
        level: str = "",
    ) -> None:
        self._store, self.demand, self.allow, self._vouch, self._is_due = store, demand, allow, vouch, is_due
        self._waiters, self._level = waiters_of(store), level

    def attempt(self, ticket: Ticket | None = None) -> Steps[tuple[bool, Admission]]:
        """Goes to the gate once. In an outage it raises, unless the policy allows the call."""
        for forced in (False, True):
            if forced or self._is_due():
                with suppress(Outage):  # the gate meets it too, and knows what it means
                    yield Errand(partial(self._vouch, forced))
            admission = self._admission = Admission(
                self.demand.text,
                self._store.clock.offset,
                lease=self._lease,
                lane=self._lane(),
                ticket=ticket,
                allow=self.allow,
                lag=self.lag,
            )
            if (yield from admission.steps(PATIENCE if ticket else 0)):
                return True, admission
            if admission.entered:  # it overslept
                yield Errand(self.departure())
                break
            if not admission.refusal or admission.refusal.outcome is not Ruling.UNDECLARED:
                break
        return False, admission

    def wait(self, timeout: float | None) -> Steps[None]:
        """Leaves a `grant`, or raises `AcquireTimeout`. However it ends, `leave` must follow."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        asks, ticket, trouble = True, None, ""
        while True:
            try:
                if (asks or ticket) and (yield Visit(self._try(ticket), ticket is not None)):
                    return
                asks, ticket = False, (yield from self._await_turn(deadline))
            except Outage as error:
                if self.allow:
                    self.grant = Grant(self._store, self.demand.text)
                    return
                admission = self._admission
                if (finish := self._undoing()) and admission and (admission.entered or isinstance(error, NoReply)):
                    self._waiters.tell(finish)
                self.demand = self.demand.with_send_time(self._since or self._store.now())
                trouble, asks, ticket = f" ({error})", not self._ticket, None
                yield Sleep(min(RETRY, deadline - time.monotonic()))
            if not ticket and time.monotonic() >= deadline:
                cause = f"policy {self.demand.policies[0]!r} gave no turn" if self.demand.policies else ""
                raise AcquireTimeout(f"{cause}{trouble} within {timeout:g} s")

    def begin(self) -> Grant:
        """Makes its grant the current one, and keeps its slots."""
        self.started, self._admission = True, None
        if self.demand.has_slots:
            self._lease = self._lease or create_lease_id(self._waiters.holder)
            self._waiters.hold(self._lease, self.demand.text)
            self.grant.coroutine = asyncio.current_task() if loops.on_a_loop() else None
        self._token = grants.set((*[one for one in grants.get() if not one.stray], self.grant))
        return self.grant

    def end(self) -> None:
        """Undoes `begin` in whichever context it is called. Blocks need not end in order."""
        rest = tuple([one for one in grants.get() if one is not self.grant])
        self.grant.ended = True
        try:
            grants.reset(self._token)
        except ValueError:
            self.grant.stray = True
        grants.set(rest)

    @property
    def owes(self) -> bool:
        """Whether `leave` has anything to do."""
        return bool(self._ticket or self._lease or self.grant.is_behind or (self._admission and self._admission.unused))

    @property
    def only_waits(self) -> bool:
        """Whether it holds a place in line and nothing else, so that `step_out` will do for `leave`."""
        return bool(self._ticket) and not (self._lease or self._admission)

    def step_out(self, notify: Callable[[None], None]) -> None:
        self._waiters.step_out(self._ending(), notify)

    def leave(self) -> None:
        """Gives up any place in line, any slots, and any charge for work that never began. It blocks."""
        try:
            self.grant.catch_up()
        finally:
            self.departure()()

    @contextmanager
    def admitted(self, timeout: float | None) -> Iterator[Grant]:
        try:
            drive(self.wait(timeout), self._store)
            grant = self.begin()
            try:
                yield grant
            finally:
                self.end()
        finally:
            self.leave()

    def _lane(self) -> str:
        return self.demand.lane(CALLERS + self._waiters.holder) + self._level

    def _try(self, ticket: Ticket | None) -> Steps[bool]:
        if not ticket and self._waiters.stands_in(self._lane()):
            return False
        if self.demand.has_slots and self._waiters.needs_subscription():
            yield Errand(self._waiters.subscribe)
        # A new lease each time, since word to free an earlier one may still be on its way.
        self._lease = create_lease_id(self._waiters.holder) if self.demand.has_slots else ""
        admitted, admission = yield from self.attempt(ticket)
        if admitted:
            self._ticket = "" if ticket and admission.entered else self._ticket
            self.grant = Grant(self._store, self.demand.text, admission.answer)
        else:
            self._lease, self._admission = "", None
            self.demand = self.demand.with_send_time(admission.refusal.time if admission.refusal else self._store.now())
        return admitted

    def _await_turn(self, deadline: float) -> Steps[Ticket | None]:
        if (left := deadline - time.monotonic()) <= 0:
            return None
        turn = yield Listen(self._join, None if deadline == math.inf else left)
        if turn is None:
            return None
        if isinstance(turn, GovernorError):
            raise type(turn)(str(turn))
        if turn.verdict:  # `purge` is meant for tasks; take a new ticket
            yield Errand(self.departure())
            return None
        yield Sleep(min(turn.at, deadline) - time.monotonic())
        return Ticket(turn.ticket, turn.owner) if turn.at <= deadline else None

    def _join(self, notify: Callable[[News], None]) -> None:
        self._ticket, self._since = self._ticket or nonce(), self._since or self._store.now()
        fields = arrival(
            self.demand,
            ticket=self._ticket,
            owner=self._ticket,
            queue=CALLERS,
            dest=self._waiters.holder,
            since=self._since,
            level=self._level,
        )
        fields["caller"] = True
        self._waiters.join(Waiter(fields, self._vouch, notify))

    def _undoing(self) -> Finish:
        """What frees its slots, and hands back a charge that it did not use."""
        unused = self._admission.unused if self._admission else ""
        finish = Finish(demand=self.demand.text, lease=self._lease) if self._lease or unused else Finish()
        if unused:
            finish["unheard"] = unused
        self._waiters.release(self._lease)
        self._admission, self._lease = None, ""
        return finish

    def departure(self) -> Callable[[], None]:
        """Forgets what it holds, and returns the work of telling Redis."""
        recharge = self._admission.recharge if self._admission else None
        finish = self._undoing()
        if self._ticket:
            self._waiters.leave(self._ticket)
            finish |= self._ending()
        return partial(self._report, finish, recharge)

    def _ending(self) -> Finish:
        ticket, self._ticket = self._ticket, ""
        return Finish(ticket=ticket, owner=ticket, outcome=Outcome.ENDED)

    def _report(self, finish: Finish, recharge: Ask | None) -> None:
        try:
            if recharge:  # it may not have arrived, and only it hands back the charge before
                self._store.gate(recharge)
            if finish:
                self._store.sync(Report(finishes=[finish]))
        except StoreError:
            self._waiters.tell(finish)
