"""What holds a policy's tasks up, and for how long."""

from governor.model.rates import SECOND, Duration, Rate, microseconds
from governor.operate.results import Hold, LimitStatus, PolicyStatus
from governor.operate.throughput import MIN_UTILIZATION, get_backlog_rate

_A_WHILE = 5  # seconds


def binding_limit(policy: PolicyStatus) -> LimitStatus | None:
    return next((limit for limit in policy["limits"] if limit["name"] == policy["binding"]), None)


def reconsider(policy: PolicyStatus) -> PolicyStatus:
    """A limit that is mostly unused is no bottleneck. Workers are then, and only the recent starts tell their rate."""
    if (limit := binding_limit(policy)) and _has_room(policy, limit):
        policy["binding"] = None
    if not policy["binding"] and policy["eligible"] and (seconds := policy["time_to_drain"]) is not None:
        if start_rate := get_backlog_rate(policy["history"], policy["oldest_wait"]):
            policy["time_to_drain"] = max(seconds, round(policy["eligible"] / start_rate, 3))
        elif seconds < 1 or policy["oldest_wait"] >= _A_WHILE:
            policy["time_to_drain"] = None
    return policy


def find_longer_pause(policy: PolicyStatus, duration: Duration) -> Hold | None:
    """The pause of the key that `policy` was read for, or else of the whole policy, if it outlasts `duration`."""
    seconds = microseconds(duration, "a pause") / SECOND
    pauses = (hold for hold in policy["holds"] if hold["kind"] == "pause" and hold["key"] == policy["key"])
    return next((hold for hold in pauses if hold["seconds"] is None or hold["seconds"] > seconds + 1), None)


def per_second(limit: LimitStatus) -> float:
    """0 for a limit that sets no pace."""
    learned = limit["learned"]
    return Rate.parse(learned, has_costs=True).per_second if learned else limit["per_second"] or 0


def share_left(limit: LimitStatus) -> float | None:
    used, left = limit["used"], limit["remaining"]
    return None if used is None or left is None else max(0, left) / (used + max(0, left) or 1)


def _has_room(policy: PolicyStatus, limit: LimitStatus) -> bool:
    """Whether the line has stood for a while with the limit mostly unused. If that cannot be told, it has none."""
    if limit["keyed"] or limit["costs"] or limit["also"] or policy["oldest_wait"] < _A_WHILE or not policy["eligible"]:
        return False
    if limit["algorithm"] == "leaky_bucket":  # it saves nothing up, so only the starts can tell
        history, min_rate = policy["history"], MIN_UTILIZATION * per_second(limit)
        return sum(history[-_A_WHILE:]) + 1 < _A_WHILE * min_rate and history[-1] < min_rate
    return (share_left(limit) or 0) > 0.6 and (limit["remaining"] or 0) >= 2
