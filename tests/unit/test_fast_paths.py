"""Each fast path gives the output of the SDK or of prometheus_client."""

import dataclasses
import random
from types import SimpleNamespace

import prometheus_client
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk import metrics as sdk_metrics
from opentelemetry.sdk.metrics import view
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.core import InfoMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Exemplar

from otel_llmstats import catalogue, sdk_compat
from otel_llmstats.active_requests import ActiveRequests
from otel_llmstats.destinations import Destinations
from otel_llmstats.device.poller import Poller
from otel_llmstats.exporters.otlp.encoding import Envelope
from otel_llmstats.exporters.otlp.metric_encoder import encode_snapshot
from otel_llmstats.exporters.otlp.span_encoder import SpanEncoder
from otel_llmstats.exporters.prometheus import exposition
from otel_llmstats.exporters.sdk import build_readable_spans
from otel_llmstats.metrics.application import ApplicationMeter
from otel_llmstats.metrics.distributions import create_distribution
from otel_llmstats.metrics.observers import Observers
from otel_llmstats.metrics.reader import MetricStore
from otel_llmstats.metrics.sdk_data import build_metrics_data, iterate_data_points
from otel_llmstats.pipeline import Pipeline
from otel_llmstats.provider_calls import ProviderCalls
from otel_llmstats.records import Labels, LoadRecord, Phase, RequestRecord
from otel_llmstats.trace.application import ApplicationTracer
from otel_llmstats.trace.direct import AttributeLimits
from otel_llmstats.utils.threads import NO_THROTTLE

RESOURCE = Resource({"service.name": "s", "job_arn": "arn", "list": (1, 2), "flag": True}, "url")
NAMES = st.sampled_from(["m", "org/model", 'q"\\\n{le="x"}%s', "模型"])
COUNTS = st.none() | st.integers(0, 10**7)
LATENCY = catalogue.INTER_TOKEN_LATENCY


@st.composite
def draw_parent(draw):
    if draw(st.booleans()):
        return Context()
    flags = trace.TraceFlags(draw(st.sampled_from([0, 1, 1, 1])))
    state = trace.TraceState(draw(st.sampled_from([[], [("a", "1"), ("b", "2")], [("c", "3")]])))
    parent = trace.SpanContext(
        draw(st.integers(1, 2**128 - 1)), 7, draw(st.booleans()), flags, state
    )
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())


@st.composite
def draw_record(draw):
    error_type = draw(st.none() | st.just("KeyError"))
    if not draw(st.integers(0, 4)):
        options = {"error_type": error_type, "parameters": draw(COUNTS)}
        return LoadRecord("engine", draw(NAMES), draw(draw_parent()), 10, 10**9, **options)
    timestamps_ns = sorted(draw(st.lists(st.integers(1000, 10**10), max_size=12)))
    return RequestRecord(
        Labels("chat", "engine", draw(NAMES)),
        draw(draw_parent()),
        100,
        10**10,
        "error" if error_type else "ok",
        error_type,
        draw(COUNTS),
        draw(COUNTS),
        draw(st.none() | st.just((len(timestamps_ns), 0))),
        tuple(draw(st.lists(st.sampled_from(["stop", "length"]), max_size=3))),
        phases=draw(st.sampled_from([(), (Phase("queue", 100, 300), Phase("tokenize", 300, 400))])),
        prefill_started_ns=draw(st.none() | st.just(400)),
        first_token_ns=timestamps_ns[0] if timestamps_ns else None,
        last_token_ns=timestamps_ns[-1] if len(timestamps_ns) > 1 else None,
        token_timestamps_ns=timestamps_ns,
        tokenized_before=draw(st.sampled_from([(), (Phase("tokenize", 1, 50),)])),
        timed_by_events=draw(st.booleans()),
        details=draw(st.sampled_from([None, {"x": 1}, {"x": 1.5}, {"x": "text"}])),
    )


RECORDS = st.lists(draw_record(), min_size=1, max_size=6)


def emit_records(destinations, records):
    pipeline = Pipeline(destinations, ActiveRequests(), ProviderCalls(Poller()))
    for record in records:
        (pipeline.emit_load if isinstance(record, LoadRecord) else pipeline.emit_request)(record)


