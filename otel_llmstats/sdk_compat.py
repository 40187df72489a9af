"""Every use of a private name of OpenTelemetry's API or SDK.

Each function falls back to the public API, or does nothing, on a version that it does not
recognise. Importing this module does not import the SDK.
"""

import contextlib
import functools
import inspect
import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opentelemetry import context, metrics, trace

# opentelemetry-instrumentation honours both keys.
_PLAIN_SUPPRESS_KEY = "suppress_instrumentation"
_SUPPRESS_KEY: str = getattr(context, "_SUPPRESS_INSTRUMENTATION_KEY", _PLAIN_SUPPRESS_KEY)

# The public getters look up these variables at each call, which costs more than a timed region.
_MAY_LOAD_PROVIDERS = any(f"OTEL_PYTHON_{it}_PROVIDER" in os.environ for it in ("TRACER", "METER"))
_metrics_internal = getattr(metrics, "_internal", None)

# Adds values to the bucket counts that belong to the given boundaries.
type CountBuckets = Callable[[Sequence[float], list[int]], None]


def is_suppressed(parent: context.Context) -> bool:
    return bool(parent.get(_SUPPRESS_KEY) or parent.get(_PLAIN_SUPPRESS_KEY))


def suppress_instrumentation_on_this_thread() -> None:
    """Keeps HTTP and gRPC instrumentations from tracing an exporter's own requests."""
    context.attach(context.Context({_SUPPRESS_KEY: True, _PLAIN_SUPPRESS_KEY: True}))


def get_global_tracer_provider() -> trace.TracerProvider | None:
    if not _MAY_LOAD_PROVIDERS and getattr(trace, "_TRACER_PROVIDER", True) is None:
        return None
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider) else provider


def get_global_meter_provider() -> metrics.MeterProvider | None:
    if not _MAY_LOAD_PROVIDERS and getattr(_metrics_internal, "_METER_PROVIDER", True) is None:
        return None
    provider = metrics.get_meter_provider()
    return None if type(provider).__name__ == "_ProxyMeterProvider" else provider


def prefers_delta(exporter: Any) -> bool:
    """Whether an SDK metric exporter asks for histograms in delta temporality."""
    from opentelemetry.sdk.metrics import Histogram
    from opentelemetry.sdk.metrics.export import AggregationTemporality

    preferences = getattr(exporter, "_preferred_temporality", None) or {}
    return preferences.get(Histogram) is AggregationTemporality.DELTA


def create_histogram(
    meter: metrics.Meter, name: str, unit: str, description: str, boundaries: Sequence[float]
) -> metrics.Histogram:
    """Creates a histogram that has `boundaries` unless a view or a reader chooses others."""
    if (
        "explicit_bucket_boundaries_advisory"
        in inspect.signature(meter.create_histogram).parameters
    ):
        return meter.create_histogram(
            name, unit, description, explicit_bucket_boundaries_advisory=boundaries
        )
    # Before SDK 1.30 there is no advisory, and the default boundaries suit milliseconds.
    histogram = meter.create_histogram(name, unit, description)
    with contextlib.suppress(AttributeError):
        from opentelemetry.sdk.metrics import view

        advised = {type(histogram): view.ExplicitBucketHistogramAggregation(boundaries)}
        for match in _get_view_matches(histogram):
            default = match._instrument_class_aggregation.get(type(histogram))
            if isinstance(default, view.DefaultAggregation):
                match._instrument_class_aggregation = advised
    return histogram


def reset_instrument(instrument: Any) -> None:
    """Discards what an instrument has aggregated, which a forked child would export again."""
    with contextlib.suppress(AttributeError):
        for storage in instrument._measurement_consumer._reader_storages.values():
            for match in storage._instrument_view_instrument_matches.get(instrument, ()):
                match._lock = threading.Lock()  # another thread may have held it at the fork
                match._attributes_aggregation = {}


