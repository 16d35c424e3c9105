"""Races that once lost or doubled a task, each played out step by step."""

import msgpack
import pytest

from governor.fleet import events as e
from governor.fleet.dispatcher import GRACE
from governor.fleet.job import Phase
from governor.store.connection import NoReply
from tests.dispatcher.worker import SCOPE
from tests.dispatcher.world import World


@pytest.fixture
def new_world(own_redis, stack):
    def build(**setup):
        world = World(own_redis, **setup)
        stack.callback(world.close)
        world.workers[1].consuming = False
        world.workers[1].connect()
        return world, *world.workers

    return build


def wait_for(world, condition):
    ends = world.now + 60
    while world.now < ends:
        if condition():
            return
        world.step(1)
    raise AssertionError(world.story())


def cut_off(worker, fault="refused", scripts=("gate", "sync")):
    worker.link.spoil([fault], scripts, 1, 3600)


def hand_queue_to(world, worker):
    """The others are left unaware, so they keep what they have."""
    for other in world.workers:
        other.cut = False
        other.consuming = other is worker
    worker.connect()


def assert_it_ends_once(world, task):
    world.settle()
    assert (task.ended, task.died) == (1, 0), world.story()


def test_a_late_report_of_an_attempt_spares_the_message_that_it_requeued(new_world):
    world, first, second = new_world(parks=True)
    world.limit_memory("tight")
    world.pause(1)
    task = world.send(acks_late=True, plot=["requeue"], seconds=0.3)
    wait_for(world, lambda: task.begun)
    world.limit_memory(None)
    world.pause(5)
    cut_off(first)
    hand_queue_to(world, second)
    wait_for(world, world.parked)
    assert_it_ends_once(world, task)


def test_the_report_of_an_attempt_that_lapsed_ends_its_task(new_world):
    world, first, _ = new_world(parks=True)
    world.pause(1)
    task = world.send(acks_late=True, seconds=2)
    wait_for(world, lambda: task.begun)
    world.pause(25)
    cut_off(first)
    world.run(20)
    assert world.redis.zcard(world.store.prefix + "out") == 0
    assert_it_ends_once(world, task)


def test_an_original_that_never_reached_the_line_knows_its_unconfirmed_copy(new_world):
    world, first, second = new_world(hop=1.5, publishes=["unconfirmed"])
    cut_off(first)
    task = world.send()
    wait_for(world, lambda: first.deliveries)
    hand_queue_to(world, second)
    wait_for(world, lambda: task.ended)
    assert_it_ends_once(world, task)


def test_a_task_held_in_memory_keeps_its_ticket_while_a_copy_may_be_out(new_world):
    world, first, _ = new_world(publishes=["unconfirmed"])
    task = world.send(plot=["retry_after"])
    wait_for(world, lambda: task.begun)
    hand_queue_to(world, world.workers[1])
    world.workers[1].stalls["loop"] = world.now + 3600
    wait_for(world, lambda: world.broker.ready and any(attempt.ticket for attempt in first.attempts.values()))
    cut_off(first, scripts=["gate"])
    world.run(3)
    assert_it_ends_once(world, task)


def test_a_task_that_must_run_again_survives_a_hop_in_an_outage(new_world):
    world, first, second = new_world(hop=1.5)
    world.pause(3)
    task = world.send(acks_late=True, seconds=2, plot=["requeue"])
    wait_for(world, lambda: task.begun)
    cut_off(second)
    world.bury(first)
    hand_queue_to(world, second)
    wait_for(world, lambda: second.dispatcher.jobs[Phase.HOPPING])
    assert_it_ends_once(world, task)


def test_a_redelivery_that_started_is_not_run_again_by_its_unconfirmed_copy(new_world):
    world, first, second = new_world(hop=1.5, publishes=["unconfirmed"])
    world.pause(1)
    task = world.send()
    wait_for(world, lambda: first.deliveries)
    cut_off(second)
    world.bury(first)
    hand_queue_to(world, second)
    wait_for(world, lambda: second.dispatcher.jobs[Phase.HOPPING])
    second.consuming = False
    second.link.mend()
    wait_for(world, lambda: task.ended)
    assert world.broker.ready
    assert_it_ends_once(world, task)


