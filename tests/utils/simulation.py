"""Seeded simulations of benchmark runs, for the error rates of `compare`."""

import numpy as np

from otel_llmstats.tools import results
from otel_llmstats.tools.compare import analysis, matching, sequential
from otel_llmstats.tools.compare.series import Configuration, Series
from otel_llmstats.tools.compare.verdicts import Comparison

SAMPLE_DEVIATION = 0.03


def draw_samples(
    rng, run_count, run_deviation, *, metric_count=40, sample_count=12, is_shared=False
):
    """Indexed by side, metric, run and sample. `is_shared` gives a run's metrics one offset."""
    offsets = rng.normal(0, run_deviation, (2, 1 if is_shared else metric_count, run_count, 1))
    shape = (2, metric_count, run_count, sample_count)
    return np.exp(offsets + rng.normal(0, SAMPLE_DEVIATION, shape))


def create_result_set(durations):
    """Even metrics are latencies. Odd ones are rates, the reciprocals of `durations`."""
    result_set = {}
    for index, runs in enumerate(durations):
        configuration = Configuration({"case": str(index)}, {})
        metric, runs = (results.DECODE_RATE, 1 / runs) if index % 2 else (results.TTFT, runs)
        result_set[configuration] = {metric: Series(configuration, dict(enumerate(runs.tolist())))}
    return result_set


def compare_samples(samples):
    criteria = analysis.Criteria()
    pairs = matching.match_sides(*map(create_result_set, samples))
    return Comparison(analysis.analyze_pairs(pairs, criteria), criteria.threshold)


def compare_sequentially(samples):
    """Applies the stopping rule of `--run`. Returns the exit status and the number of pairs."""
    criteria, max_pairs = analysis.Criteria(), samples.shape[2]
    for count in (it for it in sequential.INTERIM_PAIR_COUNTS if it <= max_pairs):
        sides = map(create_result_set, samples[:, :, :count])
        if outcome := sequential.analyze_interim(*sides, criteria, count):
            return Comparison(outcome[0], criteria.threshold).exit_status, count
    rows = sequential.analyze_final(*map(create_result_set, samples), criteria)
    return Comparison(rows, criteria.threshold).exit_status, max_pairs
