"""Describes a request as the line needs it."""

import random
import time
from typing import Any

from governor.admit.places import level_of
from governor.app import transports
from governor.app.brokers.base import BrokerAdapter, QueueTraits
from governor.app.brokers.scopes import BrokerScopes
from governor.app.catalog import Binding
from governor.app.message import Parcel
from governor.fleet.attempt import Attempt
from governor.fleet.chords import Chords, chords_of
from governor.fleet.job import Route, Work
from governor.model.demand import Demand
from governor.model.keys import digest
from governor.model.rates import SECOND
from governor.store.store import Store

MAX_REPLAYS = 100  # past this delivery count, which suggests that there is no limit, a replay is done only this often


class Describer:
    def __init__(
        self, app: Any, store: Store, broker: BrokerAdapter, scopes: BrokerScopes, chords: Chords, holder: str
    ) -> None:
        self._app, self._store, self._broker, self._chords, self.holder = app, store, broker, chords, holder
        self._scopes = scopes
        self.parking, self.redelivery_timeout = False, int(broker.visibility_seconds)
        self._usual_rank = broker.get_rank(app.conf.task_default_priority)
        self._routes: dict[tuple[str, QueueTraits], Route] = {}

    def route(self, name: str) -> Route:
        traits = self._broker.get_traits(name)
        if not (route := self._routes.get((name, traits))):
            parks = self.parking and traits.is_shared and not (traits.has_message_groups or traits.restriction)
            remember = self.redelivery_timeout + 86_400
            renewal = (traits.resets_delivery_count, traits.renews_by_requeue)
            route = Route(name, parks, traits.is_shared, traits.can_publish, remember, *renewal)
            self._routes[name, traits] = route
        return route

    def lane(self, demand: Demand, queue: str) -> str:
        return demand.lane(
            queue + (self._scopes.get_destinations(queue)[0] if self.route(queue).parks else self.holder)
        )

    def usual_priorities(self) -> set[object]:
        return {priority for priority in (None, *range(256)) if self._broker.get_rank(priority) == self._usual_rank}

    def level(self, request: Any, binding: Binding) -> str:
        priority = self._broker.get_rank(request.message.properties.get("priority")) - self._usual_rank
        return level_of(priority, binding.urgent) if priority else binding.level

    def work(self, attempt: Attempt, kept: int, is_full: bool, verdict: str = "") -> Work:
        """`kept` is how many of its queue's messages this worker has, and `is_full` whether it has no room for more.

        With a `verdict` it joins only to be failed.
        """
        if not attempt.start:
            self._broker.observe_message(attempt.request.message, attempt.queue)
        request, demand, route, marks = attempt.request, attempt.demand, self.route(attempt.queue), attempt.marks
        message = request.message
        parcel = Parcel.of(message, route.queue)
        held_seconds = (now := time.monotonic()) - message.delivery_info.get(transports.RECEIVED_AT, now)
        work = Work(
            route,
            parcel.pack() if attempt.from_line else parcel.portable(),
            request.type,
            request.id,
            marks.ticket if marks else self._ticket(request, route),
            attempt.since,
            demand.text,
            demand.policies,
            self.lane(demand, route.queue),
            demand.home(route.queue),
            labels if any(labels := demand.labels) else (),
            self._broker.get_rank(message.properties.get("priority")),
            attempt.allow,
            self._particulars(attempt, verdict),
            self._broker.get_hold_seconds(message, route.queue, kept) * random.uniform(0.75, 1) - held_seconds,
            attempt.broker_count > 0,
            level=attempt.level,
            weight=demand.weight,
            delivery_count=attempt.delivery_count,
        )
        if marks:
            work.copy, work.doubtful, work.tried = marks.copy, marks.doubtful, marks.tried
        if not attempt.start:
            count, is_counted = attempt.delivery_count, self._broker.get_traits(route.queue).counts_deliveries
            is_behind = is_counted and 0 < attempt.broker_count < count
            work.must_replay = is_behind and (count <= MAX_REPLAYS or count % MAX_REPLAYS == 0)
            work.is_spill = self._broker.must_spill(route.queue, is_full)
            work.must_republish = work.is_spill or (route.resets_delivery_count and attempt.broker_count > 0)
        return work

    def _particulars(self, attempt: Attempt, verdict: str) -> dict[str, object]:
        request = attempt.request
        fields: dict[str, object] = {"about": [_plain(text) for text in (request.id, request.type, attempt.queue)]}
        if verdict:
            fields["verdict"] = verdict
        if attempt.expires:
            fields["expires"] = self._store.now() + int((attempt.expires - time.time()) * SECOND)
        if chords := chords_of(attempt.request):
            if self._chords.kept:
                fields["chords"] = chords
            elif self._chords.longest_wait:
                fields["chord_expires"] = attempt.since + int(self._chords.longest_wait * SECOND)
        return fields

    def _ticket(self, request: Any, route: Route) -> str:
        """The same for every delivery of one message. It starts with the task id's digest, for revocations."""
        message = request.message
        which = self._broker.get_message_id(message, route.queue, route.parks)
        attempt = f"{request.type} {request.request_dict.get('retries')} {route.queue} {which} "
        body = message.body.encode() if isinstance(message.body, str) else bytes(message.body)
        return digest(str(request.id)) + digest(attempt.encode() + body)[:8]


def _plain(value: object) -> str:
    """A producer chooses a task's id, and Redis's JSON refuses half of a surrogate pair."""
    return str(value)[:255].encode(errors="replace").decode()
