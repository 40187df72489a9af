"""Assert on your own telemetry, with no exporter or server.

with otel_llmstats.testing.capture() as telemetry:
    generate("Hello")
assert telemetry.total("llmstats.tokens", {"gen_ai.token.type": "output"}) == 12
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from otel_llmstats import catalogue
from otel_llmstats.client import Client, get_client
from otel_llmstats.destinations import Destinations
from otel_llmstats.exporters.sdk import build_readable_spans
from otel_llmstats.metrics.reader import MetricStore
from otel_llmstats.metrics.sdk_data import build_metrics_data, iterate_data_points
from otel_llmstats.resources.resource import build_resource
from otel_llmstats.trace.direct import AttributeLimits, SpanGroup
from otel_llmstats.utils.buffer import WriteBuffer

type Where = Mapping[str, object] | None

_DEVICE_TIMEOUT_S = 5


class Telemetry:
    """What was emitted inside a `capture` block. Each method first waits for device work."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._resource, self._limits = build_resource(client.get_settings().tags), AttributeLimits()
        self._spans: list[ReadableSpan] = []
        self._final_points: list[tuple[str, Any]] | None = None
        store = MetricStore(client.observers, WriteBuffer())
        self._reader = store.create_reader()
        self._destinations = Destinations(client.observers)
        self._destinations.use_exporters([self], store)

    def consume_spans(self, group: SpanGroup) -> None:
        self._spans += list(build_readable_spans(group, self._resource, self._limits))

    def spans(self, name: str | None = None) -> list[ReadableSpan]:
        """Spans in the order they were made; given `name`, those with that name or first word."""
        self._client.poller.drain(2 * _DEVICE_TIMEOUT_S, _DEVICE_TIMEOUT_S)
        return [it for it in self._spans if name in (None, it.name, it.name.partition(" ")[0])]

    def requests(self) -> list[ReadableSpan]:
        return [span for span in self.spans() if catalogue.OUTCOME in (span.attributes or {})]

    def points(self, metric: str, where: Where = None) -> list[Any]:
        """The metric's data points whose attributes include `where`."""
        if metric not in catalogue.METRICS:
            raise ValueError(f"unknown metric {metric!r}: choose from {list(catalogue.METRICS)}")
        return [
            point
            for name, point in (
                self._collect() if self._final_points is None else self._final_points
            )
            if name == metric and (where or {}).items() <= point.attributes.items()
        ]

    def count(self, metric: str, where: Where = None) -> int:
        """How many values a histogram holds."""
        return sum(point.count for point in self.points(metric, where))

    def total(self, metric: str, where: Where = None) -> float:
        """The sum of a histogram's values, or of a counter's or gauge's series."""
        field = "sum" if catalogue.METRICS[metric].kind == "histogram" else "value"
        return float(sum(getattr(point, field) for point in self.points(metric, where)))

    def _collect(self) -> list[tuple[str, Any]]:
        self._client.poller.drain(2 * _DEVICE_TIMEOUT_S, _DEVICE_TIMEOUT_S)
        return list(iterate_data_points(build_metrics_data(self._reader.collect(), self._resource)))


@contextlib.contextmanager
def capture() -> Iterator[Telemetry]:
    """Sends telemetry to memory, and nowhere else, for the length of the block."""
    client = get_client()
    telemetry = Telemetry(client)
    with client.redirect(telemetry._destinations):
        try:
            yield telemetry
        finally:
            telemetry._final_points = telemetry._collect()
