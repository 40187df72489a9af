"""The reporter for FBGEMM's embedding modules, with the real package."""

import re
import sys

import pytest

from otel_llmstats.client import get_client
from otel_llmstats.fbgemm import ReporterConfig
from tests.utils.processes import ROOT, find_free_port, require_program, wait_until
from tests.utils.prometheus import exporting_on, scrape

TBE = """
import sys, torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen,
)
from otel_llmstats.fbgemm import ReporterConfig

def train():
    module = SplitTableBatchedEmbeddingBagsCodegen(
        [(100, 8, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        table_names=["users"],
        stats_reporter_config=ReporterConfig(interval=1),
    )
    for _ in range(3):
        module(torch.arange(6), torch.tensor([0, 3, 6])).sum().backward()
    # A CPU module times nothing; this is the callback that its CUDA timers call.
    module._report_duration(3, 2.5, "total_prefetch_duration")
    print("trained")
    sys.stdin.read()

train()
"""


@pytest.mark.external
@pytest.mark.skipif(sys.platform != "linux", reason="fbgemm-gpu-cpu is built for Linux")
def test_a_real_module_reaches_all_three_exporters(programs, collector):
    env = {**collector.env, **exporting_on(port := find_free_port())}
    env["OTEL_LLMSTATS_EXPORT"] = "stderr,otlp,prometheus"
    program = programs.start(
        require_program(str(ROOT / ".envs/fbgemm/bin/python")),
        programs.write_script(TBE),
        env=env,
        stdin=-1,
    ).wait_for_output("trained")
    wait_until(lambda: scrape(port).total("llmstats_tbe_duration_seconds_sum") == 0.0025)
    page = scrape(port)
    assert page.total("llmstats_tbe_items", llmstats_tbe_event="tbe.fwd_input_count") == 6
    size = page.total("llmstats_tbe_size_bytes", llmstats_tbe_event="tbe.fwd_output_size")
    assert size == 2 * 8 * 4
    assert "tbe_id" not in page.text

    program.stdin.close()  # the module is gone before the last export, as in many a script
    program.wait_for_exit()
    where = {"llmstats.tbe.event": "tbe.fwd_output_size", "llmstats.tbe.table": "users"}
    assert [point.as_double for point in collector.points("llmstats.tbe.size", where)] == [64]
    assert collector.points("llmstats.tbe.duration")[0].sum == 0.0025
    assert "tbe.fwd_output_size users: 64 bytes" in program.err
    assert re.search(r"total_prefetch_duration users +tbe +1 +2.50 ms", program.err)


def test_units(telemetry, monkeypatch):
    monkeypatch.setattr(get_client().observers, "sources", {})
    first, second = (ReporterConfig(interval=10).create_reporter() for _ in range(2))
    assert [first.should_report(step) for step in (5, 20)] == [False, True]
    first.register_stats(stats_name="x", amplifier=2, added_later=True)
    first.report_duration(0, "ssd.io_duration.read_us", duration_ms=1500, time_unit="us", new=1)
    for reporter, hit_rate in ((first, 80), (second, 60)):
        reporter.report_data_amount(0, "l2_cache.hit_rate_pct", data_bytes=hit_rate)
        reporter.report_data_amount(0, "ssd.mem_usage.memtable", data_bytes=100)
        reporter.report_data_amount(0, "dram_kv.mem.tbe_id0.num_rows", data_bytes=7)
    totals = {
        kind: telemetry.total(f"llmstats.tbe.{kind}")
        for kind in ("duration", "rate", "size", "items")
    }
    assert totals == pytest.approx({"duration": 0.0015, "rate": 0.7, "size": 200, "items": 14})
    with pytest.raises(ValueError, match="1 or more"):
        ReporterConfig(interval=0)
