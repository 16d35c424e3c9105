"""What the Redis server says of itself, as far as it bears on keeping state."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from governor.errors import ConfigurationError, Outage, StoreError
from governor.model.limits import RateLimit
from governor.model.policy import Policy
from governor.model.rates import SECOND
from governor.store.failures import UNDECLARED_KEYS, UndeclaredKeys
from governor.store.store import Store

_PROBE = "return redis.call('EXISTS', KEYS[1] .. 'probe')"
_VOLATILE_POLICIES = ("volatile-lru", "volatile-lfu", "volatile-lrm", "volatile-random", "volatile-ttl")
UNKNOWN = "unknown"


@dataclass(frozen=True)
class Server:
    eviction: str = "noeviction"
    capped: bool = False
    version: tuple[int, ...] = (6, 2)
    append_only: bool = True
    undeclared_keys: bool = True
    """Whether a script may use keys that its call did not list."""

    @classmethod
    def of(cls, store: Store) -> Server:
        try:  # first, so that in a Cluster INFO goes to the node that has our keys
            store.link.call("EVAL", _PROBE, 1, store.prefix)
        except UndeclaredKeys:
            return cls(undeclared_keys=False)
        text = (_call_if_permitted(store, "INFO") or b"").decode(errors="replace")
        info = dict(line.split(":", 1) for line in text.splitlines() if ":" in line)
        if not (eviction := info.get("maxmemory_policy")):
            setting = _call_if_permitted(store, "CONFIG", "GET", "maxmemory-policy")
            eviction = setting[1].decode() if setting else UNKNOWN
        return cls(
            eviction=eviction or UNKNOWN,
            capped=info.get("maxmemory") != "0",
            version=tuple(int(part) for part in info.get("redis_version", "6.2").split(".")[:2]),
            append_only=info.get("aof_enabled", "1") == "1",
        )

    @property
    def evicts(self) -> bool:
        return self.eviction != "noeviction"

    @property
    def may_evict_anything(self) -> bool:
        """Only Redis's own policies are known to spare keys that have no TTL."""
        return self.evicts and self.eviction not in _VOLATILE_POLICIES

    @property
    def evicts_anything(self) -> bool:
        """As `may_evict_anything`, for a policy that the server has named."""
        return self.may_evict_anything and self.eviction != UNKNOWN

    @property
    def evicted_keys(self) -> Literal["all", "volatile", False]:
        """Which keys it may evict, as core.lua has it."""
        return self.evicts and ("all" if self.may_evict_anything else "volatile")

    @property
    def fix(self) -> str:
        return f"Redis has maxmemory-policy {self.eviction}; set it to noeviction"

    def describe_eviction(self) -> str | None:
        """What this server's eviction policy means for the limiter, if it may evict at all."""
        if self.eviction == UNKNOWN:
            return (
                "Redis does not reveal its maxmemory-policy, so the limiter assumes that it may evict any key, and "
                "parking is off unless governor_park is set; make sure that the policy is noeviction"
            )
        if self.evicts_anything:
            return f"Redis may evict any of the limiter's keys, which delays tasks: {self.fix}"
        if self.evicts:
            return (
                f"Redis has maxmemory-policy {self.eviction}, so the limiter keeps its state without TTLs, "
                "where that policy cannot evict it"
            )
        return None

    def fault(self, policies: Iterable[Policy]) -> str | None:
        """Why this server cannot keep the promises, if it cannot."""
        if not self.undeclared_keys:
            return UNDECLARED_KEYS
        if self.version < (6, 2):
            return "the limiter needs Redis 6.2 or later, or Valkey"
        for policy in policies if self.evicts_anything and self.capped else ():
            rates = [limit for limit in policy.limits.values() if isinstance(limit, RateLimit)]
            if not policy.shadow and any(limit.plan for limit in rates):
                return (
                    f"policy {policy.name!r} takes quotas from a function, and eviction would restart them: {self.fix}"
                )
            if not policy.shadow and any(limit.parsed.period > 60 * SECOND for limit in rates):
                return f"policy {policy.name!r} has a long quota that eviction would silently restart: {self.fix}"
        return None


def _call_if_permitted(store: Store, *command: str) -> Any:
    """Returns None if an ACL or a hosted service refuses `command`."""
    try:
        return store.link.call(*command)
    except Outage:
        raise
    except StoreError:
        return None


def parking(chosen: bool | None, is_broker: bool, server: Server) -> bool:
    """Parking moves a task out of the broker, so by default it is on only where that leaves the task as safe."""
    if chosen and server.evicts_anything:
        raise ConfigurationError(f"governor_park is on, but parked tasks could be evicted: {server.fix}")
    return is_broker and not server.may_evict_anything if chosen is None else chosen