def create_destinations():
    return Destinations(observers := Observers(ActiveRequests())), observers


def collect_span_groups(records):
    groups = []
    destinations, observers = create_destinations()
    destinations.use_exporters(
        [SimpleNamespace(consume_spans=groups.append)], MetricStore(observers, destinations.buffer)
    )
    emit_records(destinations, records)
    return groups


def encode_groups(groups):
    fragments = map(SpanEncoder().encode, groups)
    return ExportTraceServiceRequest.FromString(Envelope(RESOURCE).wrap(fragments))


def normalize_spans(request):
    """Sorts spans and attributes, and replaces the random ids by the content of their spans."""
    spans = [
        span for it in request.resource_spans for scope in it.scope_spans for span in scope.spans
    ]
    names = {span.span_id: f"{span.name} {span.start_time_unix_nano}".encode() for span in spans}
    for span in spans:
        for link in span.links:
            link.trace_id, link.span_id = b"", names[link.span_id]
        if not span.parent_span_id or span.parent_span_id in names:
            span.trace_id = b""
        span.span_id, span.parent_span_id = b"", names.get(span.parent_span_id, span.parent_span_id)
        span.attributes.sort(key=lambda it: it.key)
    return sorted(span.SerializeToString() for span in spans)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"OTEL_TRACES_SAMPLER": "always_on"},
        {"OTEL_TRACES_SAMPLER": "parentbased_always_off"},
        {"OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "2", "OTEL_SPAN_LINK_COUNT_LIMIT": "0"},
        {"OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "3"},
    ],
    ids=str,
)
@given(RECORDS)
def test_otlp_spans_equal_those_of_an_sdk_tracer_and_encoder(variables, records):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        for module in ("direct", "application"):
            patch.setattr(f"otel_llmstats.trace.{module}.get_unix_offset_ns", lambda: 10**18)
        provider = TracerProvider(resource=RESOURCE, shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(memory := InMemorySpanExporter()))
        destinations, _ = create_destinations()
        destinations.application_tracer = ApplicationTracer(provider, {})
        emit_records(destinations, records)
        actual = encode_groups(collect_span_groups(records))
    assert normalize_spans(actual) == normalize_spans(encode_spans(memory.get_finished_spans()))


@given(RECORDS)
def test_the_otlp_request_equals_the_sdk_encoders_with_ids_and_envelope(records):
    groups = collect_span_groups(records * 2)  # the second of each uses a template again
    spans = [
        it for group in groups for it in build_readable_spans(group, RESOURCE, AttributeLimits())
    ]
    if spans:
        assert encode_groups(groups) == encode_spans(spans)


def collect_snapshot(records, *, is_delta=False):
    destinations, observers = create_destinations()
    reader = (store := MetricStore(observers, destinations.buffer)).create_reader(is_delta=is_delta)
    destinations.use_exporters([], store)
    gauge = SimpleNamespace(observe=lambda it: [(0.5, {"a": "b"})] * (it.kind == "gauge"))
    observers.sources["gauge"] = gauge
    emit_records(destinations, records)
    return reader.collect(), gauge


def describe_metrics(data):
    """Everything but times, exemplars and the last digits of a sum."""
    described = {}
    for metric in data.resource_metrics[0].scope_metrics[0].metrics:
        points = {}
        for point in metric.data.data_points:
            fields = dataclasses.asdict(point)
            for name in ("start_time_unix_nano", "time_unix_nano", "exemplars"):
                del fields[name]
            if "sum" in fields:
                fields["sum"] = pytest.approx(fields["sum"])
            points[frozenset(point.attributes.items())] = fields
        header = dataclasses.replace(metric, data=dataclasses.replace(metric.data, data_points=[]))
        described[metric.name] = header, points
    return described


