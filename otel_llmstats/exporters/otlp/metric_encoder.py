"""Serializes a snapshot as `ScopeMetrics` fragments, each small enough to be sent alone."""

import functools
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

from opentelemetry.proto.metrics.v1 import metrics_pb2 as pb

from otel_llmstats import catalogue
from otel_llmstats.exporters.otlp.encoding import add_attributes
from otel_llmstats.metrics.aggregations import MAX_SERIES
from otel_llmstats.metrics.points import Point, SeriesKey, Snapshot
from otel_llmstats.utils.threads import Throttle

MAX_FRAGMENT_POINTS = 64


def encode_snapshot(
    snapshot: Snapshot, exemplars_since_unix_ns: int, throttle: Throttle
) -> Iterator[tuple[bytes, int]]:
    """Yields each fragment with its number of points."""
    for name, all_points in snapshot.points.items():
        for points in batched(all_points, MAX_FRAGMENT_POINTS):
            metric = catalogue.METRICS[name]
            fragment = _encode_metric(metric, points, snapshot, exemplars_since_unix_ns, throttle)
            yield fragment, len(points)


def _encode_metric(
    metric: catalogue.Metric,
    points: Sequence[Point],
    snapshot: Snapshot,
    exemplars_since_unix_ns: int,
    throttle: Throttle,
) -> bytes:
    scope = pb.ScopeMetrics()
    message = scope.metrics.add(name=metric.name, description=metric.description, unit=metric.unit)
    is_delta, start_unix_ns = snapshot.get_temporality(metric)
    data: Any
    if metric.kind == "gauge":
        data, start_unix_ns = message.gauge, 0
    else:
        data = message.histogram if metric.buckets else message.sum
        data.aggregation_temporality = (
            pb.AGGREGATION_TEMPORALITY_DELTA if is_delta else pb.AGGREGATION_TEMPORALITY_CUMULATIVE
        )
        if metric.kind == "counter":
            data.is_monotonic = True
    for point in points:
        encoded = data.data_points.add(
            start_time_unix_nano=start_unix_ns, time_unix_nano=snapshot.unix_ns
        )
        encoded.MergeFromString(_encode_series(point.key))
        if metric.buckets:
            _fill_histogram(encoded, point, exemplars_since_unix_ns)
        else:
            _set_number(encoded, point.value)
        throttle.pause_if_due()
    return bytes(scope.SerializeToString())


@functools.lru_cache(MAX_SERIES)
def _encode_series(key: SeriesKey) -> bytes:
    """The fields of a data point that never change."""
    name, attributes = key
    boundaries = catalogue.METRICS[name].buckets
    point = (
        pb.HistogramDataPoint(explicit_bounds=boundaries) if boundaries else pb.NumberDataPoint()
    )
    add_attributes(point.attributes, attributes)
    return bytes(point.SerializeToString())


def _fill_histogram(message: Any, point: Point, exemplars_since_unix_ns: int) -> None:
    message.count, message.sum = sum(point.bucket_counts), point.value
    message.min, message.max = point.minimum, point.maximum
    message.bucket_counts.extend(point.bucket_counts)
    for unix_ns, trace_id, span_id, value in point.sort_exemplars(exemplars_since_unix_ns):
        exemplar = message.exemplars.add(
            time_unix_nano=unix_ns, trace_id=trace_id.to_bytes(16), span_id=span_id.to_bytes(8)
        )
        _set_number(exemplar, value)


def _set_number(message: Any, value: float) -> None:
    if isinstance(value, int) and value < 2**63:
        message.as_int = value
    else:
        message.as_double = value
