"""What differs between brokers. `base.py` has the interface, and each other module one implementation."""

from typing import Any

from governor.app.brokers.base import BrokerAdapter
from governor.app.brokers.generic import GenericAdapter
from governor.app.brokers.rabbitmq import RabbitMQAdapter
from governor.app.brokers.redis import RedisAdapter
from governor.app.brokers.sqs import SqsAdapter

__all__ = ["BrokerAdapter", "create_adapter"]

_ADAPTERS: dict[str, type[BrokerAdapter]] = {"py-amqp": RabbitMQAdapter, "redis": RedisAdapter, "sqs": SqsAdapter}


def create_adapter(app: Any) -> BrokerAdapter:
    """Returns the adapter for the broker that `app` reads from. It connects on first use."""
    connection = app.connection_for_read()
    return _ADAPTERS.get(connection.transport.driver_name, GenericAdapter)(app, connection)
