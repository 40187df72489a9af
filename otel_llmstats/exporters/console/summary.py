"""The table on stderr at exit: count, p50, p95 and maximum for each phase and timer."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, override

from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource

from otel_llmstats import catalogue
from otel_llmstats.exporters.base import Exporter
from otel_llmstats.metrics.reader import MetricReader
from otel_llmstats.metrics.sdk_data import build_metrics_data, iterate_data_points
from otel_llmstats.utils import stderr
from otel_llmstats.utils.text import escape_control_characters
from otel_llmstats.utils.units import format_duration

MAX_ROWS = 200

# Each row's name, and the attributes that identify its subject.
_ROWS = {
    catalogue.LOAD_DURATION.name: ("load", (catalogue.MODEL,)),
    catalogue.QUEUE_DURATION.name: ("queue", (catalogue.MODEL,)),
    catalogue.TOKENIZE_DURATION.name: ("tokenize", (catalogue.MODEL,)),
    catalogue.PREFILL_DURATION.name: ("prefill", (catalogue.MODEL,)),
    catalogue.TIME_TO_FIRST_TOKEN.name: ("first token", (catalogue.MODEL,)),
    catalogue.DECODE_DURATION.name: ("decode", (catalogue.MODEL,)),
    catalogue.SAMPLING_DURATION.name: ("sampling", (catalogue.MODEL,)),
    catalogue.TIME_PER_OUTPUT_TOKEN.name: ("per token", (catalogue.MODEL,)),
    catalogue.INTER_TOKEN_LATENCY.name: ("token gap", (catalogue.MODEL,)),
    catalogue.REQUEST_DURATION.name: ("request", (catalogue.MODEL,)),
    catalogue.COMPILE_DURATION.name: ("compile", ()),
    catalogue.GPU_DURATION.name: ("timer", (catalogue.TIMER_NAME, catalogue.DEVICE)),
    catalogue.TBE_DURATION.name: ("tbe", catalogue.TBE_DURATION.attributes),
}
_LATEST = {
    catalogue.TBE_SIZE.name: "{:,.0f} bytes",
    catalogue.TBE_ITEMS.name: "{:,.0f}",
    catalogue.TBE_RATE.name: "{:.1%}",
}


class SummaryPrinter(Exporter):
    """Prints the table at exit, or when `configure` replaces it. It needs no thread."""

    def __init__(self, resource: Resource, reader: MetricReader) -> None:
        super().__init__("the stderr summary")
        self._is_enabled = True
        self._resource, self._reader = resource, reader

    @override
    def start(self) -> None:
        stderr.start_writer_thread()

    @override
    def close(self) -> None:
        if self._is_enabled:
            self._is_enabled = False
            print_summary(build_metrics_data(self._reader.collect(), self._resource))

    @override
    def retire(self) -> None:
        self._is_enabled = False  # it would show only what came before the provider

    @override
    def on_exit(self) -> None:
        self.close()


class StderrMetricExporter(sdk.MetricExporter):
    """The same table for an SDK `MeterProvider`: the latest cumulative values, at shutdown."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: sdk.MetricsData | None = None
        stderr.start_writer_thread()

    @override
    def export(
        self, metrics_data: sdk.MetricsData, timeout_millis: float = 10_000, **kwargs: Any
    ) -> sdk.MetricExportResult:
        self._latest = metrics_data
        return sdk.MetricExportResult.SUCCESS

    @override
    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        return True

    @override
    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        latest, self._latest = self._latest, None
        if latest is not None:
            print_summary(latest)


def print_summary(data: sdk.MetricsData) -> None:
    if text := _format_summary(data):
        stderr.write_stderr(text)
        stderr.flush_stderr(0.2)


def estimate_quantile(points: Sequence[sdk.HistogramDataPoint], fraction: float) -> float:
    """Interpolated within its bucket, and never outside the smallest and largest values seen."""
    minimum, maximum = min(p.min or 0 for p in points), max(p.max or 0 for p in points)
    counts = map(sum, zip(*(point.bucket_counts for point in points), strict=True))
    rank, low = fraction * sum(point.count for point in points), minimum
    for count, bound in zip(counts, (*points[0].explicit_bounds, maximum), strict=True):
        high = min(max(bound, minimum), maximum)
        if count and count >= rank:
            return low + (high - low) * rank / count
        rank, low = rank - count, high
    return maximum


def _format_subject(point: Any, attributes: Sequence[str]) -> str:
    words = [str(point.attributes[name]) for name in attributes if name in point.attributes]
    if catalogue.MODEL in attributes:
        words = [word.rpartition("/")[2] for word in words]
    return escape_control_characters(" ".join(words)) or "(others)"


def _build_rows(data: sdk.MetricsData) -> Iterator[tuple[str, ...]]:
    groups = defaultdict(list)
    for name, point in iterate_data_points(data):
        if name in _ROWS and isinstance(point, sdk.HistogramDataPoint):
            label, subject_attributes = _ROWS[name]
            if (point.attributes or {}).get(catalogue.LOAD_STAGE) == "transfer":
                label = "transfer"
            elif (point.attributes or {}).get(catalogue.RECOMPILE):
                label = "recompile"
            order = list(_ROWS).index(name)
            section = 0 if catalogue.MODEL in subject_attributes else order
            subject = (
                _format_subject(point, subject_attributes)
                if subject_attributes
                else "torch.compile"
            )
            groups[section, subject, order, label].append(point)
    previous = None
    for (_, subject, _, label), points in sorted(groups.items()):
        values = (
            estimate_quantile(points, 0.5),
            estimate_quantile(points, 0.95),
            estimate_quantile(points, 1),
        )
        count = sum(point.count for point in points)
        yield (
            "" if subject == previous else subject,
            label,
            f"{count:,}",
            *map(format_duration, values),
        )
        previous = subject


def _build_notes(data: sdk.MetricsData) -> Iterator[str]:
    for name, point in iterate_data_points(data):
        if name in _LATEST:
            subject = _format_subject(point, catalogue.METRICS[name].attributes)
            yield f"  {subject}: {_LATEST[name].format(point.value)}"
        elif name == catalogue.DROPPED.name and point.value:
            yield f"  dropped, {point.attributes[catalogue.DROP_REASON]}: {point.value:,}"


def _format_summary(data: sdk.MetricsData) -> str:
    rows, notes = list(_build_rows(data)), list(_build_notes(data))
    if not rows and not notes:
        return ""
    known = {
        **data.resource_metrics[0].resource.attributes,
        **next(iterate_data_points(data))[1].attributes,
    }
    tags = [f"{name}={known[name]!s}" for name in catalogue.IDENTITY if name in known]
    lines = [escape_control_characters("  ".join(["llmstats summary", *tags]))]
    if rows:
        lines += _format_table(rows[:MAX_ROWS])
    lines += notes[:MAX_ROWS]
    if hidden_count := len(rows[MAX_ROWS:]) + len(notes[MAX_ROWS:]):
        lines.append(f"  and {hidden_count:,} more rows")
    return "\n".join(lines)


def _format_table(rows: Sequence[tuple[str, ...]]) -> list[str]:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    values = (Column(name, justify="right") for name in ("count", "~p50", "~p95", "max"))
    table = Table("", "", *values, box=None, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    output = io.StringIO()
    Console(file=output, width=200, color_system=None, force_jupyter=False).print(table)
    return [line.rstrip() for line in output.getvalue().splitlines()]
