"""Sampling units, verdicts, tails and exit statuses."""

import pytest

from tests.utils.results import (
    RATE,
    TTFT,
    create_failure,
    create_record,
    create_runs,
    create_samples,
    save_records,
)

MEMORY = "peak_inference_mem_usage(mb)"


@pytest.mark.parametrize(
    ("metric", "new", "status", "verdict"),
    [
        (TTFT, 110, 1, "regression"),
        (TTFT, 90, 0, "improvement"),
        (TTFT, 104, 0, "unchanged"),
        (TTFT, 104.9, 0, "within noise"),
        (RATE, 90, 1, "regression"),
        (RATE, 110, 0, "improvement"),
        (RATE, 0, 1, "regression"),
        ("ram_pss_usage(mb)", 110, 1, "regression"),
        ("trimmean_inference_latency(ms)", 110, 1, "regression"),
        ("memory_bandwidth(GB/s)", 110, 0, "improvement"),
        ("score", 110, 3, "inconclusive"),
        ("score", 101, 0, "unchanged"),
        (TTFT, [94, 100, 106], 0, "within noise"),
        (TTFT, [100, 106, 112], 0, "within noise"),
        (TTFT, [78, 100, 129], 3, "inconclusive"),
        (TTFT, [30, 50, 80], 0, "within noise"),
        (RATE, [78, 100, 129], 3, "inconclusive"),
        (RATE, [125, 200, 330], 0, "within noise"),
    ],
)
def test_verdict_with_three_runs(compare, metric, new, status, verdict):
    outcome = compare(create_runs(100, metric), create_runs(new, metric))
    assert outcome.verdicts == (status, [verdict])


@pytest.mark.parametrize(
    ("metric", "new", "status", "verdict"),
    [
        (TTFT, 100, 0, "within noise"),
        (TTFT, 110, 0, "within noise"),
        (TTFT, 130, 3, "inconclusive"),
        (TTFT, 150, 1, "regression"),
        (RATE, 100 / 1.3, 3, "inconclusive"),
        (RATE, 100 / 1.5, 1, "regression"),
        (TTFT, 50, 0, "improvement"),
        (MEMORY, 100, 0, "unchanged"),
        (MEMORY, 110, 1, "regression"),
    ],
)
def test_verdict_with_one_run_uses_the_default_variance(compare, metric, new, status, verdict):
    outcome = compare(create_runs([100], metric), create_runs([new], metric))
    assert outcome.verdicts == (status, [verdict])
    assert "3% is assumed" in outcome.notes
    assert "compare --run" in outcome.notes


def test_one_run_on_a_busy_machine_is_never_a_regression(compare):
    def create_side(values):
        return create_runs(values, background_load="0.48")

    outcome = compare(create_runs([100]), create_side([200]))
    assert outcome.verdicts == (3, ["inconclusive"])
    assert "48% of the CPU time" in outcome.notes
    assert compare(create_runs([100]), create_side([101])).status == 0
    assert compare(create_side([100]), create_runs([200])).status == 1
    assert compare(create_runs(100), create_side(200)).status == 1


def test_a_baseline_of_many_runs_supplies_the_variance_for_one_new_run(compare):
    assert compare(create_runs([99.5, 100, 100.5] * 3), create_runs([108])).status == 1
    assert compare(create_runs([80, 100, 125] * 3), create_runs([150])).status == 3


def test_a_wide_interval_around_zero_is_inconclusive(compare):
    runs = create_runs([83.5, 100, 119.5])
    [row] = compare(runs, runs).rows
    assert row["interval"] == pytest.approx([-0.33, 0.51], abs=0.01)
    assert (row["verdict"], row["reason"]) == ("inconclusive", "too noisy")


def test_an_interval_beyond_the_threshold_is_never_within_noise(compare):
    others = [record for index in range(60) for record in create_runs(100, case=str(index))]
    base, new = create_runs([98, 100, 102]), create_runs([110, 112, 114])
    assert compare(base, new).verdicts == (1, ["regression"])
    outcome = compare(base + others, new + others)
    assert outcome.rows[0]["interval"][0] > 0.05
    assert (outcome.status, outcome.rows[0]["verdict"]) == (3, "inconclusive")


def test_an_empty_or_zero_base_is_inconclusive(compare):
    assert compare([create_record([])], create_runs(100)).rows[0]["reason"] == "no samples"
    assert compare(create_runs(0), create_runs(100)).rows[0]["reason"] == "no finite ratio"
    assert compare(create_runs(0), create_runs(0)).verdicts == (0, ["unchanged"])


