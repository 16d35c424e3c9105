"""Every kombu transport that has no adapter of its own."""

import math
from typing import Any

from governor.app.brokers.base import AckModel, BrokerAdapter

_POPPING_DRIVERS = ("consul", "etcd", "filesystem", "memory", "mongodb", "pyro", "sql", "zookeeper")
_ADDRESS_OPTIONS = ("data_folder_in", "queue_name_prefix", "queue_tablename", "messages_collection")


class GenericAdapter(BrokerAdapter):
    def __init__(self, app: Any, connection: Any) -> None:
        super().__init__(app, connection)
        self.ack_model = AckModel.POPPED if self.driver in _POPPING_DRIVERS else AckModel.UNKNOWN

    def get_address(self) -> str:
        options = self._template.transport_options
        return " ".join([super().get_address(), *(str(options.get(name, "")) for name in _ADDRESS_OPTIONS)])

    def get_hold_seconds(self, message: Any, queue: str, unacked_count: int) -> float:
        if self.ack_model is AckModel.POPPED:
            return math.inf
        return super().get_hold_seconds(message, queue, unacked_count)
