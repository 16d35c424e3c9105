"""An admission, what its holder may still do, and which one the running code means."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from functools import cached_property, partial
from types import FrameType
from urllib.parse import unquote
from weakref import WeakSet

from governor.admit.hearing import Hearing
from governor.admit.ledger import Ledger
from governor.admit.leftovers import is_inside, work_under_way
from governor.admit.naming import answering, charges_named
from governor.errors import DemandError, Outage
from governor.model.amounts import parse_billionths
from governor.model.demand import Charge, Demand, Entry, stored_name
from governor.model.policy import unknown
from governor.model.retry_after import RetryAfter
from governor.model.vendor import Headers, When
from governor.store import loops
from governor.store.records import Answer
from governor.store.store import Store

logger = logging.getLogger("governor")
grants: ContextVar[tuple[Grant, ...]] = ContextVar("governor_grants", default=())
last_errand: ContextVar[Future[None] | None] = ContextVar("governor_errand", default=None)
"""What this coroutine last left to a thread. Its next call to the gate comes after that."""
_lone_task: tuple[Grant, set[FrameType]] | None = None
"""The process's one running task, and what other threads were doing when it began."""


class Grant:
    """Any thread may use it. On an event loop its methods return at once, and a thread tells Redis, in order."""

    coroutine: object = None
    """The asyncio task whose block holds its slots."""
    ended = False
    """Its block has ended. Coroutines that the block started still list it."""
    stray = False
    """It ended in another context than it began in, so that one lists it too."""

    def __init__(self, store: Store | None, demand: str = "[]", answer: Answer | None = None) -> None:
        """With no `answer`, nothing was charged: Redis was away and the policy allows that."""
        self._store, self._text, self._answer = store, demand, answer
        self._lock = threading.Lock()
        self._news: list[Callable[[], None]] = []
        self._errand: Future[None] | None = None
        self._errand_due = False
        self._ledger: Ledger | None = None

    def settle(self, /, **costs: float) -> None:
        """Gives the true costs so far, by limit name. The latest figure for a limit counts."""
        self._tell(partial(self._note, self._read(costs, "settle"), False))

    def spend(self, /, **costs: float) -> None:
        """Adds to the costs so far, which start at what was charged."""
        self._tell(partial(self._note, self._read(costs, "spend"), True))

    def observe(
        self,
        headers: Headers | None = None,
        *,
        limit: str | float | None = None,
        remaining: float | str | None = None,
        reset: When | None = None,
    ) -> None:
        """Brings the budget down to what the vendor says is left: in a reply's headers, or as `remaining`."""

        def hear(store: Store) -> None:
            self._pay()
            Hearing(store, self._entries, self._answer).observe(headers, limit=limit, remaining=remaining, reset=reset)

        if self._store:
            self._tell(partial(hear, self._store))

    def limits(self, name: str | None = None) -> set[str]:
        """The rate limits, or those that answer to `name`: "tokens" takes in "tokens-per-tenant" and "tokens-2"."""
        names = {unquote(c.limit) for entry in self._entries for c in entry.charges if c.cost is not False}
        return names if name is None else answering(names, name)

    def has_limit(self, name: str) -> bool:
        return any(charges_named(entry, name) for entry in self._entries)

    def slots(self, policy: str) -> list[Charge]:
        """The concurrency slots that it was given under a policy."""
        entries = [entry for entry in self._entries if entry.policy == policy and self._answer]
        return [charge for entry in entries for charge in entry.charges if charge.cost is False]

    def hold(self, refusal: RetryAfter) -> bool:
        """Returns whether there was any policy to hold. It blocks."""
        self.catch_up()
        is_spared = refusal in self._spared
        self._spared.discard(refusal)
        if is_spared or not self._store:
            return False
        return Hearing(self._store, self._entries, self._answer).hold(refusal)

    def spare(self, refusal: RetryAfter) -> None:
        """A block further in has held its own policy for this refusal, so `hold` is to pass over it."""
        self._spared.add(refusal)

    @property
    def is_behind(self) -> bool:
        return bool(self._news) or self._lock.locked()

    def catch_up(self) -> None:
        """Blocks until Redis has been told all that was said on a loop."""
        if self.is_behind or self._errand_due:
            with self._lock:
                self._pass_on()

    @cached_property
    def _spared(self) -> WeakSet[RetryAfter]:
        """A set, since an exception group has several; weak, since one that the task catches never reaches `hold`."""
        return WeakSet()

    @cached_property
    def _entries(self) -> list[Entry]:
        return Demand.parse(self._text).entries

    def _read(self, costs: dict[str, float], verb: str) -> dict[str, int]:
        read: dict[str, int] = {}
        for name, value in sorted(costs.items()) if self._store else ():
            if not (limits := self.limits(name)):
                raise DemandError(f"cannot {verb}: {unknown('limit', name, self.limits())}")
            if (cost := parse_billionths(value)) is None:
                raise DemandError(f"cannot {verb} {name!r}: the cost must be a number from 0 to 1e12")
            read |= dict.fromkeys(map(stored_name, limits), cost)
        return read

    def _tell(self, news: Callable[[], None]) -> None:
        if not self._store:
            return
        if loops.on_a_loop():
            self._news.append(news)
            if not self._errand_due:
                self._errand_due = True
                self._errand = loops.start(self.catch_up)
            last_errand.set(self._errand)
            return
        with self._lock:
            self._pass_on()
            _forgiving(Outage, news)
            self._pay()

    def _pass_on(self) -> None:
        """Whoever said these things has gone on, so an error can only be logged. Costs in a row make one call."""
        self._errand_due = False
        for _ in range(len(self._news)):
            _forgiving(Exception, self._news.pop(0))
        _forgiving(Exception, self._pay)

    def _note(self, costs: dict[str, int], adding: bool) -> None:
        if self._store and self._answer:
            self._ledger = self._ledger or Ledger(self._store, self._entries, self._answer)
            self._ledger.note(costs, adding)

    def _pay(self) -> None:
        if self._ledger:
            _forgiving(Outage, self._ledger.pay)


