"""A message that a full Redis did not store stays with the broker."""

from contextlib import closing

import pytest

from tests.dispatcher.world import World


@pytest.mark.parametrize("parks", [True, False], ids=["parked", "unacked"])
def test_a_task_that_arrives_while_redis_is_full_runs_once(own_redis, parks):
    with closing(World(own_redis, parks=parks)) as world:
        world.pause(3)
        world.limit_memory("full")
        task = world.send()
        world.run(2)
        assert "FULL" in world.story()
        world.settle()
        assert (task.ended, task.died) == (1, 0), world.story()
