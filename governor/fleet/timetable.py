"""When each attempt goes to the pool."""

import time
from collections.abc import Iterable

from governor.fleet.events import Start


class Timetable:
    def __init__(self) -> None:
        self._latest: dict[str, float] = {}
        self._tidied_at = 0.0

    def due(self, keys: str, at: float | None, lead: float) -> float:
        """`lead` before its turn, but never before an earlier task with the same keys.

        Leads and offers change, so a later turn can be for an earlier time.
        """
        now = time.monotonic()
        if at is None:
            return now
        if now > self._tidied_at + 1:
            self._latest, self._tidied_at = {one: due for one, due in self._latest.items() if due > now}, now
        due = self._latest[keys] = max(now, at - lead, self._latest.get(keys, 0.0))
        return due


def with_followers(leases: Iterable[str], waiting: Iterable[Start]) -> list[str]:
    """Those of `leases` that are `waiting` for the pool, and the later ones with their keys, which would pass them."""
    wanted, found, passed = set(leases), [], set()
    for start in waiting:
        if start.lease in wanted or (start.keys and start.keys in passed):
            found.append(start.lease)
            passed.add(start.keys)
    return found
