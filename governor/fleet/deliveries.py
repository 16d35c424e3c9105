"""The broker's messages that are ours to settle, by job. It runs on the loop."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from governor.app import private, transports
from governor.app.brokers.base import AckModel, BrokerAdapter, MessageHandle
from governor.fleet.courier import Courier, Errand
from governor.fleet.events import Confirmed, Disposal, Dispose, Event
from governor.fleet.fifo import Groups
from governor.fleet.flow import Flow
from governor.fleet.loop import Loop

CONFIRM_AFTER = 2.0  # seconds by which an acknowledgement has surely reached RabbitMQ
TWIN_DELAY = 30.0
_RETURNS = (Disposal.REQUEUE, Disposal.RELEASE, Disposal.REDELIVER)


@dataclass(slots=True)
class _Delivery:
    queue: str
    handle: MessageHandle
    needs_acknowledgement: bool
    channel: Any
    size: int
    request: Any
    """Until it is kept; then the job's bytes are all that is left of it."""
    kept: bool = False
    uses_prefetch: bool = True
    is_unsettled: bool = False
    is_detached: bool = False

    def detach(self) -> bool:
        """Takes a leased message from kombu's channel. Returns False if kombu has already put it back."""
        self.is_detached = self.is_detached or transports.detach(self.channel, self.handle.tag)
        return self.is_detached


