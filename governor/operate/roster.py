"""Reads the waiting tasks: by their ids, or a page at a time. No call to Redis grows with the line."""

import json
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from governor.app.message import Parcel
from governor.errors import ConfigurationError
from governor.model.keys import digest
from governor.model.rates import SECOND
from governor.operate.results import Waiting
from governor.store.store import Store, encode

MERGED = 250  # lanes; a line with more is read a few lanes at a time
_FEW, _STEP = 3, 100
_STATES: dict[str, Literal["waiting", "starting", "failing"]] = {
    "line": "waiting",
    "turn": "starting",
    "claimed": "starting",
    "ended": "failing",
}


class Row(NamedTuple):
    ticket: str
    state: str
    waited: int
    custody: Literal["parked", "kept", "caller"]
    label: str
    policies: list[str]
    about: list[str] | Literal[False]
    """A kept task's id, name and queue."""
    message: bytes

    def waiting(self) -> Waiting:
        task_id, task, queue = self.about or (None, None, None)
        if self.message:
            parcel = Parcel.unpack(self.message)
            task_id = str(parcel.headers.get("id") or parcel.properties.get("correlation_id"))
            task, queue = parcel.headers.get("task"), parcel.queue
        state = _STATES[self.state]
        waited = max(0.0, self.waited / SECOND)
        return Waiting(task_id, task, queue, self.label or None, list(self.policies), waited, state, self.custody)


class Place(NamedTuple):
    """How far a reading has come."""

    scan: str | None = None
    """Where the walk over the lanes goes on; None if all are merged."""
    lanes: Sequence[str] = ()
    last: Sequence[Any] = ()
    """The order, lane and id of the last ticket."""

    @property
    def cursor(self) -> str:
        return urlsafe_b64encode(encode(self).encode()).decode().rstrip("=")

    @classmethod
    def of(cls, cursor: str) -> Place:
        try:
            scan, lanes, last = json.loads(urlsafe_b64decode(cursor + "=="))
            last = last and (int(last[0]), str(last[1]), str(last[2]))
            return cls(scan and str(int(scan)), [str(lane) for lane in lanes], last)
        except ValueError, TypeError, LookupError:
            raise ConfigurationError("the cursor is not one that a page of waiting tasks gave") from None


def rows_of(store: Store, ids: Sequence[str], **options: object) -> Iterator[Row]:
    """Those that have not started. `options` are those of `tickets` in look.lua."""
    while ids:
        read, *packed = store.run("look", "tickets", encode({"ids": ids[:_STEP], **options}))
        for head, _, message in (row.partition(b"\n") for row in packed):
            if (row := Row._make([*json.loads(head.decode(errors="replace")), message])).state in _STATES:
                yield row
        ids = ids[read:]


def locate(store: Store, task_id: str) -> Row | None:
    """Of several messages with one id, the one that has waited longest."""
    stem = digest(task_id)
    ids, whole = store.run("look", "locate", encode({"digest": stem}))
    rows, cursor = list(rows_of(store, [one.decode() for one in ids])), None
    while not (rows or whole or cursor == b"0"):
        cursor, found = store.link.call(
            "HSCAN", store.prefix + "tickets", cursor or 0, "MATCH", f"{stem}*", "COUNT", 2000
        )
        rows = list(rows_of(store, [one.decode() for one in found[::2]]))
    return max(rows, key=lambda row: row.waited, default=None)


class Roster:
    """The tickets that stand in the lanes of a policy, or of one key as `names.matches` takes it."""

    def __init__(self, store: Store, policy: str, key: str) -> None:
        self._store, self._which = store, {"policy": policy, "key": key}

    def page(self, count: int, place: Place | None = None) -> tuple[list[str], Place | None]:
        """The next tickets, and where the rest begin, if any are left."""
        scan, lanes, last = place or Place()
        if scan is None:
            scan, lanes = self._walk("0", MERGED + 1 if place is None else 4 * MERGED)
            if place is None and len(lanes) > MERGED:
                scan, lanes = self._walk("0", _FEW)
            else:
                scan = None
        ids: list[str] = []
        while True:
            wanted = min(count - len(ids), _STEP)
            found = self._merge(lanes, last, wanted + 1)
            ids += [ticket for _, _, ticket in found[:wanted]]
            if len(found) > wanted:
                last = found[wanted - 1] if wanted else last
                if len(ids) == count:
                    return ids, Place(scan, lanes if scan else (), last)
            elif scan in (None, "0"):
                return ids, None
            else:
                (scan, lanes), last = self._walk(scan, _FEW), ()

    def list_lanes(self, max_count: int) -> list[str]:
        return self._walk("0", max_count)[1][:max_count]

    def rows(self, ids: Sequence[str], *, bodies: bool = False) -> Iterator[Row]:
        return rows_of(self._store, ids, bodies=bodies, **self._which)

    def everything(self) -> Iterator[list[str]]:
        """In batches, and first those that already have their turn."""
        yield [one.decode() for one in self._store.link.call("ZRANGE", self._store.prefix + "out", 0, -1)]
        scan = None
        while scan != "0":
            (scan, lanes), last = self._walk(scan or "0", _STEP), None
            while found := self._merge(lanes, last or (), _STEP):
                yield [ticket for _, _, ticket in found]
                last = found[-1]

    def _walk(self, scan: str, most: int) -> tuple[str, list[str]]:
        lanes: set[str] = set()
        while True:
            cursor, found = self._store.run("look", "lanes", encode(self._which | {"cursor": scan, "most": most}))
            scan = cursor.decode()
            lanes.update(found.decode().split())
            if scan == "0" or len(lanes) >= most:
                return scan, sorted(lanes)

    def _merge(self, lanes: Sequence[str], last: Sequence[Any], count: int) -> list[tuple[int, str, str]]:
        """Of two tickets with one order, that of the lower lane comes first."""
        starts = [[lane, "-inf"] for lane in lanes]
        if last:
            order, at, ticket = last
            starts = [[lane, f"{'(' * (lane >= at)}{order}", *[ticket] * (lane == at)] for lane in lanes]
        found = self._store.run("look", "merge", encode({"lanes": starts, "count": count})).decode()
        return [(int(order), lane, ticket) for order, lane, ticket in (row.split(" ", 2) for row in found.splitlines())]
