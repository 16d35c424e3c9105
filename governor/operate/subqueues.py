"""Typed calls to estimate.lua: subqueues, their buckets, and when a bucket will have admitted an amount."""

import json
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from governor.operate.shares import Lane, Supply
from governor.store.store import Store, encode

NEVER = 1e9  # seconds; a longer wait is that of a pause with no end, or of a cost that does not fit
_ROWS_PER_CALL = 40  # keeps each call short, since the admission checks wait meanwhile


class EntryGone(Exception):
    """The entry left its subqueue while it was being read."""


class Query(NamedTuple):
    """When does `bucket` admit `cost`, if `cost_ahead` goes first and nothing starts for `start_seconds`?"""

    bucket: str
    start_seconds: float
    cost_ahead: float
    cost: float
    mean_cost: float


class Projection(NamedTuple):
    seconds: float
    last_window_cost: float
    """The cost that a window admits only at `seconds`; 0 for a bucket that frees its room gradually."""


class SubqueueReader:
    """With a `ticket`, each subqueue is described relative to that entry."""

    def __init__(self, store: Store, ticket: str | None = None) -> None:
        self._store, self._ticket = store, ticket
        self.supplies: dict[str, Supply] = {}
        self._example_lanes: dict[str, Lane] = {}
        self._projections: dict[Query, Projection] = {}

    def read_lanes(self, lanes: Sequence[str], tickets: Sequence[str] = ()) -> dict[str, Lane]:
        """The subqueues in `lanes`, and those of `tickets`, by id. It omits any that has emptied."""
        found: dict[str, Lane] = {}
        for kind, ids in (("lanes", lanes), ("tickets", tickets)):
            for first in range(0, len(ids), _ROWS_PER_CALL):
                rows, supplies = self.run_action("lanes", **{kind: ids[first : first + _ROWS_PER_CALL]})
                found |= {lane.id: lane for lane in self.parse_lanes(rows, supplies)}
        return found

    def parse_lanes(self, rows: Sequence[Any], supplies: dict[str, Any]) -> list[Lane]:
        lanes = [Lane(**row) for row in rows]
        self.supplies |= {bucket: Supply(*row) for bucket, row in supplies.items()}
        for lane in lanes:
            for bucket in lane.costs:
                self._example_lanes.setdefault(bucket, lane)
        return lanes

    def prefer_lane(self, lane: Lane) -> None:
        """Projects the buckets of `lane` with its reserve and its per-key rate."""
        self._example_lanes |= dict.fromkeys(lane.costs, lane)

    def project(self, queries: Collection[Query]) -> dict[Query, Projection]:
        missing = [query for query in dict.fromkeys(queries) if query not in self._projections]
        for first in range(0, len(missing), _ROWS_PER_CALL):
            batch = missing[first : first + _ROWS_PER_CALL]
            rows = [((lane := self._example_lanes[query.bucket]).demand, lane.id, *query) for query in batch]
            for query, row in zip(batch, self.run_action("times", queries=rows, ticket=False), strict=True):
                self._projections[query] = Projection(*row) if row else Projection(math.inf, 0)
        return {query: self._projections[query] for query in queries}

    def run_action(self, action: str, **fields: object) -> Any:
        if (reply := self._store.run("estimate", action, encode({"ticket": self._ticket or False} | fields))) is None:
            raise EntryGone
        return json.loads(reply)
