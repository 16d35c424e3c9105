"""Redis restarts from a snapshot, and the processes that outlive it restore what it lost."""

import asyncio
import os

import pytest

from governor import Concurrency, FixedWindow, LeakyBucket, Policy, SlidingWindowCounter, SlidingWindowLog, TokenBucket
from governor.store import journal
from governor.store.records import Ask, Renewal, Ruling
from governor.store.store import encode, nonce
from tests.store.bench import Bench, S


class Deployment:
    """Processes that share one policy, one clock and a Redis of their own."""

    def __init__(self, redis, *limits, **options):
        self.redis, self._limits, self._options, self._processes = redis, limits, options, []

    def start_process(self):
        process = Bench(self.redis, *self._limits, namespace="rollback", **self._options)
        self._processes.append(process)
        process.now = self._processes[0].now
        return process

    def advance_clock(self, seconds):
        for process in self._processes:
            process.now += round(seconds * S)

    def restart_redis(self):
        self.redis.kill()
        self.redis.launch()
        self.advance_clock(2)


@pytest.fixture(params=["info", "no-info"])
def server(request, new_redis):
    return new_redis(config='save ""\nrename-command INFO ""\n') if request.param == "no-info" else new_redis()


@pytest.mark.parametrize("algorithm", [FixedWindow, SlidingWindowLog, SlidingWindowCounter, TokenBucket])
def test_each_key_keeps_exactly_what_it_had_left(redis, caplog, algorithm):
    deployment = Deployment(redis, algorithm("20/d", key="tenant"))
    process = deployment.start_process()
    assert process.admitted(3, tenant="a") == 3
    redis.client.save()
    assert (process.admitted(9, tenant="a"), process.admitted(30, tenant="b")) == (9, 20)
    deployment.restart_redis()
    assert [process.admitted(30, tenant=tenant) for tenant in "abc"] == [8, 0, 20]
    assert "Redis lost recent writes" in caplog.text


def test_costs_and_spacing_are_restored(redis):
    deployment = Deployment(redis, FixedWindow("100/d", cost="n"), LeakyBucket("1/m", key="tenant"))
    process = deployment.start_process()
    redis.client.save()
    assert process.admitted(1, n=30, tenant="a") == 1
    process.store.settle(process.demand(n=45, tenant="other").text, process.now)
    deployment.restart_redis()
    assert [process.admitted(1, n=n, tenant=tenant) for n, tenant in [(1, "a"), (26, "b"), (25, "b")]] == [0, 0, 1]


def test_a_restart_that_loses_nothing_costs_nothing(server, caplog):
    deployment = Deployment(server, FixedWindow("20/d"))
    process = deployment.start_process()
    assert process.admitted(5) == 5
    server.client.save()
    deployment.restart_redis()
    assert process.admitted(30) == 15
    assert "lost" not in caplog.text


def test_repeated_restarts_from_one_snapshot(redis):
    deployment = Deployment(redis, FixedWindow("20/d"))
    process = deployment.start_process()
    redis.client.save()
    for _ in range(3):
        assert process.admitted(5) == 5
        deployment.restart_redis()
    assert process.admitted(30) == 5


@pytest.mark.parametrize(("on_outage", "expected_counts"), [("defer", [13, 13]), ("allow", [20, 20])])
def test_charges_of_a_dead_process_count_against_every_key(redis, caplog, on_outage, expected_counts):
    deployment = Deployment(redis, FixedWindow("20/d", key="tenant"), on_outage=on_outage)
    survivor, dead = deployment.start_process(), deployment.start_process()
    redis.client.save()
    assert dead.admitted(7, tenant="a") == 7
    survivor.declarer.declare(survivor.policies)
    deployment.restart_redis()
    assert [survivor.admitted(30, tenant=tenant) for tenant in "ab"] == expected_counts
    assert ("count against every key" in caplog.text) == (on_outage == "defer")
    survivor.overrides.resume()
    assert survivor.admitted(30, tenant="c") == 20


def test_a_worker_remembers_a_policy_that_only_callers_use(redis):
    deployment = Deployment(redis, FixedWindow("20/d"))
    caller, worker = deployment.start_process(), deployment.start_process()
    worker.deploy(Policy("other", FixedWindow("1/s")))
    redis.client.save()
    assert caller.admitted(15) == 15
    worker.declarer.declare(worker.policies)
    deployment.restart_redis()
    worker.declarer.declare(worker.policies)
    assert deployment.start_process().admitted(30) == 5


def test_a_key_with_its_own_rate_is_restored(redis):
    deployment = Deployment(redis, FixedWindow(lambda arguments: f"{arguments['tenant']}/d", key="tenant"))
    process = deployment.start_process()
    redis.client.save()
    assert process.admitted(4, tenant=10) == 4
    deployment.restart_redis()
    assert [process.admitted(30, tenant=tenant) for tenant in (10, 7)] == [6, 7]


def test_a_late_process_replays_nothing_twice(redis):
    deployment = Deployment(redis, FixedWindow("20/d", key="tenant"))
    early, late = deployment.start_process(), deployment.start_process()
    redis.client.save()
    assert (late.admitted(7, tenant="a"), early.admitted(1, tenant="a")) == (7, 1)
    deployment.restart_redis()
    assert early.admitted(2, tenant="a") == 2
    deployment.advance_clock(60)
    assert [late.admitted(30, tenant=tenant) for tenant in "ab"] == [10, 20]


