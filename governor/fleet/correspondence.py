"""The dispatcher's side of `sync`: when to call Redis, and what to tell it. It does no I/O and reads no clock."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import cast

from governor.admit.places import group_of
from governor.fleet.events import Load
from governor.fleet.job import BrokerProfile, Custody, Job, Jobs, Phase, Work
from governor.model.demand import Demand
from governor.store.declarer import BEAT
from governor.store.records import Arrival, Finish, Offer, Outcome, Renewal, Reply, Report, Standing

ARRIVALS, ARRIVAL_BYTES, FINISHES = 40, 2**20, 100  # in one call
POLL = 0.1  # seconds; the least between calls that only plan
RETRY = 0.2  # between calls that fail
LINGER, FLOOD_LINGER = 0.004, 0.025  # for a batch to gather; longer while every task has to wait anyway
STRAGGLERS = 0.03  # for earlier tasks, still on their way to the gate, to reach the line before it is planned
ADOPTION = 10.0  # for another worker to take over the ticket of a message that has left
LENT_LATELY, LENT_AT_MOST = 128, 512


class Correspondence:
    def __init__(self, holder: str, broker: BrokerProfile, jobs: Jobs) -> None:
        self.holder, self._broker, self._jobs = holder, broker, jobs
        self.queues: frozenset[str] = frozenset()
        self.connected = False
        self.answers = True
        """Redis took the latest call, arrivals and all."""
        self.eager = False
        """A task that ends is worth a call at once."""
        self._finishes: deque[Finish] = deque()
        self._borrowed: deque[Finish] = deque(maxlen=LENT_AT_MOST)
        self._left: deque[tuple[float, Finish]] = deque()
        self._confirms: deque[str] = deque()
        self._told: frozenset[str] = frozenset()
        self._sent, self._joining = Report(), list[Job]()
        self._latest: Reply | None = None
        self._number, self._answered_number, self._offered = 0, 0, Offer()
        self._beat_at = self._sync_at = self._poll_at = self._join_at = self._not_before = self._synced_at = 0.0
        self._well_since = math.inf

    @property
    def has_news(self) -> bool:
        return bool(self._finishes)

    def is_gathering(self, now: float) -> bool:
        """Whether a batch of arrivals is about to go, so that one more is no news."""
        return now < self._join_at and any(self._ready(now))

    def is_beat(self, now: float) -> bool:
        return now >= self._beat_at

    def hurry(self) -> None:
        self._sync_at = 0.0

    def consume(self, queues: frozenset[str]) -> None:
        self.queues, self.connected, self._beat_at = queues, True, 0.0

    def disconnect(self) -> None:
        self.connected = False
        self.hurry()

    def finish(self, row: Finish, urgent: bool) -> None:
        self._finishes.append(row)
        if urgent or len(self._finishes) >= FINISHES:
            self.hurry()

    def remember(self, row: Finish) -> None:
        """The end of a borrowed task. If Redis lost that before its keeper heard, the keeper would run it again."""
        self._borrowed.appendleft(row | Finish(is_repeat=True))

    def has_ended(self, ticket: str) -> bool:
        """Whether this worker has run a borrowed task whose end Redis may have lost, and not yet heard of again."""
        return any(row.get("is_repeat") and row["ticket"] == ticket for row in self._finishes)

    def free(self, lease: str, demand: str, unused: str = "") -> None:
        """Until Redis hears of it, a slot stays taken."""
        if demand:
            self.finish(Finish(lease=lease, demand=demand) | (Finish(unheard=unused) if unused else Finish()), True)

    def confirm(self, tickets: Iterable[str]) -> None:
        self._confirms.extend(tickets)

    def leave(self, ticket: str, owner: str, now: float) -> None:
        self._left.append((now + ADOPTION, Finish(ticket=ticket, owner=owner, outcome=Outcome.LEFT)))

    def disown(self, ticket: str, owner: str) -> None:
        """The line has come to a ticket whose message has left. Others like it would waste turns too."""
        self.finish(Finish(ticket=ticket, owner=owner, outcome=Outcome.LEFT), True)
        self._finishes.extend(row for _, row in self._left)
        self._left.clear()

    def may_lend(self, work: Work, borrowing: Sequence[str]) -> bool:
        is_wanted = self._get_own_dest(work.route.queue) in borrowing
        return is_wanted and isinstance(work.message, bytes) and work.route.shared

    def wake_at(self, now: float) -> float:
        """A place can come free with no event, when an ungoverned task ends, so the pool is looked at often."""
        look_at = now + (0.25 if not (self._latest and self._latest.busy) else 0.05 if self.eager else 0.1)
        join_at = self._join_at if any(self._ready(now)) else math.inf
        return min(look_at, max(self._not_before, min(self._sync_at, self._beat_at, join_at)))

    def report(self, load: Load, now: float) -> Report | None:
        while self._left and self._left[0][0] <= now:
            self.finish(self._left.popleft()[1], False)
        offer = load.offer if self.connected and self.queues else Offer()
        arrivals = now >= self._join_at and any(self._ready(now))
        due = arrivals or now >= min(self._sync_at, self._beat_at) or self._is_news(offer, load, now)
        if now < self._not_before or not due:
            return None
        self._number += 1
        queues = self.queues if self.connected else frozenset()
        report = Report(self.holder, self._number, self._dests(queues), self._dests(self._told - queues), offer)
        report.answered_number = self._answered_number
        report.ends = load.ends if self.connected and self.queues else 0
        report.kept = len(self._jobs[Phase.WAITING])
        report.finishes, report.confirm = _take(self._finishes, FINISHES), _take(self._confirms, 1000)
        report.may_reap = now > self._well_since + 1.5 * BEAT
        report.wants_poll = now >= self._poll_at
        # While calls fail, none carries a message: each would leave its job unsure of where the task is.
        self._joining = self._batch(now) if self._well_since < math.inf or not self._number - 1 else []
        report.arrivals = [self._arrival(job) for job in self._joining]
        report.messages = [self._message(job) for job in self._joining]
        report.plan = not (load.stragglers and self._joining and not (self._latest and self._latest.busy))
        report.plan = report.plan and not self._has_more_returns()
        self._add_loans(report, load, now)
        if self.is_beat(now):
            self._add_renewals(report, load)
        self._sent, self._offered = report, offer
        return report

    def replied(self, reply: Reply, now: float) -> list[Job]:
        """Returns the jobs that `reply.joined` is about."""
        sent, self._latest, self._synced_at, back = self._sent, reply, now, self._well_since == math.inf
        self._told, self._answered_number = self.queues if self.connected else frozenset(), sent.number
        again = [row for row in self._borrowed if row not in self._finishes] if back or reply.stranger else []
        self._finishes.extend(again)
        self._well_since = min(self._well_since, now)
        if self._joining:
            self.answers = all(joined.standing is not Standing.FULL for joined in reply.joined)
            linger = FLOOD_LINGER if all(joined.standing is Standing.IN_LINE for joined in reply.joined) else LINGER
            self._join_at = now + (RETRY if not self.answers else linger * (len(self._joining) < ARRIVALS))
        elif not self._jobs[Phase.JOINING]:
            self.answers = True
        if sent.beat or reply.stranger:
            self._beat_at = now + BEAT * sent.beat
        if reply.stranger:
            self._well_since = now
        if reply.poll_at:
            self._poll_at = max(reply.poll_at, now + POLL)
        self._sync_at = self._poll_at if reply.busy and reply.leaves_poll(sent) else math.inf
        if not sent.plan:
            self._sync_at = now + STRAGGLERS
        if again or reply.more or len(self._finishes) >= FINISHES or len(self._confirms) >= 1000:
            self.hurry()
        self.eager = reply.busy and (reply.free <= 0 or reply.ends)
        return self._joining

    def failed(self, now: float) -> list[Job]:
        """Returns the jobs that the call tried to put in line."""
        self._finishes.extendleft(reversed(self._sent.finishes))
        self._confirms.extend(self._sent.confirm)
        self._well_since, self._beat_at, self._not_before = math.inf, 0.0, now + RETRY
        self.answers = self.eager = False
        return self._joining

    def _has_more_returns(self) -> bool:
        """Whether unused starts remain to be returned after this call. Later entries would be scheduled before them."""
        if self._finishes and self._finishes[0].get("outcome") is Outcome.RETURNED:
            return True
        return self.answers and len(self._joining) == ARRIVALS and self._joining[-1].known

    def _is_news(self, offer: Offer, load: Load, now: float) -> bool:
        """Whether what Redis believes of the pool is wrong in a way that matters."""
        latest = self._latest
        if not latest or (not latest.busy and now < self._synced_at + 0.5):
            return False
        if latest.ends and load.ends > self._sent.ends // 2:
            return True
        opened = (latest.free <= 0 < offer.free) or (self._offered.late == 0 < offer.late)
        return opened or (latest.busy and latest.free > 0 == offer.free)

    def _dests(self, queues: Iterable[str]) -> list[str]:
        return [dest for queue in queues for dest in self._broker.get_destinations(queue)]

    def _get_own_dest(self, queue: str) -> str:
        return self._broker.get_destinations(queue)[0]

    def _ready(self, now: float) -> Iterable[Job]:
        return (job for job in self._jobs[Phase.JOINING].values() if job.not_before <= now)

    def _batch(self, now: float) -> list[Job]:
        batch, size = [], 0
        for job in self._ready(now):
            batch.append(job)
            if len(batch) == ARRIVALS or (size := size + len(self._message(job))) > ARRIVAL_BYTES:
                break
        return batch

    def _message(self, job: Job) -> bytes:
        return cast(bytes, job.described.message) if job.custody is Custody.LINE or job.parks or job.lent else b""

    def _arrival(self, job: Job) -> Arrival:
        work, again = job.described, job.custody is Custody.LINE
        queue, parks = work.route.queue, job.parks or again
        dest = "~" * job.lent + self._get_own_dest(queue) if parks or job.lent else self.holder
        usual = parks == work.route.parks and not job.lent
        arrival = Arrival(
            id=job.ticket,
            owner=job.id,
            demand=work.demand,
            lane=(work.lane if usual else Demand.parse(work.demand).lane(queue + dest)) + work.level,
            home=work.home,
            group=group_of(work.policies, queue) + work.level,
            dest=dest,
            since=work.since,
            rank=work.rank,
            copy=work.copy,
        )
        options = {
            "scope": self._broker.get_scope(),
            "delivery_count": work.delivery_count,
            "must_replay": work.must_replay,
            "labels": work.labels,
            "weight": work.weight != 1 and work.weight,
            "may_pass": job.may_pass and not job.maybe_parked,
            "again": again,
            "known": job.known,
            "tried": work.tried,
            "front": job.front,
            "redelivered": work.redelivered,
            "remember": job.parks and not job.lent and not again and work.route.remember,
            "keeper": job.lent and not again and self.holder,
            **(work.particulars or {}),
        }
        return cast(Arrival, arrival | {name: value for name, value in options.items() if value})

    def _add_loans(self, report: Report, load: Load, now: float) -> None:
        lent = self._jobs[Phase.LENT].values()
        report.lent = [job.ticket for job in lent]
        if report.kept and (load.full or not self.connected):
            lately = sum(job.since > now - 5 for job in lent) + sum(job.lent for job in self._joining)
            report.lend = max(0, min(LENT_LATELY - lately, LENT_AT_MOST - len(lent), ARRIVALS))
            report.lend_to = [self._get_own_dest(queue) for queue in self.queues]

    def _add_renewals(self, report: Report, load: Load) -> None:
        report.beat, report.restore = True, not report.may_reap
        report.renewals = [Renewal(lease=lease, demand=slots) for lease, slots in load.running.items() if slots] + [
            Renewal(ticket=job.ticket, owner=job.id, lent=job.lent)
            for job in self._jobs[Phase.STARTING].values()
            if job.custody is Custody.LINE and job.lease in load.running
        ]


def _take[T](queue: deque[T], most: int) -> list[T]:
    return [queue.popleft() for _ in range(min(most, len(queue)))]
