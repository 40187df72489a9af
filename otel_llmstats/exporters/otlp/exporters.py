"""The OTLP span and metric exporters."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any, override

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource

from otel_llmstats.config import Collector, Settings, Signal
from otel_llmstats.exporters.base import Retry
from otel_llmstats.exporters.batch import BatchExporter
from otel_llmstats.exporters.otlp.encoding import Envelope
from otel_llmstats.exporters.otlp.metric_encoder import encode_snapshot
from otel_llmstats.exporters.otlp.span_encoder import SpanEncoder
from otel_llmstats.exporters.otlp.transport import Rejection, Transport
from otel_llmstats.exporters.queue import Entry, count_bytes, count_items
from otel_llmstats.metrics.reader import MetricReader
from otel_llmstats.trace.direct import SpanGroup
from otel_llmstats.utils import errors
from otel_llmstats.utils.buffer import WriteBuffer
from otel_llmstats.utils.text import sanitize_text
from otel_llmstats.utils.threads import Throttle


def _create_transport(signal: Signal, collector: Collector) -> Transport:
    if collector.protocol == "grpc":
        from otel_llmstats.exporters.otlp.grpc import GrpcTransport

        return GrpcTransport(signal, collector)
    from otel_llmstats.exporters.otlp.http import HttpTransport

    return HttpTransport(signal, collector)


class _OtlpExporter(BatchExporter):
    """Its queue holds serialized fragments of `ScopeSpans` or `ScopeMetrics`."""

    def __init__(
        self, signal: Signal, settings: Settings, resource: Resource, *options: Any
    ) -> None:
        collector = settings.collectors[signal]
        super().__init__(f"{signal} to {collector}", *options)
        self._transport = _create_transport(signal, collector)
        self._envelope = Envelope(resource)

    def parse_partial_success(self, response: bytes) -> tuple[int, str]:
        """Returns the number of rejected items and the receiver's message."""
        raise NotImplementedError

    @override
    def send_batch(self, batch: Sequence[Entry]) -> Retry | bool:
        request = self._envelope.wrap([fragment for fragment, _, _ in batch])
        result = self._transport.send(request)
        if isinstance(result, Retry):
            return result
        if isinstance(result, Rejection):
            if result.is_too_large and len(batch) > 1:
                self.max_batch_bytes = count_bytes(batch) // 2
                return False
            self.record_loss(count_items(batch))
            self.report_failure(result.cause, "the data is dropped")
            return True
        self.report_success()
        with contextlib.suppress(DecodeError):  # a proxy may answer with text or JSON
            rejected_count, message = self.parse_partial_success(result)
            if rejected_count > 0:
                self.record_loss(rejected_count)
                self._warn_of_rejection(message)
        return True

    @override
    def close(self) -> None:
        self._transport.close()

    def _warn_of_rejection(self, message: str) -> None:
        reason = sanitize_text(message) or "no reason given"
        key = f"partial success of {self.name}"
        errors.warn_once(f"the receiver rejected some {self.name}: {reason}", key=key)


class OtlpSpanExporter(_OtlpExporter):
    def __init__(self, settings: Settings, resource: Resource, buffer: WriteBuffer) -> None:
        batching = settings.span_batching
        options = batching.delay_s, "span_export", batching.max_queue_size, batching.max_batch_size
        super().__init__("traces", settings, resource, *options)
        self._encoder = SpanEncoder()
        self._request_buffer = buffer
        self._span_buffer = WriteBuffer()

    def consume_spans(self, group: SpanGroup) -> None:
        self._span_buffer.append(self._encode_and_enqueue, group)

    @override
    def collect(self, *, is_flush: bool) -> None:
        self._request_buffer.drain()
        self._span_buffer.drain()

    def _encode_and_enqueue(self, group: SpanGroup) -> None:
        fragment = self._encoder.encode(group)
        self.enqueue((fragment, len(fragment), 1 + len(group.children)))

    @override
    def parse_partial_success(self, response: bytes) -> tuple[int, str]:
        partial_success = ExportTraceServiceResponse.FromString(response).partial_success
        return partial_success.rejected_spans, partial_success.error_message


class OtlpMetricExporter(_OtlpExporter):
    has_metrics = True

    def __init__(self, settings: Settings, resource: Resource, reader: MetricReader) -> None:
        super().__init__("metrics", settings, resource, settings.export_interval_s, "metric_export")
        self._reader = reader
        self._exemplars_since_unix_ns = 0

    @override
    def collect(self, *, is_flush: bool) -> None:
        if not self._reader.is_delta:
            self.queue.take()  # the new totals replace those not yet sent; deltas accumulate
        throttle = Throttle(is_cancelled=lambda: is_flush or self.has_flush_request())
        since_unix_ns, self._exemplars_since_unix_ns = self._exemplars_since_unix_ns, time.time_ns()
        snapshot = self._reader.collect(throttle)
        since_unix_ns = 0 if self._reader.is_delta else since_unix_ns
        for fragment, point_count in encode_snapshot(snapshot, since_unix_ns, throttle):
            self.enqueue((fragment, len(fragment), point_count))

    @override
    def parse_partial_success(self, response: bytes) -> tuple[int, str]:
        partial_success = ExportMetricsServiceResponse.FromString(response).partial_success
        return partial_success.rejected_data_points, partial_success.error_message
