"""One typed method for each script."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from secrets import token_urlsafe
from typing import Any
from urllib.parse import quote

from governor.errors import StoreError
from governor.model.rates import SECOND
from governor.store.clock import Clock
from governor.store.connection import Address, Link
from governor.store.records import Answer, Ask, Fate, Joined, Reply, Report, Standing, Ticket, Turn, Unused, encode
from governor.store.script_runner import ScriptRunner

__all__ = ["FORMAT", "Store", "encode", "nonce"]
FORMAT = 1

_stem, _serial = token_urlsafe(8), count()


def _reseed() -> None:
    global _stem
    _stem = token_urlsafe(8)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed)


def nonce() -> str:
    """Unique across the fleet."""
    return f"{_stem}{next(_serial):x}"


class Store:
    """`clock` replaces Redis's own, in microseconds, so that tests run the real scripts without sleeping."""

    def __init__(self, address: Address, namespace: str, clock: Callable[[], int] | None = None) -> None:
        self.link = Link(address)
        self.prefix = f"{address.key_prefix}{{{quote(namespace, safe=':')}}}:{FORMAT}:"
        self.clock = Clock()
        self._passed = clock
        self._scripts = ScriptRunner(self.link, self.prefix, clock)

    def now(self) -> int:
        """Redis's time, as this process reckons it."""
        return self.clock.now()

    def run(self, name: str, *arguments: object, repeat: bool = True) -> Any:
        return self._scripts.run(name, arguments, repeat=repeat)

    def timed(self, name: str, *arguments: object, repeat: bool = True) -> Any:
        """Runs a script whose reply starts with Redis's time, and returns the rest."""
        sent = time.monotonic()
        now, *rest = self.run(name, *arguments, repeat=repeat)
        self.clock.note(now, sent, time.monotonic())
        return rest

    def gate(self, ask: Ask) -> Answer:
        command: tuple[Any, ...] = ask.command()
        return Answer.parse(self.run(*command))

    def batch(self, unused: Sequence[Unused], asks: Sequence[tuple[str, str, str]]) -> tuple[int, int]:
        """Each ask is a call's id, its demand and its lane. Returns the time, and how many of the first are charged."""
        made, count = self.run("batch", encode(unused), encode(asks), repeat=False)
        return made, count

    def load_gate(self) -> None:
        """Or a whole pool would bundle the scripts and send them at once, which a nearly full Redis has no room for."""
        with suppress(StoreError):  # the gate meets it too
            self.gate(Ask("[]", nonce()))
            self.gate(Ask("[]", nonce(), ticket=Ticket(nonce(), "")))

    async def gate_async(self, ask: Ask) -> Answer:
        name, *arguments = ask.command()
        return Answer.parse(await self._scripts.run_async(str(name), arguments))

    def settle(self, differences: str, charged_at: int) -> int:
        """Returns the time of any further charge."""
        return int(self.run("settle", differences, charged_at, nonce()))

    def sync(self, report: Report) -> Reply:
        # Never repeated unseen: the holder has to learn that a reply was lost.
        fields = encode(vars(report) | {"id": nonce(), "messages": ()})
        summary, *turns = self.timed("sync", fields, *report.messages, repeat=False)
        busy, more, ends, stranger, lacking, tight, free, poll, joined, *rest = json.loads(summary)
        borrowing, wanted, fates, purges, is_subscribed = rest
        return Reply(
            busy,
            more,
            ends,
            stranger,
            lacking,
            tight,
            free,
            poll_at=self._send_time(int(poll)) if poll != "0" else None,
            joined=[Joined(Standing(word), rest) for word, _, rest in (one.partition(" ") for one in joined)],
            turns=[self._turn(turn) for turn in turns],
            borrowing=list(borrowing),
            wanted=[(ticket, owner) for ticket, owner in wanted],
            fates=[(ticket, Fate(fate)) for ticket, fate in fates],
            purges=purges,
            is_subscribed=is_subscribed,
        )

    def await_bell(self, holder: str, seconds: float) -> bool:
        """Waits to hear that Redis has something for this holder."""
        return self.link.call("BLPOP", f"{self.prefix}bell:{holder}", seconds, blocks=seconds) is not None

    def has_parked(self, dest: str) -> bool:
        found, cursor = self.run("parked", dest, 0)
        while not found and cursor != b"0":
            found, cursor = self.run("parked", dest, cursor)
        return bool(found)

    def adjust(self, *actions: Sequence[object]) -> None:
        self.run("adjust", encode(actions))

    def has_workers(self, dests: Sequence[str]) -> bool:
        return any(self.link.call("ZCOUNT", f"{self.prefix}workers:{dest}", self.now(), "+inf") for dest in dests)

    def get_broker_identity(self, address: str) -> str:
        """The identity last seen at `address`, or ""."""
        return str((self.link.call("HGET", f"{self.prefix}brokers", address) or b"").decode())

    def set_broker_identity(self, address: str, identity: str) -> None:
        self.link.call("HSET", f"{self.prefix}brokers", address, identity)

    def revoke(self, scopes: Sequence[str], ids: Sequence[str] = (), stamps: Sequence[str] = ()) -> list[str]:
        """Revokes `ids` in each of `scopes`, and `stamps` in the first. Returns all of its revoked stamps."""
        request = encode({"scopes": scopes, "ids": ids, "stamps": stamps})
        return [stamp.decode() for stamp in self.run("revoke", request)]

    def note_rated(self, task: str) -> None:
        """A task that was defined without a rate has been given one by remote control."""
        self.link.call("SADD", f"{self.prefix}rated", task)

    def rated(self) -> list[str]:
        return [name.decode() for name in self.link.call("SMEMBERS", f"{self.prefix}rated")]

    def recall(
        self, policy: str, key: str, scopes: Sequence[str], verdict: str | None, tickets: Sequence[str] | None = None
    ) -> Iterator[tuple[int, list[Turn]]]:
        """Batches of the tickets that were waiting at the start: how many it left workers to end, and the rest.

        With `tickets`, only those.
        """
        if tickets is None:
            self.timed("status", policy)
        before = self._passed() if self._passed else self.now() + int(self.clock.round_trip * SECOND) + 1000
        request = {"policy": policy, "key": key, "scopes": scopes, "verdict": verdict, "before": before}
        cursor = None if tickets is None or tickets else b""
        while cursor != b"":
            fields = request | {"owner": nonce(), "cursor": cursor and cursor.decode(), "tickets": tickets}
            batch = encode({name: value for name, value in fields.items() if value is not None})
            cursor, condemned, rows = self.run("recall", batch, repeat=False)
            turns = [Turn(t.decode(), o.decode(), 0, False, False, verdict or "", "", body) for t, o, body in rows]
            yield condemned, turns

    def chords(self) -> Iterator[str]:
        return (chord for chord, _ in self.fields("chords"))

    def fields(self, name: str) -> Iterator[tuple[str, str]]:
        """A hash, in steps that keep Redis free for others."""
        cursor = None
        while cursor != b"0":
            cursor, found = self.link.call("HSCAN", self.prefix + name, cursor or 0, "COUNT", 1000)
            yield from ((field.decode(), value.decode()) for field, value in zip(found[::2], found[1::2], strict=True))

    def _turn(self, packed: bytes) -> Turn:
        head, _, message = packed.partition(b"\n")
        ticket, owner, at, late, lent, verdict, demand, count, is_interrupted, flow, since = json.loads(head)
        details = (None if count is False else count, is_interrupted, flow, int(since))
        return Turn(ticket, owner, self._send_time(int(at)), late, lent, verdict, demand, message, *details)

    def _send_time(self, moment: int) -> float:
        return moment / SECOND if self._passed else self.clock.send_time(moment)
