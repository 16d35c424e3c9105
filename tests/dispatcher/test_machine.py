"""Real dispatchers and scripts under any mix of faults. `ledger.py` lists the doubles that are forgiven."""

import math

from hypothesis import HealthCheck, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from governor.fleet import events as e
from tests.dispatcher.link import FAULTS
from tests.dispatcher.world import World

anyone = st.integers(0, 5)
spans = st.sampled_from([0.3, 1, 4, 7, 18])
moments = st.integers(0, 20)
publishing = st.sampled_from([["confirmed"], ["confirmed", "failed", "unconfirmed", "late"], ["unconfirmed", "late"]])
plots = st.lists(st.sampled_from(["retry_after", "retry_after", "requeue", "reject"]), max_size=2)


class Machine(RuleBasedStateMachine):
    """Each rule ends by letting the fleet run for some moments, so that the next strikes in the midst of things."""

    def __init__(self, redis):
        super().__init__()
        self.redis, self.world, self.failed = redis, None, False

    @initialize(
        seed=st.integers(0, 2**16),
        workers=st.integers(2, 3),
        parks=st.booleans(),
        leases=st.booleans(),
        counts_deliveries=st.booleans(),
        allow=st.booleans(),
        hop=st.sampled_from([math.inf, math.inf, 0.4, 1.5, 6]),
        publishes=publishing,
    )
    def begin(self, **setup):
        self.world = World(self.redis, **setup)
        self.world.doubt = 0.6

    def worker(self, who):
        """As often as not, the one that has just done something."""
        workers, latest = self.world.workers, self.world.latest
        return latest if who > 2 and latest in workers else workers[who % len(workers)]

    def go(self, moments=0, seconds=0):
        world, self.failed = self.world, True
        if all(task.is_over for task in world.tasks.values()):  # a fault in an idle fleet shows nothing
            for _ in range(3):
                plot = world.random.choice([[], [], ["retry_after"]])
                world.send(seconds=world.random.choice([0, 0.3]), acks_late=world.random.random() < 0.4, plot=plot)
        self.world.step(moments)
        self.world.run(seconds)
        self.failed = False

    @rule(
        count=st.integers(1, 6),
        seconds=st.sampled_from([0, 0, 0.3, 0.3, 2]),
        acks_late=st.booleans(),
        plot=plots,
        expires=st.sampled_from([None, None, None, 0.5, 4]),
        then=moments,
    )
    def send(self, count, plot, expires, then, **traits):
        for _ in range(count):
            self.world.send(plot=list(plot), expires=expires and self.world.now + expires, **traits)
        self.go(then)

    @rule(count=st.integers(3, 8), acks_late=st.booleans(), who=anyone, then=moments)
    def send_to_a_worker_whose_pool_fills(self, count, acks_late, who, then):
        self.worker(who).pool = "full"
        self.send(count, [], None, then, acks_late=acks_late)

    @rule(acks_late=st.booleans(), then=moments)
    def send_a_task_that_outlasts_its_lease(self, acks_late, then):
        if not any(task.seconds > 15 for task in self.world.tasks.values()):
            self.send(1, [], None, then, seconds=17, acks_late=acks_late)

    @rule(gap=moments, then=moments)
    def send_twins(self, gap, then):
        task = self.world.send()
        self.go(gap)
        self.world.send(task)
        self.go(then)

    @rule(seconds=spans)
    def wait(self, seconds):
        self.go(seconds=seconds)

    @rule(
        who=st.none() | anyone,
        faults=st.lists(st.sampled_from(FAULTS), min_size=1, unique=True),
        scripts=st.sampled_from([["gate"], ["sync"], ["gate", "sync"]]),
        share=st.sampled_from([0.3, 1]),
        seconds=spans,
        then=moments,
    )
    def spoil_calls(self, who, then, **how):
        for worker in self.world.workers if who is None else [self.worker(who)]:
            worker.link.spoil(**how)
        self.go(then)

    @rule(who=st.none() | anyone, fault=st.sampled_from(FAULTS), crashes=st.booleans(), seconds=spans)
    def sit_through_an_outage(self, who, fault, crashes, seconds):
        victim = self.worker(5)
        for worker in self.world.workers if who is None else [self.worker(who)]:
            worker.link.spoil([fault], ["gate", "sync"], 1, seconds)
        if crashes:
            self.world.bury(victim)
        self.go(seconds=seconds)

    @rule(who=anyone, how=publishing, then=moments)
    def change_publishing(self, who, how, then):
        self.worker(who).publishes = how
        self.go(then)

    @rule(who=anyone, pool=st.sampled_from(["open", "full", "crowded", "stuck"]), then=moments)
    def change_pool(self, who, pool, then):
        self.worker(who).pool = pool
        self.go(then)

    @rule(who=anyone, part=st.sampled_from(["release", "loop", "courier", "pool", None]), seconds=spans, then=moments)
    def stall(self, who, part, seconds, then):
        for name in [part] if part else ["release", "loop", "courier", "pool"]:
            self.worker(who).stalls[name] = self.world.now + seconds
        self.go(then)

    @rule(who=anyone, then=moments)
    def crash(self, who, then):
        self.world.bury(self.worker(who))
        self.go(then)

    @rule(who=anyone, then=moments)
    def close(self, who, then):
        if not (worker := self.worker(who)).closing:
            worker.close()
        self.go(then)

    @rule(who=anyone, then=moments)
    def cancel_or_add_consumer(self, who, then):
        if (worker := self.worker(who)).connected and not (worker.closing or worker.cut):
            worker.consuming = not worker.consuming
            worker.connect()
        self.go(then)

    @rule(who=anyone, then=moments)
    def lose_messages_unawares(self, who, then):
        worker, broker = self.worker(who), self.world.broker
        worker.cut = not broker.leases
        broker.take_back(broker.held_by(worker.name), alive=True)
        self.go(then)

    @rule(who=anyone, gap=moments, then=moments)
    def reconnect(self, who, gap, then):
        if not (worker := self.worker(who)).closing:
            worker.disconnect()
            self.go(gap)
            worker.connect()
        self.go(then)

    @rule(who=anyone, then=moments)
    def refuse_to_extend_leases(self, who, then):
        worker = self.worker(who)
        worker.mailbox.append(e.Expiring([job for job, delivery in worker.deliveries.items() if delivery.kept]))
        self.go(then)

    @rule(then=moments)
    def purge(self, then):
        self.world.purge()
        self.go(then)

    @rule(seconds=spans, then=moments)
    def pause(self, seconds, then):
        self.world.pause(seconds)
        self.go(then)

    @rule(how=st.sampled_from([None, "tight", "full"]), then=moments)
    def limit_memory(self, how, then):
        self.world.limit_memory(how)
        self.go(then)

    @rule(then=moments)
    def lose_the_state_of_redis(self, then):
        if not self.world.route.parks:
            self.world.forget()
        self.go(then)

    @rule(then=moments)
    def heal(self, then):
        self.world.heal()
        self.go(then)

    def teardown(self):
        if self.world:
            try:
                if not self.failed:
                    self.failed = True
                    self.world.settle()
                    self.failed = False
            finally:
                self.world.close()
                if self.failed:
                    note(self.world.story())


def test_whatever_happens_each_task_ends_once_and_nothing_is_left(own_redis):
    options = settings(stateful_step_count=30, suppress_health_check=[HealthCheck.too_slow])
    run_state_machine_as_test(lambda: Machine(own_redis), settings=options)
