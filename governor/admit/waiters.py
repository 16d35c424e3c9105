"""A process's callers in line. One thread talks to the line for all of them, and renews the slots that they hold."""

import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from governor.admit.alarm import Alarm, listen
from governor.admit.steps import AT_THE_GATE, News
from governor.errors import GovernorError, Outage, StoreError
from governor.model.rates import SECOND
from governor.store.declarer import BEAT
from governor.store.liveness import LivenessSubscription
from governor.store.records import FULL, Arrival, Finish, Offer, Outcome, Renewal, Reply, Report, Standing
from governor.store.store import Store, nonce
from governor.threads import SharedInstances, start_thread

BATCH = 40
POLL = 0.1  # seconds; the least between calls that only plan
LINGER = 10.0  # seconds that the thread outlives its last caller


@dataclass(eq=False)
class Waiter:
    arrival: Arrival
    vouch: Callable[[bool], None]
    """Tells Redis of its policies, if that is due or forced."""
    notify: Callable[[News], None]
    """Called once, on the line's thread."""
    joined: bool = False


class Waiters:
    def __init__(self, store: Store) -> None:
        self.holder = nonce()
        self.asking = threading.BoundedSemaphore(AT_THE_GATE)
        self._liveness = LivenessSubscription(store, self.holder)
        self._store, self._lock, self._alarm = store, threading.Lock(), Alarm()
        self._waiting: dict[str, Waiter] = {}
        self._lanes: Counter[str] = Counter()
        self._leases: dict[str, str] = {}
        self._finishes: list[Finish] = []
        self._leaving: dict[str, Callable[[None], None]] = {}
        self._numbers = count(1)
        self._running = self._listening = False
        self._sync_at = self._poll_at = self._beat_at = self._used_at = 0.0
        self._well_since = math.inf

    def stands_in(self, lane: str) -> bool:
        return self._lanes[lane] > 0

    def join(self, waiter: Waiter) -> None:
        with self._lock:
            self._waiting[waiter.arrival["id"]] = waiter
            self._lanes[waiter.arrival["lane"]] += 1
            self._run(now=True)
            if not self._listening:
                self._listening = True
                start_thread("callers-bell", self._listen, self._reset_listener)

    def leave(self, ticket: str) -> None:
        """Its caller tells the line."""
        with self._lock:
            self._take(ticket)

    def tell(self, finish: Finish) -> None:
        """For a caller that could not."""
        with self._lock:
            self._finishes.append(finish)
            self._run(now=True)

    def step_out(self, finish: Finish, notify: Callable[[None], None]) -> None:
        """Takes a ticket out of line, in a batch with others. Calls `notify` when Redis has heard, or cannot."""
        with self._lock:
            self._take(finish["ticket"])
            self._leaving[finish["ticket"]] = notify
        self.tell(finish)

    def needs_subscription(self) -> bool:
        """Whether `subscribe` must be called before a slot is taken, since its holder may block the process at once."""
        self._used_at = time.monotonic()  # keeps the thread, which closes the subscription as it ends
        return self._liveness.is_due

    def subscribe(self) -> None:
        self._liveness.ensure_subscribed()
        with self._lock:
            self._run(now=False)

    def hold(self, lease: str, demand: str) -> None:
        with self._lock:
            self._leases[lease] = demand
            self._run(now=False)

    def release(self, lease: str) -> None:
        self._leases.pop(lease, None)

    def _run(self, *, now: bool) -> None:
        self._used_at = time.monotonic()
        if not self._running:
            self._running, self._beat_at, self._well_since = True, self._used_at + BEAT, math.inf
            self._sync_at = self._beat_at
            start_thread("callers", self._serve, self._restart_after_failure)
        if now:
            self._hurry()

    def _hurry(self) -> None:
        self._sync_at = 0.0
        self._alarm.ring()

    def _take(self, ticket: str) -> Waiter | None:
        if waiter := self._waiting.pop(ticket, None):
            self._lanes[lane := waiter.arrival["lane"]] -= 1
            if not self._lanes[lane]:
                del self._lanes[lane]
        return waiter

    def _listen(self) -> None:
        def wanted() -> bool:
            with self._lock:
                self._listening = self._running
                return self._listening

        listen(self._store, self.holder, self._hurry, wanted)

    def _serve(self) -> None:
        while True:
            self._alarm.wait(self._sync_at - time.monotonic())
            with self._lock:
                if (now := time.monotonic()) < self._sync_at:
                    continue
                self._sync_at = now + BEAT
                if not (self._waiting or self._leases or self._finishes):
                    if now > self._used_at + LINGER:
                        self._running = False
                        self._liveness.close()
                        return
                    continue
                joining = [waiter for waiter in self._waiting.values() if not waiter.joined][:BATCH]
                report = self._report(joining, now)
                everyone = list(self._waiting.values()) if report.beat else joining
            try:
                for waiter in everyone:
                    waiter.vouch(False)
                reply = self._store.sync(report)
                if any(joined.standing is Standing.FULL for joined in reply.joined):
                    raise Outage(FULL)
            except GovernorError as error:
                self._fail(error, report)
                gone = list(self._leaving)
            else:
                self._accept(report, reply, joining)
                if not reply.is_subscribed and self._leases:
                    self._liveness.resubscribe()
                gone = [finish.get("ticket", "") for finish in report.finishes]
            self._notify_departed(gone)

    def _notify_departed(self, tickets: list[str]) -> None:
        for ticket in tickets:
            if notify := self._leaving.pop(ticket, None):
                notify(None)

    def _reset_listener(self, _error: Exception) -> None:
        """Until the next `join` starts a listener, polling finds the scheduled starts."""
        with self._lock:
            self._listening = False

    def _restart_after_failure(self, error: Exception) -> None:
        """Fails the waiting callers, and starts a new thread, since held slots must still be renewed."""
        self._fail(StoreError(f"the callers' thread raised {type(error).__name__}: {error}"), Report())
        self._notify_departed(list(self._leaving))
        time.sleep(5 * POLL)
        with self._lock:
            self._running = False
            if self._waiting or self._leases or self._finishes:
                self._run(now=True)
                self._beat_at = 0.0
            else:
                self._liveness.close()

    def _report(self, joining: list[Waiter], now: float) -> Report:
        lead = 2 * self._store.clock.round_trip
        report = Report(self.holder, next(self._numbers), ends=BATCH, wants_poll=now >= self._poll_at)
        report.offer = Offer(free=len(self._waiting), lead=int(lead * SECOND) if lead > 0.005 else 0)
        report.kept = sum(waiter.joined for waiter in self._waiting.values())
        report.arrivals, report.messages = [waiter.arrival for waiter in joining], [b""] * len(joining)
        report.finishes, self._finishes = self._finishes[:BATCH], self._finishes[BATCH:]
        report.may_reap = now > self._well_since + 1.5 * BEAT
        if now >= self._beat_at:
            self._beat_at, report.beat, report.restore = now + BEAT, True, not report.may_reap
            report.renewals = [Renewal(lease=lease, demand=text) for lease, text in self._leases.copy().items()]
        return report

    def _fail(self, error: GovernorError, report: Report) -> None:
        """Each caller decides for itself what an outage means, and leaves or joins again."""
        with self._lock:
            self._well_since, self._beat_at, self._sync_at = math.inf, 0.0, time.monotonic() + 5 * POLL
            self._finishes = [*report.finishes, *self._finishes][-1000:]  # the line buries the rest
            waiters = [self._take(ticket) for ticket in list(self._waiting)]
        for waiter in filter(None, waiters):
            waiter.notify(error)

    def _accept(self, report: Report, reply: Reply, joining: list[Waiter]) -> None:
        with self._lock:
            now = time.monotonic()
            self._well_since = min(self._well_since, now)
            for waiter in self._waiting.values() if reply.lacking else ():
                waiter.joined = False
            for waiter in joining:
                waiter.joined = True
                if (ticket := waiter.arrival["id"]) not in self._waiting:  # it left while it was joining
                    self._finishes.append(Finish(ticket=ticket, owner=ticket, outcome=Outcome.ENDED))
            turns = [(self._take(turn.ticket), turn) for turn in reply.turns]
            if reply.poll_at:
                self._poll_at = max(reply.poll_at, now + POLL)
            urgent = reply.more or reply.ends or self._finishes or not all(w.joined for w in self._waiting.values())
            polls = self._waiting and reply.leaves_poll(report)
            self._sync_at = min(self._sync_at, 0.0 if urgent else self._poll_at if polls else self._beat_at)
        for taken, turn in turns:
            if taken:
                taken.notify(turn)


@SharedInstances
def waiters_of(store: Store) -> Waiters:
    return Waiters(store)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=waiters_of.clear)
