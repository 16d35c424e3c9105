"""The ways in which vendors keep a quota, and report it. Times are Unix seconds."""

import math
from collections import deque
from datetime import UTC, datetime


class Quota:
    """`count` in each `period`, times `share`."""

    def __init__(self, count: float, period: float = 1) -> None:
        self.count, self.period, self.share = count, period, 1.0

    @property
    def limit(self) -> float:
        return self.count * self.share

    def left(self, now: float) -> float:
        raise NotImplementedError

    def take(self, now: float, cost: float) -> None:
        raise NotImplementedError

    def wait(self, now: float, cost: float) -> float:
        """Until a cost that does not fit will."""
        raise NotImplementedError

    def reset(self, now: float) -> float:
        return self.wait(now, self.limit)


class Bucket(Quota):
    """Holds one period's worth, and refills steadily."""

    _level, _at = math.inf, 0.0

    def left(self, now: float) -> float:
        return min(self.limit, self._level + (now - self._at) * self.limit / self.period)

    def take(self, now: float, cost: float) -> None:
        self._level, self._at = self.left(now) - cost, now

    def wait(self, now: float, cost: float) -> float:
        return (cost - self.left(now)) * self.period / self.limit


class Window(Quota):
    """Starts afresh at each multiple of the period."""

    _used, _window = 0.0, 0.0

    def left(self, now: float) -> float:
        return self.limit - (self._used if now // self.period == self._window else 0)

    def take(self, now: float, cost: float) -> None:
        self._used, self._window = self.limit - self.left(now) + cost, now // self.period

    def wait(self, now: float, cost: float) -> float:
        return self.period - now % self.period


class Sliding(Quota):
    """Counts each call for one period."""

    def __init__(self, count: float, period: float = 1) -> None:
        super().__init__(count, period)
        self._calls: deque[tuple[float, float]] = deque()
        self._used = 0.0

    def left(self, now: float) -> float:
        while self._calls and self._calls[0][0] <= now - self.period:
            self._used -= self._calls.popleft()[1]
        return self.limit - self._used

    def take(self, now: float, cost: float) -> None:
        self._calls.append((now, cost))
        self._used += cost

    def wait(self, now: float, cost: float) -> float:
        lacking, free_at = cost - self.left(now), now
        for at, freed in self._calls:
            if lacking <= 0:
                break
            lacking, free_at = lacking - freed, at + self.period
        return free_at - now


def report(style: str, name: str, quota: Quota, now: float) -> dict[str, str]:
    """A quota in the headers of "openai", "anthropic", "github" or "ietf". Only the first two have names."""
    limit, left, reset = str(int(quota.limit)), str(max(0, int(quota.left(now)))), quota.reset(now)
    stamp = math.ceil(now + reset - 1e-6)
    if style == "ietf":
        return {"RateLimit-Policy": f'"api";q={limit}', "RateLimit": f'"api";r={left};t={math.ceil(reset)}'}
    if style == "openai":
        header = f"x-ratelimit-{{}}-{name}"
        when = f"{reset * 1000:.0f}ms" if reset < 1 else f"{reset // 60:.0f}m{reset % 60:.3f}s".removeprefix("0m")
    elif style == "anthropic":
        header, when = f"anthropic-ratelimit-{name}-{{}}", f"{datetime.fromtimestamp(stamp, UTC):%Y-%m-%dT%H:%M:%SZ}"
    else:
        header, when = "x-ratelimit-{}", str(stamp)
    return {header.format("limit"): limit, header.format("remaining"): left, header.format("reset"): when}
