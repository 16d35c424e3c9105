"""Where the limiter's Redis is, and how to log in to it."""

from dataclasses import dataclass, field
from typing import Any

Node = tuple[str, int]


@dataclass(frozen=True)
class Address:
    nodes: tuple[Node, ...] = ()
    """With `master`, the sentinels. Otherwise only the first is ever asked, as another would have a second budget."""
    path: str | None = None
    tls: bool = False
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    """For redis-py's connections."""
    master: str | None = None
    sentinel_options: dict[str, Any] = field(default_factory=dict, repr=False)
    key_prefix: str = ""

    def __str__(self) -> str:
        return self.path or ", ".join(f"{host}:{port}" for host, port in self.nodes[: None if self.master else 1])