def test_a_redelivery_that_may_be_parked_is_not_let_through_in_an_outage(new_world):
    world, first, second = new_world(parks=True, allow=True)
    world.pause(5)
    task = world.send()
    wait_for(world, world.parked)
    cut_off(second)
    world.bury(first)
    hand_queue_to(world, second)
    world.run(2)
    assert second.received
    assert_it_ends_once(world, task)


def test_a_copy_is_not_let_through_in_an_outage_since_its_original_may_come_back(new_world):
    world, first, second = new_world(hop=1.5, allow=True)
    world.pause(5)
    task = world.send()
    wait_for(world, lambda: first.copies)
    first.stalls["loop"] = world.now + 3600
    wait_for(world, lambda: world.broker.ready)
    cut_off(second)
    world.bury(first)
    hand_queue_to(world, second)
    world.run(2)
    assert len(second.received) >= 2
    assert_it_ends_once(world, task)


@pytest.mark.parametrize("heard", [True, False], ids=["lent", "perhaps lent"])
@pytest.mark.parametrize("acks_late", [False, True])
def test_a_borrowed_task_runs_once_though_redis_forgets_it_before_its_keeper_hears(new_world, acks_late, heard):
    world, first, second = new_world()
    first.pool = "full"
    world.pause(1)
    task = world.send(acks_late=acks_late)
    wait_for(world, lambda: first.dispatcher.jobs[Phase.WAITING])
    second.consuming = True
    second.connect()
    sync = first._sync

    def lose_the_reply_to_a_loan(report):
        reply = sync(report)
        if not heard and any("keeper" in arrival for arrival in report.arrivals):
            raise NoReply("lost")
        return reply

    first._sync = lose_the_reply_to_a_loan
    wait_for(world, lambda: task.lent)
    cut_off(first)
    wait_for(world, lambda: task.ended)
    world.run(1)
    world.forget()
    first._sync = sync
    assert_it_ends_once(world, task)


def test_twins_that_both_wait_outlive_a_deploy(new_world):
    world, first, second = new_world(hop=6)
    world.pause(12)
    task = world.send()
    world.run(2)
    world.send(task)
    world.run(5)  # only the first is due to hop by now
    first.close()
    hand_queue_to(world, second)
    world.settle()
    assert task.ended == 2, world.story()


@pytest.mark.parametrize("parks", [False, True])
def test_a_turn_that_is_handed_back_takes_the_later_ones_with_it(new_world, parks):
    world, first, _ = new_world(parks=parks)
    world.pause(1)
    for _ in range(6):
        world.send()
    world.run(0.5)
    first.stalls["pool"] = world.now + 3600
    wait_for(world, lambda: len(first.attempts) == 2)
    earlier, later = first.attempts.values()
    wait_for(world, lambda: later.lease not in first.attempts)
    assert earlier.lease not in first.attempts
    assert world.now < later.start.at + GRACE, "it stayed until it was late itself"
    world.settle()


def test_a_worker_polls_though_its_time_for_that_came_during_another_call(new_world):
    world, first, _ = new_world()
    world.pause(30)
    world.send()
    wait_for(world, lambda: first.dispatcher.jobs[Phase.WAITING])
    dispatcher, load = first.dispatcher, first._load()
    for wants_poll, seconds in ((True, 0), (False, 0.5)):
        world.now += 0.5 * wants_poll
        dispatcher.redis.hurry()
        report = dispatcher.report(load, world.now)
        assert report.wants_poll == wants_poll
        reply = world.store.sync(report)
        world.now += seconds
        dispatcher.handle(e.Replied(reply), world.now)
    assert dispatcher.report(load, world.now).wants_poll


def test_a_pool_that_is_stuck_hands_back_turns_that_are_yet_to_come(new_world):
    world, first, second = new_world(parks=True)
    world.pause(1)
    task = world.send()
    wait_for(world, lambda: any(attempt.ticket for attempt in first.attempts.values()))
    [attempt] = first.attempts.values()
    first.pool = "stuck"
    hand_queue_to(world, second)
    wait_for(world, lambda: not first.attempts)
    assert world.now < attempt.start.at + GRACE
    wait_for(world, lambda: task.ended)
    assert task.admitted_by == {second.name}


