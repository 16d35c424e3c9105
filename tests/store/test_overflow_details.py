"""The policy, limit and wait that an overflow reports."""

import pickle

import pytest
from celery import Celery

from governor import Concurrency, LeakyBucket, Overflow, Policy, SlidingWindowLog, TokenBucket
from governor.errors import error_of
from tests.store.bench import Bench, S


@pytest.fixture
def overflow(monkeypatch):
    """Enqueues one more task on a bench, and returns the (policy, limit, retry_in) of its overflow."""

    def enqueue(bench, **options):
        replies, sync = [], bench.store.sync
        monkeypatch.setattr(bench.store, "sync", lambda report: replies.append(sync(report)) or replies[-1])
        assert bench.park("last", **options).startswith("overflow")
        [(_, failure_reason)] = replies[-1].joined
        return get_details(error_of(failure_reason))

    return enqueue


def get_details(error):
    assert isinstance(error, Overflow)
    return error.policy, error.limit, error.retry_in


def test_max_wait_reports_the_slowest_limit(shared_redis, overflow):
    limits = TokenBucket("100/s", name="burst"), SlidingWindowLog("1/m", name="per minute")
    bench = Bench(shared_redis, *limits, max_wait=5)
    assert bench.admitted(1) == 1
    assert overflow(bench.at(20)) == ("api", "per minute", pytest.approx(40, abs=0.1))
    assert bench.at(60.1).admitted(1) == 1


def test_max_waiting_counts_the_tasks_ahead(shared_redis, overflow):
    bench = Bench(shared_redis, LeakyBucket("1/s"), max_waiting=3)
    assert bench.admitted(1) == 1
    assert [bench.park(f"t{index}") for index in range(3)] == ["in_line"] * 3
    assert overflow(bench) == ("api", "rate", pytest.approx(4, abs=0.1))


def test_a_concurrency_limit_has_no_retry_time(shared_redis, overflow):
    bench = Bench(shared_redis, TokenBucket("100/s"), Concurrency(1, name="connections"), max_waiting=0)
    assert bench.admitted(1, lease="running") == 1
    assert overflow(bench) == ("api", "connections", None)


@pytest.mark.parametrize(("seconds", "expected"), [(30, pytest.approx(30, abs=0.1)), (None, None)])
def test_a_pause_is_not_a_limit(shared_redis, overflow, seconds, expected):
    bench = Bench(shared_redis, LeakyBucket("1/s"), max_waiting=0)
    assert bench.admitted(1) == 1
    bench.overrides.pause(None, seconds)
    assert overflow(bench) == ("api", None, expected)


def test_expires_names_the_policy_that_the_task_waits_for(shared_redis, overflow):
    bench = Bench(shared_redis, TokenBucket("100/s"))
    bench.deploy(*bench.policies, Policy("slow", SlidingWindowLog("1/m")))
    assert bench.admitted(1) == 1
    assert overflow(bench, extra={"expires": bench.now + 5 * S}) == ("slow", "rate", pytest.approx(60, abs=0.1))


def test_a_deadline_that_passes_in_the_wait_queue_has_details_but_stores_none(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("1/s"), max_wait=2)
    assert bench.park("t") == "in_line"
    bench.overrides.pause(None, 30)
    [turn] = bench.at(10).sync().turns
    assert get_details(error_of(turn.verdict)) == ("api", None, pytest.approx(20, abs=0.1))
    [stored_entry] = bench.redis.hvals(bench.store.prefix + "tickets")
    assert stored_entry.count(b"\xacmax_wait api") == 2  # the two reasons as MessagePack strings, which 0.1.0 reads


def test_a_reason_with_no_details():
    assert get_details(error_of("max_wait my api")) == ("my api", None, None)


@pytest.mark.parametrize("serializer", ["json", "msgpack", "pickle"])
def test_details_survive_a_result_backend(serializer):
    app = Celery(backend="cache+memory://", set_as_current=False)
    app.conf.update(result_serializer=serializer, result_accept_content=[serializer])
    error = pickle.loads(pickle.dumps(error_of("max_wait api\ntokens 1500000")))
    app.backend.mark_as_failure(f"id-{serializer}", error)
    restored = app.AsyncResult(f"id-{serializer}").result
    assert get_details(restored) == ("api", "tokens", 1.5)
    assert str(restored) == "policy 'api': the wait would be longer than max_wait"


def test_a_result_that_an_older_release_stored_has_no_details(app):
    stored = {"exc_type": "Overflow", "exc_message": ["too many"], "exc_module": "governor.errors"}
    restored = app.backend.exception_to_python(stored)
    assert (str(restored), get_details(restored)) == ("too many", (None, None, None))
