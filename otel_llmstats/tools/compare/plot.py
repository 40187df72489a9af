"""A comparison as a forest plot: each change with its interval, against the threshold."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from otel_llmstats.tools import plotting
from otel_llmstats.tools.compare import formatting
from otel_llmstats.tools.compare.verdicts import FAILING, UNDECIDED, Comparison, Row, Verdict
from otel_llmstats.tools.metric_names import higher_is_better
from otel_llmstats.tools.tables import plain

MAX_ROWS = 60
_LINE_IN = 0.22
_GREY = "#5f6368"
_COLOURS = {
    **dict.fromkeys(FAILING, "#c5221f"),
    **dict.fromkeys(UNDECIDED, "#b06000"),
    **dict.fromkeys((Verdict.IMPROVEMENT, Verdict.FIXED), "#1967d2"),
}


def draw_comparison(comparison: Comparison, path: Path) -> None:
    sections = formatting.create_sections(comparison, MAX_ROWS)
    case_names = formatting.format_cases(comparison)
    headings = [_format_heading(section) for section in sections]
    lines = sum(len(it.rows) + 1 for it in sections) + sum(map(len, headings))
    threshold = comparison.threshold * 100
    # An interval may run off the edge, so that one wild metric does not flatten the others.
    sizes = [abs(row.change.ratio) * 100 for it in sections for row in it.rows if row.change]
    reach = 1.4 * max(2 * threshold, 1, *sizes)
    with plotting.figure(path, 10, 1.2 + _LINE_IN * lines) as figure:
        names, axes, words = figure.subplots(1, 3, sharey=True, width_ratios=(3, 3.6, 3.4))
        names.axis("off")
        words.axis("off")
        y = 1.6
        for section, heading in zip(sections, headings, strict=True):
            for index, line in enumerate(heading):
                style = {"size": 7.5, "color": _GREY} if index else {"weight": "bold"}
                names.text(0, y, line, va="center", in_layout=False, **style)
                y += 1
            top, bottom = y - 0.5, y + len(section.rows) - 0.5
            axes.fill_betweenx((top, bottom), -threshold, threshold, color="#eceff1", lw=0)
            axes.plot((0, 0), (top, bottom), color="#9aa0a6", lw=0.8)
            for row, cells in formatting.format_rows(section, comparison, case_names):
                if cells.case and y > top + 1:
                    for part in (names, axes, words):
                        part.axhline(y - 0.5, color="#e4e4e4", lw=0.6)
                colour = _COLOURS.get(row.verdict, _GREY)
                metric = plain(cells.metric, 20 if case_names[row.pair.configuration] else 42)
                names.text(0, y, plain(cells.case, 30), va="center", size=8, in_layout=False)
                names.text(1, y, metric, va="center", ha="right", in_layout=False)
                _draw_interval(axes, row, y, colour)
                words.text(0.17, y, cells.change, va="center", ha="right", color=colour)
                words.text(
                    0.21, y, plain(cells.verdict, 44), va="center", color=colour, in_layout=False
                )
                y += 1
            y += 1
        names.set_zorder(1)  # its headings run across the other two
        axes.set(xlim=(-reach, reach), ylim=(y - 1, -0.7), yticks=[])
        axes.spines["left"].set_visible(False)
        axes.xaxis.set_major_formatter(lambda value, _: f"{abs(value):g}%")
        axes.set_xlabel(f"← better      change, with its {formatting.INTERVAL}      worse →")
        outcome, counts = formatting.format_summary(comparison)
        figure.suptitle(outcome, x=0.004, ha="left", weight="bold", size=13)
        names.text(0, 0, counts, va="center", in_layout=False)
        if note := formatting.format_omitted_rows(comparison, MAX_ROWS):
            figure.supxlabel(note, size=8, color=_GREY)


def _format_heading(section: formatting.Section) -> list[str]:
    sides = [
        f"{name}: {'  '.join((*details, *jobs))}".removesuffix(": ")
        for name, details, jobs in section.sides
        if details or jobs or name not in ("base", "new")
    ]
    return [plain("  ·  ".join(section.title), 125), *(plain(side, 170) for side in sides)]


def _draw_interval(axes: Any, row: Row, y: float, colour: str) -> None:
    higher = higher_is_better(row.pair.metric)
    if row.change and higher is not None:
        scale = -100 if higher else 100  # worse is always to the right
        axes.plot((row.change.low * scale, row.change.high * scale), (y, y), color=colour, lw=1.6)
        axes.plot(row.change.ratio * scale, y, "o", color=colour, ms=4.5)