def test_a_parked_task_that_goes_back_to_the_broker_survives_a_redelivery(new_world):
    world, first, second = new_world(parks=True)
    world.pause(1)
    task = world.send(plot=["retry_after"], seconds=0.3)
    world.broker.ready[0].redelivered = True  # so Redis remembers that it was parked
    wait_for(world, lambda: task.begun)
    cut_off(first, scripts=["gate"])
    first.cut = True
    wait_for(world, lambda: world.broker.ready)
    world.broker.ready[0].redelivered = True
    hand_queue_to(world, second)
    assert_it_ends_once(world, task)


def test_a_call_to_park_that_arrives_after_the_task_ran_parks_nothing(new_world):
    world, first, second = new_world(parks=True)
    world.pause(1)
    task = world.send()
    wait_for(
        world, lambda: first.dispatcher.jobs[Phase.JOINING] or any(isinstance(m, e.Arrived) for m in first.mailbox)
    )
    first.link.delays = [12]
    cut_off(first, "late")
    wait_for(world, lambda: any(job.maybe_parked for job in first.dispatcher.jobs.by_id.values()))
    cut_off(first)
    world.bury(first)
    hand_queue_to(world, second)
    wait_for(world, lambda: task.ended)
    world.pause(15)
    assert_it_ends_once(world, task)


def test_a_keeper_rests_from_lending_while_redis_has_no_room(new_world):
    world, first, second = new_world()
    first.pool, second.consuming = "full", True
    second.connect()
    second.stalls["loop"] = world.now + 3600
    world.limit_memory("tight")
    world.pause(0.2)
    task = world.send()
    world.run(5)
    assert 1 <= world.story().count("NO_ROOM") <= 6
    assert_it_ends_once(world, task)


@pytest.mark.parametrize("redelivered", [False, True])
def test_a_task_whose_repeated_call_outlived_its_receipt_survives_a_hop(new_world, redelivered):
    """The first call used the ticket up and its reply was lost, so the repeat is told that the ticket is gone."""
    world, first, _ = new_world(hop=1.5)
    world.pause(0.5 if redelivered else 2)  # only a redelivery or a copy has its start remembered
    task, gate = world.send(), world.store.gate
    world.broker.ready[0].redelivered = redelivered

    def repeat_late(ask):
        world.store.gate = gate
        gate(ask)
        world.redis.delete(*world.redis.keys("*:receipt:*"))
        first.link.spoil(["refused"], ["sync"], 1, 4)
        return gate(ask)

    world.store.gate = repeat_late
    wait_for(world, lambda: world.store.gate is gate)
    world.run(5)
    assert_it_ends_once(world, task)


def test_a_purge_reaches_a_task_whose_copy_is_long_in_the_queue(new_world):
    world, first, _ = new_world(hop=1.5)
    world.pause(20)
    task = world.send()
    wait_for(world, lambda: first.dispatcher.jobs[Phase.WAITING])
    first.cut = True
    world.run(15)
    assert world.broker.ready and not world.redis.keys("*:tickets")
    world.purge()
    assert_it_ends_once(world, task)
    assert "fails" in world.story()


def test_a_copy_whose_charge_is_handed_back_keeps_its_place(new_world):
    world, first, _ = new_world(hop=1.5)
    world.pause(5)
    task, gate = world.send(), world.store.gate

    def stall_and_pause(ask):
        world.store.gate, answer = gate, gate(ask)
        first.stalls["pool"] = world.now + 0.1
        world.pause(30)
        return answer

    world.store.gate = stall_and_pause
    wait_for(world, lambda: world.store.gate is gate)
    world.run(1)
    assert not task.begun
    [ticket] = world.redis.hvals(f"{world.store.prefix}tickets")
    assert world.now - msgpack.unpackb(ticket)[3] / 1e6 > 5


def test_a_purge_reaches_the_turns_that_are_given_while_it_runs(new_world):
    world, first, _ = new_world()
    world.pause(3)
    tasks = [world.send() for _ in range(60)]
    wait_for(world, lambda: len(first.dispatcher.jobs[Phase.WAITING]) == 60)
    batches = world.store.recall("api", "", [SCOPE], "purged api")
    next(batches), next(batches)
    first.stalls["pool"], first.dispatcher.report = world.now + 5, without_ends(first.dispatcher.report)
    wait_for(world, lambda: any(not attempt.fails for attempt in first.attempts.values()))
    list(batches)
    del first.dispatcher.report
    world.settle()
    assert world.story().count(" fails") == len(tasks)


def without_ends(report):
    return lambda load, now: report(load._replace(ends=0), now)
