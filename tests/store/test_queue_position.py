"""The position in the wait queue of a task that returns to it."""

from governor import LeakyBucket
from tests.store.bench import Bench


def test_a_throttled_task_passes_older_tasks_and_higher_priorities(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("10/s"))
    bench.park("older", rank=1)
    bench.park("higher priority", rank=0)
    bench.park("throttled", rank=1, extra={"front": True})
    assert bench.work(1) == ["throttled", "higher priority", "older"]


def test_a_redelivered_message_keeps_its_position(shared_redis):
    bench = Bench(shared_redis, LeakyBucket("10/s"))
    bench.park("first", keeper="worker")
    bench.park("second", keeper="worker")
    assert bench.park("first", keeper="worker", extra={"redelivered": True}).startswith("in_line")
    assert bench.work(1) == ["first", "second"]
