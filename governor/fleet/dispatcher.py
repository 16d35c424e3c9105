"""The dispatcher owns every job. Events go in and effects come out; it does no I/O and reads no clock.

`job.py` has the phases, `correspondence.py` decides when Redis is called and what it is told, and `handoff.py` passes
messages on.
"""

import math
from collections.abc import Callable
from itertools import islice

from governor.fleet import events as e
from governor.fleet.correspondence import Correspondence
from governor.fleet.events import Cause, Disposal, Effect, Event, Load
from governor.fleet.handoff import BACK_OFF, Handoff
from governor.fleet.job import BrokerProfile, Custody, Job, Jobs, Phase, Work
from governor.model.demand import keys_of
from governor.store.records import Fate, Finish, Joined, Outcome, Reply, Report, Standing, Ticket, Turn, Unused

GRACE = 0.3  # seconds after its time at which a turn that has not reached the gate is passed on
GRACE_IF_QUICK = 1.5  # in a pool that is working through a burst of them
SOON = 0.02
CLEAN_COPY = 600  # seconds within which the original of a confirmed copy could come back
BORROWER_SILENCE = 3.0  # after Redis lost a lent ticket, the time for a borrower to say that it has the task
DISPOSALS = {Fate.DONE: Disposal.ACKNOWLEDGE, Fate.REJECTED: Disposal.REJECT, Fate.REQUEUED: Disposal.REQUEUE}


