"""A client that is silent but connected keeps its slots and its running tasks; one that has disconnected does not."""

import pytest

from governor import Concurrency, LeakyBucket
from governor.store.liveness import LivenessSubscription, create_lease_id
from governor.store.records import Ask, Finish, Outcome, Report, Ruling, Ticket
from governor.store.store import nonce
from lab.process import until
from tests.store.bench import Bench


@pytest.fixture
def subscribe(stack):
    def create_subscription(bench, client_id):
        subscription = LivenessSubscription(bench.store, client_id)
        subscription.ensure_subscribed()
        stack.callback(subscription.close)
        return subscription

    return create_subscription


def disconnect(bench, subscription, client_id):
    subscription.close()
    until(lambda: bench.redis.pubsub_numsub(f"{bench.store.prefix}alive:{client_id}")[0][1] == 0)


def start_parked_task(bench, lease_id, **options):
    bench.park("task")
    [turn] = bench.sync(holder="blocked", liveness_timeout=options.pop("liveness_timeout", 0)).turns
    ticket = Ticket(turn.ticket, turn.owner, parked=True, **{"rerun": True, "redelivery_timeout": 3600} | options)
    ask = Ask(turn.demand, nonce(), lease_id, ticket=ticket)
    assert bench.store.gate(ask).outcome is Ruling.OK
    return turn, ask


def test_a_slot_stays_taken_until_its_blocked_client_disconnects(shared_redis, subscribe):
    bench = Bench(shared_redis, Concurrency(1))
    subscription = subscribe(bench, "blocked")
    assert bench.ask(create_lease_id("blocked")).outcome is Ruling.OK
    assert bench.at(7200).ask("other").outcome is Ruling.WAIT
    disconnect(bench, subscription, "blocked")
    assert bench.ask("other").outcome is Ruling.OK


def test_a_lease_that_a_responsive_client_does_not_renew_expires(shared_redis, subscribe):
    bench = Bench(shared_redis, Concurrency(1))
    subscribe(bench, "worker")
    bench.ask(create_lease_id("worker"))
    bench.at(16).sync()
    assert bench.ask("other").outcome is Ruling.OK


def test_a_client_that_resumes_renews_all_of_its_expired_leases(shared_redis, subscribe):
    bench = Bench(shared_redis, Concurrency(2))
    subscribe(bench, "worker")
    lease_ids = [create_lease_id("worker") for _ in range(2)]
    assert [bench.ask(lease_id).outcome for lease_id in lease_ids] == [Ruling.OK] * 2
    bench.at(60).sync(renewals=[{"lease": lease_id, "demand": bench.demand().text} for lease_id in lease_ids])
    assert bench.ask("other").outcome is Ruling.WAIT


def test_a_running_task_is_redelivered_when_its_worker_disconnects(shared_redis, subscribe):
    bench = Bench(shared_redis, LeakyBucket("10/s"))
    subscription = subscribe(bench, "blocked")
    start_parked_task(bench, create_lease_id("blocked"))
    assert bench.at(600).sync().turns == []
    disconnect(bench, subscription, "blocked")
    [turn] = bench.at(604).sync().turns
    assert (turn.delivery_count, turn.is_interrupted) == (1, True)


def test_a_running_task_is_redelivered_at_the_visibility_timeout_and_a_late_result_ends_it(shared_redis, subscribe):
    bench = Bench(shared_redis, LeakyBucket("10/s"))
    subscribe(bench, "blocked")
    turn, _ = start_parked_task(bench, create_lease_id("blocked"), redelivery_timeout=100)
    bench.at(99).sync(free=0)
    assert bench.redis.hget(f"{bench.store.prefix}policy:api", "waiting") == b"0"
    bench.at(103).sync(free=0)
    assert bench.redis.hget(f"{bench.store.prefix}policy:api", "waiting") == b"1"
    bench.store.sync(Report(finishes=[Finish(ticket=turn.ticket, owner=turn.owner, outcome=Outcome.ENDED)]))
    assert "messages" not in bench.stored()


def test_a_client_that_may_not_subscribe_counts_as_alive_until_its_timeout(redis, subscribe):
    redis.client.execute_command("ACL", "SETUSER", "default", "resetchannels")
    bench = Bench(redis, LeakyBucket("10/s"))
    subscribe(bench, "blocked")
    start_parked_task(bench, create_lease_id("blocked"), liveness_timeout=3600)
    assert bench.at(600).sync().turns == []
    assert 3500 < redis.client.ttl(f"{bench.store.prefix}alive:blocked") <= 3600
    bench.sync(holder="blocked", queues=(), leaving=True)
    assert len(bench.at(604).sync().turns) == 1


def test_an_attempt_may_repeat_its_call_after_its_idempotency_record_has_expired(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("10/s"), Concurrency(1))
    _, ask = start_parked_task(bench, "lease", rerun=False)
    assert bench.redis.delete(f"{bench.store.prefix}receipt:{ask.id}")
    assert bench.at(10).store.gate(ask).outcome is Ruling.OK
    assert bench.store.gate(ask._replace(id=nonce(), lease="another attempt")).outcome is Ruling.GONE


def test_a_client_learns_that_redis_has_lost_its_latest_calls(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("10/s"))
    bench.sync(number=1)
    assert not bench.sync(number=2, answered_number=1).stranger
    assert bench.sync(number=9, answered_number=8).stranger
