"""Renders the exposition from templates, which prometheus_client renders once for each series.

The output equals prometheus_client's own, at a small fraction of the cost.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple

import prometheus_client
from prometheus_client import core
from prometheus_client.openmetrics import exposition as openmetrics
from prometheus_client.utils import floatToGoString

from otel_llmstats import catalogue
from otel_llmstats.metrics.aggregations import MAX_SERIES
from otel_llmstats.metrics.points import Point, SeriesKey
from otel_llmstats.utils.threads import Throttle

_EOF = b"# EOF\n"
_UNIT_NAMES = {"s": "seconds", "By": "bytes", "W": "watts", "J": "joules"}  # others add no suffix


class Format(NamedTuple):
    content_type: str
    generate: Callable[[Any], bytes]
    is_openmetrics: bool


TEXT = Format("text/plain; version=0.0.4; charset=utf-8", prometheus_client.generate_latest, False)
OPENMETRICS = Format(
    "application/openmetrics-text; version=1.0.0; charset=utf-8", openmetrics.generate_latest, True
)


def choose_format(accept_header: str | None) -> Format:
    return OPENMETRICS if "application/openmetrics-text" in (accept_header or "") else TEXT


def convert_labels(attributes: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """Follows OpenTelemetry's rules for turning attributes into Prometheus labels."""
    return {
        re.sub(r"^\d|[^a-zA-Z0-9]+", "_", key): (
            value.encode(errors="replace").decode()
            if isinstance(value, str)
            else json.dumps(value, default=str)
        )
        for key, value in attributes
    }


def create_family(metric: catalogue.Metric) -> Any:
    classes = {"histogram": core.HistogramMetricFamily, "counter": core.CounterMetricFamily}
    family_class = classes.get(metric.kind, core.GaugeMetricFamily)
    unit = _UNIT_NAMES.get(metric.unit, "")
    return family_class(metric.name.replace(".", "_"), metric.description, labels=[], unit=unit)


def _render_family(family: Any, output_format: Format) -> bytes:
    return output_format.generate(SimpleNamespace(collect=lambda: [family])).removesuffix(_EOF)


@functools.cache
def _render_header(name: str, output_format: Format) -> bytes:
    return _render_family(create_family(catalogue.METRICS[name]), output_format)


@functools.cache
def _render_boundaries(name: str) -> list[bytes]:
    return [*(str(bound).encode() for bound in catalogue.METRICS[name].buckets), b"+Inf"]


@functools.lru_cache(MAX_SERIES)
def _render_template(key: SeriesKey) -> list[bytes]:
    """The series' lines without their values, which are the same in both formats.

    A histogram has one bucket line, split in two at its boundary, then its count and sum lines.
    """
    name, attributes = key
    metric, labels = catalogue.METRICS[name], convert_labels(attributes)
    family = create_family(metric)
    if metric.buckets:
        family.add_sample(f"{family.name}_bucket", {**labels, "le": ""}, 0)
    suffixes = {"histogram": ("_count", "_sum"), "counter": ("_total",)}.get(metric.kind, ("",))
    for suffix in suffixes:
        family.add_sample(family.name + suffix, labels, 0)
    text = _render_family(family, TEXT).removeprefix(_render_header(name, TEXT))
    lines = [line.removesuffix(b"0.0") for line in text.split(b"\n")[:-1]]
    if not metric.buckets:
        return lines
    # In a label's value, each quote is escaped, so only the label itself matches.
    [boundary] = re.finditer(rb'(?<=[{,]le=")(?="[,}])', lines[0])
    return [lines[0][: boundary.start()], lines[0][boundary.start() :], *lines[1:]]


def _format_value(value: float) -> bytes:
    return f"{floatToGoString(value)}\n".encode()  # type: ignore[no-untyped-call]


_format_count = functools.lru_cache(65_536)(_format_value)


@functools.lru_cache(16_384)
def _format_exemplar(value: float, source: tuple[int, int, int]) -> bytes:
    unix_ns, trace_id, span_id = source
    labels = f'span_id="{span_id:016x}",trace_id="{trace_id:032x}"'
    return f" # {{{labels}}} {floatToGoString(value)} {unix_ns / 1e9}\n".encode()  # type: ignore[no-untyped-call]


def render_exposition(
    points_by_metric: Mapping[str, list[Point]],
    target_attributes: Mapping[str, Any],
    output_format: Format,
    throttle: Throttle,
) -> list[bytes]:
    """Returns the body in parts. `target_attributes` are the labels of `target_info`."""
    target = convert_labels(target_attributes.items())
    parts = [
        _render_family(core.InfoMetricFamily("target", "Target metadata", target), output_format)
    ]
    for name, points in points_by_metric.items():
        parts.append(_render_header(name, output_format))
        if catalogue.METRICS[name].buckets:
            for point in points:
                parts += _render_histogram(point, has_exemplars=output_format.is_openmetrics)
                throttle.pause_if_due()
        else:
            for point in points:
                parts += _render_template(point.key)[0], _format_value(point.value)
                throttle.pause_if_due()
    if output_format.is_openmetrics:
        parts.append(_EOF)
    return parts


def _render_histogram(point: Point, *, has_exemplars: bool) -> list[bytes]:
    before_boundary, after_boundary, count_line, sum_line = _render_template(point.key)
    counts = list(map(_format_count, accumulate(point.bucket_counts)))
    parts = [before_boundary, b"", after_boundary, b""] * len(counts)
    parts[1::4], parts[3::4] = _render_boundaries(point.key[0]), counts
    if has_exemplars:
        for index, exemplar in point.exemplars.items():
            parts[4 * index + 3] = counts[index][:-1] + _format_exemplar(*exemplar)
    parts += count_line, counts[-1], sum_line, _format_value(point.value)
    return [b"".join(parts)]
