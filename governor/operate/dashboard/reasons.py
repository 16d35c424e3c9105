"""Why a policy's tasks wait, in a word and in a sentence."""

from typing import NamedTuple

from governor.operate.binding import binding_limit, share_left
from governor.operate.dashboard.words import in_force, span
from governor.operate.results import Hold, LimitStatus, PolicyStatus
from governor.operate.view import counted

TONES = ("stopped", "slowed", "flowing", "idle")  # the overview's order
_PASSING_THROUGH = 20  # messages; a busy queue always holds a few
_LONG_UNITS = ("h", "d", "month", "months")


class Reason(NamedTuple):
    tone: str
    word: str
    sentence: str


def reason_of(policy: PolicyStatus) -> Reason:
    tone, word, sentence = reason = _cause(policy)
    if not any(hold["kind"] == "purge" for hold in policy["holds"]):
        return reason
    tone, word = (tone, word) if tone == "stopped" else ("slowed", "Purging")
    return Reason(tone, word, f"{sentence} A purge fails matching tasks as they arrive.")


def is_quota(limit: LimitStatus) -> bool:
    """Whether it is a budget for an hour or more, which may be spent at any pace."""
    return limit["algorithm"] != "leaky_bucket" and limit["in_force"].endswith(_LONG_UNITS)


def quota_left(policy: PolicyStatus) -> float | None:
    """The share of its emptiest quota."""
    shares = (share_left(limit) for limit in policy["limits"] if is_quota(limit))
    return min((share for share in shares if share is not None), default=None)


def _cause(policy: PolicyStatus) -> Reason:
    waiting, in_broker = policy["waiting"], policy["in_broker"] or 0
    holds = [hold for hold in policy["holds"] if hold["kind"] != "purge"]
    if whole := [hold for hold in holds if hold["key"] in (None, policy["key"])]:
        return _held(max(whole, key=lambda hold: hold["seconds"] or float("inf")))
    if (waiting or in_broker) and not policy["in_use"]:
        return Reason("stopped", "No worker", "No live worker has this policy, so nothing can start.")
    if policy["state_lost"] is not None:
        ago = span(policy["state_lost"])
        return Reason("stopped", "State lost", f"Redis lost its state {ago} ago, so the budget counts as spent.")
    if waiting:
        return _waiting(policy, holds)
    if in_broker > _PASSING_THROUGH:
        return Reason("slowed", "In the broker", f"Its queues hold {in_broker:,} messages that no worker has taken in.")
    if policy["shadow"]:
        share = f"{policy['would_have_waited']:,} of {counted(policy['admitted'], 'call')}"
        return Reason("flowing", "Shadow", f"It delays nothing; {share} would have waited.")
    if any(policy["history"]) or policy["running"]:
        return Reason("flowing", "Flowing", "Nothing waits.")
    return Reason("idle", "Idle", "Nothing has started in the last minute.")


def _held(hold: Hold) -> Reason:
    until = "until it is resumed" if hold["seconds"] is None else f"for {span(hold['seconds'])} more"
    if hold["kind"] == "pause":
        return Reason("stopped", "Paused", f"Nothing starts {until}.")
    return Reason("stopped", "Held", f"The vendor said to back off (RetryAfter), {until}.")


def _waiting(policy: PolicyStatus, holds: list[Hold]) -> Reason:
    keys, how = {hold["key"] for hold in holds}, "paused" if all(h["kind"] == "pause" for h in holds) else "held"
    held = f"{holds[0]['key']} is {how}." if len(keys) == 1 else f"{len(keys)} keys are {how}." if keys else ""
    if limit := binding_limit(policy):
        tone, word, sentence = _limited(limit, is_blocked=not policy["eligible"])
        return Reason(tone, word, f"{sentence} {held}".strip())
    if held and policy["binding"] == "hold":
        return Reason("slowed", "Keys held", held)
    sentence = "Its limits have room: tasks wait for a free worker, or for another policy."
    return Reason("slowed", "Waiting", f"{sentence} {held}".strip())


def _limited(limit: LimitStatus, is_blocked: bool) -> Reason:
    each = f" for each {limit['key_name'] or 'key'}" if limit["keyed"] else ""
    named = f"“{limit['name']}”, {in_force(limit)}{each}"
    if limit["algorithm"] == "concurrency":
        return Reason("slowed", "No free slot", f"Tasks wait for a slot of {named}.")
    is_window, resets_in = limit["algorithm"] == "fixed_window", limit["resets_in"] or 0
    if is_blocked and is_window and resets_in > 60:
        return Reason("stopped", "Quota spent", f"The quota {named}, resets in {span(resets_in)}.")
    if is_blocked and is_window and limit["resets_in"] is None and is_quota(limit):
        return Reason("stopped", "Quota spent", f"The quota {named}, is spent for the keys that wait.")
    if limit["learned"]:
        return Reason("slowed", "Backed off", f"Tasks wait for {named}, which is all that the vendor now allows.")
    return Reason("slowed", "At its limit", f"Tasks wait for the limit {named}.")
