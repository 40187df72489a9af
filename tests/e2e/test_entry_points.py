"""`run`, `opentelemetry-instrument` and `instrument()`, with real processes."""

import signal
import sys

import pytest

from tests.utils import models
from tests.utils.processes import BIN, LLMSTATS

PROGRAM = """
import sys
{before}
import torch, transformers
{after}
model = transformers.LlamaForCausalLM.from_pretrained(sys.argv[1])
model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=4, min_new_tokens=4)
print("done")
"""
INSTRUMENT = "import otel_llmstats; otel_llmstats.instrument()"
RUN = (LLMSTATS, "run", "--")
SPAWN = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("models") / "tiny")


@pytest.mark.parametrize(
    ("prefix", "before", "after"),
    [
        pytest.param((*RUN, sys.executable, "-c", SPAWN), "", "", id="run, in a child"),
        pytest.param((BIN / "opentelemetry-instrument",), "", "", id="opentelemetry-instrument"),
        pytest.param((), INSTRUMENT, "", id="before the import"),
        pytest.param((), "", f"transformers.LlamaForCausalLM; {INSTRUMENT}", id="after the import"),
        pytest.param(
            (*RUN, BIN / "opentelemetry-instrument"), INSTRUMENT, INSTRUMENT, id="all at once"
        ),
    ],
)
@pytest.mark.engine
def test_every_way_in_reports_the_same(programs, directory, prefix, before, after):
    script = programs.write_script(PROGRAM.format(before=before, after=after))
    done = programs.run(
        *prefix, sys.executable, script, directory, env={"OTEL_LLMSTATS_DEVICE_POOL": "a"}
    )
    [load], [request] = done.get_lines("load"), done.get_lines("request")
    assert load.endswith("cpu float32")
    assert request.startswith("llmstats request  tiny  3 → 4 tok  ttft ")
    assert request.endswith("length")
    assert done.get_lines("summary") == ["llmstats summary  device_pool=a"]
    assert done.get_lines("warning") == []
    assert done.out == "done\n"


def test_a_process_without_an_engine_imports_nothing_and_prints_nothing(programs):
    code = "import sys; print(sorted(set(sys.modules) - {'atexit', 'sitecustomize'}), sys.path)"
    under_run = programs.run(*RUN, sys.executable, "-c", code)
    assert under_run.out == programs.run(sys.executable, "-c", code).out
    assert under_run.err == ""


def test_an_existing_sitecustomize_still_runs(programs):
    programs.write_script("MINE = True; print('mine')", "sitecustomize.py")
    code = "import sitecustomize; print(sitecustomize.MINE)"
    done = programs.run(*RUN, sys.executable, "-c", code, env={"PYTHONPATH": programs.directory})
    assert done.out.splitlines()[-2:] == ["mine", "True"]


def test_an_environment_without_the_package_says_so_and_goes_on(programs):
    (programs.directory / "transformers/generation").mkdir(parents=True)
    programs.write_script("", "transformers/generation/utils.py")
    programs.run(sys.executable, "-m", "venv", "--without-pip", "bare")
    done = programs.run(*RUN, "bare/bin/python", "-c", "import transformers.generation.utils")
    [warning] = done.err.splitlines()
    assert "install otel-llmstats in the same environment" in warning


def test_the_command_has_our_process_id_and_its_own_status_and_signals(programs):
    done = programs.run(*RUN, "sh", "-c", "echo $$; yes | head -n 1; exit 7", status=7)
    assert (done.out, done.err) == (f"{done.pid}\ny\n", "")
    programs.run(*RUN, "sh", "-c", "kill -USR1 $$", status=-signal.SIGUSR1)


def test_options_reach_the_program(programs):
    code = "import otel_llmstats as llmstats\nwith llmstats.Model('m').load(): pass"
    options = (
        "--export",
        " Stderr ",
        "--job-arn",
        "arn:x",
        "--device-pool",
        "p",
        "--device-name",
        "",
    )
    done = programs.run(
        sys.executable, "-m", "otel_llmstats", "run", *options, sys.executable, "-c", code
    )
    assert done.get_lines("summary") == ["llmstats summary  job_arn=arn:x  device_pool=p"]


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["run"], {}, "needs a command"),
        (["run", "--", "no-such-program"], {}, "cannot run 'no-such-program'"),
        (["run", "--", "app.py"], {}, "try: run -- python app.py"),
        (["run", "--export", "jaeger", "--", "echo"], {}, "choose from stderr, otlp, prometheus"),
        (
            ["run", "--export", "prometheus", "--", "echo"],
            {"OTEL_EXPORTER_PROMETHEUS_PORT": "http"},
            "use a port number",
        ),
        (["frobnicate"], {}, "invalid choice"),
        ([], {}, "required"),
    ],
)
def test_a_wrong_call_is_one_line_and_starts_nothing(programs, arguments, env, cause):
    done = programs.run(LLMSTATS, *arguments, env=env, status=2)
    [line] = done.err.splitlines()
    assert cause in line
    assert done.out == ""


def test_importing_the_package_imports_neither_torch_nor_the_sdk(programs):
    code = """
    import sys, otel_llmstats
    print([name for name in sys.modules if name.startswith(("torch", "opentelemetry"))])
    otel_llmstats.instrument()
    print([name for name in sys.modules if name.startswith(("torch", "opentelemetry.sdk"))])
    """
    assert programs.run_python(code).out == "[]\n[]\n"
