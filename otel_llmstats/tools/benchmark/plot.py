"""A benchmark as a panel for each metric: every sample, over a bar to their median."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from otel_llmstats.tools import metric_names, plotting, results
from otel_llmstats.tools.benchmark import report
from otel_llmstats.tools.benchmark.benchmark_results import BenchmarkResults

_COLUMNS = 3
_BAR, _FUSED_BAR, _DOT = "#aecbfa", "#fdd6a5", "#202124"


def draw(findings: BenchmarkResults, path: Path) -> None:
    plan = findings.plan
    keys = [(case, variant) for case in plan.cases for variant in plan.variants]
    names = [
        case.name
        + (f"  {report.SIDE_BY_SIDE[variant]}" if len(plan.variants) > 1 else "")
        + ("  (failed)" if case in findings.failures else "")
        for case, variant in keys
    ]
    colours = [_FUSED_BAR if variant == "compile+fusion" else _BAR for _, variant in keys]
    order = (results.TTFT, results.TPOT, results.GENERATE_TIME, *findings.metrics)
    metrics = [metric for metric in dict.fromkeys(order) if metric in findings.metrics]
    columns = min(_COLUMNS, len(metrics))
    rows = math.ceil(len(metrics) / columns)
    heading = report.heading(findings)
    height_in = 0.5 + 0.2 * len(heading) + rows * (0.7 + min(0.27 * len(keys), 40))
    with plotting.figure(path, max(8, 2 + 3 * columns), height_in) as figure:
        panels = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
        for axes, metric in zip(panels, metrics, strict=False):
            samples = [findings.samples.get(key, {}).get(metric, []) for key in keys]
            _panel(axes, metric, samples, colours)
        for axes in panels[len(metrics) :]:
            axes.remove()
        panels[0].set_yticks(range(len(keys)), names)
        panels[0].set_ylim(len(keys) - 0.4, -0.6)
        figure.suptitle("\n".join(heading), x=0.005, ha="left", size=9, linespacing=1.5, wrap=True)
        figure.supxlabel("Bars are medians; dots are the runs.", size=8, color="#5f6368")


def _panel(
    axes: Any, metric: str, samples: Sequence[Sequence[float]], colours: Sequence[str]
) -> None:
    for y, (values, colour) in enumerate(zip(samples, colours, strict=True)):
        if values:
            median = report.quartiles(values)[1]
            axes.barh(y, median, height=0.66, color=colour)
            axes.plot(values, [y] * len(values), "o", ms=2.5, color=_DOT, alpha=0.45, mew=0)
            figure = metric_names.shown(metric, median)
            place = {"xytext": (5, 0), "textcoords": "offset points", "va": "center"}
            axes.annotate(figure, (max(values), y), size=8, **place)
    way = "higher" if metric_names.higher_is_better(metric) else "lower"
    title = f"{metric_names.label(metric)} ({metric_names.unit(metric)}, {way} is better)"
    axes.set_title(title, loc="left")
    axes.set_xlim(0, 1.35 * max(max(values, default=0) for values in samples))
    axes.locator_params(axis="x", nbins=5)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
