"""The ways in which a job's message leaves this worker. Like the dispatcher that calls it, it does no I/O."""

from collections.abc import Callable

from governor.fleet import events as e
from governor.fleet.correspondence import Correspondence
from governor.fleet.events import Disposal, Effect
from governor.fleet.job import BrokerProfile, Custody, Job, Jobs, Phase
from governor.store.records import Finish, Outcome

BACK_OFF = 1.0  # seconds


class Handoff:
    def __init__(
        self,
        jobs: Jobs,
        redis: Correspondence,
        broker: BrokerProfile,
        new_id: Callable[[], str],
        emit: Callable[[Effect], None],
        get_time: Callable[[], float],
    ) -> None:
        self._jobs, self._redis, self._broker = jobs, redis, broker
        self._new_id, self._emit, self._get_time = new_id, emit, get_time

    def settle_parked(self, job: Job, outcome: Outcome, *, urgent: bool) -> None:
        """Does with a parked or lent message what Celery did with it. A lent one's keeper does that on the broker."""
        assert job.turn is not None, "a message from the line comes with a turn"
        if outcome is Outcome.UNSETTLED:  # Redis takes it over when this worker exits, or at its redelivery timeout
            return self._jobs.move(job, Phase.UNSETTLED, self._get_time())
        is_requeue, count = outcome is Outcome.REQUEUED, job.turn.delivery_count or 0
        if job.lent or not (is_requeue or (outcome is Outcome.REJECTED and self._broker.dead_letters)):
            self.finish_entry(job, outcome, urgent=urgent)
            return self._jobs.drop(job)
        history = e.DeliveryHistory(count, Disposal.REQUEUE if is_requeue else Disposal.REJECT)
        job.fallback = Outcome.LOST if is_requeue else outcome
        self.send_back(
            job, job.turn.message, history=history if self._broker.dead_letters else e.DeliveryHistory(count + 1)
        )

    def renew_message(self, job: Job) -> None:
        if self._is_undecided(job) or job.phase in (Phase.STARTING, Phase.HOPPING, Phase.UNSETTLED):
            self._jobs.hop_at(job, self._get_time() + BACK_OFF)
        elif job.custody is Custody.BROKER and job.described.route.renews_by_requeue:
            self.leave_entry(job, Disposal.REDELIVER)
        else:
            self._republish(job)

    def _is_undecided(self, job: Job) -> bool:
        """A copy can disown one start. A redelivery whose ticket was gone may have two, so it waits for Redis."""
        return job.phase is Phase.JOINING and job.came_back and job.has_turn and not job.described.tried

    def _republish(self, job: Job) -> None:
        work, job.hops = job.described, job.hops + 1
        doubtful = work.doubtful or work.redelivered or job.phase is Phase.LENT
        # Higher than its original's number, and unlike that of any other copy.
        marks = e.Marks(job.ticket, max(work.copy, work.since) + job.hops, doubtful, job.tried)
        # Only Redis knows whether the last delivery counts. Without it, crashes must not add up for a task that waits.
        is_unverified = job.came_back and not job.known and work.delivery_count > 1
        history = e.DeliveryHistory(work.delivery_count - is_unverified)
        job.maybe_parked, job.lent = job.maybe_parked or job.phase is Phase.LENT, False
        self._jobs.move(job, Phase.HOPPING, self._get_time())
        delay = max(0.0, job.not_before - self._get_time())
        self._emit(e.Publish(job.id, work.message, marks, delay, history, work.is_spill))

    def give_back(self, job: Job) -> None:
        """The worker no longer consumes its queue. A copy spares the task a delivery, unless one has just failed."""
        if job.described.route.resets_delivery_count and not (job.hops or self._is_undecided(job)):
            self._republish(job)
        else:
            self.leave_entry(job, Disposal.RELEASE)

    def send_back(
        self, job: Job, message: object, delay: float = 0.0, history: e.DeliveryHistory | None = None
    ) -> None:
        """One from the line takes a new ticket, or its redelivery would pass for the message that was parked."""
        marks = e.Marks(self.create_ticket(job), 0, False, "") if job.custody is Custody.LINE else None
        if not history and job.turn and job.turn.delivery_count:
            history = e.DeliveryHistory(job.turn.delivery_count)
        self._jobs.move(job, Phase.HOPPING, self._get_time())
        self._emit(e.Publish(job.id, message, marks, delay, history))

    def leave_entry(self, job: Job, how: Disposal | None = None) -> None:
        """Its message is with the broker again. Any ticket stays for a while, for the next keeper to take over."""
        if job.custody is not Custody.LINE:
            self._redis.leave(job.ticket, job.id, self._get_time())
        if how:
            self.dispose_message(job, how)
        self._jobs.drop(job)

    def drop_job(self, job: Job, how: Disposal) -> None:
        work = job.described
        sole = not (work.doubtful or work.redelivered or work.copy) and how is Disposal.ACKNOWLEDGE
        self.dispose_message(job, how, job.ticket if sole and (job.parks or job.phase is Phase.LENT) else "")
        self._jobs.drop(job)

    def dispose_message(self, job: Job, how: Disposal, confirm: str = "") -> None:
        if job.custody is Custody.BROKER:
            self._emit(e.Dispose(job.id, how, confirm))

    def finish_entry(self, job: Job, outcome: Outcome, *, urgent: bool = False) -> None:
        row = Finish(ticket=job.ticket, owner=job.id, outcome=outcome, lent=job.lent)
        if job.known:
            self._redis.finish(row, urgent)
        if job.lent and job.phase is Phase.STARTING and outcome in (Outcome.ENDED, Outcome.REJECTED):
            self._redis.remember(row)

    def create_ticket(self, job: Job) -> str:
        """It still starts with the digest of its task's id, for revocations."""
        return job.ticket[:16] + self._new_id()
