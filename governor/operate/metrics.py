"""The Prometheus exporter. It reads the counters in Redis, so one exporter covers the whole fleet."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from threading import Event
from typing import Any

import click
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from governor.client import Governor
from governor.errors import GovernorError, StoreError
from governor.operate.binding import per_second
from governor.operate.results import PolicyStatus

_WAITS = ("0.1", "0.5", "1", "5", "15", "60", "300", "900", "3600", "21600", "86400", "+Inf")  # as in enter.lua
_COUNTERS = {
    "admitted": "Calls that passed the gate.",
    "deferred": "Times that a call joined the line.",
    "overflowed": "Tasks that failed with Overflow.",
    "would_have_waited": "Calls that a shadow policy would have deferred.",
}
_GAUGES = {
    "waiting": ("waiting", "Calls in line."),
    "eligible": ("eligible", "Calls in line that no hold, spent limit or lack of slots keeps from starting."),
    "time_to_drain_seconds": ("time_to_drain", "Until the last call in line starts; absent while that is unknown."),
    "running": ("running", "Tasks running now."),
    "oldest_wait_seconds": ("oldest_wait", "How long the oldest task at the head of a lane has waited."),
    "in_broker": ("in_broker", "Messages of the policy's queues that no worker has taken in."),
}
_LIMITS = {
    "per_second": "The configured rate, or its override.",
    "learned_per_second": "The rate that an adaptive policy has learned, while that is lower.",
    "used": "What is used of a limit that has no key.",
    "remaining": "What is left of a limit that has no key.",
}


class FleetCollector(Collector):
    def __init__(self, governor: Governor) -> None:
        self._governor = governor

    def collect(self) -> Iterator[Metric]:
        policies: list[Any] | None = None
        with suppress(StoreError):
            policies = self._governor.status()["policies"]
        yield GaugeMetricFamily("governor_up", "Whether Redis answered.", value=policies is not None)
        counters = {
            key: CounterMetricFamily(f"governor_{key}", text, labels=["policy"]) for key, text in _COUNTERS.items()
        }
        gauges = {
            key: GaugeMetricFamily(f"governor_{name}", text, labels=["policy"]) for name, (key, text) in _GAUGES.items()
        }
        held = GaugeMetricFamily(
            "governor_held", "Whether a pause or RetryAfter holds the whole policy.", labels=["policy"]
        )
        waits = HistogramMetricFamily(
            "governor_wait_seconds", "Time in line, of all admitted calls.", labels=["policy"]
        )
        for policy in policies or ():
            policy = policy | {"admitted": policy["admitted"] + policy["refunded"]}  # a counter must not decrease
            labels = [policy["name"]]
            for key, family in (counters | gauges).items():
                if policy[key] is not None:
                    family.add_metric(labels, policy[key])
            held.add_metric(labels, any(hold["key"] is None and hold["kind"] != "purge" for hold in policy["holds"]))
            counts = [policy["waits"].get(bound, 0) for bound in _WAITS]
            counts[0] += max(0, policy["admitted"] - sum(counts))  # those that never waited
            waits.add_metric(labels, list(zip(_WAITS, accumulate(counts), strict=True)), policy["waited_seconds"])
        yield from (*counters.values(), *gauges.values(), held, waits, *_limits(policies or []))


def _limits(policies: list[PolicyStatus]) -> Iterator[Metric]:
    families = [
        GaugeMetricFamily(f"governor_limit_{name}", text, labels=["policy", "limit"]) for name, text in _LIMITS.items()
    ]
    for policy in policies:
        for limit in policy["limits"]:
            learned = per_second(limit) if limit["learned"] else None
            values = (limit["per_second"], learned, limit["used"], limit["remaining"])
            for family, value in zip(families, values, strict=True):
                if value is not None:
                    family.add_metric([policy["name"], limit["name"]], value)
    yield from families


def serve(governor: Governor, host: str, port: int) -> None:
    governor.status()  # a wrong address or password should stop it now
    registry = CollectorRegistry()
    registry.register(FleetCollector(governor))
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise GovernorError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    click.echo(f"Serving metrics at http://{host}:{server.server_port}/metrics")
    with suppress(KeyboardInterrupt):
        Event().wait()
