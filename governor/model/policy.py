"""A policy: limits that are charged together, and the tasks that they govern."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import count
from typing import Literal

from governor.errors import ConfigurationError
from governor.model.limits import Limit, RateLimit, Source, check_name, check_source, check_whole
from governor.model.rates import MAX_COUNT, Duration, brief, microseconds
from governor.model.reserve import read_reserve

MAX_LIMITS = 32


@dataclass(frozen=True, init=False)
class Policy:
    """A budget shared by every task under it. `queues`, `tasks` and `urgent` take glob patterns."""

    name: str
    limits: dict[str, Limit]
    queues: tuple[str, ...]
    tasks: tuple[str, ...]
    fair_by: Source | None
    max_waiting: int | None
    max_wait: int | None
    """In microseconds."""
    on_outage: Literal["defer", "allow"]
    shadow: bool
    adaptive: bool
    weight: Source | None
    urgent: tuple[str, ...]
    reserve: float

    def __init__(
        self,
        name: str,
        *limits: Limit,
        queues: Iterable[str] = (),
        tasks: Iterable[str] = (),
        fair_by: Source | None = None,
        max_waiting: int | None = None,
        max_wait: Duration | None = None,
        on_outage: Literal["defer", "allow"] = "defer",
        shadow: bool = False,
        adaptive: bool = False,
        weight: Source | None = None,
        urgent: Iterable[str] = (),
        reserve: float | str = 0,
    ) -> None:
        check_name(name, "a policy's name")
        try:
            check_source(fair_by, "fair_by")
            check_source(weight, "weight")
            if max_waiting is not None:
                check_whole(max_waiting, "max_waiting", 0, MAX_COUNT)
            if on_outage not in ("defer", "allow"):
                raise ConfigurationError(f'on_outage must be "defer" or "allow", not {brief(on_outage)}')
            for what, value in (("shadow", shadow), ("adaptive", adaptive)):
                if not isinstance(value, bool):
                    raise ConfigurationError(f"{what} must be true or false, not {brief(value)}")
            named = _named(limits)
            vars(self).update(
                name=name,
                limits=named,
                queues=_patterns(queues, "queues"),
                tasks=_patterns(tasks, "tasks"),
                fair_by=fair_by,
                max_waiting=max_waiting,
                max_wait=None if max_wait is None else microseconds(max_wait, "max_wait"),
                on_outage=on_outage,
                shadow=shadow,
                adaptive=adaptive,
                weight=weight,
                urgent=_patterns(urgent, "urgent"),
                reserve=read_reserve(reserve, named),
            )
        except ConfigurationError as error:
            raise ConfigurationError(f"policy {name!r}: {error}") from None

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def key_names(self) -> dict[str, str]:
        """The name of each keyed limit's key. Keys with different names are different, whatever their values."""
        return {name: _key_name(limit.key, name) for name, limit in self.limits.items() if limit.key is not None}

    @cached_property
    def fair_name(self) -> str | None:
        return None if self.fair_by is None else _key_name(self.fair_by, "fair_by")

    def covers_task(self, name: str) -> bool:
        return _matches(name, self.tasks)

    def covers_queue(self, name: str) -> bool:
        return _matches(name, self.queues)

    def is_urgent(self, task: str, queue: str) -> bool:
        return _matches(task, self.urgent) or _matches(queue, self.urgent)

    def sources(self) -> Iterator[tuple[str, Source]]:
        """Everything that is read from a task's arguments, and what for."""
        for limit in self.limits.values():
            if limit.key is not None:
                yield "key", limit.key
            if isinstance(limit, RateLimit) and (isinstance(limit.cost, str) or callable(limit.cost)):
                yield "cost", limit.cost
            if limit.plan:
                yield "rate", limit.plan
        if self.fair_by is not None:
            yield "fair_by", self.fair_by
        if self.weight is not None:
            yield "weight", self.weight


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the nearest one."""
    names = sorted(known)
    if near := get_close_matches(str(name)[:200], names, n=1):
        return f"unknown {what} {brief(name)}; did you mean {near[0]!r}?"
    return f"unknown {what} {brief(name)}; known: {', '.join(map(repr, names[:12])) or 'none'}"


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _key_name(source: Source, otherwise: str) -> str:
    name = source if isinstance(source, str) else getattr(source, "__name__", "<lambda>")
    return otherwise if name == "<lambda>" else name


def _patterns(value: Iterable[str], what: str) -> tuple[str, ...]:
    patterns = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    for pattern in patterns:
        check_name(pattern, f"each of {what}")
    return tuple(pattern.strip() for pattern in patterns)


def _named(limits: tuple[Limit, ...]) -> dict[str, Limit]:
    """Name every limit. State is stored by name, so a default one leaves out the rate and the algorithm."""
    if not 0 < len(limits) <= MAX_LIMITS or not all(isinstance(limit, Limit) for limit in limits):
        raise ConfigurationError(f'limits must be 1 to {MAX_LIMITS} limits such as LeakyBucket("10/s")')
    names = {place: limit.name for place, limit in enumerate(limits) if limit.name}
    if len(set(names.values())) < len(names):
        raise ConfigurationError("two limits have the same name")
    # The longest period keeps the plain name, so adding a shorter limit does not restart a daily count.
    periods = [limit.parsed.period if isinstance(limit, RateLimit) else 0 for limit in limits]
    for place in sorted(set(range(len(limits))) - set(names), key=lambda place: (-periods[place], place)):
        stem = _default_name(limits[place])
        names[place] = next(name for n in count(1) if (name := stem if n == 1 else f"{stem}-{n}") not in names.values())
    return {names[place]: limit for place, limit in enumerate(limits)}


def _default_name(limit: Limit) -> str:
    stem = "concurrency"
    if isinstance(limit, RateLimit):
        stem = limit.cost if isinstance(limit.cost, str) else "cost" if callable(limit.cost) else "rate"
    if limit.key is None:
        return stem
    return f"{stem}-per-{limit.key if isinstance(limit.key, str) else 'key'}"
