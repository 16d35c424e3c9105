"""A real dispatcher, driven as `release.py`, `intake.py`, `deliveries.py` and `courier.py` drive it."""

from collections import deque
from functools import partial

from governor.errors import Outage
from governor.fleet import events as e
from governor.fleet.dispatcher import Dispatcher
from governor.fleet.events import Disposal
from governor.fleet.job import BrokerProfile, Custody, Phase, Work
from governor.fleet.timetable import with_followers
from governor.store.connection import NoReply
from governor.store.records import Offer, Outcome, Standing
from tests.dispatcher.broker import Message
from tests.dispatcher.ledger import Double
from tests.dispatcher.link import Link
from tests.dispatcher.pool import Attempt

SCOPE, PLACES = "broker/", 2


class Worker:
    def __init__(self, world, name):
        self.world, self.name, self.broker = world, name, world.broker
        profile = BrokerProfile(lambda: SCOPE, lambda queue: [SCOPE + queue], world.route.resets_delivery_count)
        self.dispatcher, self.link = Dispatcher(name, profile, world.new_id), Link(self)
        self.lane = world.demand.lane("q" + (SCOPE + "q" if world.route.parks else name))
        self.mailbox, self.loop, self.copies = deque(), deque(), deque()
        self.received, self.deliveries, self.attempts = {}, {}, {}
        self.threads = {"release": self._release(), "loop": self._loop(), "courier": self._courier()}
        self.stalls, self.pool, self.publishes = {}, "open", world.publishes
        self.consuming, self.cut, self.connected, self.closing, self.dead = True, False, False, None, False
        self.channel, self.trouble, self.outage, self.heard_at = 0, None, False, world.now
        self.unreported, self.unfreed, self.freed = {}, set(), set()
        self.connect()

    def __repr__(self):
        return self.name

    def actors(self):
        parts = [*self.threads.items(), *(("pool", attempt.steps) for attempt in self.attempts.values())]
        return [steps for name, steps in parts if self.stalls.get(name, 0) <= self.world.now]

    # What befalls it

    def connect(self):
        self.connected, self.cut = True, False
        self.mailbox.append(e.Consuming(frozenset({"other", "q"} if self.consuming else {"other"})))

    def disconnect(self):
        """Kept leases outlast the connection."""
        voided = [job for job, delivery in self.deliveries.items() if not (self.broker.leases and delivery.kept)]
        self.broker.take_back([self.deliveries.pop(job) for job in voided])
        if not self.broker.leases:
            self.broker.take_back(self.broker.held_by(self.name))
        self.connected, self.channel = False, self.channel + 1
        self.mailbox.append(e.Disconnected(voided))
        self._hand_back_prefetched()

    def close(self):
        self.closing = self.world.now
        self.mailbox.append(e.Closing())
        self._hand_back_prefetched()

    def fall_silent(self):
        """Its claims and slots have lapsed, or soon will."""
        for task in self.unreported.values():
            task.doubles.append(Double.UNREPORTED)
        self.unreported.clear()
        for attempt in self.attempts.values():
            attempt.has_slot = False

    # The pool

    def has_place(self):
        return self.pool == "open" and sum(attempt.at_gate for attempt in self.attempts.values()) < PLACES

    def _withdraw(self, lease):
        if (attempt := self.attempts.get(lease)) and not attempt.at_gate:
            attempt.steps.close()
            return self.attempts.pop(lease)
        return None

    def _hand_back_prefetched(self):
        for attempt in list(self.attempts.values()):
            if not attempt.start and self._withdraw(attempt.lease):
                self._dispose(e.Dispose(attempt.job, Disposal.RELEASE))

    def _load(self):
        attempts = self.attempts.values()
        running = {attempt.lease: self.world.demand.text for attempt in attempts if attempt.at_gate}
        if self.closing or not self.connected:
            return e.Load(full=True, halted=True, outage=self.outage, running=running)
        free = max(0, PLACES - len(attempts)) * (self.pool == "open")
        offer = Offer(free, max(0, PLACES - len(attempts)) * (self.pool == "crowded"))
        ends = 4 * bool(free or offer.late)
        stragglers = any(not attempt.start for attempt in attempts)
        return e.Load(offer, ends, not free, False, stragglers, self.outage, running, self.pool == "stuck")

    # The loop

    def _loop(self):
        while True:
            while self.loop:
                call = self.loop.popleft()
                self._dispose(call) if isinstance(call, e.Dispose) else call()
                if self.world.random.random() < 0.3:
                    yield
            prefetched = sum(not delivery.kept for delivery in self.deliveries.values())
            listens = self.connected and self.consuming and not (self.cut or self.closing)
            if listens and prefetched < 4 and (delivery := self.broker.deliver(self.name)):
                self._receive(delivery)
            yield

    def _receive(self, delivery):
        job, task = self.world.new_id(), delivery.message.task
        self.world.note(self, "receives", job, delivery)
        self.received[job] = self.deliveries[job] = delivery
        if (history := delivery.message.history) and history.rejection and not delivery.redelivered:
            return self._dispose(e.Dispose(job, history.rejection))
        unsure = delivery.redelivered or delivery.message.marks
        unasked = self.outage and self.world.allow and not unsure
        if not unasked and (unsure or self.trouble or self.world.random.random() < self.world.doubt):
            self.mailbox.append(e.Arrived(job, self._work(task, delivery)))
        else:
            self.attempts[job] = Attempt(self, job, task, unasked=unasked)

    def _work(self, task, delivery):
        world, demand = self.world, self.world.demand
        fields = (task.name.encode(), "task", task.name, task.ticket, world.arrival(), demand.text, demand.policies)
        work = Work(world.route, *fields, self.lane, demand.home("q"), allow=world.allow, hop=world.hop)
        work.particulars = task.expires and {"expires": round(task.expires * 1e6)}
        work.redelivered = bool(delivery and delivery.redelivered)
        if delivery:
            carried_count = delivery.message.history.delivery_count if delivery.message.history else 0
            work.delivery_count = max(delivery.delivery_count, carried_count + delivery.redelivered)
            work.must_republish = world.route.resets_delivery_count and delivery.redelivered
            work.must_replay = work.must_republish and delivery.delivery_count < work.delivery_count
        if marks := delivery and delivery.message.marks:
            work.ticket, work.copy, work.doubtful, work.tried = marks
        return work

    def defer(self, attempt, cause, delay, unused):
        job, lease, slots = attempt.job, attempt.lease, self.world.demand.text
        if not (attempt.start or attempt.acknowledged or job in self.deliveries):
            return self.mailbox.append(e.Ended(job, lease, Outcome.LEFT, slots))
        work = self._work(attempt.task, None if attempt.start else attempt.delivery)
        self.mailbox.append(e.Deferred(job, lease, work, cause, attempt.acknowledged, slots, unused, delay))

    def _dispose(self, order):
        job, how, confirm = order
        if not (delivery := self.deliveries.get(job)):
            return
        if how is Disposal.KEEP:
            is_at_risk = self.world.route.resets_delivery_count and delivery.redelivered
            assert not is_at_risk, f"a message that has used a delivery was kept beyond the prefetch: {delivery}"
            delivery.kept = True
            return
        del self.deliveries[job]
        if how is Disposal.ABANDON:
            # A lease runs out by itself, and a channel gives the message back after a while.
            return self.world.later(5, lambda: self.broker.settle(delivery, Disposal.RELEASE))
        arrived, channel = self.broker.settle(delivery, how), self.channel
        self.world.note(self, "settles", order, arrived)

        def note_confirmed():
            if not self.dead and (self.broker.leases or self.channel == channel):
                delivery.message.task.doubles += [Double.LOST_ACKNOWLEDGEMENT] * (not arrived)
                self.mailbox.append(e.Confirmed([confirm]))

        if confirm:
            self.world.later(0 if self.broker.leases else 2, note_confirmed)

    def _courier(self):
        """After a failure it rests, and meanwhile tries none."""
        world, rest, publish_at = self.world, 0, 0
        while True:
            yield
            if not self.copies:
                continue
            copy = self.copies.popleft()
            message = Message(
                world.tasks[copy.message.decode()], copy.marks, world.now + copy.delay, history=copy.history
            )
            how = world.random.choice(self.publishes) if world.now >= publish_at else "untried"
            world.note(self, "publishes", message, how)
            if how in ("confirmed", "unconfirmed"):
                self.broker.publish(message)
            elif how == "late":
                world.later(world.random.choice([0.5, 3, 12]), partial(self.broker.publish, message))
            if how in ("unconfirmed", "late") and copy.marks and not copy.marks.copy:
                message.task.doubles.append(Double.UNCONFIRMED)
            if how != "untried":
                publish_at, rest = (0, 0) if how == "confirmed" else (world.now + rest + 1, min(2 * rest + 1, 7))
            yield
            self.mailbox.append(e.Published(copy.job, how == "confirmed"))

    # Release

    def _release(self):
        dispatcher, world = self.dispatcher, self.world
        while True:
            for _ in range(len(self.mailbox)):
                self._handle(self.mailbox.popleft())
            load = self._load()
            self._carry_out(dispatcher.tick(load, world.now))
            leaving = self.closing and not self.attempts
            if leaving:
                dispatcher.redis.hurry()
            if report := dispatcher.report(load, world.now):
                report.leaving = bool(leaving)
                yield from self._call(report)
            if leaving and self._is_done():
                world.bury(self)
            yield

    def _is_done(self):
        jobs = self.dispatcher.jobs
        unsaved = any(job.custody is Custody.MEMORY for job in jobs.by_id.values())
        to_tell = (self.dispatcher.redis.has_news or jobs[Phase.JOINING]) and not self.trouble
        busy = unsaved or to_tell or self.mailbox or self.loop or self.copies
        return not self.attempts and (not busy or self.world.now > self.closing + 30)

    def _call(self, report):
        trouble = None
        try:
            reply = self.link.call("sync", lambda: self._sync(report))
            event = e.Replied(reply)
            self._note_freed(report)
            if any(joined.standing is Standing.FULL for joined in reply.joined):
                trouble = Outage("full")
        except Outage as error:
            trouble, event = error, e.Failed(isinstance(error, NoReply))
        if self.world.random.random() < 0.3:
            yield
        self.trouble, self.outage = trouble, bool(trouble and self.trouble)
        self._handle(event)

    def _sync(self, report):
        world = self.world
        if report.restore:
            world.declare()
        reply = world.store.sync(report)
        self.heard_at = world.now
        if report.arrivals or report.finishes:
            world.note(self, "sync", report.arrivals, report.finishes, reply.joined)
        for row in report.finishes:
            self.unreported.pop(row.get("owner"), None)
            attempt = self.attempts.get(row.get("lease"))
            assert not attempt, "a lease was freed under its attempt"
        for arrival, joined in zip(report.arrivals, reply.joined, strict=True):
            self.unreported.pop(arrival["owner"], None)
            if delivery := self.received.get(arrival["owner"]):
                delivery.in_line |= joined.standing is Standing.IN_LINE
                delivery.renamed |= joined.standing is Standing.CLASH and delivery.message.task.sent > 1
                delivery.message.task.lent |= "keeper" in arrival
        return reply

    def _note_freed(self, report):
        for lease in [row["lease"] for row in report.finishes if "lease" in row]:
            assert lease not in self.freed, "a lease was freed twice"
            self.freed.add(lease)
            self.unfreed.discard(lease)

    def _handle(self, event):
        effects = self.dispatcher.handle(event, self.world.now)
        reply = getattr(event, "reply", None)
        if effects or not (reply or isinstance(event, e.Rung | e.Failed)):
            self.world.note(self, event, "->", effects)
        self._carry_out(effects)

    def _carry_out(self, effects):
        for effect in effects:
            match effect:
                case e.Dispose():
                    self.loop.append(effect)
                case e.Start():
                    task = self.world.tasks[effect.message.decode()]
                    self.attempts[effect.lease] = Attempt(self, effect.job, task, effect)
                case e.Withdraw():
                    waiting = [one.start for one in self.attempts.values() if one.start and not one.at_gate]
                    for lease in with_followers([effect.lease], waiting):
                        self.mailbox.append(e.Withdrawn(self._withdraw(lease).job))
                case e.Publish():
                    self.world.note(self, effect)
                    task = self.world.tasks[effect.message.decode()]
                    task.moved = True
                    if effect.marks and effect.marks.tried.startswith("*") and Double.UNTRACED not in task.doubles:
                        task.doubles.append(Double.UNTRACED)
                    self.copies.append(effect)
