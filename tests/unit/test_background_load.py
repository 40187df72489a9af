import time

import pytest

from otel_llmstats.tools import results
from otel_llmstats.tools.benchmark import background_load, session
from otel_llmstats.tools.benchmark.background_load import CpuTimes, compute_background_load
from otel_llmstats.tools.benchmark.benchmark_results import BenchmarkResults
from otel_llmstats.tools.benchmark.plan import Case, Compiled, Plan, Sampled

START = CpuTimes(busy=1000, total=5000, own=40)


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        (CpuTimes(1100, 5200, 141), 0),
        (CpuTimes(1200, 5200, 140), 0.5),
        (CpuTimes(1010, 5010, 40), None),
        (None, None),
    ],
)
def test_the_load_excludes_the_time_of_this_process(end, expected):
    assert compute_background_load(START, end) == expected


@pytest.mark.skipif(background_load.read_cpu_times() is None, reason="requires /proc/stat")
def test_the_counters_are_in_one_unit():
    start, deadline = background_load.read_cpu_times(), time.process_time() + 0.2
    while time.process_time() < deadline:
        pass
    busy, total, own = (b - a for a, b in zip(start, background_load.read_cpu_times(), strict=True))
    assert 19 < own <= busy + 5 <= total + 5


def test_a_record_has_the_load_since_the_compile(monkeypatch):
    times = iter([CpuTimes(0, 0, 0), START, CpuTimes(1150, 5200, 140)])
    monkeypatch.setattr(background_load, "read_cpu_times", times.__next__)
    case = Case(4, 2, 1)
    events = Compiled(case, "compile", 9, None), Sampled(case, "compile", {results.TTFT: 1})
    benchmark = BenchmarkResults(Plan("m", "transformers", (case,)), results.Origin({}))
    for event in session._append_background_load(case, iter(events)):
        benchmark.add(event)
    [record] = benchmark.records()
    assert record["benchmark"]["extra_info"]["background_load"] == "0.25"
