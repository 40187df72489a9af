"""The baseline: the same spans and histograms, through direct SDK calls."""

import statistics
from time import perf_counter

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from otel_llmstats import catalogue as c

LABELS = {c.OPERATION: "text_completion", c.PROVIDER: "custom", c.MODEL: "model"}
ENDED = {**LABELS, c.OUTCOME: "ok"}
RUNNING = {**LABELS, c.REQUEST_STATE: "running"}
INPUT, OUTPUT = ({**LABELS, c.TOKEN_TYPE: kind} for kind in ("input", "output"))


def create_providers():
    tracing = TracerProvider(shutdown_on_exit=False)
    tracing.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), max_queue_size=100_000))
    reader = PeriodicExportingMetricReader(OTLPMetricExporter(), float("inf"))
    return tracing, MeterProvider([reader], shutdown_on_exit=False)


class DirectSdk:
    def __init__(self):
        self._providers = tracing, metering = create_providers()
        self._tracer = tracing.get_tracer("direct SDK")
        meter = metering.get_meter("direct SDK")
        self._record = {
            name: meter.create_histogram(
                name, metric.unit, explicit_bucket_boundaries_advisory=metric.buckets
            ).record
            for name, metric in c.METRICS.items()
            if metric.kind == "histogram"
        }
        self._tokens = meter.create_counter(c.TOKENS.name).add
        self._sequences = meter.create_counter(c.SEQUENCES.name).add
        self._active = meter.create_up_down_counter(c.REQUESTS_ACTIVE.name).add

    def flush(self):
        for provider in self._providers:
            provider.force_flush()

    def request(self, tokens):
        tracer, record = self._tracer, self._record
        record_gap = record[c.INTER_TOKEN_LATENCY.name]
        span = tracer.start_span("text_completion model", attributes=LABELS)
        context = trace.set_span_in_context(span)
        self._active(1, RUNNING)
        started = perf_counter()
        prefill = tracer.start_span("prefill", context)
        first = last = perf_counter()
        facts = {c.PREFILL_RATE: 37 / (first - started)}
        prefill.set_attributes(facts)
        prefill.end()
        if tokens > 1:
            decode = tracer.start_span("decode", context)
            gaps = []
            for _ in range(tokens - 1):
                now = perf_counter()
                gaps.append(now - last)
                record_gap(now - last, LABELS)
                last = now
            rates = {c.DECODE_RATE: (tokens - 1) / (last - first), c.WORST_GAP: max(gaps)}
            decode.set_attributes({**rates, c.MEDIAN_GAP: statistics.median(gaps)})
            decode.end()
            facts |= {**rates, c.TPOT: (last - first) / (tokens - 1)}
            record[c.DECODE_DURATION.name](last - first, LABELS, context)
            record[c.TIME_PER_OUTPUT_TOKEN.name](facts[c.TPOT], LABELS, context)
        usage = {c.INPUT_TOKENS: 37, c.OUTPUT_TOKENS: tokens, c.BATCH_SIZE: 1}
        span.set_attributes({**facts, **usage, c.OUTCOME: "ok", c.TTFT: first - started})
        span.end()
        record[c.REQUEST_DURATION.name](perf_counter() - started, ENDED, context)
        record[c.TIME_TO_FIRST_TOKEN.name](first - started, LABELS, context)
        record[c.PREFILL_DURATION.name](first - started, LABELS, context)
        record[c.REQUEST_INPUT_TOKENS.name](37, LABELS, context)
        record[c.REQUEST_OUTPUT_TOKENS.name](tokens, LABELS, context)
        self._tokens(37, INPUT)
        self._tokens(tokens, OUTPUT)
        self._sequences(1, LABELS)
        self._active(-1, RUNNING)
