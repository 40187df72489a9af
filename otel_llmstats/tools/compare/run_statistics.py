"""Reduces the samples of each run to one value and its sampling variance.

Every function takes all runs at once, since the overhead of a numpy call exceeds the work for one.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

TRIM = 0.2  # the proportion of samples removed at each end
TAIL_QUANTILE = 0.95

type Array = Any  # a numpy array of floats
# Maps a matrix with one run in each row to the runs' values and the variances of those values.
type Statistic = Callable[[Array], tuple[Array, Array]]


def compute_trimmed_mean(samples: Array, trim: float = TRIM) -> tuple[Array, Array]:
    """The variance is Yuen's, from the winsorized samples."""
    size = samples.shape[1]
    cut = int(trim * size)
    kept_count = size - 2 * cut
    samples = np.sort(samples)
    # Subtracting one sample makes the variance of equal samples exactly zero.
    lowest = samples[:, cut, None]
    winsorized = samples.clip(lowest, samples[:, -cut - 1, None]) - lowest
    variance = winsorized.var(axis=1) * size / (kept_count * max(1, kept_count - 1))
    return lowest[:, 0] + winsorized[:, cut : size - cut].mean(axis=1), variance


def compute_tail(samples: Array) -> tuple[Array, Array]:
    """The standard error is half the range that one standard deviation of the rank covers."""
    rank_error = np.sqrt(TAIL_QUANTILE * (1 - TAIL_QUANTILE) / samples.shape[1])
    levels = np.clip(TAIL_QUANTILE + rank_error * np.array([-1, 0, 1]), 0, 1)
    low, value, high = np.quantile(samples, levels, axis=1)
    return value, ((high - low) / 2) ** 2


def summarize_runs(
    runs: Sequence[Sequence[float]], statistic: Statistic, use_log: Array
) -> tuple[Array, Array]:
    """Applies `statistic` to each run, or to its logarithms where `use_log` is true.

    The value of a run is NaN if one of its samples has no logarithm.
    """
    indexes_by_size = defaultdict(list)
    for index, samples in enumerate(runs):
        indexes_by_size[len(samples)].append(index)
    values, variances = np.empty((2, len(runs)))
    for size, indexes in indexes_by_size.items():
        flattened = array("d")
        for index in indexes:
            flattened.extend(runs[index])
        matrix = np.frombuffer(flattened).reshape(-1, size)
        np.log(matrix, out=matrix, where=use_log[indexes, None])
        values[indexes], variances[indexes] = statistic(matrix)
        values[np.array(indexes)[~np.isfinite(matrix).all(axis=1)]] = np.nan
    return values, variances