def test_charges_that_overflow_the_journal_still_count(redis, monkeypatch):
    monkeypatch.setattr(journal, "SLOT_COUNT", 4)
    deployment = Deployment(redis, FixedWindow("20/d"))
    process = deployment.start_process()
    redis.client.save()
    assert process.admitted(15) == 15
    deployment.restart_redis()
    assert process.admitted(30) == 5


def test_a_worker_restores_the_charges_of_its_pool_process(redis):
    deployment = Deployment(redis, FixedWindow("20/d"))
    worker = deployment.start_process()
    redis.client.save()
    if not (child_id := os.fork()):
        try:
            os._exit(worker.admitted(12))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1]) == 12
    deployment.restart_redis()
    assert worker.admitted(30) == 8


def test_an_asyncio_caller_restores_its_charges(redis):
    deployment = Deployment(redis, FixedWindow("5/d"))
    process = deployment.start_process()

    async def count_admitted(call_count):
        answers = [await process.store.gate_async(Ask(process.demand().text, nonce())) for _ in range(call_count)]
        return sum(answer.outcome is Ruling.OK for answer in answers)

    redis.client.save()
    assert asyncio.run(count_admitted(3)) == 3
    deployment.restart_redis()
    assert asyncio.run(count_admitted(9)) == 2


def test_nothing_is_admitted_before_the_workers_have_reported(server):
    deployment = Deployment(server, FixedWindow("20/d"))
    uninformed, worker = deployment.start_process(), deployment.start_process()
    assert uninformed.admitted(1) == 1
    worker.sync()
    server.client.save()
    assert worker.admitted(14) == 14
    deployment.restart_redis()
    assert uninformed.admitted(30) == 0
    worker.sync(restore=True)
    assert uninformed.admitted(30) == 5


def test_a_dead_worker_is_awaited_for_three_seconds(redis):
    deployment = Deployment(redis, FixedWindow("20/d"))
    process = deployment.start_process()
    process.sync(holder="dead")
    redis.client.save()
    deployment.restart_redis()
    assert process.ask().wait == 3 * S
    deployment.advance_clock(3)
    assert process.admitted(30) == 20


def test_a_slot_that_was_rolled_back_is_not_given_away(redis):
    deployment = Deployment(redis, Concurrency(1))
    worker, other = deployment.start_process(), deployment.start_process()
    worker.sync()
    redis.client.save()
    assert worker.admitted(1, lease="running") == 1
    deployment.restart_redis()
    assert worker.sync().stranger
    assert other.admitted(1, lease="second") == 0
    worker.sync(restore=True, renewals=[Renewal(lease="running", demand=worker.demand().text)])
    deployment.advance_clock(5)
    assert other.admitted(1, lease="second") == 0


@pytest.mark.parametrize("is_empty", [False, True])
def test_pauses_and_overrides_are_restored(redis, is_empty):
    deployment = Deployment(redis, FixedWindow("9/s", key="tenant"))
    worker, operator = deployment.start_process(), deployment.start_process()
    operator.overrides.pause("resumed")
    operator.overrides.set("1/s", key="unset")
    if not is_empty:
        redis.client.save()
    operator.overrides.resume("resumed")
    operator.overrides.unset(key="unset")
    operator.overrides.pause("paused")
    operator.overrides.pause("expired", 1)
    operator.overrides.set("2/s", key="lowered")
    worker.declarer.declare(worker.policies)
    deployment.restart_redis()
    worker.declarer.declare(worker.policies)
    deployment.advance_clock(5)
    expected = {"resumed": 9, "unset": 9, "paused": 0, "expired": 9, "lowered": 2}
    assert {tenant: worker.admitted(20, tenant=tenant) for tenant in expected} == expected


def test_a_late_process_does_not_undo_a_newer_command(redis):
    deployment = Deployment(redis, FixedWindow("9/s"))
    late, operator = deployment.start_process(), deployment.start_process()
    redis.client.save()
    late.overrides.pause()
    deployment.restart_redis()
    operator.overrides.resume()
    assert late.admitted(20) == 9


def test_a_state_made_before_an_empty_restart_was_noticed_counts_as_spent(redis):
    deployment = Deployment(redis, FixedWindow("20/d"))
    survivor, newcomer = deployment.start_process(), deployment.start_process()
    assert survivor.admitted(20) == 20
    deployment.restart_redis()
    newcomer.deploy(*newcomer.policies)
    assert newcomer.admitted(1) == 1  # nothing can tell it of the loss
    deployment.advance_clock(1)
    survivor.declarer.declare(survivor.policies)
    assert newcomer.admitted(20) == 0


def test_preallocated_starts_are_charged_once_after_a_rollback(redis):
    deployment = Deployment(redis, FixedWindow("200/d"))
    worker = deployment.start_process()
    demand = worker.demand().text
    redis.client.save()
    assert worker.store.run("advance", "worker", "[]", encode([("preallocation", demand, "lane", 20)]), "[]")[1] == 20
    deployment.restart_redis()
    for _ in range(2):
        worker.store.run("advance", "worker", encode([("preallocation", 15, demand)]), "[]", "[]")
    assert worker.admitted(200) == 185