def _get_view_matches(instrument: Any) -> list[Any]:
    """The SDK's state for each pair of a reader and a view that applies to the instrument."""
    return [
        match
        for storage in instrument._measurement_consumer._reader_storages.values()
        for match in storage._get_or_init_view_instrument_match(instrument)
    ]


def _acquire(lock: Any, acquired: list[Any]) -> None:
    # One C call, so that a KeyboardInterrupt cannot come between the two and leak the lock.
    acquired.extend(itertools.compress([lock], iter(lock.acquire, False)))


class BulkHistogramWriter:
    """Adds many values at once to one series of an SDK histogram."""

    def __init__(self, histogram: Any, attributes: Mapping[str, Any]) -> None:
        self._histogram = histogram
        self._attributes = attributes
        self._keys: dict[Any, Any] = {}  # the series' key in each view match

    def write(self, total: float, minimum: float, maximum: float, count: CountBuckets) -> bool:
        """Writes to every aggregation of the series, or returns false and writes to none.

        A `record` call must have created the aggregations.
        """
        locks: list[Any] = []
        try:
            try:
                aggregations = self._lock_aggregations(locks)
            except (AttributeError, LookupError):
                return False
            for aggregation in aggregations:
                if aggregation._value is None:
                    aggregation._value = [0] * (len(aggregation._boundaries) + 1)
                count(aggregation._boundaries, aggregation._value)
                aggregation._sum += total
                if aggregation._record_min_max:
                    aggregation._min = min(aggregation._min, minimum)
                    aggregation._max = max(aggregation._max, maximum)
        finally:
            for lock in locks:
                lock.release()
        return True

    def _lock_aggregations(self, locks: list[Any]) -> list[Any]:
        if not getattr(self._histogram, "_is_enabled", lambda: True)():
            return []
        aggregations = []
        for match in _get_view_matches(self._histogram):
            kind = type(match._aggregation).__name__
            if kind == "_DropAggregation":
                continue
            if kind != "_ExplicitBucketHistogramAggregation":
                raise LookupError(kind)
            _acquire(match._lock, locks)  # a delta collection replaces the aggregations
            if match not in self._keys:
                self._keys[match] = self._find_key(match)
            aggregations.append(aggregation := match._attributes_aggregation[self._keys[match]])
            _acquire(aggregation._lock, locks)
        return aggregations

    def _find_key(self, match: Any) -> Any:
        """The key's form differs between versions, so the series is found by its attributes."""
        kept = match._view._attribute_keys
        expected = {key: it for key, it in self._attributes.items() if kept is None or key in kept}
        for key, aggregation in match._attributes_aggregation.items():
            if aggregation._attributes == expected:
                return key
        raise LookupError("no such series")


@functools.cache
def supports_bulk_writes() -> bool:
    """Compares a bulk write with `record` calls on a scratch provider."""
    try:
        return bool(_collect_scratch_points(in_bulk=True) == _collect_scratch_points(in_bulk=False))
    except Exception:
        return False


def _collect_scratch_points(*, in_bulk: bool) -> list[Any]:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.resources import Resource

    def count(_: Sequence[float], counts: list[int]) -> None:
        counts[0] += 1
        counts[2] += 1

    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], Resource.get_empty(), shutdown_on_exit=False)
    histogram = create_histogram(provider.get_meter("scratch"), "scratch", "", "", (1, 2))
    attributes, points = {"key": "value"}, []
    writer = BulkHistogramWriter(histogram, attributes)
    for _ in range(2):  # before and after a collection
        histogram.record(1.5, attributes)
        if in_bulk:
            writer.write(4.5, 0.5, 4, count)
        else:
            histogram.record(0.5, attributes)
            histogram.record(4, attributes)
        data: Any = reader.get_metrics_data()
        all_metrics = (
            it for scope in data.resource_metrics[0].scope_metrics for it in scope.metrics
        )
        [point] = next(it for it in all_metrics if it.name == "scratch").data.data_points
        points.append((point.count, point.sum, point.min, point.max, point.bucket_counts))
    provider.shutdown()
    return points
