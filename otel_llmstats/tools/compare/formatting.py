"""The text of the tables and the plot, before it is escaped for any of them."""

from __future__ import annotations

import heapq
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from otel_llmstats.catalogue import DEVICE_POOL, DEVICE_POOL_ID
from otel_llmstats.tools import metric_names
from otel_llmstats.tools.compare import fields
from otel_llmstats.tools.compare.changes import CONFIDENCE
from otel_llmstats.tools.compare.series import Configuration, Series
from otel_llmstats.tools.compare.verdicts import Comparison, Row, Verdict
from otel_llmstats.tools.results import FAILURE

MAX_JOBS = 5
MAX_DETAILS = 12
INTERVAL = f"{CONFIDENCE:.0%} interval"

_RANKS = {verdict: rank for rank, verdict in enumerate(Verdict)}
_OUTCOMES = {0: "No regression", 1: "Regression", 3: "Cannot tell"}
_GROUP_VERDICTS = {
    Verdict.NOW_FAILS: "fails",
    Verdict.REGRESSION: "worse",
    Verdict.STILL_FAILS: "both fail",
    Verdict.BASE_ONLY: "first only",
    Verdict.NEW_ONLY: "second only",
    Verdict.FIXED: "first fails",
    Verdict.IMPROVEMENT: "better",
    Verdict.UNCHANGED: "alike",
}
_DETAIL_FORMATS = {
    **dict.fromkeys((*fields.SUBJECT, "device", "system", "dtype"), "{}"),
    DEVICE_POOL: "pool {}",
    DEVICE_POOL_ID: "pool id {}",
    "threads": "threads={}",
    "weights": "{} weights",
}


class Side(NamedTuple):
    name: str  # "base" or "new", or a value of the `--by` fields
    details: list[str]  # what differs from the other side
    jobs: list[str]


class Section(NamedTuple):
    """Rows with the same model, devices and jobs."""

    title: list[str]
    sides: tuple[Side, Side]
    rows: list[Row]


class Cells(NamedTuple):
    case: str
    metric: str
    base: str
    new: str
    change: str
    interval: str
    runs: str
    samples: str
    verdict: str


def get_verdict_name(verdict: Verdict, comparison: Comparison) -> str:
    return _GROUP_VERDICTS.get(verdict, verdict) if comparison.group_fields else verdict


def format_summary(comparison: Comparison) -> tuple[str, str]:
    """Returns the outcome and the count of each verdict."""
    counts = []
    for verdict, count in comparison.counts.items():
        name = get_verdict_name(verdict, comparison)
        if count > 1:
            name = f"{name}s" if name in ("regression", "improvement") else name
            name = name.replace("fails", "fail")
        counts.append(f"{count:,} {name}")
    outcome = "Side by side" if comparison.group_fields else _OUTCOMES[comparison.exit_status]
    return outcome, f"{', '.join(counts)} (threshold {comparison.threshold * 100:g}%)"


def format_omitted_rows(comparison: Comparison, limit: int) -> str:
    count = len(comparison.rows) - limit
    return f"{count:,} less severe rows are omitted; --format json has all." * (count > 0)


def format_cases(comparison: Comparison) -> dict[Configuration, str]:
    """Names each case by its sizes and by the other workload fields that vary between rows."""
    configurations = comparison.configurations
    excluded = {*fields.NON_WORKLOAD, *fields.CASE, *comparison.group_fields}
    values = defaultdict(set)
    for name, value in {item for it in configurations for item in it.fields.items()}:
        values[name].add(value)
    varying = sorted(name for name in values if len(values[name]) > 1 and name not in excluded)
    names = {}
    for configuration in configurations:
        own = {k: v for k, v in configuration.fields.items() if k not in comparison.group_fields}
        parts = fields.format_case(own), *(f"{it}={own[it]}" for it in varying if own.get(it))
        names[configuration] = " ".join(filter(None, parts))
    return names


def create_sections(comparison: Comparison, limit: int) -> list[Section]:
    """The `limit` most severe rows, in the order of their files; the worst section is first."""
    rows = comparison.rows
    indexes = heapq.nsmallest(limit, range(len(rows)), key=lambda it: _get_severity(rows[it]))
    groups = _group_rows([rows[index] for index in sorted(indexes)], comparison.group_fields)
    sections = [_create_section(group, comparison.group_fields) for group in groups]
    return sorted(sections, key=lambda section: min(_RANKS[row.verdict] for row in section.rows))


def _get_severity(row: Row) -> tuple[int, float]:
    return _RANKS[row.verdict], -abs(row.change.ratio) if row.change else 0


