"""These use the real inductor, which needs a C++ compiler."""

import json
import re

import pytest
import torch

from otel_llmstats.tools import results
from otel_llmstats.tools.benchmark import compilation
from otel_llmstats.tools.benchmark.plan import Plan
from otel_llmstats.tools.errors import UsageError
from tests.utils import bench, models
from tests.utils.bench import info, samples
from tests.utils.processes import ROOT, require_program

pytestmark = [pytest.mark.engine, pytest.mark.external]

QUICK = "--repeat", 3, "--warmup", 1


@pytest.fixture
def cache(tmp_path):
    require_program("g++")
    return {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor"}


def test_fusion_fires_on_the_documented_towers_even_when_a_cache_has_seen_them(programs, cache):
    page = (ROOT / "docs/batch-fusion.md").read_text()
    programs.write_script(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], "towers.py")
    programs.write_script("import towers\nagain = lambda batch_size: towers.make()", "same.py")
    arguments = "same:again", "--batch-size", 1, 2, "--batch-fusion", "--plot", "plot.svg"
    done = bench.start(programs, *arguments, *QUICK, env=cache).wait_for_exit()

    fired = {"batch_layernorm": 1, "batch_linear": 1, "batch_tanh": 1}
    for backend, fusions in {"torch+compile": {}, "torch+compile+fusion": fired}.items():
        records = [it[results.CALL_TIME] for it in bench.written(programs, backend).values()]
        assert [json.loads(info(it)["fusions"]) for it in records] == [fusions] * 2
        assert all(
            len(samples(it)) == 3 < 1e3 * float(info(it)["compile_time_s"]) for it in records
        )
    report = (
        r"passes +batch_layernorm ×1, batch_linear ×1, batch_tanh ×1\n"
        r" +compile time .* unfused, .* fused\n"
        r" +outputs +agree .*\n"
        r" +speed-up +[\d.]+× in call time \(95% interval [\d.]+ to [\d.]+\)"
    )
    assert len(re.findall(report, done.out)) == 2


def test_no_pass_fires_on_a_llama(programs, cache):
    models.llama(num_hidden_layers=1).save_pretrained(programs.directory / "tiny")
    sizes = "--prompt-tokens", 4, "--new-tokens", 4, "--loads", 0
    done = bench.start(
        programs, "tiny", "--batch-fusion", *sizes, *QUICK, env=cache
    ).wait_for_exit()
    assert "No pass fired" in done.out
    assert re.search(r"outputs +agree.*\n +speed-up .* in TPOT", done.out)
    [fused] = bench.written(programs, "transformers+compile+fusion").values()
    assert info(fused[results.TPOT])["fusions"] == "{}"
    assert len(done.get_lines("compile")) == 3  # to start the compiler, and once for each variant


def test_a_cached_compile_says_so(programs, cache):
    programs.write_script(
        "import torch\nmake = lambda batch_size: (torch.nn.Tanh(), torch.ones(4))", "m.py"
    )
    done = bench.start(programs, "m:make", "--compile", "--batch-size", 1, 2, *QUICK, env=cache)
    first, second = done.wait_for_exit().out.strip().split("\n\n")[-2:]
    assert re.fullmatch(r"batch=1: compiled in [\d.]+ m?s", first)
    assert second.endswith("served from torch's cache")
    cases = bench.written(programs, "torch+compile").values()
    assert [info(it[results.CALL_TIME])["fusions"] for it in cases] == ["{}", "unknown"]


def test_passes_go_to_their_stage_and_an_unknown_one_lists_the_valid():
    def options(*passes):
        return compilation.inductor_options(Plan("m:f", "torch", (), passes=passes))

    assert options("batch_linear", "batch_aten_add")["compile+fusion"] == {
        "pre_grad_fusion_options": {"batch_linear": {}},
        "post_grad_fusion_options": {"batch_aten_add": {}},
    }
    with pytest.raises(UsageError, match=r"'linear': choose from .*batch_tanh.*batch_aten_mul"):
        options("batch_linear", "linear")


def test_outputs_must_agree_but_for_rounding():
    x = torch.tensor([1.0, -200.0, torch.nan, -torch.inf])
    assert 0 < compilation.largest_difference({"a": (x, None)}, {"a": (x + 1e-3, None)}) < 2e-3
    assert compilation.largest_difference(x.bfloat16(), x.bfloat16() + 1) == 1
    wrong = [(x, x + 0.1), (x, x.nan_to_num()), (x, x[:2]), (x > 0, x < 0), (None, None)]
    for unfused, fused in wrong:
        with pytest.raises(compilation.OutputsDifferError):
            compilation.largest_difference(unfused, fused)
