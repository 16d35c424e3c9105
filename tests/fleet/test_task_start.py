"""What holds between a task's admission and the start of its body, while Celery's hooks run."""

import time

from lab.process import until
from tests.support import assert_held, one_task

BLOCKING_HOOK = """
@signals.task_prerun.connect
def block(args, **_):
    record(args[0], "hook")
    while not os.path.exists("unblocked"):
        time.sleep(0.005)
"""


def test_charges_that_expire_in_a_hook_are_made_again(fleet):
    """No hook has returned yet, so the worker cannot know that hooks are slow, and charges before them."""
    fleet.define(one_task('LeakyBucket("5/s")') + BLOCKING_HOOK)
    fleet.start(1, "--pool", "threads", "--concurrency", "6")
    fleet.send("call", range(6))
    fleet.wait(6, "hook")
    (fleet.folder / "unblocked").touch()
    assert_held(fleet, 6, 3, window=0.6)


def test_a_message_is_acknowledged_only_when_the_body_starts(fleet, redis):
    fleet.define(one_task('LeakyBucket("5/s")') + BLOCKING_HOOK, governor_park=False)
    fleet.start(1)
    fleet.send("call", [0])
    fleet.wait(1, "hook")
    time.sleep(1)
    assert redis.client.hlen("unacked") == 1
    (fleet.folder / "unblocked").touch()
    fleet.wait(1)
    until(lambda: redis.client.hlen("unacked") == 0, what="the acknowledgement")
