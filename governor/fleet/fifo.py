"""SQS FIFO groups. Only a group's first message stands in line, and the rest wait until it has started.

It runs on the loop.
"""

from collections.abc import Callable
from typing import Any

Group = tuple[str, str]
"""A queue and a `MessageGroupId`."""


class Groups:
    def __init__(self, route: Callable[[str, Any], None]) -> None:
        """`route` takes a job and its request when nothing is ahead of it any more."""
        self._route = route
        self._leaders: dict[str, Group] = {}
        self._followers: dict[Group, list[tuple[str, Any]]] = {}

    def follows(self, group: Group, job: str, request: Any) -> bool:
        if group in self._followers:
            self._followers[group].append((job, request))
        return group in self._followers

    def lead(self, group: Group, job: str) -> None:
        self._leaders[job], self._followers[group] = group, []

    def advance(self, job: str) -> None:
        """The job has started, or ended."""
        for follower, request in self._take(job):
            self._route(follower, request)

    def disband(self, job: str) -> list[str]:
        """The job's message goes back to the broker. Returns those that must go with it."""
        return [follower for follower, _ in self._take(job)]

    def _take(self, job: str) -> list[tuple[str, Any]]:
        return self._followers.pop(self._leaders.pop(job)) if job in self._leaders else []
