"""Writes metrics to an application's `MeterProvider`."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.context import Context
from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation
from opentelemetry.trace import INVALID_SPAN, set_span_in_context

from otel_llmstats import catalogue, sdk_compat
from otel_llmstats.metrics.distributions import Distribution, create_distribution, get_latencies
from otel_llmstats.metrics.observers import Observers
from otel_llmstats.metrics.points import ExemplarSource
from otel_llmstats.metrics.recorder import MetricRecorder
from otel_llmstats.records import Attributes
from otel_llmstats.utils import errors
from otel_llmstats.version import __version__

# A counter's exemplar reservoir draws from the global `random`. An empty context would not do:
# the SDK replaces it with the current one.
_NO_SPAN = set_span_in_context(INVALID_SPAN, Context())


class _CounterSeries:
    def __init__(self, counter: Any, attributes: Attributes) -> None:
        self._counter, self._attributes = counter, attributes

    def record(self, value: float, exemplar: ExemplarSource | None = None) -> None:
        self._counter.add(value, self._attributes, _NO_SPAN)


class _HistogramSeries:
    """The SDK takes exemplars from the current context."""

    def __init__(self, histogram: Any, attributes: Attributes) -> None:
        self._histogram, self._attributes = histogram, attributes
        self._bulk_writer = sdk_compat.BulkHistogramWriter(histogram, attributes)

    def record(self, value: float, exemplar: ExemplarSource | None = None) -> None:
        self._histogram.record(value, self._attributes)

    def record_distribution(self, distribution: Distribution) -> None:
        """Takes a distribution without weights."""
        values_ns = distribution.values_ns
        if len(values_ns) > 1 and sdk_compat.supports_bulk_writes():
            if self._write_in_bulk(distribution):
                return
            self.record(values_ns[-1] / 1e9)  # has the SDK create the aggregations
            rest = create_distribution(values_ns[:-1], distribution.sum_ns - values_ns[-1])
            if self._write_in_bulk(rest):
                return
            values_ns = rest.values_ns
        for value_ns in values_ns:
            self.record(value_ns / 1e9)

    def _write_in_bulk(self, distribution: Distribution) -> bool:
        values_ns, sum_ns, _ = distribution
        summary = sum_ns / 1e9, values_ns[0] / 1e9, values_ns[-1] / 1e9
        return self._bulk_writer.write(*summary, distribution.count_buckets)

    def record_shared_timestamps(self, timestamps_ns: Sequence[int]) -> None:
        self.record_distribution(get_latencies(timestamps_ns))


class ApplicationMeter:
    """Our instruments on one provider, which can neither remove them nor change a callback."""

    lock: Any = contextlib.nullcontext()  # the SDK has its own locks

    def __init__(self, provider: MeterProvider) -> None:
        self._source: tuple[MetricRecorder, Observers] | None = None
        self._instruments: dict[str, Any] = {}
        meter = provider.get_meter(catalogue.SCOPE, __version__)
        create_observable: dict[str, Any] = {
            "counter": meter.create_observable_counter,
            "up-down counter": meter.create_observable_up_down_counter,
            "gauge": meter.create_observable_gauge,
        }
        for name, metric in catalogue.METRICS.items():
            metadata = metric.unit, metric.description
            if metric.observed:
                callbacks = [functools.partial(self._observe, metric)]
                instrument = create_observable[metric.kind](name, callbacks, *metadata)
            elif metric.buckets:
                instrument = sdk_compat.create_histogram(meter, name, *metadata, metric.buckets)
            else:
                instrument = meter.create_counter(name, *metadata)
            self._instruments[name] = instrument

    def attach(self, observers: Observers, tags: Mapping[str, str]) -> MetricRecorder:
        """Tags go on each point: a Prometheus reader keeps resource attributes off the series."""
        recorder = MetricRecorder(self, tags)
        self._source = recorder, observers
        sdk_compat.supports_bulk_writes()  # now, so that the check delays no request's end
        return recorder

    def detach(self, recorder: MetricRecorder) -> None:
        if self._source and self._source[0] is recorder:
            self._source = None

    def _at_fork_reinit(self) -> None:
        self._source = None
        for instrument in self._instruments.values():
            sdk_compat.reset_instrument(instrument)

    def bind(self, metric: catalogue.Metric, attributes: Attributes) -> Any:
        series_class = _HistogramSeries if metric.buckets else _CounterSeries
        return series_class(self._instruments[metric.name], attributes)

    def _observe(self, metric: catalogue.Metric, _: CallbackOptions) -> list[Observation]:
        return errors.call_safely(self._read_observations, metric) or []

    def _read_observations(self, metric: catalogue.Metric) -> list[Observation]:
        if self._source is None:
            return []
        recorder, observers = self._source
        if metric is catalogue.REQUESTS_ACTIVE:  # callbacks run before the SDK reads its counters
            observers.count_running_tokens([recorder])
        return [Observation(*it) for it in observers.observe(metric, recorder)]


_meters: dict[int, tuple[MeterProvider, ApplicationMeter]] = {}  # holding it keeps its id unique


def get_application_meter(provider: MeterProvider) -> ApplicationMeter:
    if id(provider) not in _meters:
        _meters[id(provider)] = provider, ApplicationMeter(provider)
    return _meters[id(provider)][1]


def reset_application_meters() -> None:
    """Called in a forked child, which must not export its parent's counts again."""
    for _, meter in _meters.values():
        meter._at_fork_reinit()
