"""An `acquire` block, blocking or async, which may stand inside a governed task or another block."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from governor.admit import awaiting, blocking
from governor.admit.caller import Caller
from governor.admit.grant import Grant, around, grants
from governor.admit.steps import Errand, Listen, Steps
from governor.errors import AcquireTimeout, DemandError, Outage, StoreError
from governor.model.demand import Charge, Demand, Entry, stored_name
from governor.model.exception_groups import find_retry_afters
from governor.model.policy import Policy
from governor.model.retry_after import RetryAfter
from governor.store import loops
from governor.store.records import Ask, Ruling
from governor.store.store import Store, nonce

LOOK = 1.0  # seconds between looks at a slot that the waiter itself holds
logger = logging.getLogger("governor")


class Block:
    """For one `with` or `async with`. It may be left on another thread, or in another context."""

    _caller: Caller

    def __init__(self, store: Store, policy: Policy, caller: Callable[[], Caller], timeout: float | None) -> None:
        self._store, self._policy, self._timeout = store, policy, timeout
        self._new_caller: Callable[[], Caller] | None = caller
        self._outer: tuple[Grant, ...] = ()

    def __enter__(self) -> Grant:
        steps = self._entering()
        try:
            blocking.drive(steps, self._store)
        except BaseException:
            self._caller.leave()
            raise
        return self._caller.begin()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._caller.end()
        if error or self._caller.owes:
            self._leave(find_retry_afters(error))

    async def __aenter__(self) -> Grant:
        await awaiting.pace()
        steps, caller = self._entering(), self._caller
        caller.lag = awaiting.lag()
        try:
            await awaiting.drive(steps, self._store)
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):  # a cancelled crowd would keep all of our frames alive
                error.__traceback__ = None
            if caller.only_waits and not isinstance(error, GeneratorExit):
                await awaiting.listen(Listen(caller.step_out, None))
            elif caller.owes:
                await awaiting.see_to(caller.leave, error)
            raise
        return caller.begin()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._caller.end()
        if (refusals := find_retry_afters(error)) or self._caller.owes:
            await awaiting.see_to(partial(self._leave, refusals), error)

    def _entering(self) -> Steps[None]:
        if not self._new_caller:
            raise RuntimeError("what `acquire` returns serves one block; call `acquire` again for the next")
        self._caller, self._new_caller, self._outer = self._new_caller(), None, tuple(around())
        demand = self._caller.demand
        if self._outer and demand.has_slots and (own := _own_slots(self._policy, demand, self._timeout)):
            return self._enter_again(own)
        return self._caller.wait(self._timeout)

    def _enter_again(self, own: Entry) -> Steps[None]:
        timeout = self._timeout
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            with suppress(Outage):  # the wait below knows what to do in one
                answer = yield Ask(Demand([own]).text, nonce())  # without a lease this takes no slot
                if answer.outcome is Ruling.WAIT and answer.limit != "@hold":
                    raise DemandError(
                        f"policy {own.policy!r}: this task or block already holds one of its slots, and no other is "
                        "free, so it could wait for ever; drop the inner `acquire`, or give it a policy of its own"
                    )
            try:
                return (yield from self._caller.wait(max(0, min(LOOK, deadline - time.monotonic()))))
            except AcquireTimeout:
                if time.monotonic() >= deadline:
                    raise AcquireTimeout(f"policy {own.policy!r} gave no turn within {timeout:g} s") from None
            yield Errand(self._caller.departure())

    def _leave(self, refusals: list[RetryAfter]) -> None:
        """The hold comes first, or a freed slot would let the next call through to the vendor."""
        try:
            for refusal in refusals:
                _hold(self._caller.grant, self._outer, refusal)
            if refusals and any(labels := self._caller.demand.labels):
                with suppress(StoreError):  # without its label, `status` shows the key's digest
                    self._store.adjust(("label_holds", self._caller.demand.text, labels))
        finally:
            self._caller.leave()


def _own_slots(policy: Policy, demand: Demand, timeout: float | None) -> Entry | None:
    """The slots that it would be wrong to wait for.

    If every holder waits for a second slot, none is ever freed. A timeout ends that, so with one it is wrong only
    to wait where all of the slots are known to be the waiter's own. Another coroutine's are as another thread's.
    """
    sizes = {stored_name(name): getattr(limit, "n", None) for name, limit in policy.limits.items()}
    me = asyncio.current_task() if loops.on_a_loop() else None
    mine = [grant for grant in grants.get() if not grant.ended and (me is None or grant.coroutine in (None, me))]
    held = [charge for grant in mine for charge in grant.slots(policy.name)]

    def is_own(charge: Charge) -> bool:
        enough = 1 if timeout is None else sizes[charge.limit]
        return isinstance(enough, int) and held.count(charge) >= enough

    [entry] = demand.entries
    own = [charge for charge in entry.charges if charge.cost is False and is_own(charge)]
    return entry._replace(charges=own) if own and not entry.shadow else None


def _hold(grant: Grant, outer: tuple[Grant, ...], refusal: RetryAfter) -> None:
    """The vendor that refused is the innermost block's, unless the refusal names a limit further out."""
    if refusal.limit and not grant.has_limit(refusal.limit) and any(one.has_limit(refusal.limit) for one in outer):
        return
    try:
        held = grant.hold(refusal)
    except StoreError as error:  # the refusal matters more to whoever catches it
        logger.warning("A RetryAfter did not hold its policy: %s", error)
        held = True
    for one in outer if held else ():
        one.spare(refusal)
