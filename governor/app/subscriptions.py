"""Knows when a RabbitMQ subscription can be cancelled with no message on its way.

A quorum queue takes back what was on its way to a cancelled subscription, and counts that as a failed delivery.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

IDLE_SECONDS = 0.1


@dataclass(slots=True)
class _Subscription:
    prefetch_count: int
    active_at: float
    """When it began, or last received or settled a message."""
    unacked_tags: set[int] = field(default_factory=set)


class SubscriptionTracker:
    def __init__(self, channel: Any, get_prefetch_count: Callable[[], int], on_saturated: Callable[[], None]) -> None:
        """Must precede `channel`'s subscriptions. `on_saturated` is called when one has used its whole prefetch."""
        self._get_prefetch_count, self._on_saturated = get_prefetch_count, on_saturated
        self._by_queue: dict[str, _Subscription] = {}
        channel.basic_consume = self._wrap_consume(channel.basic_consume)
        channel.basic_ack, channel.basic_reject = map(self._wrap_settle, (channel.basic_ack, channel.basic_reject))

    def is_quiet(self, queue: str) -> bool:
        """Whether the latest subscription to `queue` is saturated, or has had nothing to receive for a while."""
        if not (subscription := self._by_queue.get(queue)):
            return True
        is_idle = time.monotonic() > subscription.active_at + IDLE_SECONDS
        return is_idle or len(subscription.unacked_tags) >= subscription.prefetch_count

    def _wrap_consume(self, basic_consume: Callable[..., Any]) -> Callable[..., Any]:
        def consume(*, queue: str, callback: Callable[[Any], Any], **options: Any) -> Any:
            subscription = self._by_queue[queue] = _Subscription(self._get_prefetch_count(), time.monotonic())

            def receive(message: Any) -> None:
                subscription.unacked_tags.add(message.delivery_tag)
                callback(message)
                subscription.active_at = time.monotonic()
                if len(subscription.unacked_tags) == subscription.prefetch_count:
                    self._on_saturated()

            return basic_consume(queue=queue, callback=callback if options.get("no_ack") else receive, **options)

        return consume

    def _wrap_settle(self, settle: Callable[..., Any]) -> Callable[..., Any]:
        def settle_and_forget(delivery_tag: int, *args: Any, **options: Any) -> Any:
            for subscription in list(self._by_queue.values()):
                if delivery_tag in subscription.unacked_tags:
                    subscription.unacked_tags.discard(delivery_tag)
                    subscription.active_at = time.monotonic()  # the broker may now send another
                    break
            return settle(delivery_tag, *args, **options)

        return settle_and_forget
