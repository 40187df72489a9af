"""Emits each record as spans and metrics, on the calling thread, with no I/O and no blocking."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import time_ns

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanContext

from otel_llmstats import catalogue
from otel_llmstats.active_requests import ActiveRequest, ActiveRequests, TokenCounts
from otel_llmstats.destinations import Destinations
from otel_llmstats.metrics import distributions
from otel_llmstats.metrics.distributions import Distribution
from otel_llmstats.metrics.points import ExemplarSource
from otel_llmstats.metrics.recorder import MetricRecorder
from otel_llmstats.provider_calls import ProviderCalls
from otel_llmstats.records import (
    Attributes,
    DerivedValues,
    LoadRecord,
    Pause,
    RequestRecord,
    SpanData,
)
from otel_llmstats.trace import spans, stalls
from otel_llmstats.trace.spans import Tracer
from otel_llmstats.utils import errors

MAX_PAUSES = 2048
_MAX_BUFFERED_TIMESTAMPS = 2048  # so that writing a full buffer takes a few milliseconds at most

type WriteSpans = Callable[[Tracer], SpanContext]
type WriteMetrics = Callable[[MetricRecorder, ExemplarSource | None], object]


class Pipeline:
    def __init__(
        self,
        destinations: Destinations,
        active_requests: ActiveRequests,
        provider_calls: ProviderCalls,
    ) -> None:
        self.destinations = destinations
        # Sorted by end time, and never empty, so that the last one alone can rule out a stall.
        self.pauses = deque([Pause(0, 0, "gc", None)], maxlen=MAX_PAUSES)
        self.listeners: list[Callable[[RequestRecord | LoadRecord], object]] = []  # as for `bench`
        self._active_requests = active_requests
        self._provider_calls = provider_calls

    def emit_request(self, record: RequestRecord, request: ActiveRequest | None = None) -> None:
        """`request` is None for a record from a log, which this process's pauses did not delay."""
        for listener in self.listeners:
            listener(record)
        destinations = self.destinations
        destinations.adopt_new_providers()
        if destinations.is_buffered and len(record.token_timestamps_ns) <= _MAX_BUFFERED_TIMESTAMPS:
            if request is not None:
                request.caller_context = None  # only an application's providers need it
            buffer = destinations.buffer
            append = buffer.append_in_burst if request and request.is_scheduled else buffer.append
            append(self._write_request, destinations, record, request)
        else:
            self._write_request(destinations, record, request)

    def _write_request(
        self, destinations: Destinations, record: RequestRecord, request: ActiveRequest | None
    ) -> None:
        tokens = record.input_tokens or 0, record.output_tokens or 0
        if request is None:
            request, pauses = ActiveRequest(), None
            request.child_spans = []
        else:
            tokens = self._active_requests.take_token_delta(request, tokens)
            pauses = self.pauses if self.pauses[-1][0] > record.started_ns else None
        writer = _RequestWriter(record, request, tokens, pauses)
        self._write(destinations, writer.write_spans, writer.write_metrics, record.parent, request)

    def emit_timestamps(self, request: ActiveRequest, timestamps_ns: list[int]) -> None:
        """Takes a full list from a long request. Its last value also starts the next list."""
        latencies = distributions.get_latencies(timestamps_ns)
        started_ns, ended_ns = request.longest_emitted_interval_ns or (0, -1)
        if latencies.values_ns[-1] > ended_ns - started_ns:
            request.longest_emitted_interval_ns = distributions.find_longest_interval(timestamps_ns)
        self._emit(None, lambda recorder, _: recorder.record_latencies(request.labels, latencies))

    def emit_load(self, record: LoadRecord) -> None:
        load = stalls.subtract_compiles(self.pauses, record)
        for listener in self.listeners:
            listener(load)
        self._emit(
            lambda tracer: tracer.write_span(spans.build_load_span(load), load.parent),
            lambda recorder, exemplar: recorder.record_load(load, exemplar),
            load.parent,
        )
        self.destinations.on_load(load)

    def emit_span(self, span: SpanData, parent: ActiveRequest | Context) -> None:
        """A request's child waits in `child_spans` until the request's span exists."""
        if not isinstance(parent, ActiveRequest):
            self._emit(lambda tracer: tracer.write_span(span, parent), None, parent)
        else:
            parent.child_spans.append(span)
            if parent.span_context is not None:
                self._emit(partial(_write_child_spans, parent), None, parent.parent, parent)

    def emit_value(self, metric: catalogue.Metric, value: float, attributes: Attributes) -> None:
        self._emit(None, lambda recorder, _: recorder.record_value(metric, value, attributes))

    def emit_timing(self, name: str, device: str, duration_ns: int) -> None:
        self._emit(None, lambda recorder, _: recorder.record_timings(name, device, duration_ns))

    def emit_timings(self, name: str, device: str, durations_ns: list[int]) -> None:
        durations = distributions.create_distribution(sorted(durations_ns), sum(durations_ns))
        self._emit(None, lambda recorder, _: recorder.record_timings(name, device, durations))

    def _emit(
        self,
        write_spans: WriteSpans | None,
        write_metrics: WriteMetrics | None,
        parent: Context | None = None,
        request: ActiveRequest | None = None,
    ) -> None:
        self.destinations.adopt_new_providers()
        self._write(self.destinations, write_spans, write_metrics, parent, request)

    def _write(
        self,
        destinations: Destinations,
        write_spans: WriteSpans | None,
        write_metrics: WriteMetrics | None,
        parent: Context | None,
        request: ActiveRequest | None,
    ) -> None:
        span_context = None
        if write_spans and (tracer := destinations.tracer):
            span_context = errors.call_safely(write_spans, tracer)  # metrics survive its failure
        tracer = destinations.application_tracer if write_spans else None
        recorder = destinations.application_recorder if write_metrics else None
        if tracer or recorder:
            call = partial(
                _write_to_application,
                partial(write_spans, tracer) if write_spans and tracer else None,
                partial(write_metrics, recorder, None) if write_metrics and recorder else None,
                parent,
                span_context,
            )
            caller_context = request.caller_context if request else None
            is_scheduled = request is not None and request.is_scheduled
            result = self._provider_calls.call(call, caller_context, is_scheduled=is_scheduled)
            span_context = span_context or result
        if write_metrics and destinations.recorders:
            if span_context is None and parent:
                span_context = trace.get_current_span(parent).get_span_context()
            exemplar = None
            if span_context is not None and destinations.keeps_exemplar(span_context):
                exemplar = time_ns(), span_context.trace_id, span_context.span_id
            for recorder in destinations.recorders:
                write_metrics(recorder, exemplar)


