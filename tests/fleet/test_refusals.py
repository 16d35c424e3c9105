"""Who is blamed for refusals, on real workers."""

import pytest

from lab.process import until
from tests.support import failure, one_task


def test_no_task_fails_for_standing_at_the_front_while_all_are_refused(fleet):
    body = """if not os.path.exists("back"):
        record(n, "refused")
        raise RetryAfter(0.02)
    record(n)"""
    fleet.define(one_task('LeakyBucket("20/s"), Concurrency(1)', body=body))
    fleet.start(1)
    fleet.send("call", range(12))
    until(lambda: len(fleet.seen("refused")) > 45, 60)
    (fleet.folder / "back").touch()
    fleet.wait(12)
    assert "TooManyRefusals" not in fleet.log()


@pytest.mark.chaos
def test_a_task_that_alone_is_always_refused_ends_and_the_others_run(either_fleet):
    fleet = either_fleet
    body = """if n == 0:
        raise RetryAfter(0.02)
    record(n)"""
    fleet.define(one_task('LeakyBucket("20/s"), Concurrency(1)', body=body))
    fleet.start(1)
    [result] = fleet.send("call", [0], ignore_result=False)
    fleet.send("call", range(1, 40))
    fleet.wait(39)
    assert type(failure(result)).__name__ == "TooManyRefusals"
