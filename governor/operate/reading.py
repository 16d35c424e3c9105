"""One reading of a policy's counters in Redis, from which `status` and `find` take their figures."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

from governor.model.rates import SECOND
from governor.operate.throughput import get_backlog_rate, get_sustained_rate, parse_history
from governor.store.store import Store

_POLICIES_PER_CALL = 8


class StatusReply(NamedTuple):
    """What status.lua returns for a policy. An empty list comes as an empty mapping."""

    fields: list[str] | Literal[False]
    oldest: int
    keys: list[tuple[str, int]]
    holds: list[str]
    running: int
    unseen: list[str]
    usage: dict[str, dict[str, Any]]
    queue: str | Literal[False]


class PolicyReading:
    def __init__(self, store: Store, name: str, reply: StatusReply) -> None:
        self.name, self.reply, self.now = name, reply, store.now()
        flat = reply.fields
        self.fields = dict(zip(flat[::2], flat[1::2], strict=True) if flat else store.fields(f"policy:{name}"))
        self.oldest_wait = max(0.0, reply.oldest / SECOND)

    @cached_property
    def history(self) -> list[int]:
        return parse_history(self.fields, self.now // SECOND)

    @cached_property
    def backlog_rate(self) -> float:
        return get_backlog_rate(self.history, self.oldest_wait)

    def get_utilization(self, tasks_per_second: float, backlog_seconds: float) -> float:
        """The share of a leaky bucket's rate that workers use. A start that is late, as on a busy machine, is lost.

        Returns 1 if it is near that, or if a hold or a change of rule is too recent to tell.
        """
        [changed_at, held_until] = (int(float(self.fields.get(field, 0))) for field in ("changed", "held"))
        steady_seconds = min(backlog_seconds, (self.now - max(changed_at, held_until)) / SECOND)
        rate = get_sustained_rate(self.history, steady_seconds)
        return rate / tasks_per_second if rate and rate < 0.9 * tasks_per_second else 1.0

    @property
    def last_blocker(self) -> str | None:
        """The stored name of the last limit that the scheduler saw a task wait for, whatever its key; or "@hold"."""
        return self.fields.get("binds")


def read_policies(store: Store, policies: Sequence[str]) -> Iterator[PolicyReading]:
    for first in range(0, len(policies), _POLICIES_PER_CALL):
        names = policies[first : first + _POLICIES_PER_CALL]
        for name, reply in zip(names, store.timed("status", *names), strict=True):
            yield PolicyReading(store, name, StatusReply(*json.loads(reply.decode(errors="replace"))))
