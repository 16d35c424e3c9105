"""`Governor`: an app's limiter, for code outside tasks and for operators."""

import time
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from governor.admit import awaiting, blocking
from governor.admit.admission import Admission
from governor.admit.block import Block
from governor.admit.caller import Caller
from governor.admit.grant import NOTHING, Grant
from governor.admit.places import level_of
from governor.app import hook
from governor.app.catalog import Binding
from governor.app.send_times import inherit_send_time
from governor.app.settings import is_enabled
from governor.errors import ConfigurationError, Outage
from governor.model.policy import Policy
from governor.model.rates import MAX_COUNT, SECOND, Duration, microseconds
from governor.model.vendor import Headers, When
from governor.operate.operator import Operator
from governor.store.declarer import BEAT, Declarer

hook.use()


@dataclass(frozen=True)
class Decision:
    allowed: bool
    wait: float
    """Seconds until the call would fit; the least it could be, where others are in line."""
    remaining: float
    """What the tightest limit has left, in its own units: an `int`, unless its budget or this cost is fractional."""
    _grant: Grant = field(default=NOTHING, repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.allowed

    def settle(self, /, **costs: float) -> None:
        """Gives the true cost of an allowed call, by limit name."""
        self._grant.settle(**costs)

    def spend(self, /, **costs: float) -> None:
        """Adds to the cost of an allowed call."""
        self._grant.spend(**costs)

    def observe(
        self,
        headers: Headers | None = None,
        *,
        limit: str | float | None = None,
        remaining: float | str | None = None,
        reset: When | None = None,
    ) -> None:
        """Brings the budget down to what the vendor said, in its reply to an allowed call."""
        self._grant.observe(headers, limit=limit, remaining=remaining, reset=reset)


_UNANSWERED = Decision(False, 1.0, 0)
_UNLIMITED = Decision(True, 0.0, MAX_COUNT)
_URGENT = level_of(0, [True])


class _Used:
    """A policy that callers have used, and when Redis must next be told of it."""

    def __init__(self, policy: Policy, declarer: Declarer) -> None:
        self.policy, self.binding, self._declarer, self._vouch_at = policy, Binding([policy]), declarer, 0.0
        self.vouch, self.is_due = self._vouch, self._is_due  # bound once, since each waiting caller keeps them

    def _is_due(self) -> bool:
        return time.monotonic() >= self._vouch_at

    def _vouch(self, force: bool) -> None:
        if force or self.is_due():
            self._declarer.declare([self.policy])
            self._vouch_at = time.monotonic() + BEAT


class Governor(Operator):
    """Installs `policies` on the app's workers, for tasks that need know nothing of them.

    It reads no setting and opens no connection until it is used.
    """

    def __init__(self, app: Any, policies: Iterable[Policy] = ()) -> None:
        super().__init__(app)
        self._catalog.add([policies] if isinstance(policies, Policy) else policies)
        self._used: dict[str, _Used] = {}

    def try_acquire(
        self, policy: Policy | str, arguments: Mapping[str, Any] | None = None, *, urgent: bool = False
    ) -> Decision:
        """Charges the policy if the call fits now and nobody is in line for it. It holds no concurrency slot.

        An `urgent` call passes those in line, and may use the reserve.
        """
        if self._is_off(policy, arguments):
            return _UNLIMITED
        caller = self._caller(self._catalog.named(policy), arguments, urgent)
        try:
            return self._decision(caller, *blocking.drive(caller.attempt(), self._store))
        except Outage:
            return _UNANSWERED

    async def try_acquire_async(
        self, policy: Policy | str, arguments: Mapping[str, Any] | None = None, *, urgent: bool = False
    ) -> Decision:
        """As `try_acquire`, without blocking the loop. If it is cancelled, nothing stays charged."""
        await awaiting.pace()
        if self._is_off(policy, arguments):
            return _UNLIMITED
        caller = self._caller(self._catalog.named(policy), arguments, urgent)
        caller.lag = awaiting.lag()
        try:
            return self._decision(caller, *await awaiting.visit(caller.attempt(), self._store))
        except Outage:
            return _UNANSWERED
        except BaseException as error:
            if caller.owes:
                await awaiting.see_to(caller.leave, error)
            raise

    def acquire(
        self,
        policy: Policy | str,
        arguments: Mapping[str, Any] | None = None,
        *,
        timeout: Duration | None = None,
        urgent: bool = False,
    ) -> Block | nullcontext[Grant]:
        """For `with` or `async with`. Waits for a turn, and holds any concurrency slots for the block.

        Raises `AcquireTimeout`. A `RetryAfter` that leaves the block holds this policy.
        """
        seconds = None if timeout is None else microseconds(timeout, "timeout") / SECOND
        if self._is_off(policy, arguments):
            return nullcontext(NOTHING)
        policy = self._catalog.named(policy)
        return Block(self._store, policy, partial(self._caller, policy, arguments, urgent), seconds)

    @cached_property
    def _declarer(self) -> Declarer:
        return Declarer(self._store, "caller")

    def _is_off(self, policy: Policy | str, arguments: Mapping[str, Any] | None) -> bool:
        """A wrong name or a missing argument still raises, so that tests find it."""
        if is_enabled(self.app):
            return False
        Binding([self._catalog.named(policy)]).demand((), arguments or {})
        return True

    def _caller(self, policy: Policy, arguments: Mapping[str, Any] | None, urgent: bool) -> Caller:
        used = self._used.get(policy.name) or self._used.setdefault(policy.name, _Used(policy, self._declarer))
        if used.policy is not policy and used.policy != policy:
            raise ConfigurationError(f"two different policies are named {policy.name!r}")
        demand, level = inherit_send_time(used.binding.demand((), arguments or {})), _URGENT if urgent else ""
        return Caller(self._store, demand, allow=used.binding.allow, vouch=used.vouch, is_due=used.is_due, level=level)

    def _decision(self, caller: Caller, allowed: bool, admission: Admission) -> Decision:
        answer = admission.answer if allowed else admission.refusal
        wait, remaining = (answer.wait / SECOND, answer.remaining) if answer else (0.0, 0)
        grant = Grant(self._store, caller.demand.text, answer) if allowed else NOTHING
        return Decision(allowed, wait, remaining, grant)
