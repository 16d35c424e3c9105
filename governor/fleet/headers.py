"""The headers that we add to messages. A task's own retry inherits headers, so none may outlast one."""

from typing import Any

from governor.app.message import Parcel
from governor.fleet.events import DeliveryHistory, Disposal, Marks
from governor.model.keys import digest

REFUSALS = "governor_refusals"  # [the task's retries, its count of RetryAfter]
COPY = "governor_copy"  # [the task's retries, the fields of `Marks`, the route that the task should see]
HISTORY = "governor_deliveries"  # [the task's retries, its latest dead-lettering, the fields of `DeliveryHistory`]
_REJECTIONS = {"reject": Disposal.REJECT, "requeue": Disposal.REQUEUE}


def refusals(request: Any) -> int:
    match request.message.headers.get(REFUSALS):
        case [retries, int(count)] if retries == request.request_dict.get("retries", 0):
            return max(count, 0)
    return 0


def note_refusal(request: Any) -> None:
    request.message.headers[REFUSALS] = [request.request_dict.get("retries", 0), refusals(request) + 1]


def mark(parcel: Parcel, marks: Marks) -> None:
    # The copy's number goes as text, because AMQP clients differ on long integers.
    fields = [marks.ticket, str(marks.copy), marks.doubtful, marks.tried]
    parcel.headers[COPY] = [parcel.headers.get("retries", 0), *fields, parcel.route]


def unmark(request: Any) -> Marks | None:
    """Makes a copy look like its original, and returns its marks. They can name no ticket but its own task's."""
    message = request.message
    request.request_dict.pop(COPY, None)
    match message.headers.pop(COPY, None):
        case [retries, str(ticket), str(copy), int(doubtful), str(tried), dict(route)]:
            own = retries == message.headers.get("retries", 0) and ticket.startswith(digest(str(request.id)))
            if own and ticket.isascii() and len(ticket) < 64 and copy.isascii() and copy.isdecimal() and len(copy) < 17:
                seen = {name: route[name] for name in ("exchange", "routing_key", "redelivered") if name in route}
                message.delivery_info.update(seen)
                request.delivery_info.update(seen)
                return Marks(ticket, int(copy), bool(doubtful), tried[:64])
    return None


def write_history(parcel: Parcel, history: DeliveryHistory) -> None:
    parcel.route["redelivered"] = history.delivery_count > 0
    if not history.delivery_count:
        parcel.headers.pop("redelivered", None)  # kombu's, on Redis
    if any(history):
        rejection = history.rejection.name.lower() if history.rejection else ""
        parcel.headers[HISTORY] = [*_get_generation(parcel.headers), history.delivery_count, rejection]


def read_history(headers: dict[str, Any]) -> DeliveryHistory | None:
    """Ignores the history of a message that has since been dead-lettered, and routed back to its queue."""
    match headers.get(HISTORY):
        case [*generation, int(count), str(rejection)] if generation == _get_generation(headers):
            return DeliveryHistory(min(max(count, 0), 2**30), _REJECTIONS.get(rejection))
    return None


def remove_history(request: Any) -> None:
    """Hides the header from the task, and keeps its count for `get_delivery_count`."""
    message, history = request.message, read_history(request.message.headers)
    message.governor_carried_count = history.delivery_count if history else 0
    request.request_dict.pop(HISTORY, None)
    del message.headers[HISTORY]


def get_delivery_count(request: Any, broker_count: int) -> int:
    """The earlier deliveries of a copy's task, after `remove_history` and `unmark`. The copy itself has `broker_count`.

    A copy's own deliveries are replayed up to the count that it carries, so the two are not added.
    """
    carried_count: int = getattr(request.message, "governor_carried_count", 0)
    if broker_count:
        return max(broker_count, carried_count + 1)
    return max(carried_count, int(bool(request.delivery_info["redelivered"])))


def _get_generation(headers: dict[str, Any]) -> list[object]:
    """RabbitMQ 4 starts `x-death` again on a message that a client published, so its latest time is compared."""
    match headers.get("x-death"):
        case [{"time": time, "count": count}, *_]:
            return [headers.get("retries", 0), f"{time} {count}"]
    return [headers.get("retries", 0), ""]