def _group_rows(rows: list[Row], group_fields: Collection[str]) -> list[list[Row]]:
    """Groups by heading. A row with one side joins the rows that have that side."""

    def get_key(series: Series | None) -> object:
        names = (*sorted(fields.NON_WORKLOAD), *group_fields)
        return series and (*map(series.configuration.fields.get, names), *series.jobs)

    groups: dict[object, list[Row]] = {}
    groups_by_side: dict[object, list[Row]] = {}
    for row in sorted(rows, key=lambda row: not (row.pair.base and row.pair.new)):
        base, new = get_key(row.pair.base), get_key(row.pair.new)
        group = groups_by_side.get((base, new)) or groups.setdefault((base, new), [])
        group.append(row)
        groups_by_side.setdefault((base, None), group)
        groups_by_side.setdefault((None, new), group)
    return list(groups.values())


def _format_detail(name: str, value: str) -> str:
    if name.endswith("_version"):
        return f"{name.removesuffix('_version')} {value}"
    return _DETAIL_FORMATS[name].format(value) if name in _DETAIL_FORMATS else f"{name}={value}"


def _truncate_list(items: list[str], limit: int, noun: str) -> list[str]:
    omitted_count = len(items) - limit
    return [*items[:limit], f"and {omitted_count:,} more {noun}"] if omitted_count > 0 else items


def _get_group_name(series: Series | None, group_fields: Collection[str]) -> str:
    if not series:
        return "-"
    values = (series.configuration.fields.get(name) for name in group_fields)
    return " ".join(filter(None, values)) or "none"


def _create_section(rows: list[Row], group_fields: Collection[str]) -> Section:
    pair = rows[0].pair
    configurations = (it.configuration if it else pair.configuration for it in pair[1:])
    base, new = ({**it.fields, **it.versions} for it in configurations)
    differing = fields.find_differences(base, new)
    if pair.metric == FAILURE:  # the other side's series may be of any case
        differing = [name for name in differing if name in fields.NON_WORKLOAD]
    title = [
        _format_detail(name, base[name])
        for name in _DETAIL_FORMATS
        if base.get(name) and name not in differing
    ]
    if group_fields:
        title.append(f"by {', '.join(it for it in group_fields if it in base or it in new)}")

    def create_side(name: str, series: Series | None, values: dict[str, str]) -> Side:
        details = [
            _format_detail(it, values[it])
            for it in differing
            if values.get(it) and it not in group_fields
        ]
        return Side(
            _get_group_name(series, group_fields) if group_fields else name,
            _truncate_list(details, MAX_DETAILS, "fields"),
            _truncate_list(list(series.jobs if series else ()), MAX_JOBS, "jobs"),
        )

    sides = create_side("base", pair.base, base), create_side("new", pair.new, new)
    return Section(title, sides, rows)


def get_values(row: Row) -> tuple[float | None, float | None]:
    """The values that the change is between or, without a change, the medians."""
    if row.change:
        return row.change.base, row.change.new
    base, new = (
        statistics.median(side.samples)
        if side and side.runs and row.pair.metric != FAILURE
        else None
        for side in (row.pair.base, row.pair.new)
    )
    return base, new


def format_rows(
    section: Section, comparison: Comparison, case_names: dict[Configuration, str]
) -> Iterator[tuple[Row, Cells]]:
    """The rows of a case are consecutive, and only the first has the case's name."""
    cases: dict[str, list[Row]] = {"": []}
    for row in section.rows:
        cases.setdefault(case_names[row.pair.configuration], []).append(row)
    for case, rows in cases.items():
        for index, row in enumerate(rows):
            yield row, _format_cells(row, comparison, "" if index else case)


def _format_percent(ratio: float) -> str:
    return f"{ratio:+.1%}" if round(ratio, 3) else "0.0%"


def _format_cells(row: Row, comparison: Comparison, case: str) -> Cells:
    pair, change = row.pair, row.change
    verdict = get_verdict_name(row.verdict, comparison)
    sides = pair.base, pair.new
    if pair.metric == FAILURE:
        base, new = ("-" if not it else "failed" if it.errors else "ran" for it in sides)
        errors = ", ".join(next(it.errors for it in reversed(sides) if it and it.errors))
        return Cells(case, "outcome", base, new, "", "", "", "", f"{verdict}: {errors}")
    values = get_values(row)
    base, new = ("-" if it is None else metric_names.shown(pair.metric, it) for it in values)
    return Cells(
        case,
        row.label,
        base,
        new,
        _format_percent(change.ratio) if change else "",
        f"{_format_percent(change.low)} to {_format_percent(change.high)}" if change else "",
        "/".join(str(len(side.runs) if side else 0) for side in sides),
        "/".join(str(side.sample_count if side else 0) for side in sides),
        f"{verdict}: {row.reason}" if row.reason else verdict,
    )
