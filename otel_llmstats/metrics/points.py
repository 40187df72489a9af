"""Collected metric values as plain data, which every metric exporter reads."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from otel_llmstats import catalogue
from otel_llmstats.records import Attributes

type ExemplarSource = tuple[int, int, int]  # Unix time in ns, trace id and span id
type Exemplars = Mapping[int, tuple[float, ExemplarSource]]  # by bucket index
type SeriesKey = tuple[str, tuple[tuple[str, str | bool], ...]]  # metric name and attributes
type Observation = tuple[float, Attributes]


class Point(NamedTuple):
    """The value of one series. For a histogram, `value` is the sum."""

    key: SeriesKey
    value: float
    bucket_counts: Sequence[int] = ()
    minimum: float = 0
    maximum: float = 0
    exemplars: Exemplars = {}  # noqa: RUF012  (never mutated)

    def sort_exemplars(self, since_unix_ns: int = 0) -> list[tuple[int, int, int, float]]:
        """Time, trace id, span id and value, in the order of values, which Prometheus requires."""
        by_value = sorted(self.exemplars.values())
        return [(*source, value) for value, source in by_value if source[0] >= since_unix_ns]


class Snapshot(NamedTuple):
    """The points of one collection, by metric name."""

    points: dict[str, list[Point]]
    start_unix_ns: int
    unix_ns: int
    delta_start_unix_ns: int | None = None  # None for cumulative temporality

    def get_temporality(self, metric: catalogue.Metric) -> tuple[bool, int]:
        """Whether the metric's points are deltas, and their start time."""
        if self.delta_start_unix_ns is not None and metric.kind in ("histogram", "counter"):
            return True, self.delta_start_unix_ns
        return False, self.start_unix_ns


def group_by_metric(points: Iterable[Point]) -> dict[str, list[Point]]:
    """Metrics are in the catalogue's order."""
    groups: dict[str, list[Point]] = {name: [] for name in catalogue.METRICS}
    for point in points:
        groups[point.key[0]].append(point)
    return {name: group for name, group in groups.items() if group}
