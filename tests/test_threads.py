"""No thread fails silently, and none leaves a caller waiting."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import governor
from governor import Concurrency, Governor, LeakyBucket, Policy, StoreError
from governor.admit.waiters import Waiters
from governor.threads import SharedInstances, start_thread


def test_every_thread_starts_under_the_supervisor():
    paths = Path(governor.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if re.search(r"\b(Thread|Timer)\(", path.read_text())] == ["threads.py"]


def test_a_failure_is_logged_and_handled(caplog):
    errors = []
    start_thread("test", lambda: 1 / 0, errors.append).join()
    assert [type(error) for error in errors] == [ZeroDivisionError]
    assert "the test thread failed" in caplog.text


def test_callers_outlive_a_failure_of_their_thread(app, monkeypatch):
    policy, create_report, has_failed = (
        Policy("api", LeakyBucket("4/s"), Concurrency(2)),
        Waiters._report,
        threading.Event(),
    )

    def fail_once(*arguments):
        if not has_failed.is_set():
            has_failed.set()
            raise OverflowError("injected")
        return create_report(*arguments)

    monkeypatch.setattr(Waiters, "_report", fail_once)
    limiter = Governor(app, [policy])
    with limiter.acquire(policy), pytest.raises(StoreError, match="injected"), limiter.acquire(policy, timeout=20):
        pass
    for _ in range(2):
        with limiter.acquire(policy, timeout=20) as grant:
            assert grant is not None


def test_threads_that_race_for_an_instance_share_one():
    barrier = threading.Barrier(4)

    @SharedInstances
    def create_instance(key):
        barrier.wait()
        return object()

    with ThreadPoolExecutor(4) as executor:
        assert len(set(executor.map(create_instance, ["key"] * 4))) == 1
