"""Adds up the points of several processes, and converts them to and from JSON values."""

from collections.abc import Iterable
from operator import add
from typing import Any

from otel_llmstats import catalogue
from otel_llmstats.metrics.points import Point, SeriesKey
from otel_llmstats.utils.threads import NO_THROTTLE, Throttle

# Values are added as whole billionths. Floats added in another order can give a slightly lower
# total, and Prometheus reads any decrease of a counter as a restart.
_SCALE = 10**9


def label_points(points: Iterable[Point], labels: tuple[tuple[str, Any], ...]) -> list[Point]:
    """Adds this process's `labels` to each point, and scales its value."""
    return [
        Point((name, labels + attributes), round(value * _SCALE), counts, low, high, exemplars)
        for (name, attributes), value, counts, low, high, exemplars in points
    ]


def unscale_points(points: Iterable[Point]) -> list[Point]:
    return [
        Point(key, value / _SCALE, counts, low, high, exemplars)
        for key, value, counts, low, high, exemplars in points
    ]


def select_cumulative(points: Iterable[Point]) -> list[Point]:
    """The points that outlive their process: histograms and counters, but not gauges."""
    return [it for it in points if catalogue.METRICS[it.key[0]].kind in ("histogram", "counter")]


def merge_points(
    groups: Iterable[Iterable[Point]], throttle: Throttle = NO_THROTTLE
) -> list[Point]:
    totals: dict[SeriesKey, Point] = {}
    for points in groups:
        for point in points:
            other = totals.get(point.key)
            totals[point.key] = point if other is None else _merge_pair(other, point)
            throttle.pause_if_due()
    return list(totals.values())


def _merge_pair(first: Point, second: Point) -> Point:
    combine = max if catalogue.METRICS[first.key[0]].shared else add
    exemplars = dict(first.exemplars)
    for index, exemplar in second.exemplars.items():
        if index not in exemplars or exemplar[1] > exemplars[index][1]:  # the more recent
            exemplars[index] = exemplar
    return Point(
        first.key,
        combine(first.value, second.value),
        list(map(add, first.bucket_counts, second.bucket_counts)),
        min(first.minimum, second.minimum),
        max(first.maximum, second.maximum),
        exemplars,
    )


def parse_point(row: list[Any]) -> Point | None:
    """Takes a point as `json` loads it. Returns None for one that another version wrote."""
    (name, attributes), value, counts, minimum, maximum, exemplars = row
    metric = catalogue.METRICS.get(name)
    if metric is None or len(counts) != (len(metric.buckets) + 1 if metric.buckets else 0):
        return None
    by_index = {int(index): (it, tuple(source)) for index, (it, source) in exemplars.items()}
    return Point((name, tuple(map(tuple, attributes))), value, counts, minimum, maximum, by_index)