def _write_to_application(
    write_spans: Callable[[], SpanContext] | None,
    write_metrics: Callable[[], object] | None,
    parent: Context | None,
    span_context: SpanContext | None,
) -> SpanContext | None:
    """Runs in a copy of the caller's context, which is then discarded, so nothing is detached."""
    otel_context.attach(parent := parent or Context())  # span processors may read it
    if write_spans:
        span_context = errors.call_safely(write_spans)
    if write_metrics:
        if span_context is not None:  # for exemplars
            span = trace.NonRecordingSpan(span_context)
            otel_context.attach(trace.set_span_in_context(span, parent))
        errors.call_safely(write_metrics)
    return span_context


def _write_child_spans(request: ActiveRequest, tracer: Tracer) -> SpanContext:
    """Two threads may run this at once; `pop` gives each span to one of them."""
    assert request.span_context is not None
    parent = trace.set_span_in_context(trace.NonRecordingSpan(request.span_context), request.parent)
    with suppress(IndexError):
        while True:
            tracer.write_span(request.child_spans.pop(0), parent)
    return request.span_context


class _RequestWriter:
    """Shares one sort of a request's inter-token latencies between its spans and its metrics."""

    __slots__ = ("_latencies", "_pauses", "_record", "_request", "_token_delta", "_values")

    def __init__(
        self,
        record: RequestRecord,
        request: ActiveRequest,
        token_delta: TokenCounts,
        pauses: deque[Pause] | None,
    ) -> None:
        self._record, self._request = record, request
        self._token_delta, self._pauses = token_delta, pauses
        self._values = DerivedValues(record)
        self._latencies: Distribution | None = None

    def write_spans(self, tracer: Tracer) -> SpanContext:
        record, request = self._record, self._request
        span = spans.build_request_span(record)
        request.span_context = tracer.write_span(span, record.parent, self._build_details)
        return _write_child_spans(request, tracer) if request.child_spans else request.span_context

    def write_metrics(self, recorder: MetricRecorder, exemplar: ExemplarSource | None) -> None:
        latencies = self._latencies if self._request.is_scheduled else self._get_latencies()
        recorder.record_request(self._record, self._values, latencies, self._token_delta, exemplar)

    def _get_latencies(self) -> Distribution | None:
        if self._latencies is None and len(timestamps_ns := self._record.token_timestamps_ns) > 1:
            self._latencies = distributions.get_latencies(timestamps_ns)
        return self._latencies

    def _build_details(self) -> spans.SpanDetails:
        record, request = self._record, self._request
        interval_ns = request.longest_emitted_interval_ns
        max_ns = interval_ns[1] - interval_ns[0] if interval_ns else None
        median_s = None
        if latencies := self._get_latencies():
            values_ns = latencies.values_ns
            if max_ns is None:  # otherwise some latencies are gone, and the median is unknown
                middle = len(values_ns) // 2
                median_s = (values_ns[middle] + values_ns[~middle]) / 2e9
            if max_ns is None or values_ns[-1] > max_ns:
                max_ns, interval_ns = values_ns[-1], None
        max_s = None if max_ns is None else max_ns / 1e9
        details = spans.build_request_details(
            record, self._values, median_s, max_s, request.gpu_spans_omitted
        )
        if self._pauses is not None:
            if latencies and interval_ns is None:
                interval_ns = distributions.find_longest_interval(record.token_timestamps_ns)
            interval_ns = interval_ns if request.decodes_in_process else None
            details[0].update(stalls.get_stall_attributes(self._pauses, record, interval_ns))
        return details
