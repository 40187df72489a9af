"""Histograms and counters for our own exporters. A value costs a twentieth of an SDK `record`.

Writers hold a reentrant lock. Each update is a sequence of statements without a call, which
CPython does not interrupt, so a finalizer or a signal handler may write while its thread holds it.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence

from otel_llmstats import catalogue
from otel_llmstats.metrics.distributions import Distribution, TimestampBatch
from otel_llmstats.metrics.points import ExemplarSource, Point, SeriesKey
from otel_llmstats.records import Attributes
from otel_llmstats.utils import threads

MAX_SERIES = 30_000  # names have their own limit; this bounds finish reasons and error types
_OVERFLOW = ((catalogue.OVERFLOW, True),)
# A signal handler that flushes may have interrupted the writer that holds the lock.
_COLLECT_LOCK_TIMEOUT_S = 0.2


class CounterSeries:
    __slots__ = ("key", "total")

    def __init__(self, key: SeriesKey) -> None:
        self.key = key
        self.total: float | None = None

    def record(self, value: float, exemplar: ExemplarSource | None = None) -> None:
        self.total = (self.total or 0) + value

    def collect(self, *, reset: bool) -> Point | None:
        total = self.total
        if reset:
            self.total = None
        return None if total is None else Point(self.key, total)


class HistogramSeries:
    __slots__ = ("batch", "boundaries", "counts", "exemplars", "key", "maximum", "minimum", "total")

    def __init__(self, key: SeriesKey, boundaries: Sequence[float]) -> None:
        self.key = key
        self.boundaries = boundaries
        self.batch: TimestampBatch | None = None
        self._reset()

    def _reset(self) -> None:
        self.counts = [0] * (len(self.boundaries) + 1)
        self.total: float = 0
        self.minimum: float = math.inf
        self.maximum: float = -math.inf
        self.exemplars: dict[int, tuple[float, ExemplarSource]] = {}  # the latest in each bucket

    def record(self, value: float, exemplar: ExemplarSource | None = None) -> None:
        index = bisect_left(self.boundaries, value)
        self.counts[index] += 1
        self.total += value
        if value < self.minimum:
            self.minimum = value
        if value > self.maximum:
            self.maximum = value
        if exemplar:
            self.exemplars[index] = value, exemplar

    def record_distribution(self, distribution: Distribution) -> None:
        distribution.count_buckets(self.boundaries, self.counts)
        values_ns = distribution.values_ns
        self.total += distribution.sum_ns / 1e9
        if values_ns[0] / 1e9 < self.minimum:
            self.minimum = values_ns[0] / 1e9
        if values_ns[-1] / 1e9 > self.maximum:
            self.maximum = values_ns[-1] / 1e9

    def record_shared_timestamps(self, timestamps_ns: Sequence[int]) -> None:
        """Holds the timestamps until the next collection, or until the batch is full."""
        self.batch = self.batch or TimestampBatch()
        for distribution in self.batch.add(timestamps_ns):
            self.record_distribution(distribution)

    def collect(self, *, reset: bool) -> Point | None:
        for distribution in self.batch.take() if self.batch else ():
            self.record_distribution(distribution)
        if self.maximum < self.minimum:
            return None
        point = Point(
            self.key, self.total, self.counts[:], self.minimum, self.maximum, self.exemplars.copy()
        )
        if reset:
            self._reset()
        return point


class Aggregations:
    """Cumulative aggregations serve any number of exporters; delta aggregations serve one."""

    def __init__(self, *, is_delta: bool = False) -> None:
        self.is_delta = is_delta
        self.lock = threads.RLock()
        self._series: dict[SeriesKey, CounterSeries | HistogramSeries] = {}

    def bind(
        self, metric: catalogue.Metric, attributes: Attributes
    ) -> CounterSeries | HistogramSeries:
        key = metric.name, tuple(attributes.items())
        if key not in self._series and len(self._series) >= MAX_SERIES:
            key = metric.name, _OVERFLOW
        return self._series.get(key) or self._series.setdefault(
            key, HistogramSeries(key, metric.buckets) if metric.buckets else CounterSeries(key)
        )

    def collect(self, throttle: threads.Throttle) -> list[Point]:
        all_series, points = list(self._series.values()), []
        for index in range(0, len(all_series), 512):
            is_locked = self.lock.acquire(timeout=_COLLECT_LOCK_TIMEOUT_S)
            try:
                points += [
                    it.collect(reset=self.is_delta) for it in all_series[index : index + 512]
                ]
            finally:
                if is_locked:
                    self.lock.release()
            throttle.pause_if_due()
        return [point for point in points if point is not None]
