"""A comparison as a terminal table, Markdown or JSON."""

from __future__ import annotations

import json
from typing import Any

from rich.text import Text

from otel_llmstats.tools import metric_names, tables
from otel_llmstats.tools.compare import fields, formatting
from otel_llmstats.tools.compare.changes import CONFIDENCE
from otel_llmstats.tools.compare.notes import create_notes
from otel_llmstats.tools.compare.series import Configuration, Series
from otel_llmstats.tools.compare.verdicts import FAILING, UNDECIDED, Comparison, Row, Verdict
from otel_llmstats.tools.results import FAILURE
from otel_llmstats.tools.tables import markdown_text, plain

MAX_ROWS = 300
_HEADERS = ("change", formatting.INTERVAL, "runs", "samples", "verdict")
_STYLES = {
    **dict.fromkeys(FAILING, "bold red"),
    **dict.fromkeys(UNDECIDED, "yellow"),
    **dict.fromkeys((Verdict.IMPROVEMENT, Verdict.FIXED), "green"),
}


def format_table(comparison: Comparison) -> str:
    parts = []
    case_names = formatting.format_cases(comparison)
    for section in formatting.create_sections(comparison, MAX_ROWS):
        lines = ["  ".join(map(plain, section.title))]
        for name, details, jobs in section.sides:
            if details or jobs:
                lines.append(f"  {plain(name)}: {'  '.join(map(plain, (*details, *jobs)))}")
        rows: list[list[str | Text]] = []
        indent = ""
        for row, cells in formatting.format_rows(section, comparison, case_names):
            case, metric, *values, verdict = map(plain, cells)
            if case:
                rows.append([Text(case, "bold")])
                indent = "  "
            rows.append([indent + metric, *values, Text(verdict, _STYLES.get(row.verdict, ""))])
        headers = ("", *(plain(side.name, 40) for side in section.sides), *_HEADERS)
        table = tables.terminal_table(headers, rows, left=(0, len(headers) - 1))
        parts.append("\n".join([*lines, table]))
    parts += (
        formatting.format_omitted_rows(comparison, MAX_ROWS),
        "\n".join(create_notes(comparison)),
        ": ".join(formatting.format_summary(comparison)),
    )
    return "\n\n".join(filter(None, parts))


def format_markdown(comparison: Comparison) -> str:
    parts = ["**{}**: {}".format(*formatting.format_summary(comparison))]
    parts += create_notes(comparison, markdown_text)
    case_names = formatting.format_cases(comparison)
    for section in formatting.create_sections(comparison, MAX_ROWS):
        parts.append(f"#### {' · '.join(map(markdown_text, section.title))}")
        parts.append(
            "\n".join(
                f"- {markdown_text(name)}: {', '.join(map(markdown_text, (*details, *jobs)))}"
                for name, details, jobs in section.sides
                if details or jobs
            )
        )
        rows = []
        for row, cells in formatting.format_rows(section, comparison, case_names):
            verdict, _, cause = cells.verdict.partition(": ")
            case, metric, cause = (markdown_text(it, in_table=True) for it in (*cells[:2], cause))
            verdict = f"**{verdict}**" if row.verdict in FAILING else verdict
            rows.append([case, metric, *cells[2:-1], f"{verdict}: {cause}" if cause else verdict])
        names = (markdown_text(side.name, in_table=True) for side in section.sides)
        headers = ("case", "metric", *names, *_HEADERS)
        parts.append(tables.markdown_table(headers, rows, left=(0, 1, len(headers) - 1)))
    parts.append(formatting.format_omitted_rows(comparison, MAX_ROWS))
    return "\n\n".join(filter(None, parts))


def format_json(comparison: Comparison) -> str:
    case_names = formatting.format_cases(comparison)
    names = (*fields.DEVICE, *fields.SETUP, *comparison.group_fields)
    side_fields: dict[Configuration, dict[str, str]] = {}

    def convert_side(series: Series | None, value: float | None, metric: str) -> Any:
        if not series:
            return None
        if (configuration := series.configuration) not in side_fields:
            side_fields[configuration] = {it: configuration.fields.get(it, "") for it in names}
        return dict(
            side_fields[configuration],
            value=value,
            runs=0 if metric == FAILURE else len(series.runs),
            samples=0 if metric == FAILURE else series.sample_count,
            errors=series.errors,
            jobs=list(series.jobs),
        )

    def convert_row(row: Row) -> dict[str, Any]:
        pair, change = row.pair, row.change
        base, new = formatting.get_values(row)
        configuration = pair.configuration
        return {
            "model": configuration.fields.get("model", ""),
            "backend": configuration.fields.get("backend", ""),
            "case": case_names[configuration],
            "metric": pair.metric + metric_names.TAIL_SUFFIX * row.is_tail,
            "higher_is_better": metric_names.higher_is_better(pair.metric),
            "verdict": formatting.get_verdict_name(row.verdict, comparison),
            "reason": row.reason or None,
            "change": change and change.ratio,
            "interval": change and [change.low, change.high],
            "significant": change and row.is_significant,
            "base": convert_side(pair.base, base, pair.metric),
            "new": convert_side(pair.new, new, pair.metric),
        }

    counts = comparison.counts.items()
    return json.dumps(
        {
            "exit_status": comparison.exit_status,
            "threshold": comparison.threshold,
            "confidence": CONFIDENCE,
            "counts": {formatting.get_verdict_name(it, comparison): n for it, n in counts},
            "notes": create_notes(comparison),
            "rows": list(map(convert_row, comparison.rows)),
        },
        check_circular=False,
    )


FORMATS = {"table": format_table, "markdown": format_markdown, "json": format_json}