class Dispatcher:
    def __init__(self, holder: str, broker: BrokerProfile, new_id: Callable[[], str]) -> None:
        self.jobs = Jobs()
        self.redis = Correspondence(holder, broker, self.jobs)
        self._broker, self._new_id = broker, new_id
        self._cancelled: set[str] = set()
        self._closing = self._tight = False
        self._effects: list[Effect] = []
        self._now = self._lend_at = 0.0
        self._handoff = Handoff(self.jobs, self.redis, broker, new_id, self._emit, lambda: self._now)

    def handle(self, event: Event, now: float) -> list[Effect]:
        self._now, self._effects = now, []
        job = self.jobs.by_id.get(getattr(event, "job", ""))
        match event:
            case e.Arrived():
                self._join(self._new_job(event.job, event.work, Custody.BROKER, may_pass=True))
            case e.Replied():
                self._replied(event.reply)
            case e.Failed():
                self._failed(event.may_have_run)
            case e.Deferred():
                self._deferred(job or self._new_job(event.job, event.work, Custody.BROKER), event)
            case e.Ended():
                self._ended(job, event)
            case Unused(demand, call, made):
                self.redis.finish(Finish(demand=demand, lease=call, unheard=call, made=made), True)
            case e.Settled() if job:
                self._handoff.finish_entry(job, Outcome.ENDED, urgent=True)
                job.custody, job.known, job.lent = Custody.MEMORY, False, False
            case e.Withdrawn() if job:
                self._withdrawn(job)
            case e.Unrunnable() if job:
                self._handoff.send_back(job, event.message)
            case e.Published() if job:
                self._published(job, event.confirmed)
            case e.Expiring():
                for expiring in filter(None, map(self.jobs.by_id.get, event.jobs)):
                    self.jobs.hop_at(expiring, min(expiring.hop_at, event.renew_at))
            case e.Confirmed():
                self.redis.confirm(event.tickets)
            case e.Consuming():
                self._cancelled = (self._cancelled | self.redis.queues) - event.queues
                self.redis.consume(event.queues)
                self._give_up_cancelled()
            case e.Disconnected():
                self.redis.disconnect()
                for voided in filter(None, map(self.jobs.by_id.get, event.voided)):
                    self._void(voided)
                for unsettled in list(self.jobs[Phase.UNSETTLED].values()):
                    self._handoff.settle_parked(unsettled, Outcome.LOST, urgent=True)
            case e.Closing():
                self._closing = True
                self.redis.consume(frozenset())
                self._give_up_cancelled()
            case e.Rung():
                self.redis.hurry()
        return self._effects

    def tick(self, load: Load, now: float) -> list[Effect]:
        """Does whatever the passing of time asks for."""
        self._now, self._effects = now, []
        overdue = math.inf if load.halted or load.stuck else now - (GRACE_IF_QUICK if load.offer.gap else GRACE)
        for job in self.jobs[Phase.STARTING].values():
            if job.since < overdue:
                self._withdraw(job)
        for job in self.jobs.due_hops(now):
            self._handoff.renew_message(job)
        if load.outage and not load.halted and self.redis.connected:
            self._let_through()
        return self._effects

    def report(self, load: Load, now: float) -> Report | None:
        """What to tell Redis, if a call is due. The next event must be `Replied` or `Failed`."""
        return self.redis.report(load, now)

    def wake_at(self, now: float) -> float:
        return min(self.jobs.next_hop(), self.redis.wake_at(now))

    def _emit(self, effect: Effect) -> None:
        self._effects.append(effect)

    # Joining

    def _new_job(self, job_id: str, work: Work, custody: Custody, *, may_pass: bool = False) -> Job:
        job = Job(job_id, custody, work.ticket, work, may_pass=may_pass, hop_at=self._now + work.hop)
        job.parks, job.came_back = work.route.parks and isinstance(work.message, bytes), work.redelivered
        return job

    def _join(self, job: Job) -> None:
        if job.custody is Custody.BROKER and self._is_cancelled(job):
            return self._handoff.give_back(job)
        self.jobs.move(job, Phase.JOINING, self._now)
        if job.not_before > self._now or not self.redis.answers or job.custody is Custody.MEMORY:
            self._keep(job)

    def _keep(self, job: Job) -> None:
        if job.custody is Custody.BROKER and job.described.must_republish:
            # Until then it uses up the prefetch, so a crash finds no more such messages than it would in Celery.
            self.jobs.hop_at(job, min(job.hop_at, self._now + BACK_OFF * (job.hops > 0)))
        elif job.custody is not Custody.LINE and not job.kept:
            job.kept = True
            self.jobs.hop_at(job, job.hop_at)
            self._handoff.dispose_message(job, Disposal.KEEP)

    def _replied(self, reply: Reply) -> None:
        joining = self.redis.replied(reply, self._now)
        for job, joined in zip(joining, reply.joined, strict=True):
            self._joined(job, joined)
        if joining and reply.tight != self._tight:
            self._tight = reply.tight
            self._emit(e.Tight(reply.tight))
        for turn in reply.turns:
            self._turn(turn)
        for ticket, owner in reply.wanted:
            self._wanted(ticket, owner, reply.borrowing)
        for job in self.jobs[Phase.JOINING].values() if reply.stranger else ():
            if job.maybe_parked:  # so perhaps lent, and then forgotten
                job.not_before = max(job.not_before, self._now + BORROWER_SILENCE)
        fates = dict(reply.fates)
        for job in [job for job in self.jobs[Phase.LENT].values() if job.ticket in fates]:
            if fates[job.ticket] is Fate.MISSING:
                job.not_before, job.maybe_parked = self._now + BORROWER_SILENCE, True
                self._join(job)
            else:
                self._handoff.drop_job(job, DISPOSALS[fates[job.ticket]])
        if reply.lacking:  # joining again is harmless, and tells what became of each
            for job in list(self.jobs[Phase.WAITING].values()):
                self._join(job)

    def _joined(self, job: Job, joined: Joined) -> None:
        work, standing, lending, job.lent = job.described, joined.standing, job.lent, False
        job.maybe_parked = job.maybe_parked and standing is Standing.FULL
        if joined.detail and standing is not Standing.OVERFLOW:
            work.delivery_count = int(joined.detail)
        match standing:
            case Standing.IN_LINE:
                if not job.known or job.has_turn:
                    self._emit(e.Announce(work.name, work.task_id, work.policies))
                job.known, job.front, job.may_pass, job.has_turn, work.tried = True, False, False, False, ""
                if job.custody is Custody.LINE or (job.parks and not lending):
                    return self._handoff.drop_job(job, Disposal.ACKNOWLEDGE)
                self.jobs.move(job, Phase.LENT if lending else Phase.WAITING, self._now)
                self._keep(job)
            case Standing.LENT if job.custody is Custody.BROKER:
                job.known = True
                self.jobs.move(job, Phase.LENT, self._now)
                self._keep(job)
            case Standing.PASS:
                self._emit(e.Passed(work.policies))
                self._start(job)
            case Standing.OVERFLOW:
                self._start(job, verdict=joined.detail)
            case Standing.CLASH:
                job.ticket = self._handoff.create_ticket(job)
                if not job.parks:  # only a copy carries the new ticket through a redelivery
                    self.jobs.hop_at(job, self._now + SOON)
            case Standing.GONE | Standing.LENT:
                self._handoff.drop_job(job, Disposal.ACKNOWLEDGE)
            case Standing.REJECTED:
                self._handoff.drop_job(job, Disposal.REJECT)
            case Standing.TAKEN:
                self._handoff.drop_job(job, Disposal.ABANDON)
            case Standing.REPLAY:
                self._handoff.drop_job(job, Disposal.REDELIVER)
            case Standing.NO_ROOM:
                job.parks, self._lend_at = False, self._now + BACK_OFF
            case Standing.FULL:
                self._lend_at = self._now + BACK_OFF
                self._keep(job)

    def _failed(self, may_have_run: bool) -> None:
        for job in self.redis.failed(self._now):
            job.maybe_parked = job.maybe_parked or (may_have_run and (job.parks or job.lent))
            job.described.doubtful = job.described.doubtful or job.maybe_parked
        for job in self.jobs[Phase.JOINING].values():
            self._keep(job)

    def _wanted(self, ticket: str, owner: str, borrowing: list[str]) -> None:
        if not (job := self._owner_of(ticket, owner)) or job.phase is not Phase.WAITING:
            return
        if (
            job.custody is Custody.BROKER
            and self._now >= self._lend_at
            and self.redis.may_lend(job.described, borrowing)
        ):
            job.lent = True
            self._join(job)

    # Starting

    def _turn(self, turn: Turn) -> None:
        if turn.lent and self.redis.has_ended(turn.ticket):
            return
        if turn.message:
            job = Job(turn.owner, Custody.LINE, turn.ticket, lent=turn.lent, known=True, turn=turn)
            if turn.is_interrupted and self._broker.dead_letters and not turn.verdict:
                job.turn = turn._replace(delivery_count=(turn.delivery_count or 1) - 1)  # the broker adds this one
                return self._handoff.settle_parked(job, Outcome.REQUEUED, urgent=True)
            self._start(job, turn, verdict=turn.verdict)
        elif (kept := self._owner_of(turn.ticket, turn.owner)) and kept.phase is Phase.WAITING:
            self._start(kept, turn, verdict=turn.verdict)

    def _owner_of(self, ticket: str, owner: str) -> Job | None:
        if (job := self.jobs.by_id.get(owner)) and job.ticket == ticket:
            return job
        self.redis.disown(ticket, owner)
        return None

    def _start(self, job: Job, turn: Turn | None = None, *, verdict: str = "", unasked: bool = False) -> None:
        at = turn.at if turn and not turn.late and not verdict else None
        self.jobs.move(job, Phase.STARTING, math.inf if at is None else max(at, self._now))
        job.lease = f"{self._new_id()}@{self.redis.holder}"  # as `create_lease_id` makes them
        job.has_turn, job.may_pass = turn is not None, False
        keys = keys_of(turn.demand) if turn and at is not None else ""
        if turn and turn.message:
            ticket = Ticket(job.ticket, job.id, parked=True)
            start = e.Start(job.id, job.lease, turn.message, at, ticket, turn.demand, turn.lent, verdict, keys=keys)
        else:
            work = job.described
            remember = work.route.remember if work.doubtful or work.redelivered else CLEAN_COPY * (work.copy > 0)
            shown = turn and Ticket(job.ticket, job.id, copy=work.copy, remember=remember)
            start = e.Start(job.id, job.lease, work.message, at, shown, verdict=verdict, unasked=unasked, keys=keys)
        count = turn.delivery_count if turn and turn.message else job.described.delivery_count
        self._emit(start._replace(delivery_count=count, turn=turn))

    def _withdraw(self, job: Job) -> None:
        job.since = math.inf
        self._emit(e.Withdraw(job.lease))

    def _let_through(self) -> None:
        """In an outage. A task that may have a double waits for Redis, which alone can tell."""
        waiting = (*self.jobs[Phase.WAITING].values(), *self.jobs[Phase.JOINING].values())
        ready = (job for job in waiting if job.custody is not Custody.LINE and job.not_before <= self._now)
        for job in islice((job for job in ready if job.described.allow and not job.may_have_double), 200):
            job.lent = False
            self._start(job, unasked=True)

    def _deferred(self, job: Job, event: e.Deferred) -> None:
        self.redis.free(event.lease, event.slots, event.unused)
        if job.custody is Custody.VOID or (job.custody is Custody.LINE and event.cause is Cause.GONE):
            return self._handoff.leave_entry(job)
        if job.custody is Custody.LINE and event.cause is Cause.RETRY_AFTER and event.delay:
            # No hold keeps it waiting, and the line has no countdowns, so the broker gets it with one.
            return self._handoff.send_back(job, event.work.message, event.delay)
        if job.work:  # only its message can have changed
            job.work.message = event.work.message
        work = job.work = job.work or event.work
        if job.custody is not Custody.LINE:
            job.parks = work.route.parks and isinstance(work.message, bytes)
            # Even a ticket that is gone may have been used by this attempt, in a call whose reply was lost.
            if job.has_turn and not (event.cause is Cause.GONE and job.came_back):
                work.tried = event.lease
            # One that is in memory already keeps its ticket unless it began again, since a copy may carry that.
            if event.cause is Cause.RETRY_AFTER if job.custody is Custody.MEMORY else event.acknowledged:
                self._take_into_memory(job)
        job.front = job.front or event.cause is Cause.RETRY_AFTER
        job.may_pass = event.cause is Cause.TROUBLE and not job.known
        job.not_before = self._now + event.delay
        self._join(job)

    def _take_into_memory(self, job: Job) -> None:
        """Its old ticket counts as started, so it takes a new one. It hops as soon as it has a place."""
        work = job.described
        self._handoff.finish_entry(job, Outcome.ENDED)
        job.custody, job.ticket, job.known, job.kept = Custody.MEMORY, self._handoff.create_ticket(job), False, False
        job.came_back, job.hop_at = False, self._now + SOON if work.route.takes_copies else math.inf
        work.redelivered, work.doubtful, work.copy, work.tried = False, False, 0, ""
        work.must_replay = work.must_republish = work.is_spill = False

    def _ended(self, job: Job | None, event: e.Ended) -> None:
        self.redis.free(event.lease, event.slots)
        if job and job.custody is Custody.LINE:
            return self._handoff.settle_parked(job, event.outcome, urgent=event.awaited or job.lent)
        if event.outcome in (Outcome.LOST, Outcome.UNSETTLED) and (not job or job.custody is Custody.BROKER):
            # Otherwise the courier would keep its message hidden for ever.
            how = Disposal.RELEASE if event.outcome is Outcome.LOST else Disposal.LEAVE_UNSETTLED
            self._emit(e.Dispose(event.job, how))
        if job and job.custody is Custody.BROKER and event.outcome is Outcome.LOST:
            self._handoff.leave_entry(job)
        elif job:
            self._handoff.finish_entry(job, Outcome.ENDED)
            self.jobs.drop(job)

    def _withdrawn(self, job: Job) -> None:
        if job.custody is Custody.LINE:
            self._handoff.finish_entry(job, Outcome.RETURNED, urgent=True)
            self.jobs.drop(job)
        elif job.custody is Custody.VOID:
            self._handoff.leave_entry(job)
        else:
            job.has_turn = False
            self._join(job)

    # Leaving

    def _published(self, job: Job, confirmed: bool) -> None:
        if job.custody is Custody.LINE:
            self._handoff.finish_entry(job, Outcome.ENDED if confirmed else job.fallback, urgent=confirmed)
            self.jobs.drop(job)
        elif confirmed or job.custody is Custody.VOID:
            self._handoff.leave_entry(job, Disposal.ACKNOWLEDGE)
        else:
            job.described.doubtful, job.described.redelivered, job.may_pass = True, True, False
            self.jobs.hop_at(job, self._now + BACK_OFF)
            self._join(job)

    def _is_cancelled(self, job: Job) -> bool:
        return self._closing or job.described.route.queue in self._cancelled

    def _give_up_cancelled(self) -> None:
        for job in list(self.jobs.by_id.values()) if self._closing or self._cancelled else ():
            if not (self._closing or (job.work and self._is_cancelled(job))):
                continue
            if job.phase is Phase.STARTING:
                self._withdraw(job)
            elif job.custody is Custody.BROKER and job.phase is not Phase.HOPPING:
                self._handoff.give_back(job)

    def _void(self, job: Job) -> None:
        if job.custody is not Custody.BROKER:
            return
        job.custody = Custody.VOID
        if job.phase is Phase.STARTING:
            self._withdraw(job)
        elif job.phase is not Phase.HOPPING:
            self._handoff.leave_entry(job)
