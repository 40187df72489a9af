"""Gives each of our metric exporters its snapshots, in that exporter's temporality."""

import time

from otel_llmstats import catalogue
from otel_llmstats.metrics.aggregations import Aggregations
from otel_llmstats.metrics.observers import Observers
from otel_llmstats.metrics.points import Point, SeriesKey, Snapshot, group_by_metric
from otel_llmstats.metrics.recorder import MetricRecorder
from otel_llmstats.utils import errors, threads
from otel_llmstats.utils.buffer import WriteBuffer

_OBSERVED_METRICS = [metric for metric in catalogue.METRICS.values() if metric.observed]


class MetricStore:
    """The aggregations behind our own exporters. Each measurement goes to all its `recorders`."""

    def __init__(self, observers: Observers, buffer: WriteBuffer) -> None:
        self.buffer = buffer
        self.observers = observers
        self.recorders: list[MetricRecorder] = []
        self._cumulative: tuple[Aggregations, MetricRecorder] | None = None

    def create_reader(self, *, is_delta: bool = False) -> "MetricReader":
        if is_delta:
            return MetricReader(self, *self._add_aggregations(is_delta=True))
        self._cumulative = self._cumulative or self._add_aggregations(is_delta=False)
        return MetricReader(self, *self._cumulative)

    def _add_aggregations(self, *, is_delta: bool) -> tuple[Aggregations, MetricRecorder]:
        aggregations = Aggregations(is_delta=is_delta)
        self.recorders.append(recorder := MetricRecorder(aggregations, {}))
        return aggregations, recorder


class MetricReader:
    def __init__(
        self, store: MetricStore, aggregations: Aggregations, recorder: MetricRecorder
    ) -> None:
        self.is_delta = aggregations.is_delta
        self._store = store
        self._aggregations = aggregations
        self._recorder = recorder
        self._start_unix_ns = time.time_ns()
        self._delta_start_unix_ns = self._start_unix_ns if self.is_delta else None
        self._observed_totals: dict[SeriesKey, float] = {}

    def collect(self, throttle: threads.Throttle = threads.NO_THROTTLE) -> Snapshot:
        points = self.collect_recorded(throttle) + self.collect_observed()
        snapshot = Snapshot(
            group_by_metric(points), self._start_unix_ns, time.time_ns(), self._delta_start_unix_ns
        )
        if self.is_delta:
            self._delta_start_unix_ns = snapshot.unix_ns
        return snapshot

    def get_write_count(self) -> int:
        """Changes whenever `collect_recorded` would return other points."""
        self._store.buffer.drain()
        errors.call_safely(self._store.observers.count_running_tokens, self._store.recorders)
        return self._recorder.write_count

    def collect_recorded(self, throttle: threads.Throttle = threads.NO_THROTTLE) -> list[Point]:
        self.get_write_count()
        return self._aggregations.collect(throttle)

    def get_observed_state(self) -> object:
        """Changes whenever `collect_observed` would return other points, and is cheaper."""
        observers = self._store.observers
        others = [it for it in _OBSERVED_METRICS if it is not catalogue.REQUESTS_ACTIVE]
        return (
            self._recorder.write_count,  # a new model adds series
            observers.active_requests.count_by_state(),
            [observers.observe(metric, self._recorder) for metric in others],
        )

    def collect_observed(self) -> list[Point]:
        points = []
        for metric in _OBSERVED_METRICS:
            for value, attributes in self._store.observers.observe(metric, self._recorder):
                key = metric.name, tuple(attributes.items())
                if self.is_delta and metric.kind == "counter":
                    previous, self._observed_totals[key] = self._observed_totals.get(key, 0), value
                    value -= previous
                points.append(Point(key, value))
        return points
