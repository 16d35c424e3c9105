"""An attempt's way through a pool, as `runner.py` and `gate.py` take it, with the real `Admission`."""

from contextlib import suppress

from governor import RetryAfter
from governor.admit.admission import PATIENCE, Admission
from governor.admit.grant import Grant
from governor.admit.steps import Sleep
from governor.errors import StoreError
from governor.fleet import events as e
from governor.fleet.events import Cause, Disposal
from governor.store.clock import Offset
from governor.store.records import Outcome, Ruling
from tests.dispatcher.ledger import Double

ENDINGS = {
    None: (Outcome.ENDED, Disposal.ACKNOWLEDGE),
    "reject": (Outcome.REJECTED, Disposal.REJECT),
    "requeue": (Outcome.REQUEUED, Disposal.REQUEUE),
}


class Attempt:
    """Each `yield` is a moment at which anything else may happen."""

    def __init__(self, worker, job, task, start=None, *, unasked=False):
        self.worker, self.world, self.job, self.task, self.start = worker, worker.world, job, task, start
        self.lease, self.ticket = (start.lease, start.ticket) if start else (job, None)
        self.unasked = start.unasked if start else unasked
        self.fails = bool(start and start.verdict)
        self.from_line = bool(self.ticket and self.ticket.parked)
        if self.from_line:
            self.ticket = self.ticket._replace(rerun=start.lent or task.acks_late or self.fails)
        self.delivery = worker.received.get(job)
        self.in_pool = self.at_gate = self.acknowledged = self.has_slot = self.running = self.must_finish = False
        self._admission = None
        self.steps = self._live()

    def _live(self):
        world, worker = self.world, self.worker
        while self.start and world.now < (self.start.at or 0):
            yield
        self.in_pool = True
        while not worker.has_place():
            yield
        self.at_gate, due = True, self.task.is_due
        for _ in range(2):  # before the hooks, and after them
            yield
            try:
                cause = yield from self._admit()
            except StoreError:
                cause = Cause.TROUBLE
            if cause:
                return self._defer(cause, 1.0 * (cause is Cause.TROUBLE), self._admission.unused)
        yield from self._run(due)

    def _admit(self):
        world = self.world
        self.fails |= self.task.expires is not None and world.now > self.task.expires
        if self.fails and self.ticket and not (self._admission and self._admission.entered):
            self._admission = Admission("[]", Offset(0, 0), lease=self.lease, ticket=self.ticket._replace(ending=True))
            return None if (yield from self._drive(0)) else Cause.GONE
        if self.fails or self.unasked:
            return None
        lane = "" if self.ticket else self.worker.lane
        self._admission = self._admission or Admission(
            world.demand.text, Offset(0, 0), lease=self.lease, lane=lane, ticket=self.ticket, allow=world.allow
        )
        if self._admission.is_fresh or (yield from self._drive(PATIENCE if self.ticket else 0.01)):
            return None
        ruling = self._admission.refusal and self._admission.refusal.outcome
        return {Ruling.UNDECLARED: Cause.TROUBLE, Ruling.GONE: Cause.GONE}.get(ruling, Cause.LIMIT)

    def _drive(self, patience):
        steps = self._admission.steps(patience)
        try:
            step = next(steps)
            while True:
                if isinstance(step, Sleep):
                    yield from self.world.sleep(step.seconds)
                    step = next(steps)
                    continue
                try:
                    answer = self.worker.link.call("gate", lambda ask=step: self._gate(ask))
                except StoreError as error:
                    yield
                    step = steps.throw(error)
                else:
                    step = steps.send(answer)
        except StopIteration as done:
            return done.value

    def _gate(self, ask):
        answer = self.world.store.gate(ask)
        self.world.note(self.worker, "gate", self.task.name, ask.lease, ask.ticket, answer.outcome)
        if answer.outcome is Ruling.OK and ask.lease:
            self.has_slot = ask.demand != "[]"
            self.worker.unfreed |= {self.lease} - self.worker.freed if self.has_slot else set()
            if self.from_line and not self.ticket.rerun:
                self.task.admitted_by.add(self.worker.name)
                self.task.died += self.worker.dead
        return answer

    def _run(self, due):
        task, worker, world = self.task, self.worker, self.world
        plot = task.plot.pop(0) if task.plot and not self.fails else None
        plot = plot if task.acks_late or plot == "retry_after" else None
        self._begin(due)
        world.note(worker, "begins", task.name, self.lease, plot, "fails" * self.fails)
        if plot in (None, "reject"):
            task.end()
        if not task.acks_late:
            task.admitted_by.add(worker.name)
            self._settle(None)
        self.running, self.must_finish = not self.fails, task.acks_late and plot in (None, "reject")
        yield from world.sleep(task.seconds * self.running)
        self.running = self.must_finish = False
        assert not self.has_slot or task.seconds < 10 or world.is_leased(self.lease), "a slot lapsed under its task"
        if plot == "retry_after":
            return self._defer(Cause.RETRY_AFTER, self._hold())
        if task.acks_late:
            self._settle(plot)
            yield
        del worker.attempts[self.lease]
        outcome = ENDINGS[plot][0]
        awaited = self.from_line and (task.acks_late or self.fails)
        worker.mailbox.append(e.Ended(self.job, self.lease, outcome, world.demand.text, awaited))

    def _begin(self, due):
        task, delivery = self.task, self.delivery
        task.begun = True
        if self.from_line and self.ticket.rerun:
            self.worker.unreported[self.job] = task
        elif delivery and self.world.broker.is_valid(delivery):
            delivery.begun = True
        elif (
            delivery and not delivery.settled and (due or not self.ticket)
        ):  # else the line should have known of the other start
            task.doubles.append(Double.UNACKNOWLEDGED)

    def _settle(self, plot):
        self.acknowledged = plot is None
        if not self.from_line:
            self.worker.loop.append(e.Dispose(self.job, ENDINGS[plot][1]))
        elif self.start.lent and self.acknowledged:
            self.worker.mailbox.append(e.Settled(self.job))

    def _hold(self):
        with suppress(StoreError):
            grant = Grant(self.world.store, self.world.demand.text)
            self.worker.link.call("gate", lambda: grant.hold(RetryAfter(0.5)))
            return 0.0
        return 0.5

    def _defer(self, cause, delay, unused=""):
        del self.worker.attempts[self.lease]
        self.worker.loop.append(lambda: self.worker.defer(self, cause, delay, unused))
