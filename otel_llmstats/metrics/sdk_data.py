"""Converts between our snapshots and the SDK's `MetricsData`, with no `MeterProvider`."""

from collections.abc import Iterator
from typing import Any

from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_llmstats import catalogue
from otel_llmstats.metrics.points import Point, Snapshot
from otel_llmstats.version import __version__

SCOPE = InstrumentationScope(catalogue.SCOPE, __version__)


def build_metrics_data(snapshot: Snapshot, resource: Resource) -> sdk.MetricsData:
    metrics = [
        _build_metric(catalogue.METRICS[name], points, snapshot)
        for name, points in snapshot.points.items()
    ]
    scopes = [sdk.ScopeMetrics(SCOPE, metrics, "")]
    return sdk.MetricsData([sdk.ResourceMetrics(resource, scopes, resource.schema_url)])


def iterate_data_points(data: sdk.MetricsData | None) -> Iterator[tuple[str, Any]]:
    """Yields each of our data points, with the name of its metric."""
    for resource in data.resource_metrics if data else ():
        for scope in resource.scope_metrics:
            if scope.scope.name == catalogue.SCOPE:
                for metric in scope.metrics:
                    for point in metric.data.data_points:
                        yield metric.name, point


def _build_metric(metric: catalogue.Metric, points: list[Point], snapshot: Snapshot) -> sdk.Metric:
    is_delta, start_unix_ns = snapshot.get_temporality(metric)
    temporality = sdk.AggregationTemporality["DELTA" if is_delta else "CUMULATIVE"]
    times = start_unix_ns, snapshot.unix_ns
    data: sdk.Histogram | sdk.Sum | sdk.Gauge
    if metric.buckets:
        data = sdk.Histogram(
            [_build_histogram_point(metric, it, *times) for it in points], temporality
        )
    else:
        numbers = [sdk.NumberDataPoint(dict(it.key[1]), *times, it.value) for it in points]
        is_monotonic = metric.kind == "counter"
        data = (
            sdk.Gauge(numbers)
            if metric.kind == "gauge"
            else sdk.Sum(numbers, temporality, is_monotonic)
        )
    return sdk.Metric(metric.name, metric.description, metric.unit, data)


def _build_histogram_point(
    metric: catalogue.Metric, point: Point, start_unix_ns: int, unix_ns: int
) -> sdk.HistogramDataPoint:
    exemplars = [
        Exemplar({}, value, exemplar_unix_ns, span_id, trace_id)
        for exemplar_unix_ns, trace_id, span_id, value in point.sort_exemplars()
    ]
    return sdk.HistogramDataPoint(
        dict(point.key[1]),
        start_unix_ns,
        unix_ns,
        sum(point.bucket_counts),
        point.value,
        tuple(point.bucket_counts),
        metric.buckets,
        point.minimum,
        point.maximum,
        exemplars,
    )
