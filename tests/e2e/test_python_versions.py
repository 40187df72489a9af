"""The oldest and newest Python and dependencies. `scripts/test --all` runs this on each."""

import sys

import pytest

from tests.utils.processes import ROOT, require_program

GENERATE = """
import otel_llmstats
otel_llmstats.instrument()
{imports}
config = transformers.LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
)
model = transformers.LlamaForCausalLM(config)
model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=4, min_new_tokens=4, pad_token_id=0)
"""
NEEDS_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports came with 3.15")


@pytest.mark.parametrize("keyword", ["", pytest.param("lazy ", marks=NEEDS_3_15)])
def test_a_real_generate_is_reported(programs, keyword):
    done = programs.run_python(GENERATE.format(imports=f"{keyword}import torch, transformers"))
    [line] = done.get_lines("request")
    assert line.startswith("llmstats request  LlamaForCausalLM  3 → 4 tok  ttft ")


@NEEDS_3_15
def test_every_exporter_works_when_all_imports_are_lazy(programs, collector):
    code = "import otel_llmstats as s; list(s.Model('m').stream(range(3))); s.prometheus_page()"
    env = {**collector.env, "PYTHON_LAZY_IMPORTS": "all", "OTEL_LLMSTATS_PROMETHEUS_SERVER": "no"}
    done = programs.run_python(code, env={**env, "OTEL_LLMSTATS_EXPORT": "otlp,prometheus,stderr"})
    assert (
        len(done.get_lines("request")) == len(done.get_lines("summary")) == collector.count() == 1
    )
    assert done.get_lines("warning") == []


def test_the_scripts_refuse_an_older_python_in_one_line(programs):
    programs.write_script("import sys; sys.version_info = (3, 11, 9)", "sitecustomize.py")
    env = {"PYTHON": sys.executable, "PYTHONPATH": programs.directory}
    [line] = programs.run(ROOT / "scripts/demo", env=env, status=1).err.splitlines()
    assert "needs Python 3.12 or later" in line


@pytest.mark.external
def test_the_fast_paths_and_providers_work_with_the_floor_of_each_dependency(programs):
    python = require_program(str(ROOT / ".envs/oldest-dependencies/bin/python"))
    names = ("fast_paths", "histograms", "application_providers", "otlp_transport")
    paths = [f"tests/unit/test_{name}.py" for name in names]
    done = programs.start(python, "-m", "pytest", "-p", "no:cacheprovider", *paths, cwd=ROOT)
    assert done.wait(280) == 0, done.out
