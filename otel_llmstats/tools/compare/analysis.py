"""Tests the center and the tail of every pair, and corrects for the number of tests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from otel_llmstats.tools import metric_names
from otel_llmstats.tools.compare import changes, run_statistics, verdicts
from otel_llmstats.tools.compare.changes import Change, Observations
from otel_llmstats.tools.compare.matching import Pair
from otel_llmstats.tools.compare.record_reader import Selection
from otel_llmstats.tools.compare.verdicts import Row, Verdict
from otel_llmstats.tools.results import FAILURE

# The probability that a comparison of equal code has a regression, over all of its metrics.
CENTER_ALPHA = 0.01
TAIL_ALPHA = 0.002

MIN_TAIL_SAMPLES = 40  # in a run
# Shorter runs have a biased p95, which is comparable only between runs of one size.
MIN_SHORT_RUN_SAMPLES = 10
MIN_SHORT_RUNS = 5


@dataclass(frozen=True)
class Criteria:
    threshold: float = 0.05
    selection: Selection = Selection()  # noqa: RUF009 (it is immutable)
    paired: bool = False  # runs with equal keys were measured consecutively
    is_symmetric: bool = False  # for `--by`, where a large gain matters as much as a large loss
    alpha_share: float = 1  # the part of the error probability that this analysis may use


def analyze_pairs(pairs: Sequence[Pair], criteria: Criteria) -> list[Row]:
    """Returns a row for each pair, followed by one for its p95 if it has enough samples."""
    centers = {pair: runs for pair in pairs if (runs := _get_observations(pair, criteria))}
    tails = {
        pair: tail_runs
        for pair, runs in centers.items()
        if (tail_runs := _select_tail_runs(runs)) and _is_tail_tested(pair.metric, criteria)
    }
    center_rows = _test_pairs(centers, criteria, is_tail=False)
    tail_rows = _test_pairs(tails, criteria, is_tail=True)
    rows = []
    for pair in pairs:
        rows.append(center_rows.get(pair) or verdicts.classify_unmeasured(pair))
        if (tail := tail_rows.get(pair)) and _has_enough_samples(tail, tails[pair]):
            rows.append(tail)
    return rows


def _get_observations(pair: Pair, criteria: Criteria) -> Observations | None:
    metric, base, new = pair
    if metric == FAILURE or not (base and new and base.runs and new.runs):
        return None
    if metric_names.is_memory(metric):
        deviation = changes.DEFAULT_MEMORY_DEVIATION
    else:
        deviation = changes.DEFAULT_RUN_DEVIATION
    return Observations(
        list(base.runs.values()),
        list(new.runs.values()),
        deviation,
        criteria.paired and list(base.runs) == list(new.runs),
    )


def _is_tail_tested(metric: str, criteria: Criteria) -> bool:
    names = (name + metric_names.TAIL_SUFFIX for name in (metric, metric_names.label(metric)))
    return metric_names.is_latency(metric) and not any(map(criteria.selection.is_ignored, names))


def _select_tail_runs(runs: Observations) -> Observations | None:
    if len(runs.base) == 1 and len(runs.base[0]) < MIN_TAIL_SAMPLES:
        return None
    if min(map(len, (*runs.base, *runs.new))) >= MIN_TAIL_SAMPLES:
        return runs
    base, new = ([it for it in side if len(it) >= MIN_TAIL_SAMPLES] for side in runs[:2])
    if base and new:
        return runs._replace(base=base, new=new, is_paired=False)
    size, *other_sizes = set(map(len, (*runs.base, *runs.new)))
    run_count = min(len(runs.base), len(runs.new))
    is_comparable = not other_sizes and size >= MIN_SHORT_RUN_SAMPLES
    return runs if is_comparable and run_count >= MIN_SHORT_RUNS else None


def _has_enough_samples(tail: Row, runs: Observations) -> bool:
    """Short runs have too few samples if their p95 neither shows nor excludes a large slowdown."""
    if len(runs.base[0]) >= MIN_TAIL_SAMPLES or tail.verdict is not Verdict.INCONCLUSIVE:
        return True
    return tail.change is not None and tail.change.low >= verdicts.LARGE_SLOWDOWN


def _test_pairs(
    observations: dict[Pair, Observations], criteria: Criteria, *, is_tail: bool
) -> dict[Pair, Row]:
    if not observations:
        return {}
    statistic = run_statistics.compute_tail if is_tail else run_statistics.compute_trimmed_mean
    estimates = changes.estimate_changes(list(observations.values()), statistic)
    results = dict(zip(observations, estimates, strict=True))
    alpha = (TAIL_ALPHA if is_tail else CENTER_ALPHA) * criteria.alpha_share
    rows = {}
    for (pair, change), is_significant in zip(
        results.items(), _find_significant(results, alpha), strict=True
    ):
        verdict, reason = verdicts.classify_change(
            pair, change, criteria.threshold, is_significant=is_significant
        )
        if criteria.is_symmetric and verdict is Verdict.NOISE and change:
            verdict, reason = verdicts.classify_insignificant_change(
                None, change, criteria.threshold
            )
        rows[pair] = Row(pair, verdict, change, reason, is_tail, is_significant)
    return rows


def _find_significant(results: dict[Pair, Change | None], alpha: float) -> list[bool]:
    """Benjamini-Hochberg in each direction, so that improvements make no regression likelier."""
    p_values = np.array([change.p_value if change else 1 for change in results.values()])
    if p_values.min() >= alpha:  # adjusting only raises them, so the slow import is not needed
        return [False] * len(results)
    from scipy import stats

    is_worse = np.array(
        [
            verdicts.is_worse(metric_names.higher_is_better(pair.metric), it.ratio if it else 0)
            for pair, it in results.items()
        ]
    )
    by_direction = np.where([is_worse, ~is_worse], p_values, 1)
    adjusted = stats.false_discovery_control(by_direction, axis=1)
    return list((adjusted.min(axis=0) < alpha).tolist())
