"""`Overflow` and `Purged` are expected errors, as those in a task's `throws` are."""

import pytest

from governor import Governor, Overflow, Purged
from lab.process import until
from tests.support import await_waiting, failure, one_task

# Sentry's Celery integration makes this check before it sends an event.
ERROR_TRACKER = """
@signals.task_failure.connect
def track_error(sender, exception, **_):
    record(f"{type(exception).__name__} {isinstance(exception, sender.throws)}", "tracked")
"""


def test_each_logs_one_line_and_keeps_the_tasks_own_throws(fleet):
    source = one_task('SlidingWindowLog("1/m", name="calls"), max_waiting=1', "throws=(KeyError,)", "{}[n]")
    fleet.define(source + ERROR_TRACKER)
    fleet.start(1, "--loglevel", "info")
    assert isinstance(failure(*fleet.send("call", [0], ignore_result=False)), KeyError)
    [waiting] = fleet.send("call", [1], ignore_result=False)
    await_waiting(fleet, 1)
    error = failure(*fleet.send("call", [2], ignore_result=False))
    assert isinstance(error, Overflow)
    assert (error.policy, error.limit, error.retry_in) == ("api", "calls", pytest.approx(110, abs=10.1))
    Governor(fleet.app).purge("api")
    assert isinstance(failure(waiting), Purged)

    until(lambda: fleet.log().count("raised expected") == 3, what="three log lines")
    assert sorted(fleet.seen("tracked")) == ["KeyError True", "Overflow True", "Purged True"]
    assert (fleet.log().count("Overflow"), fleet.log().count("Purged")) == (1, 1)
    assert "Traceback" not in fleet.log() and "ERROR" not in fleet.log()
