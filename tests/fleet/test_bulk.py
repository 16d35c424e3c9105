"""Deep queues, which are read from a Redis broker in batches."""

import pytest

from governor import Governor, Policy, TokenBucket
from lab.process import until
from tests.contract.judge import stop_all
from tests.support import await_waiting, one_task, sample

COUNT = 1200


@pytest.mark.parametrize(
    ("pool", "options"),
    [("prefork", {"global_keyprefix": "shop:"}), ("gevent", {})],
)
@pytest.mark.parametrize("park", [False, True], ids=["held", "parked"])
@pytest.mark.chaos
def test_it_keeps_its_order_and_comes_back_whole_from_a_stop(fleet, redis, pool, options, park):
    fleet.define(one_task('TokenBucket("1000/s")'), governor_park=park, broker_transport_options=options)
    governor = Governor(fleet.app, [Policy("api", TokenBucket("1000/s"))])
    governor.pause("api")
    low = fleet.send("call", range(COUNT // 2, COUNT), priority=6)
    high = fleet.send("call", range(COUNT // 2))
    fleet.send("plain", ["other"], priority=6)
    fleet.start(1, "--pool", pool, "--prefetch-multiplier", "50")  # a green pool reads nothing for 2 s if that fills
    await_waiting(fleet, COUNT)
    fleet.wait(1, "plain")
    assert "cmdstat_lindex" in redis.client.info("commandstats"), "no batch was read"
    assert [task.id for task in governor.waiting("api", limit=COUNT)] == [result.id for result in (*high, *low)]
    stop_all(fleet)
    left = redis.client.keys("*:held:*")  # these count as waiting while their messages are on the way
    fleet.start(1, "--pool", "solo")
    until(lambda: not (left and redis.client.exists(*left)))
    await_waiting(fleet, COUNT)
    governor.resume("api")
    fleet.wait(COUNT)
    assert sorted(map(int, fleet.seen())) == list(range(COUNT))
    assert max(abs(int(n) - index) for index, n in enumerate(fleet.seen())) <= 10, fleet.seen()


@pytest.mark.chaos
def test_under_the_limit_it_keeps_to_the_prefetch_and_gives_other_queues_their_turn(fleet, redis):
    fleet.define(one_task('TokenBucket("100000/s")', body="record(n); time.sleep(0.005)"), task_acks_late=True)
    fleet.send("call", range(COUNT))
    [worker] = fleet.start(1, "-Q", "celery,side")
    fleet.wait(150)
    assert "cmdstat_lindex" in redis.client.info("commandstats"), "no batch was read"
    assert max(redis.client.hlen("unacked") for _ in range(200)) <= 8
    fleet.send("plain", range(20), queue="side")
    before = len(fleet.seen())
    fleet.wait(20, "plain")
    assert sum(at < fleet.times("plain")[-1] for at in fleet.times()) < before + 50
    worker.stop()
    fleet.start(1)
    fleet.wait(COUNT)
    stop_all(fleet)
    assert sorted(map(int, fleet.seen())) == list(range(COUNT))


@pytest.mark.chaos
def test_a_worker_that_is_told_not_to_prefetch_reads_no_batch(fleet, redis):
    fleet.define(one_task('TokenBucket("100000/s")'), worker_disable_prefetch=True)
    fleet.send("call", range(200))
    fleet.start(1)
    fleet.wait(200)
    assert "cmdstat_lindex" not in redis.client.info("commandstats")


@pytest.mark.parametrize("options", sample({"global_keyprefix": "shop:"}, chaos=[{}]))
def test_every_message_is_acknowledged_though_a_connection_breaks(fleet, redis, options):
    fleet.define(one_task('TokenBucket("100000/s")'), broker_transport_options=options)
    fleet.start(1)
    prefix = options.get("global_keyprefix", "")
    for total in (100, 200):
        fleet.send("call", range(total - 100, total))
        fleet.wait(total)
        until(lambda: not redis.client.exists(prefix + "unacked", prefix + "unacked_index"))
        [client, *_] = [client for client in redis.client.client_list() if client["cmd"] == "zrem"]
        redis.client.client_kill_filter(_id=client["id"])
    assert len(fleet.seen()) == 200
