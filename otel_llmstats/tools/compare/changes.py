"""Estimates how much each metric changed, with the run as the sampling unit.

Each run is reduced to one value on a logarithmic scale, so that a difference is a ratio. The test
is Student's, on those values: equal code has equal variances, and pooling them lets the many runs
of a baseline supply the variance for a single new run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special  # has the t distribution, and imports in a third of the time of `stats`

from otel_llmstats.tools.compare.run_statistics import (
    TRIM,
    Array,
    Statistic,
    compute_trimmed_mean,
    summarize_runs,
)

CONFIDENCE = 0.95
# The between-run standard deviations that are assumed when there are too few runs to estimate
# one. `benchmarks/run_variance.py` measures them.
DEFAULT_RUN_DEVIATION = 0.03
DEFAULT_MEMORY_DEVIATION = 0.01
# The default supplies those of these degrees of freedom that the runs do not.
MIN_DEGREES_OF_FREEDOM = 4
MIN_PAIRS = MIN_DEGREES_OF_FREEDOM + 1
MIN_PAIRS_TO_TRIM = 10

type Runs = Sequence[Sequence[float]]


class Observations(NamedTuple):
    """The runs of one metric. Each side has at least one run, and no run is empty."""

    base: Runs
    new: Runs
    default_deviation: float = DEFAULT_RUN_DEVIATION
    is_paired: bool = False  # runs with equal indexes were measured consecutively


class Change(NamedTuple):
    """Each side's value, and the change as a fraction of the base with its interval."""

    base: float
    new: float
    ratio: float
    low: float
    high: float
    p_value: float  # one-sided, in the direction of `ratio`
    is_variance_assumed: bool


class _Side(NamedTuple):
    """Arrays with one element for each metric, except `run_values`."""

    run_values: Array
    run_count: Array
    mean: Array
    squared_deviations: Array  # their sum, over the runs
    sampling_variance: Array  # the same


class _Difference(NamedTuple):
    base: Array
    value: Array
    variance: Array
    degrees_of_freedom: Array


def estimate_changes(
    observations: Sequence[Observations],
    statistic: Statistic = compute_trimmed_mean,
) -> list[Change | None]:
    """Gives None where the ratio is not finite, as for a base of zero."""
    if observations and not any(runs.is_paired for runs in observations):
        return _estimate_subset(observations, statistic, paired=False)
    changes: dict[int, Change | None] = {}
    subsets: dict[bool, dict[int, Observations]] = defaultdict(dict)
    for index, runs in enumerate(observations):
        subsets[runs.is_paired and len(runs.base) >= MIN_PAIRS][index] = runs
    for paired, subset in subsets.items():
        estimates = _estimate_subset(list(subset.values()), statistic, paired=paired)
        changes.update(zip(subset, estimates, strict=True))
    return [changes[index] for index in range(len(observations))]


def _estimate_subset(
    observations: Sequence[Observations], statistic: Statistic, *, paired: bool
) -> list[Change | None]:
    def summarize_sides(use_log: Array) -> tuple[_Side, _Side]:
        base = _summarize_side([it.base for it in observations], statistic, use_log)
        return base, _summarize_side([it.new for it in observations], statistic, use_log)

    with np.errstate(all="ignore"):
        base, new = summarize_sides(np.ones(len(observations), dtype=bool))
        use_log = np.isfinite(base.mean + new.mean)
        if not use_log.all():  # a metric with zero or negative values stays on a linear scale
            base, new = summarize_sides(use_log)
        if paired:
            difference = _estimate_paired_difference(base, new)
        else:
            deviation = np.array([it.default_deviation for it in observations])
            deviation *= np.where(use_log, 1, np.abs(base.mean))
            difference = _estimate_difference(base, new, deviation**2)
        columns = _convert_to_ratios(difference, use_log)
    is_assumed = base.run_count + new.run_count - 2 < MIN_DEGREES_OF_FREEDOM
    is_finite = np.isfinite(columns).all(axis=0)
    changes = map(Change, *columns.tolist(), is_assumed.tolist())
    return [it if finite else None for it, finite in zip(changes, is_finite.tolist(), strict=True)]


def _summarize_side(metrics: Sequence[Runs], statistic: Statistic, use_log: Array) -> _Side:
    run_count = np.array([len(runs) for runs in metrics])
    metric_index = np.repeat(np.arange(len(metrics)), run_count)
    runs = [samples for runs in metrics for samples in runs]
    values, variances = summarize_runs(runs, statistic, use_log[metric_index])
    mean = np.bincount(metric_index, values) / run_count
    squared_deviations = np.bincount(metric_index, (values - mean[metric_index]) ** 2)
    return _Side(values, run_count, mean, squared_deviations, np.bincount(metric_index, variances))


def _estimate_difference(base: _Side, new: _Side, default_variance: Array) -> _Difference:
    run_count = base.run_count + new.run_count
    observed_freedom = run_count - 2
    freedom = np.maximum(observed_freedom, MIN_DEGREES_OF_FREEDOM)
    squares = base.squared_deviations + new.squared_deviations
    sampling_variance = (base.sampling_variance + new.sampling_variance) / run_count
    assumed_squares = (freedom - observed_freedom) * np.maximum(default_variance, sampling_variance)
    run_variance = np.maximum.reduce(
        [
            squares / np.maximum(observed_freedom, 1),
            (squares + assumed_squares) / freedom,
            sampling_variance,  # runs that agree more closely than this do so by chance
        ]
    )
    variance = run_variance * (1 / base.run_count + 1 / new.run_count)
    return _Difference(base.mean, new.mean - base.mean, variance, freedom)


def _estimate_paired_difference(base: _Side, new: _Side) -> _Difference:
    """Trimming removes the pairs in which another process slowed only one of the two runs."""

    def get_trim(pair_count: Array) -> Array:
        return np.where(pair_count >= MIN_PAIRS_TO_TRIM, TRIM, 0)

    def summarize(values: Array) -> tuple[Array, Array]:
        return summarize_runs(
            np.split(values, np.cumsum(base.run_count)[:-1]),
            lambda matrix: compute_trimmed_mean(matrix, float(get_trim(matrix.shape[1]))),
            use_log=np.zeros(len(base.run_count), dtype=bool),
        )

    kept_count = base.run_count - 2 * np.floor(get_trim(base.run_count) * base.run_count)
    base_value, _ = summarize(base.run_values)
    return _Difference(base_value, *summarize(new.run_values - base.run_values), kept_count - 1)


def _convert_to_ratios(difference: _Difference, use_log: Array) -> Array:
    """Returns the numeric columns of `Change`."""
    base, value, variance, freedom = difference
    error = np.sqrt(variance)
    p_value = np.nan_to_num(special.stdtr(freedom, -np.abs(value) / error), nan=0.5)
    distinct_freedom, index = np.unique(freedom, return_inverse=True)  # `stdtrit` is slow
    margin = special.stdtrit(distinct_freedom, (1 + CONFIDENCE) / 2)[index] * error
    sides = (np.where(use_log, np.exp(it), it) for it in (base, base + value))
    ratios = (
        np.where(use_log, np.expm1(it), np.where(it == 0, 0, it / np.abs(base)))
        for it in (value, value - margin, value + margin)
    )
    return np.array([*sides, *ratios, p_value])
