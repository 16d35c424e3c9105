"""Release: the thread that feeds the dispatcher, calls Redis for it, and passes its effects on."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from governor import signals
from governor.app.catalog import Catalog
from governor.errors import ConfigurationError, GovernorError, Outage
from governor.fleet import events as e
from governor.fleet.attempt import Attempt
from governor.fleet.courier import Courier
from governor.fleet.deliveries import Deliveries
from governor.fleet.dispatcher import Dispatcher
from governor.fleet.flow import Flow
from governor.fleet.health import Health
from governor.fleet.intake import Intake
from governor.fleet.job import Custody, Phase
from governor.fleet.loop import Loop
from governor.fleet.mailbox import Mailbox
from governor.fleet.runner import Runner
from governor.fleet.timetable import Timetable, with_followers
from governor.store.connection import NoReply
from governor.store.declarer import BEAT, Declarer
from governor.store.liveness import LivenessSubscription
from governor.store.purges import Purge
from governor.store.records import FULL, Report, Standing, encode
from governor.store.store import Store

logger = logging.getLogger("governor")


class Release:
    def __init__(
        self,
        consumer: Any,
        catalog: Catalog,
        store: Store,
        dispatcher: Dispatcher,
        mailbox: Mailbox,
        loop: Loop,
        intake: Intake,
        runner: Runner,
        deliveries: Deliveries,
        flow: Flow,
        courier: Courier,
        health: Health,
    ) -> None:
        self._consumer, self._catalog, self._store, self._dispatcher = consumer, catalog, store, dispatcher
        self._mailbox, self._loop, self._intake, self._runner = mailbox, loop, intake, runner
        self._deliveries, self._flow, self._courier, self._health = deliveries, flow, courier, health
        self._declarer = Declarer(store, "worker")
        self._liveness = LivenessSubscription(store, dispatcher.redis.holder)
        self.liveness_timeout = 0
        """Seconds; see `Report`. It is 0 for a pool whose tasks cannot block this thread."""
        self._declare_at, self._timetable = 0.0, Timetable()
        self._advances = runner.advances
        self._purges, self._purges_asked = "", list[Purge]()
        self._effects: list[e.Effect] = []
        self._chores: deque[Callable[[], object]] = deque()
        self.before_declaring: Callable[[], None] = lambda: None
        self.halted = False
        """The worker is stopping, or has lost its broker."""

    def add_chore(self, chore: Callable[[], object]) -> None:
        """From the loop, which must not block: a call to Redis, to be tried until Redis answers."""
        self._chores.append(chore)
        self._mailbox.alarm.ring()

    def declare(self, *, routine: bool = False) -> None:
        self.before_declaring()
        health, policies = self._health, list(self._catalog.policies().values())
        if not (routine and self._declarer.is_spared(policies)):
            health.note_waiting(self._declarer.declare(policies, settled=health.well_for(4)))
        if not self._declare_at:  # before the first task is taken in
            self._read_purges()
            self._liveness.ensure_subscribed()
        self._declare_at = time.monotonic() + 0.9 * BEAT

    def serve(self, stopped: threading.Event) -> None:
        while not stopped.is_set():
            self._round()
            now = time.monotonic()
            wake_at = min(self._dispatcher.wake_at(now), self._advances.wake_at())
            self._mailbox.alarm.wait(0 if self._mailbox.events else wake_at - now)

    def finish(self, seconds: float) -> int:
        """After `serve` has returned. Returns how many tasks nobody would take.

        It gives up when the broker has taken nothing for `seconds`.
        """
        deadline, dispatcher, completed_count = 0.0, self._dispatcher, -1
        while True:
            if completed_count != self._courier.completed_count:
                deadline, completed_count = time.monotonic() + seconds, self._courier.completed_count
            self._loop.run()
            dispatcher.redis.hurry()
            self._round(leaving=True)
            self._loop.run()
            unsaved = sum(job.custody is Custody.MEMORY for job in dispatcher.jobs.by_id.values())
            to_tell = dispatcher.redis.has_news or dispatcher.jobs[Phase.JOINING]
            is_publishing = dispatcher.jobs[Phase.HOPPING] or not self._courier.is_idle
            busy = unsaved or self._mailbox.events or is_publishing or (to_tell and not self._health.trouble)
            if not busy or time.monotonic() > deadline:
                self._liveness.close()
                return unsaved
            time.sleep(0.02)

    def _round(self, *, leaving: bool = False) -> None:
        dispatcher, events = self._dispatcher, self._mailbox.events
        for _ in range(len(events)):
            self._handle(events.popleft())
        self._carry_out()
        while self._purges_asked:  # only now does every task that came before the purge have a job
            jobs = list(dispatcher.jobs.by_id.values())
            self._intake.purging.answer(self._purges_asked.pop(), dispatcher.redis.holder, jobs)
        now = time.monotonic()
        load = e.Load(full=True, halted=self.halted)
        if not (load.halted or self._loop.is_stalled):
            load = self._runner.capacity.load(list(self._runner.attempts.copy().values()))
        running = self._runner.running() if dispatcher.redis.is_beat(now) else None
        load = load._replace(outage=self._health.outage, running=running[0] if running else {})
        self._effects += dispatcher.tick(load, now)
        self._carry_out()
        if self._chores and not self._health.trouble:
            dispatcher.redis.hurry()
        if report := dispatcher.report(load, now):
            if running:
                report.running, report.unseen = encode(running[1]), self._flow.unseen()
            report.leaving, report.liveness_timeout = leaving, self.liveness_timeout
            self._call(report)
            self._carry_out(report)
        self._advances.serve(time.monotonic(), asking=not (self.halted or leaving or self._health.trouble))
        self._mailbox.eager, self._mailbox.gathering = dispatcher.redis.eager, dispatcher.redis.is_gathering(now)

    def _call(self, report: Report) -> None:
        """The line is called even if a chore fails: a full Redis takes nothing new, but its line can drain."""
        trouble = self._attempt(self._do_chores, report)
        if isinstance(trouble, NoReply):
            self._handle(e.Failed(may_have_run=False))
        elif failure := self._attempt(self._sync, report):
            trouble = failure
        self._health.note(trouble)

    def _do_chores(self, report: Report) -> None:
        if report.beat and (time.monotonic() >= self._declare_at or report.restore):
            self.declare(routine=not report.restore)
        while self._chores:
            try:
                self._chores[0]()
            except ConfigurationError as error:
                logger.error("A remote control command did not reach the line: %s", error)
            self._chores.popleft()

    def _sync(self, report: Report) -> None:
        try:
            reply = self._store.sync(report)
        except GovernorError as error:
            self._handle(e.Failed(may_have_run=isinstance(error, NoReply) or not isinstance(error, Outage)))
            raise
        self._handle(e.Replied(reply))
        if not reply.is_subscribed:
            self._liveness.resubscribe()
        if reply.purges != self._purges:
            self._read_purges()
            self._purges = reply.purges
        if not self._dispatcher.redis.answers and any(one.standing is Standing.FULL for one in reply.joined):
            raise Outage(FULL)

    def _read_purges(self) -> None:
        self._purges_asked += self._intake.purging.refresh()
        self._mailbox.alarm.ring()

    def _attempt(self, step: Callable[[Report], None], report: Report) -> GovernorError | None:
        try:
            step(report)
        except GovernorError as error:
            return error
        return None

    def _handle(self, event: e.Event) -> None:
        if isinstance(event, e.Rung):
            self._advances.renew()
        elif isinstance(event, e.Deferred | e.Arrived):  # those that come after it must not pass it
            self._advances.recall(event.work.policies)
        self._effects += self._dispatcher.handle(event, time.monotonic())
        if isinstance(event, e.Deferred):
            self._effects += map(e.Withdraw, self._runner.key_order.find_later_starts(event.job))

    def _carry_out(self, sent: Report | None = None) -> None:
        """What cannot be done on this thread goes to the loop, in one batch."""
        disposals, notices, starts = [], list[e.Announce | e.Passed | e.Tight](), []
        while self._effects:
            effects, self._effects, leases = self._effects, [], []
            for effect in effects:
                match effect:
                    case e.Dispose():
                        disposals.append(effect)
                    case e.Start():
                        attempt = self._runner.attempts[effect.lease] = Attempt(effect.job, effect.lease, effect)
                        attempt.due = self._timetable.due(effect.keys, effect.at, self._runner.capacity.lead)
                        self._runner.key_order.add_start(attempt)
                        starts.append((attempt, effect))
                    case e.Withdraw():
                        leases.append(effect.lease)
                    case e.Publish():
                        self._courier.publish(effect)
                    case _:
                        notices.append(effect)
            if leases:
                self._withdraw(leases)
        if sent:
            self._runner.key_order.confirm_enqueued(row.get("owner", "") for row in (*sent.arrivals, *sent.finishes))
        if disposals or notices or starts:
            self._loop.call(self._on_loop, disposals, notices, starts)

    def _withdraw(self, leases: list[str]) -> None:
        """The latest first, so that a pool which takes one meanwhile takes the earliest."""
        waiting = (attempt.start for attempt in self._runner.attempts.copy().values() if attempt.is_open)
        attempts = filter(None, map(self._runner.attempts.get, reversed(with_followers(leases, filter(None, waiting)))))
        for attempt in reversed([attempt for attempt in attempts if self._runner.withdraw(attempt)]):
            self._handle(e.Withdrawn(attempt.job))
            self._loop.call(lambda: None)  # to learn whether the loop is blocked

    def _on_loop(
        self,
        disposals: list[e.Dispose],
        notices: list[e.Announce | e.Passed | e.Tight],
        starts: list[tuple[Attempt, e.Start]],
    ) -> None:
        for attempt, start in starts:
            self._loop.at(attempt.due, self._intake.resume, attempt, start)
        self._deliveries.dispose(disposals)
        for notice in notices:
            match notice:
                case e.Announce():
                    self._announce(notice)
                case e.Passed():
                    self._intake.note_passed(notice.policies)
                case e.Tight():
                    self._flow.note_tight(notice.tight)

    def _announce(self, notice: e.Announce) -> None:
        task = self._consumer.app.tasks[notice.name]
        self._intake.note_waiting(notice.policies)
        self._health.note_holding(notice.policies)
        signals.task_deferred.send(task, task_id=notice.task_id, policies=notice.policies)