@pytest.mark.parametrize("is_delta", [False, True])
@given(RECORDS)
def test_metrics_data_equals_that_of_an_sdk_meter_provider(is_delta, records):
    snapshot, gauge = collect_snapshot(records, is_delta=is_delta)
    kinds = (sdk_metrics.Counter, sdk_metrics.Histogram, sdk_metrics.ObservableCounter)
    reader = InMemoryMetricReader(
        dict.fromkeys(kinds, AggregationTemporality.DELTA) if is_delta else {}
    )
    provider = sdk_metrics.MeterProvider([reader], RESOURCE, shutdown_on_exit=False)
    destinations, observers = create_destinations()
    observers.sources["gauge"] = gauge
    destinations.application_recorder = ApplicationMeter(provider).attach(observers, {})
    emit_records(destinations, records)
    actual, expected = build_metrics_data(snapshot, RESOURCE), reader.get_metrics_data()
    assert describe_metrics(actual) == describe_metrics(expected)
    scopes = [data.resource_metrics[0].scope_metrics[0].scope for data in (actual, expected)]
    assert len({(scope.name, scope.version) for scope in scopes}) == 1


@pytest.mark.parametrize("is_delta", [False, True])
@given(RECORDS)
def test_otlp_metrics_equal_the_sdk_encoders(is_delta, records):
    snapshot, _ = collect_snapshot(records, is_delta=is_delta)
    fragments = [fragment for fragment, _ in encode_snapshot(snapshot, 0, NO_THROTTLE)]
    actual = ExportMetricsServiceRequest.FromString(Envelope(RESOURCE).wrap(fragments))
    assert actual == encode_metrics(build_metrics_data(snapshot, RESOURCE))


def build_families(snapshot):
    """The snapshot as prometheus_client's own metric families."""
    yield InfoMetricFamily("target", "Target metadata", {"service_name": "s"})
    for name, points in snapshot.points.items():
        family = exposition.create_family(metric := catalogue.METRICS[name])
        for point in points:
            labels = exposition.convert_labels(point.key[1])
            family._labelnames = tuple(labels)
            if not metric.buckets:
                family.add_metric(list(labels.values()), point.value)
                continue
            buckets = []
            for index, bound in enumerate([*map(str, metric.buckets), "+Inf"]):
                exemplar = None
                if index in point.exemplars:
                    value, (unix_ns, trace_id, span_id) = point.exemplars[index]
                    ids = {"trace_id": f"{trace_id:032x}", "span_id": f"{span_id:016x}"}
                    exemplar = Exemplar(ids, value, unix_ns / 1e9)
                buckets.append((bound, sum(point.bucket_counts[: index + 1]), exemplar))
            family.add_metric(list(labels.values()), buckets, point.value)
        yield family


def render(snapshot, output_format):
    target = {"service.name": "s"}
    return b"".join(
        exposition.render_exposition(snapshot.points, target, output_format, NO_THROTTLE)
    )


@pytest.mark.parametrize(
    "output_format", [exposition.TEXT, exposition.OPENMETRICS], ids=["text", "om"]
)
@given(RECORDS, st.sampled_from([1, 10**6 + 7]))
def test_the_exposition_equals_prometheus_clients(output_format, records, factor):
    snapshot, _ = collect_snapshot(records)
    for points in snapshot.points.values():
        points[:] = [
            it._replace(bucket_counts=[n * factor for n in it.bucket_counts]) for it in points
        ]
    registry = SimpleNamespace(collect=lambda: build_families(snapshot))
    assert render(snapshot, output_format) == output_format.generate(registry)


@given(RECORDS)
def test_series_have_the_names_and_labels_that_the_sdks_prometheus_reader_gives(records):
    prometheus = pytest.importorskip("opentelemetry.exporter.prometheus")
    snapshot, _ = collect_snapshot(records)
    registry = prometheus_client.CollectorRegistry()
    reader = prometheus.PrometheusMetricReader(scope_info_enabled=False, registry=registry)
    reader._receive_metrics(build_metrics_data(snapshot, Resource({"service.name": "s"})))
    reader._collector._callback = None

    def parse(text):  # Prometheus treats an empty label as an absent one
        return {
            (family.type, it.name, frozenset(filter(all, it.labels.items())), it.value)
            for family in text_string_to_metric_families(text.decode())
            for it in family.samples
        }

    assert parse(render(snapshot, exposition.TEXT)) == parse(
        prometheus_client.generate_latest(registry)
    )


