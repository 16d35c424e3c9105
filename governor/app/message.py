"""A whole message, in the form that is parked: a line of JSON, then the body as the producer serialized it."""

from dataclasses import dataclass
from typing import Any, cast

import kombu
from kombu import compression
from kombu.utils import json

MAX_PARKED = 4 * 2**20  # bytes; copying more would stall Redis, so a larger message stays with the broker

# What belongs to one delivery. `expiration` would let the broker drop a waiting task unseen; `expires` remains.
_PASSING = ("application_headers", "body_encoding", "content_encoding", "content_type", "delivery_info",
            "delivery_tag", "expiration", "user_id")  # fmt: skip


@dataclass
class Parcel:
    queue: str
    body: bytes
    content_type: str
    content_encoding: str
    headers: dict[str, Any]
    properties: dict[str, Any]
    route: dict[str, Any]
    """The exchange, routing key and redelivered flag that the task should see."""

    @classmethod
    def of(cls, message: Any, queue: str) -> Parcel:
        body = message.body
        body = body.encode(message.content_encoding or "utf-8") if isinstance(body, str) else bytes(body)
        if method := message.headers.get("compression"):  # it arrived decompressed, with the header still set
            body = compression.compress(body, method)[0]
        properties = {name: value for name, value in message.properties.items() if name not in _PASSING}
        route = {name: message.delivery_info.get(name) for name in ("exchange", "routing_key")}
        if message.delivery_info.get("redelivered"):
            route["redelivered"] = True
        return cls(
            queue, body, message.content_type, message.content_encoding, dict(message.headers), properties, route
        )

    def pack(self) -> bytes:
        fields = [self.queue, self.content_type, self.content_encoding, self.headers, self.properties, self.route]
        text: str = json.dumps(fields, separators=(",", ":"))
        return text.encode() + b"\n" + self.body

    def portable(self) -> bytes | Parcel:
        """Packed, if Redis can take it."""
        try:
            packed = self.pack()
        except TypeError, ValueError:  # a header that JSON cannot hold
            return self
        return packed if len(packed) <= MAX_PARKED else self

    @classmethod
    def read(cls, message: object) -> Parcel:
        """The reverse of `portable`."""
        return message if isinstance(message, cls) else cls.unpack(cast(bytes, message))

    @classmethod
    def unpack(cls, packed: bytes) -> Parcel:
        head, _, body = packed.partition(b"\n")
        queue, *fields = json.loads(head)
        return cls(queue, body, *fields)

    def message(self, accept: Any) -> Any:
        """As if delivered. Only Celery decodes the body, and only in the content types that it accepts."""
        kind: Any = kombu.Message
        return kind(
            self.body,
            content_type=self.content_type,
            content_encoding=self.content_encoding,
            headers=dict(self.headers),
            properties=self.properties,
            delivery_info=dict(self.route),
            accept=accept,
        )
