"""Two minutes of random faults on each broker. SOAK_SEED and SOAK_SECONDS change the run."""

import os
import random
import signal
import time

import pytest

from lab.process import until
from tests.brokers import KINDS
from tests.contract.judge import LOST_IN_A_BREAK, assert_no_worse_than_celery, await_rest, kill, stop_all
from tests.faults.test_redis import DURABLE, FAULTS
from tests.support import assert_within, one_task, status

RATE, HOP = 30, 2
DECK = [*FAULTS, "scripts", "drop", "freeze", "stop", "kill"]
POOLS = [("--pool", "gevent", "--concurrency", "500")] * 2 + [("--pool", "prefork")]


class Soak:
    def __init__(self, broker, limiter, dice):
        self.broker, self.fleet, self.limiter, self.dice = broker, broker.fleet, limiter, dice
        self.workers = [self.fleet.start(1, *pool)[0] for pool in POOLS]
        self.sent, self.breaks, self.story = 0, [], []

    def run(self, seconds):
        ends, deck = time.monotonic() + seconds, []
        while time.monotonic() < ends:
            if self.sent - len(set(self.fleet.seen())) < 300:
                self.broker.send("call", [(n, self.dice.randrange(5)) for n in range(self.sent, self.sent + 150)])
                self.sent += 150
            # Dealt from a deck, so that even a short run meets every fault.
            deck = deck or self.dice.sample(DECK, len(DECK))
            self.story.append(f"{time.time():.1f} {deck[-1]}")
            self.strike(deck.pop(), self.dice.randrange(len(POOLS)))
            time.sleep(self.dice.uniform(1.5, 4))

    def strike(self, fault, victim):
        worker = self.workers[victim]
        if fault in FAULTS:
            begin, end = FAULTS[fault]
            begin(self.limiter)
            time.sleep(self.dice.uniform(1.5, 3.5) * HOP)
            end(self.limiter)
        elif fault == "scripts":
            self.limiter.client.script_flush()
        elif fault == "drop":
            began = time.time()
            self.broker.interrupt()
            self.breaks.append((began, time.time() + 1))  # a worker takes a moment to notice
        elif fault == "freeze":
            worker.signal_all(signal.SIGSTOP)
            time.sleep(self.dice.uniform(0.5, 7))
            worker.signal_all(signal.SIGCONT)
        else:
            worker.stop() if fault == "stop" else self.breaks.append(kill(worker))
            [self.workers[victim]] = self.fleet.start(1, *POOLS[victim])


@pytest.mark.chaos
@pytest.mark.parametrize("acks_late", [False, True], ids=["early", "late"])
@pytest.mark.parametrize("park", [True, False], ids=["parked", "held"])
@pytest.mark.parametrize("broker", KINDS, indirect=True)
def test_soak(fleet, broker, new_redis, park, acks_late, request):
    if (broker.kind, park) == ("sqs-fifo", True):
        pytest.skip("nothing is parked on a FIFO queue")
    if broker.kind.startswith("sqs"):
        broker.set_visibility(30)  # a worker that is frozen for longer has its messages doubled, limiter or none
    limiter = new_redis(config=DURABLE)
    limits = f'LeakyBucket("{RATE}/s"), SlidingWindowLog("12/s", key="tenant"), Concurrency(5)'
    source = one_task(limits, f"acks_late={acks_late}", "record(n); time.sleep(0.03)")
    fleet.define(source, governor_redis_url=limiter.url, governor_park=park, governor_hop=HOP)
    soak = Soak(broker, limiter, random.Random(os.environ.get("SOAK_SEED", "1") + request.node.name))
    try:
        soak.run(float(os.environ.get("SOAK_SECONDS", 100)))
    finally:
        print(*soak.story, sep="\n")
    assert all(worker.alive for worker in soak.workers)
    # The last fleet stops cleanly, so that what is left unacknowledged belongs to the killed workers.
    stop_all(fleet)
    broker.restore()
    fleet.start(2)
    # With acks_late only kombu's Redis transport can lose a message: one that it has popped and not yet recorded.
    may_lose = len(soak.breaks) * (int(broker.kind == "redis") if acks_late else LOST_IN_A_BREAK)
    await_rest(broker, soak.sent, may_lose, seconds=180)
    until(lambda: status(fleet)["running"] == 0, what="every slot to be free")
    started = len(set(fleet.seen()))
    print(
        f"{soak.sent} tasks, {len(soak.breaks)} breaks, {soak.sent - started} lost, {len(fleet.seen()) - started} again"
    )
    assert_no_worse_than_celery(fleet, soak.sent, soak.breaks, may_lose)
    assert_within(fleet.times(), RATE)
