"""Runs an SDK exporter that `OTEL_TRACES_EXPORTER` or `OTEL_METRICS_EXPORTER` names."""

from collections.abc import Iterator, Sequence
from typing import override

from opentelemetry.sdk.metrics.export import MetricExporter, MetricExportResult
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import Link, SpanContext, Status, StatusCode

from otel_llmstats.config import SpanBatching
from otel_llmstats.exporters.base import Exporter
from otel_llmstats.exporters.batch import BatchExporter
from otel_llmstats.exporters.queue import Entry
from otel_llmstats.metrics.reader import MetricReader
from otel_llmstats.metrics.sdk_data import SCOPE, build_metrics_data
from otel_llmstats.records import SpanData
from otel_llmstats.trace.direct import AttributeLimits, SpanGroup

_SPAN_BYTES = 1000  # the approximate memory of a queued span
_MAX_BATCH_SIZE = 64  # an SDK exporter holds the GIL while it encodes a batch


def build_readable_spans(
    group: SpanGroup, resource: Resource, limits: AttributeLimits
) -> Iterator[ReadableSpan]:
    """Yields the children and then their parent."""

    def build(
        data: SpanData, context: SpanContext, parent: SpanContext | None, links: Sequence[Link] = ()
    ) -> ReadableSpan:
        return ReadableSpan(
            data.name,
            context,
            parent,
            resource,
            limits.apply(data.attributes),
            links=links,
            status=Status(StatusCode.ERROR if data.is_error else StatusCode.UNSET),
            start_time=data.started_ns + group.unix_offset_ns,
            end_time=data.ended_ns + group.unix_offset_ns,
            instrumentation_scope=SCOPE,
        )

    root = group.context
    for span_id, child in group.children.items():
        context = SpanContext(root.trace_id, span_id, False, root.trace_flags, root.trace_state)
        yield build(child, context, root)
    links = [Link(group.link)] if group.link and limits.allows_links else []
    yield build(group.span, root, group.parent, links)


class SdkSpanExporter(BatchExporter):
    def __init__(
        self, name: str, exporter: SpanExporter, batching: SpanBatching, resource: Resource
    ) -> None:
        max_batch_size = min(batching.max_batch_size, _MAX_BATCH_SIZE)
        options = batching.delay_s, "span_export", batching.max_queue_size, max_batch_size
        super().__init__(f"traces to {name}", *options)  # type: ignore[arg-type]
        self._exporter, self._resource, self._limits = exporter, resource, AttributeLimits()

    def consume_spans(self, group: SpanGroup) -> None:
        span_count = 1 + len(group.children)
        self.enqueue((group, span_count * _SPAN_BYTES, span_count))

    @override
    def send_batch(self, batch: Sequence[Entry]) -> bool:
        spans = [
            span
            for group, _, _ in batch
            for span in build_readable_spans(group, self._resource, self._limits)
        ]
        if self._exporter.export(spans) is SpanExportResult.FAILURE:  # after its own retries
            self.record_loss(len(spans))
        else:
            self.report_success()
        return True

    @override
    def close(self) -> None:
        self._exporter.shutdown()


class SdkMetricExporter(Exporter):
    has_metrics = True

    def __init__(
        self,
        name: str,
        exporter: MetricExporter,
        interval_s: float,
        resource: Resource,
        reader: MetricReader,
    ) -> None:
        super().__init__(f"metrics to {name}", interval_s)
        self._exporter, self._resource, self._reader = exporter, resource, reader

    @override
    def collect(self, *, is_flush: bool) -> None:
        data = build_metrics_data(self._reader.collect(), self._resource)
        if self._exporter.export(data) is MetricExportResult.FAILURE:
            self.has_lost_data = True

    @override
    def close(self) -> None:
        self._exporter.shutdown()
