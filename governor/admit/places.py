"""Where a demand stands in line. These digests are part of the stored format."""

from collections.abc import Sequence
from functools import lru_cache

from governor.model.demand import Demand
from governor.model.keys import digest
from governor.store.records import Arrival

CALLERS = "callers"  # in place of a queue
URGENT = -1000  # ahead of every priority


def level_of(priority: int = 0, urgent: Sequence[bool] = ()) -> str:
    """What ends the name of a lane and a group, for `levels.lua` to read; nothing for ordinary work.

    A lower `priority` goes first, and 0 is the default. `urgent` has a flag for each policy that is not a shadow.
    """
    if any(urgent):
        return f"!{priority + URGENT}!{''.join(str(int(flag)) for flag in urgent)}"
    return f"!{priority}!" if priority else ""


@lru_cache(maxsize=1024)
def group_of(policies: tuple[str, ...], queue: str) -> str:
    return digest("\n".join((*policies, CALLERS if queue == CALLERS else "")))


def arrival(
    demand: Demand, *, ticket: str, owner: str, queue: str, dest: str, since: int, rank: int = 0, level: str = ""
) -> Arrival:
    fields = Arrival(
        id=ticket,
        owner=owner,
        demand=demand.text,
        lane=demand.lane(queue + dest) + level,
        home=demand.home(queue),
        group=group_of(demand.policies, queue) + level,
        dest=dest,
        since=since,
        rank=rank,
        copy=0,
    )
    if any(labels := demand.labels):
        fields["labels"] = labels
    if demand.weight != 1:
        fields["weight"] = demand.weight
    return fields
