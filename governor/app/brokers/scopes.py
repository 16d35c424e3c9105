"""Tells brokers apart. Deployments may share a limiter's budgets, but never messages or revocations.

A *scope* is a short digest of a broker's identity, and a *destination* is a scope and a queue's name. The broker itself
holds its identity, because one broker may have several addresses, and one address may lead to several brokers.
"""

from collections.abc import Iterable
from contextlib import suppress
from secrets import token_hex
from typing import Any

from governor.app.brokers.base import BrokerAdapter
from governor.app.settings import limiter_is_broker
from governor.errors import StoreError
from governor.model.keys import digest
from governor.store.store import Store


class BrokerScopes:
    def __init__(self, app: Any, broker: BrokerAdapter, store: Store) -> None:
        self._app, self._broker, self._store = app, broker, store
        self._identity, self._is_parking = "", False
        self._destinations: dict[str, tuple[str, ...]] = {}
        connection = app.connection_for_read()
        virtual_host = str(connection.virtual_host or "").strip("/").removeprefix("0")
        self._location = f"{broker.driver} {virtual_host} {connection.transport_options.get('global_keyprefix') or ''}"
        was_limiter = limiter_is_broker(app, app.conf.broker_write_url)
        self.unidentified_scope = _create_scope(f"{self._location} {'' if was_limiter else app.main}")
        """The scope in entries that were stored before brokers had identities."""
        self.scope = _create_scope(f"{self._location} ")
        """That of the limiter's own server, which needs no identity, until `resolve_identity` sets another."""

    def resolve_identity(self, queues: Iterable[str], *, is_parking: bool = False) -> None:
        """Calls the broker and Redis. `queues` are those that this process knows of."""
        self._is_parking = is_parking
        if self._broker.is_limiter:
            return
        address = digest(f"{self._broker.get_address()} {self._app.main}")
        previous = self._store.get_broker_identity(address)
        # A broker that lost its data must not strand its parked tasks. If they have workers, this is another broker.
        destinations = [self._get_scope(previous) + queue for queue in queues] if previous else []
        is_stranded = not self._store.has_workers(destinations) and any(map(self._store.has_parked, destinations))
        self._identity = self._broker.claim_identity(previous if is_stranded else token_hex(8), previous)
        self._store.set_broker_identity(address, self._identity)
        self.scope = self._get_scope(self._identity)

    def restore_identity(self) -> None:
        """After a reconnection, to a broker that may have lost its data. Any error soon reaches Celery too."""
        if self._identity:
            with suppress(Exception):
                self._broker.claim_identity(self._identity, self._identity)

    def get_destinations(self, queue: str) -> tuple[str, ...]:
        """Those whose tasks a consumer of `queue` may start. New entries get the first.

        The first call for a `queue` may call the broker and Redis.
        """
        if queue not in self._destinations:
            name, identities = self._broker.get_canonical_name(queue), self._broker.get_queue_identities()
            own = (self.scope if identities is None else self._get_scope(identities[name])) + queue
            older = self.unidentified_scope + queue
            self._destinations[queue] = (own, older) if own != older and self._may_have_parked(older) else (own,)
        return self._destinations[queue]

    def get_all_scopes(self) -> list[str]:
        """Calls the broker. Every scope that a destination of this app may have."""
        identities = self._broker.get_queue_identities() or {}
        return [self.scope, self.unidentified_scope, *map(self._get_scope, identities.values())]

    def _may_have_parked(self, destination: str) -> bool:
        try:
            return self._is_parking or self._store.has_parked(destination)
        except StoreError:
            return True

    def _get_scope(self, identity: str) -> str:
        return _create_scope(f"{identity} {self._app.main}")


def _create_scope(text: str) -> str:
    return digest(text)[:6] + ":"
