"""Messages that are still with the broker. A broker that is down or slow must not hold `status` up."""

import threading
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import closing, suppress
from typing import Any

from kombu.exceptions import ChannelError

from governor.app.brokers import create_adapter
from governor.app.brokers.base import BrokerAdapter
from governor.app.catalog import Catalog
from governor.operate.check import usual_queue
from governor.threads import start_thread

REST = 5.0  # seconds in which the broker is not waited for, after it has failed to answer in time


class Backlog:
    def __init__(self, app: Any, catalog: Catalog) -> None:
        self._app, self._catalog = app, catalog
        self._routed: tuple[object, dict[str, set[str]]] = (None, {})
        self._look: threading.Thread | None = None
        self._resting_until = 0.0

    def queues(self) -> dict[str, set[str]]:
        """For each of the app's policies: the queues that it names, and those to which its tasks are routed."""
        policies, tasks = self._catalog.policies(), self._catalog.tasks()
        if self._routed[0] != (version := (tuple(policies), len(tasks))):
            queues = defaultdict(set)
            for task in tasks:
                if queue := usual_queue(self._app, task):
                    for policy in self._catalog.over(task, queue):
                        queues[policy.name].add(queue)
            for name, policy in policies.items():
                plain = (queue for queue in policy.queues if not set(queue) & set("*?["))
                queues[name].update(plain, filter(policy.covers_queue, self._app.amqp.queues if policy.queues else ()))
            self._routed = version, queues
        return self._routed[1]

    def lengths(self, queues: Collection[str]) -> dict[str, int]:
        """Of those queues for which the broker answers in time."""
        found: dict[str, int] = {}
        if not queues or (time.monotonic() < self._resting_until and self._look and self._look.is_alive()):
            return found
        try:
            broker = create_adapter(self._app)
        except Exception:  # this process may lack the broker's library, or its address
            return found
        look = self._look = start_thread("look", lambda: self._ask(broker, queues, found))
        answers = -1
        while look.is_alive() and len(found) > answers:
            answers = len(found)
            look.join(broker.response_timeout_seconds)
        if look.is_alive():
            self._resting_until = time.monotonic() + REST
        return dict(found)

    def _ask(self, broker: BrokerAdapter, queues: Collection[str], found: dict[str, int]) -> None:
        with suppress(Exception), closing(broker):
            for queue in queues:
                try:
                    found[queue] = broker.get_queue_depth(queue)
                except ChannelError:  # nobody has declared it yet
                    found[queue] = 0