@pytest.mark.parametrize(
    ("get_identity", "run_count"),
    [
        (lambda index: {}, 3),
        (lambda index: {"job_id": "7"}, 1),
        (lambda index: {"job_arn": f"arn:{index // 2}"}, 2),
        (lambda index: {"job_id": "7", "run_id": str(index)}, 3),
        (lambda index: {"job_id": str(index), "run_id": "one"}, 1),
    ],
    ids=["file", "job id", "job ARN", "runs of a job", "jobs of a run"],
)
def test_the_unit_is_the_run_or_else_the_job_or_else_the_file(
    compare, tmp_path, get_identity, run_count
):
    for side, values in {"base": (92, 106, 94), "new": (100, 106, 104)}.items():
        for index, value in enumerate(values):
            record = create_record(create_samples(value), **get_identity(index))
            save_records(tmp_path / side / f"{index}.json", [record])
    outcome = compare(tmp_path / "base", tmp_path / "new")
    [row] = outcome.rows
    assert (row["base"]["runs"], row["base"]["samples"]) == (run_count, 36)
    assert outcome.status != 1


def test_the_threshold_is_a_percentage(compare):
    sides = create_runs(100), create_runs(110)
    assert [compare(*sides, options=["--threshold", it]).status for it in ("12", "8%")] == [0, 1]
    assert compare(create_runs([100]), create_runs([130]), options=["--threshold", 50]).status == 0


def create_tail_runs(run_count, sample_count, slow_count, metric=TTFT):
    samples = create_samples(100, sample_count - slow_count) + [500] * slow_count
    return [create_record(samples, metric, run_id=str(index)) for index in range(run_count)]


@pytest.mark.parametrize("sizes", [(1, 100, 18), (3, 40, 4), (5, 12, 2)])
def test_a_slow_tail_is_a_regression(compare, sizes):
    sides = create_tail_runs(*sizes[:2], 0), create_tail_runs(*sizes)
    outcome = compare(*sides)
    center, tail = outcome.rows
    assert (outcome.status, tail["metric"], tail["verdict"]) == (1, f"{TTFT} p95", "regression")
    assert (center["change"], tail["new"]["value"]) == pytest.approx((0, 500), abs=0.01)
    assert compare(*sides, options=["--ignore", "TTFT p95"]).status == 0


@pytest.mark.parametrize(
    ("base", "new"),
    [
        (create_tail_runs(1, 39, 0), create_tail_runs(1, 39, 4)),
        (create_tail_runs(4, 12, 0), create_tail_runs(4, 12, 2)),
        (create_tail_runs(5, 12, 0), create_tail_runs(5, 30, 2)),
        (create_tail_runs(5, 12, 0), create_tail_runs(1, 12, 2) + create_tail_runs(5, 12, 0)[1:]),
        (create_tail_runs(1, 100, 0, RATE), create_tail_runs(1, 100, 18, RATE)),
        (create_tail_runs(1, 100, 0, MEMORY), create_tail_runs(1, 100, 18, MEMORY)),
    ],
    ids=["few samples", "few runs", "unequal runs", "one stalled run", "rate", "memory"],
)
def test_the_tail_is_tested_only_for_latencies_with_enough_samples(compare, base, new):
    outcome = compare(base, new)
    assert (outcome.status, len(outcome.rows)) == (0, 1)


RAN, OTHER = create_runs(100), create_runs(100, case="other")
FAILED = [create_failure(error_type="MemoryError")]


@pytest.mark.parametrize(
    ("base", "new", "status", "verdicts"),
    [
        (RAN, FAILED, 1, ["now fails"]),
        (RAN, RAN + FAILED, 1, ["now fails", "unchanged"]),
        (OTHER, OTHER + FAILED, 1, ["unchanged", "now fails"]),
        (RAN + OTHER, [create_failure(case="")], 1, ["now fails"]),
        (FAILED, RAN, 0, ["fixed"]),
        (FAILED, FAILED, 3, ["still fails"]),
        (RAN + OTHER, RAN, 3, ["unchanged", "base only"]),
        (RAN, RAN + OTHER, 0, ["unchanged", "new only"]),
        (RAN + OTHER, create_runs(120), 1, ["regression", "base only"]),
    ],
)
def test_failures_and_cases_on_one_side(compare, base, new, status, verdicts):
    assert compare(base, new).verdicts == (status, verdicts)
    table = compare(base, new, output_format="table")
    assert table.status == status
    assert all(verdict in table.text for verdict in verdicts)


@pytest.mark.parametrize("name", ["load time", "llm_model_load_time(ms)"])
def test_an_ignored_metric_does_not_affect_the_status(compare, name):
    base, new = (RAN + create_runs(it, "llm_model_load_time(ms)", case="") for it in (900, 1800))
    assert compare(base, new).status == 1
    assert compare(base, new, options=["--ignore", name]).verdicts == (0, ["unchanged"])
    assert compare(RAN, RAN, options=["--ignore", name]).status == 0


def test_an_unknown_ignored_metric_is_an_error_that_lists_the_metrics(compare):
    outcome = compare(RAN, create_runs(1, "score"), options=["--ignore", "load tiem"])
    assert outcome.status == 2
    assert "unknown metric 'load tiem'; the metrics are 'TTFT', 'score'" in outcome.text
    assert "no metric to compare" in compare(RAN, RAN, options=["--ignore", "TTFT"]).text