class Deliveries:
    def __init__(
        self,
        consumer: Any,
        broker: BrokerAdapter,
        loop: Loop,
        flow: Flow,
        courier: Courier,
        groups: Groups,
        post: Callable[[Event], None],
    ) -> None:
        self._consumer, self._loop, self._flow, self._courier, self._post = consumer, loop, flow, courier, post
        self._groups, self._broker, self._leased = groups, broker, broker.ack_model is AckModel.VISIBILITY
        self._all: dict[str, _Delivery] = {}
        self._channel: Any = None

    def __contains__(self, job: str) -> bool:
        return job in self._all

    def connect(self) -> None:
        self._channel = self._consumer.task_consumer.channel

    def disconnect(self) -> list[str]:
        """Returns the jobs whose messages are the broker's again."""
        self._channel = None
        return [job for job in list(self._all) if not self._outlives_channel(job)]

    def take(self, job: str, request: Any, queue: str) -> bool:
        """Takes over a request's acknowledgement. False if its message is the broker's again."""
        if job not in self._all:
            message = request.message
            self.add_message(job, message, queue, request.type).request = request
            private.redirect_acknowledgement(request, *self.callbacks(job))
            return message.channel is self._channel or self._outlives_channel(job)
        return True

    def add_message(self, job: str, message: Any, queue: str, task_name: str) -> _Delivery:
        received_at = message.delivery_info.get(transports.RECEIVED_AT) or time.monotonic()
        handle = MessageHandle(message.delivery_tag, task_name, self._broker.get_delivery_count(message), received_at)
        needs_ack = transports.needs_acknowledgement(message)
        delivery = self._all[job] = _Delivery(queue, handle, needs_ack, message.channel, len(message.body), None)
        return delivery

    def callbacks(self, job: str) -> tuple[Callable[..., None], Callable[..., None]]:
        """What Celery calls, from any thread, to acknowledge or reject a job's message."""

        def acknowledge(*_: object) -> None:
            self._loop.call(self.dispose, [Dispose(job, Disposal.ACKNOWLEDGE)])

        def reject(_logger: object, _errors: object, requeue: bool = False) -> None:
            self._loop.call(self.dispose, [Dispose(job, Disposal.REQUEUE if requeue else Disposal.REJECT)])

        return acknowledge, reject

    def set_delivery_count(self, job: str, count: int) -> None:
        """A back-off may depend on it."""
        if delivery := self._all.get(job):
            delivery.handle = delivery.handle._replace(delivery_count=count)

    def release_unsettled(self) -> None:
        """At shutdown, as closing the channel would."""
        self.dispose([Dispose(job, Disposal.RELEASE) for job, delivery in self._all.items() if delivery.is_unsettled])

    def pop_request(self, job: str) -> Any:
        request = None
        if delivery := self._all.get(job):
            request, delivery.request = delivery.request, None
        return request

    def dispose(self, orders: Iterable[Dispose]) -> None:
        errands, tickets, channel = list[Errand](), [], self._channel
        for job, how, confirm in orders:
            if not (delivery := self._all.get(job)) or (how is Disposal.KEEP and delivery.kept):
                continue
            frees_prefetch = how is Disposal.KEEP and not self._broker.get_traits(delivery.queue).restriction
            if self._leased:
                if frees_prefetch or how not in (Disposal.KEEP, Disposal.LEAVE_UNSETTLED):
                    delivery.detach()
                errands.append(Errand(how, delivery.queue, delivery.handle, job, confirm))
            elif how not in (Disposal.KEEP, Disposal.LEAVE_UNSETTLED) and self._settle(delivery, how) and confirm:
                tickets.append(confirm)
            if how is Disposal.KEEP:
                delivery.kept, delivery.request, delivery.uses_prefetch = True, None, not frees_prefetch
                self._flow.note_kept(delivery.queue, delivery.size, uses_prefetch=delivery.uses_prefetch)
            elif how is Disposal.LEAVE_UNSETTLED:
                delivery.is_unsettled = True
            else:
                self._forget(job, returned=how in (*_RETURNS, Disposal.ABANDON))
        if errands:
            # Released messages go to the front of their queue, so the oldest must go last.
            released = [errand for errand in errands if errand.how is Disposal.RELEASE]
            self._courier.send([errand for errand in errands if errand.how is not Disposal.RELEASE] + released[::-1])
        if tickets:
            self._loop.at(time.monotonic() + CONFIRM_AFTER, self._confirm, channel, tickets)
        if channel:
            with suppress(*self._consumer.connection_errors):
                private.note_acknowledged(self._consumer)

    def _settle(self, delivery: _Delivery, how: Disposal) -> bool:
        if not delivery.needs_acknowledgement or delivery.channel is not self._channel:
            return False
        if how is Disposal.ABANDON:
            # Its channel is about to be found dead, unless the other is a second message with the same id and body.
            self._loop.at(time.monotonic() + TWIN_DELAY, self._settle, delivery, Disposal.RELEASE)
            return False
        with suppress(OSError, *self._consumer.connection_errors):  # Celery meets the error too, and reconnects
            if how is Disposal.ACKNOWLEDGE:
                delivery.channel.basic_ack(delivery.handle.tag)
            else:
                delivery.channel.basic_reject(delivery.handle.tag, requeue=how in _RETURNS)
            return True
        return False

    def _confirm(self, channel: Any, tickets: list[str]) -> None:
        if channel is self._channel:
            self._post(Confirmed(tickets))

    def _outlives_channel(self, job: str) -> bool:
        """A leased message does, unless kombu put it back as the channel closed."""
        if not (delivery := self._all.get(job)):
            return False
        if self._leased and delivery.detach():
            self.dispose([Dispose(job, Disposal.RELEASE if delivery.is_unsettled else Disposal.KEEP)])
            return True
        if self._leased and delivery.kept:
            self._courier.send([Errand(Disposal.ABANDON, delivery.queue, delivery.handle, job)])
        self._forget(job, returned=True)
        return False

    def _forget(self, job: str, *, returned: bool) -> None:
        delivery = self._all.pop(job)
        if delivery.kept:
            self._flow.note_gone(delivery.queue, delivery.size, uses_prefetch=delivery.uses_prefetch)
        if returned:
            self.dispose([Dispose(follower, Disposal.RELEASE) for follower in self._groups.disband(job)])
        else:
            self._groups.advance(job)
