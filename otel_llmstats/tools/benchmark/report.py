"""A benchmark's table, and what it found out about compiles and fusion."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

from otel_llmstats.catalogue import DEVICE_NAME, IDENTITY
from otel_llmstats.tools import metric_names, results, tables
from otel_llmstats.tools.benchmark.benchmark_results import BenchmarkResults
from otel_llmstats.tools.benchmark.plan import Case, Variant
from otel_llmstats.tools.tables import plain
from otel_llmstats.utils.units import format_duration

MIN_SPEED_UP_SAMPLES = 3
SIDE_BY_SIDE: dict[Variant, str] = {"compile": "unfused", "compile+fusion": "fused"}


def quartiles(values: Sequence[float]) -> list[float]:
    return statistics.quantiles(values, method="inclusive") if len(values) > 1 else [*values] * 3


def with_spread(metric: str, values: Sequence[float]) -> str:
    if not values:
        return "-"
    low, median, high = quartiles(values)
    figure = metric_names.shown(metric, median)
    return f"{figure} {f'±{(high - low) / 2 / median:.1%}':>6}" if len(values) > 1 else figure


def heading(findings: BenchmarkResults) -> list[str]:
    plan, origin = findings.plan, findings.origin
    threads = origin.details.get("threads")
    title = (
        plan.name,
        plan.kind,
        "compiled" if plan.compile else None,
        findings.dtype,
        "random weights" if plan.random_weights else None,
        origin.tags.get(DEVICE_NAME),
        threads and f"{threads} thread{'s' * (threads != '1')}",
    )
    tags = [f"{it}={origin.tags[it]}" for it in IDENTITY if it in origin.tags and it != DEVICE_NAME]
    lines = ["  ".join(map(plain, filter(None, parts))) for parts in (title, tags)]
    if loads := findings.load_times:
        figure = " ".join(with_spread(results.LOAD_TIME, loads).split())
        lines.append(f"load time {figure} over {len(loads)} load{'s' * (len(loads) > 1)}")
    return list(filter(None, lines))


def text(findings: BenchmarkResults) -> str:
    parts = ["\n".join(heading(findings)), _table(findings)]
    parts += ("\n".join(_compiles(findings, case)) for case in findings.plan.cases)
    parts.append(
        "\n".join(
            plain(f"failed: {case.name if case else 'load'}: {it.error_type}: {it.message}", 500)
            for case, it in findings.failures.items()
        )
    )
    return "\n\n".join(filter(None, parts))


def _table(findings: BenchmarkResults) -> str:
    plan = findings.plan
    sizes = [name for name in Case._fields if getattr(plan.cases[0], name)]
    metrics = [it for it in findings.metrics if it != results.GENERATE_TIME]
    if not metrics:
        return ""
    variants = [""] if len(plan.variants) > 1 else []
    rows = []
    for case in plan.cases:
        for variant in plan.variants:
            series = findings.samples.get((case, variant), {})
            figures = [with_spread(metric, series.get(metric, ())) for metric in metrics]
            if not series:
                figures[0] = "failed" if case in findings.failures else "not run"
            row = [str(getattr(case, name)) for name in sizes]
            row += [SIDE_BY_SIDE[variant]] if variants else []
            rows.append([*row, *figures, str(max(map(len, series.values()), default=0))])
    headers = [*sizes, *variants, *map(metric_names.label, metrics), "runs"]
    table = tables.terminal_table(headers, rows, left=())
    return f"{table}\n\nEach figure is the median ± half the interquartile range."


def _compiles(findings: BenchmarkResults, case: Case) -> Iterator[str]:
    unfused, fused = (findings.compiles.get((case, variant)) for variant in SIDE_BY_SIDE)
    if not unfused:
        return
    if not fused:
        cached = ", served from torch's cache" if unfused.fusions is None else ""
        yield f"{case.name}: compiled in {format_duration(unfused.seconds)}{cached}"
        return
    yield f"Batch fusion, {case.name}"
    if fused.fusions is None:
        yield "  passes        unknown: torch's cache served the compile, so none of them ran"
    elif fused.fusions:
        yield f"  passes        {', '.join(f'{it} ×{n}' for it, n in fused.fusions.items())}"
    else:
        yield "  passes        No pass fired, so any difference in speed is not due to fusion."
    unfused_time, fused_time = map(format_duration, (unfused.seconds, fused.seconds))
    yield f"  compile time  {unfused_time} unfused, {fused_time} fused"
    if case in findings.differences:
        yield f"  outputs       agree (largest difference {findings.differences[case]:.2g})"
        yield f"  speed-up      {_format_speed_up(findings, case)}"


def _format_speed_up(findings: BenchmarkResults, case: Case) -> str:
    """Yuen's test. The variants alternate within one process, so a sample is the unit here."""
    import numpy as np
    from scipy import stats

    from otel_llmstats.tools.compare.changes import CONFIDENCE
    from otel_llmstats.tools.compare.run_statistics import TRIM

    metric = results.CALL_TIME if findings.plan.kind == "torch" else results.TPOT
    unfused, fused = (
        np.log(findings.samples.get((case, it), {}).get(metric, ())) for it in SIDE_BY_SIDE
    )
    if min(len(unfused), len(fused)) < MIN_SPEED_UP_SAMPLES:
        return "inconclusive: too few samples"
    test = stats.ttest_ind(unfused, fused, equal_var=False, trim=TRIM)
    low, high = np.exp(test.confidence_interval(CONFIDENCE))
    verdict = "no difference found"
    if low > 1 or high < 1:
        verdict = "fused is faster" if low > 1 else "fused is slower"
    return (
        f"{np.sqrt(low * high):.2f}× in {metric_names.label(metric)} "
        f"({CONFIDENCE:.0%} interval {low:.2f} to {high:.2f}): {verdict}"
    )