NOTHING = Grant(None)
"""Where no limit applies."""


def _forgiving(kind: type[Exception], work: Callable[[], None]) -> None:
    try:
        work()
    except kind as error:  # the work is done, and failing it now would repeat it
        logger.warning("A true cost or a vendor's quota was not recorded: %s", error)


def begin_task(grant: Grant, *, alone: bool) -> None:
    """`alone` says that the process runs no other task meanwhile, so whatever a thread takes up is this task's."""
    global _lone_task
    grants.set((grant,))
    _lone_task = (grant, work_under_way()) if alone else None


def end_task() -> None:
    global _lone_task
    _lone_task = None
    for grant in grants.get():
        grant.catch_up()
    grants.set(())


def around() -> list[Grant]:
    """The grants of the task and the blocks that the running code is in, innermost first."""
    found = [grant for grant in reversed(grants.get()) if not grant.stray]
    if (task := _lone_task) and task[0] not in found and not is_inside(task[1]):
        found.append(task[0])
    return found


def current_grant() -> Grant:
    """That of the innermost `acquire` block or the running task, to hand to another thread or greenlet.

    Where no limit was charged, as in eager mode or a direct call, its methods do nothing.
    """
    return next(iter(around()), NOTHING)


def settle(**costs: float) -> None:
    """Gives the true cost so far of the running task or `acquire` block, by limit name: refunds, or charges more."""
    for grant, its_costs in _by_grant(costs).items():
        grant.settle(**its_costs)


def spend(**costs: float) -> None:
    """Adds to the cost of the running task or `acquire` block, by limit name. It never waits for room."""
    for grant, its_costs in _by_grant(costs).items():
        grant.spend(**its_costs)


def observe(
    headers: Headers | None = None,
    *,
    limit: str | float | None = None,
    remaining: float | str | None = None,
    reset: When | None = None,
) -> None:
    """Brings the budget of the running task or `acquire` block down to what the vendor says is left."""
    grant = next((one for one in around() if isinstance(limit, str) and one.has_limit(limit)), None) or current_grant()
    grant.observe(headers, limit=limit, remaining=remaining, reset=reset)


def _by_grant(costs: dict[str, float]) -> dict[Grant, dict[str, float]]:
    """Each cost goes to the innermost grant that has its limit."""
    held, shares = around() or [NOTHING], dict[Grant, dict[str, float]]()
    for name, cost in costs.items():
        shares.setdefault(next((grant for grant in held if grant.limits(name)), held[0]), {})[name] = cost
    return shares
