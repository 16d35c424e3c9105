"""Runs a worker's scripts on scratch keys, so that `check` finds a server that refuses one of their commands."""

import re
from contextlib import suppress
from dataclasses import replace

from governor.admit.places import arrival
from governor.errors import StoreError
from governor.model.demand import Demand
from governor.model.limits import Concurrency, FixedWindow, LeakyBucket, SlidingWindowLog, TokenBucket
from governor.model.policy import Policy
from governor.store.declarer import Declarer
from governor.store.overrides import Overrides
from governor.store.records import Ask, Finish, Offer, Outcome, Renewal, Report, Ticket
from governor.store.store import Store, nonce

QUEUE = "check"


def rehearse_worker(store: Store) -> None:
    """Raises `StoreError` if a script fails. No budget of `store` changes."""
    # Under the real prefix, the keys are in the same Cluster slot and match the same ACL patterns.
    scratch = Store(replace(store.link.address, key_prefix=f"{store.prefix}check:{nonce()}:"), "check")
    try:
        _run_scripts(scratch)
    finally:
        with suppress(StoreError):
            _delete_keys(scratch)


def _run_scripts(store: Store) -> None:
    limits = [
        LeakyBucket("1000/s", name="leaky"),
        TokenBucket("1000/s", key="tenant", name="tokens"),
        FixedWindow("1000/s", name="fixed"),
        SlidingWindowLog("1000/s", name="log"),
    ]
    policy, client_id = Policy("check", *limits, Concurrency(10)), nonce()
    Declarer(store, "caller").declare([policy])
    demand = Demand.of([policy], {"tenant": 1})
    lease_id = f"{nonce()}@{client_id}"
    answer = store.gate(Ask(demand.text, nonce(), lease_id, demand.lane(QUEUE)))
    store.settle(demand.text, answer.time)

    entries = [
        arrival(demand, ticket=nonce().ljust(16, "_"), owner=nonce(), queue=QUEUE, dest=dest, since=store.now())
        for dest in (QUEUE, client_id)  # a parked task, and one whose message stays unacknowledged
    ]
    report = Report(client_id, 1, [QUEUE], offer=Offer(free=2), beat=True, may_reap=True)
    report.arrivals, report.messages = entries, [b"message", b""]
    report.renewals = [Renewal(lease=lease_id, demand=demand.text)]
    finishes = [Finish(demand=demand.text, lease=lease_id)]
    for turn in store.sync(report).turns:
        ticket = Ticket(turn.ticket, turn.owner, parked=bool(turn.message))
        store.gate(Ask(turn.demand, nonce(), lease_id, ticket=ticket))
        finishes.append(Finish(ticket=turn.ticket, owner=turn.owner, outcome=Outcome.ENDED))
    Overrides(store, policy.name).pause()
    store.await_bell(client_id, 0.01)
    store.sync(Report(client_id, 2, finishes=finishes, leaving=True))
    store.timed("status", policy.name)


def _delete_keys(store: Store) -> None:
    pattern, cursor = re.sub(r"[][*?\\]", r"\\\g<0>", store.prefix) + "*", None
    while cursor != b"0":
        cursor, keys = store.link.call("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 5000)
        if keys:
            store.link.call("DEL", *keys)
