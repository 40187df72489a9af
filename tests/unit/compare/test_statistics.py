"""The estimates against scipy's tests, and the error rates in small seeded simulations.

`benchmarks/gate_simulation.py` runs the simulations at full size.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from otel_llmstats.tools import results
from otel_llmstats.tools.compare import analysis
from otel_llmstats.tools.compare.changes import Observations, estimate_changes
from otel_llmstats.tools.compare.matching import Pair
from otel_llmstats.tools.compare.run_statistics import TRIM, compute_tail
from otel_llmstats.tools.compare.series import Configuration, Series
from otel_llmstats.tools.compare.verdicts import Verdict
from tests.utils.simulation import compare_samples, compare_sequentially, draw_samples


def create_runs_strategy(samples):
    return st.lists(st.lists(samples, min_size=1, max_size=12), min_size=1, max_size=6)


POSITIVE_RUNS = create_runs_strategy(st.floats(1e-3, 1e6))
FINITE_RUNS = create_runs_strategy(st.floats(allow_nan=False, allow_infinity=False))


def analyze_runs(base, new, threshold=0.05):
    sides = (Series(Configuration({}, {}), dict(enumerate(runs))) for runs in (base, new))
    return analysis.analyze_pairs([Pair(results.TTFT, *sides)], analysis.Criteria(threshold))


def assert_equal_to_test(change, test):
    assert (change.low, change.high) == pytest.approx(np.expm1(test.confidence_interval()))
    assert change.p_value == pytest.approx(test.pvalue / 2)


@pytest.mark.parametrize("run_counts", [(3, 3), (9, 1), (4, 12)])
def test_the_interval_is_students_on_the_trimmed_means_of_the_runs(run_counts):
    rng = np.random.default_rng(2)
    base, new = (draw_samples(rng, count, 0.2)[0, 0] for count in run_counts)
    [change] = estimate_changes([Observations(base.tolist(), new.tolist())])
    means = (stats.trim_mean(np.log(it), TRIM, axis=1) for it in (new, base))
    assert_equal_to_test(change, stats.ttest_ind(*means))


def test_the_paired_interval_is_that_of_the_paired_t_test():
    base, new = np.random.default_rng(3).lognormal(0, 0.2, (2, 7, 1))
    [change] = estimate_changes([Observations(base.tolist(), new.tolist(), is_paired=True)])
    assert_equal_to_test(change, stats.ttest_rel(np.log(new[:, 0]), np.log(base[:, 0])))


def test_pairing_removes_drift_and_trimming_removes_disturbed_pairs():
    base = np.linspace(100, 200, 10)[:, None]
    new = base * np.linspace(1.09, 1.11, 10)[:, None]
    base[2], new[7] = base[2] * 3, new[7] * 2
    [change] = estimate_changes([Observations(base.tolist(), new.tolist(), is_paired=True)])
    assert 1.09 < 1 + change.low < 1 + change.high < 1.112


def test_the_standard_error_of_the_tail_is_slightly_conservative():
    values, variances = compute_tail(np.random.default_rng(4).normal(size=(2000, 100)))
    assert 1 <= np.sqrt(variances.mean()) / values.std() < 1.2


@pytest.mark.parametrize("is_shared", [False, True])
def test_under_2_percent_of_comparisons_of_equal_code_fail(is_shared):
    rng, trial_count = np.random.default_rng(0), 400
    samples = (
        draw_samples(rng, rng.integers(3, 11), rng.uniform(0, 0.1), is_shared=is_shared)
        for _ in range(trial_count)
    )
    assert sum(compare_samples(it).exit_status == 1 for it in samples) < 0.02 * trial_count


def test_90_percent_of_10_percent_slowdowns_in_one_metric_fail():
    rng, trial_count, detected_count = np.random.default_rng(1), 200, 0
    for trial in range(trial_count):
        samples = draw_samples(rng, 6, 0.02)
        samples[1, trial % 2] *= 1.1
        detected_count += compare_samples(samples).exit_status == 1
    assert detected_count >= 0.9 * trial_count


def test_repeated_analyses_do_not_inflate_the_false_positive_rate():
    rng, trial_count = np.random.default_rng(5), 200
    samples = (draw_samples(rng, 30, 0.2, metric_count=2) for _ in range(trial_count))
    assert sum(compare_sequentially(it)[0] == 1 for it in samples) < 0.02 * trial_count


def test_one_stalled_request_neither_causes_nor_hides_a_change():
    steady = np.linspace(99, 101, 12)
    stalled = np.append(steady[1:], 5000)
    assert analyze_runs([steady] * 3, [stalled] * 3)[0].verdict is Verdict.UNCHANGED
    assert analyze_runs([stalled] * 3, [steady * 1.1] * 3)[0].verdict is Verdict.REGRESSION


@given(POSITIVE_RUNS, POSITIVE_RUNS, st.floats(1e-3, 1e3))
def test_a_change_is_unitless_and_inverted_by_swapping_the_sides(base, new, scale):
    scaled = ([[sample * scale for sample in run] for run in side] for side in (base, new))
    sides = Observations(base, new), Observations(new, base), Observations(*scaled)
    change, swapped, rescaled = estimate_changes(sides)
    assert change.low <= change.ratio <= change.high
    assert change.new / change.base == pytest.approx(1 + change.ratio, rel=1e-12, abs=1e-9)
    assert (1 + change.ratio) * (1 + swapped.ratio) == pytest.approx(1, rel=1e-5)
    assert rescaled.ratio == pytest.approx(change.ratio, rel=1e-12, abs=1e-9)


@given(POSITIVE_RUNS, POSITIVE_RUNS)
def test_a_passing_verdict_agrees_with_its_interval(base, new):
    for row in analyze_runs(base, new):
        if row.verdict is Verdict.UNCHANGED:
            assert -0.0500001 < row.change.low <= row.change.high < 0.0500001
        assert row.change.high < 0.25 or row.verdict in (Verdict.REGRESSION, Verdict.INCONCLUSIVE)


@given(FINITE_RUNS, FINITE_RUNS)
def test_any_finite_samples_get_a_verdict_and_never_regress_against_themselves(base, new):
    for row in analyze_runs(base, new):
        assert row.verdict is Verdict.INCONCLUSIVE or np.isfinite(row.change).all()
    assert all(row.verdict is not Verdict.REGRESSION for row in analyze_runs(base, base, 0))