def test_a_later_scrape_formats_only_values(monkeypatch):
    record = RequestRecord(Labels("chat", "engine", "m"), None, 0, 10**9, input_tokens=3)
    render(collect_snapshot([record])[0], exposition.TEXT)
    rendered, render_family = [], exposition._render_family
    monkeypatch.setattr(
        exposition,
        "_render_family",
        lambda it, *args: rendered.append(it.name) or render_family(it, *args),
    )
    text = render(collect_snapshot([record] * 2)[0], exposition.TEXT)
    assert rendered == ["target"]
    assert b'gen_ai_token_type="input"} 6.0' in text


VIEWS = {
    "none": list,
    "other boundaries, fewer attributes": lambda: [
        view.View(
            instrument_name=LATENCY.name,
            aggregation=view.ExplicitBucketHistogramAggregation(
                [0.01, 1 / 3], record_min_max=False
            ),
            attribute_keys={"kept"},
        )
    ],
    "two, one dropped": lambda: [
        view.View(instrument_name=LATENCY.name, name="copy"),
        view.View(instrument_name=LATENCY.name, aggregation=view.DropAggregation()),
    ],
    "exponential": lambda: [
        view.View(
            instrument_name=LATENCY.name, aggregation=view.ExponentialBucketHistogramAggregation()
        )
    ],
}


def write_latencies(view_name, *, in_bulk):
    """Returns what a cumulative and a delta reader collect, and the number of `record` calls."""
    delta = {sdk_metrics.Histogram: AggregationTemporality.DELTA}
    readers = [InMemoryMetricReader(), InMemoryMetricReader(delta)]
    provider = sdk_metrics.MeterProvider(readers, views=VIEWS[view_name](), shutdown_on_exit=False)
    meter, generator, collected, calls = ApplicationMeter(provider), random.Random(0), [], []
    histogram = meter._instruments[LATENCY.name]
    histogram.record = lambda *args, record=histogram.record: calls.append(record(*args))
    all_series = [meter.bind(LATENCY, {"kept": "a", "other": name}) for name in "xy"]
    for _ in range(3):
        for series in all_series:
            values_ns = sorted(int(10 ** generator.uniform(4, 10)) for _ in range(255))
            if in_bulk:
                series.record_distribution(create_distribution(values_ns, sum(values_ns)))
            else:
                for value_ns in values_ns:
                    series.record(value_ns / 1e9)
        collected += [describe_metrics(reader.get_metrics_data()) for reader in readers]
    return collected, len(calls)


@pytest.mark.parametrize("view_name", VIEWS)
def test_bulk_writes_equal_record_calls(view_name):
    assert sdk_compat.supports_bulk_writes()
    actual, call_count = write_latencies(view_name, in_bulk=True)
    assert actual == write_latencies(view_name, in_bulk=False)[0]
    assert call_count == 6 * 255 if view_name == "exponential" else call_count <= 6


def test_bulk_writes_fall_back_to_record_on_an_sdk_that_behaves_differently(monkeypatch):
    def write_incompletely(self, total, minimum, maximum, count):
        return write(self, 0, minimum, maximum, count)

    write = sdk_compat.BulkHistogramWriter.write
    monkeypatch.setattr(sdk_compat.BulkHistogramWriter, "write", write_incompletely)
    monkeypatch.setattr(
        sdk_compat, "supports_bulk_writes", sdk_compat.supports_bulk_writes.__wrapped__
    )
    assert not sdk_compat.supports_bulk_writes()
    assert write_latencies("none", in_bulk=True) == write_latencies("none", in_bulk=False)


def test_bulk_writes_fall_back_to_record_without_the_private_names():
    values = []
    histogram = SimpleNamespace(record=lambda value, _: values.append(value))
    meter = ApplicationMeter(sdk_metrics.MeterProvider(shutdown_on_exit=False))
    meter._instruments[LATENCY.name] = histogram
    meter.bind(LATENCY, {}).record_distribution(create_distribution([10**9] * 9, 9 * 10**9))
    assert values == [1.0] * 9


def test_an_applications_histograms_have_our_boundaries():
    reader = InMemoryMetricReader()
    meter = ApplicationMeter(sdk_metrics.MeterProvider([reader], shutdown_on_exit=False))
    meter.bind(LATENCY, {}).record(0.02)
    [(_, point)] = iterate_data_points(reader.get_metrics_data())
    assert tuple(point.explicit_bounds) == LATENCY.buckets
