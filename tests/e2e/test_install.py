"""Installing as a stranger would: outside the checkout, in new environments, without torch."""

import json
import subprocess
import sys

import pytest

from tests.utils.processes import BIN, ROOT, require_program

pytestmark = pytest.mark.external

UV = BIN / "uv"
STAMPS = {
    "model_load_start_ms": 0,
    "model_load_end_ms": 500,
    "inference_start_ms": 500,
    "prompt_eval_end_ms": 600,
    "first_token_ms": 600,
    "inference_end_ms": 1500,
}
COUNTS = {"prompt_tokens": 4, "generated_tokens": 9, "SCALING_FACTOR_UNITS_PER_SECOND": 1000}
LOG = "".join(
    f"PyTorchObserver {json.dumps(COUNTS | {key: at + ms for key, ms in STAMPS.items()})}\n"
    for at in range(2000, 26000, 2000)
)


def find_python(version):
    return require_program(str(ROOT / f".envs/python-{version}/bin/python"))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    subprocess.run([UV, "build", "-q", "--out-dir", directory, ROOT], check=True)
    [wheel], [sdist] = directory.glob("*.whl"), directory.glob("*.tar.gz")
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+{ROOT.as_uri()}"}


@pytest.mark.parametrize(
    ("source", "version", "installer", "extra"),
    [
        ("wheel", "3.12", ("uv", "--resolution=lowest-direct"), "[bench]"),
        ("sdist", "3.15", ("pip",), ""),
        ("git", "3.12", ("uv",), ""),
    ],
    ids=["wheel, oldest of all", "sdist, newest of all", "git"],
)
def test_it_installs_and_works(programs, collector, sources, source, version, installer, extra):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    programs.run(find_python(version), "-m", "venv", "--without-pip", "env")
    tool, *options = installer
    pip = (UV, "pip", "install") if tool == "uv" else (BIN / "pip",)
    verb = () if tool == "uv" else ("install", "--no-compile")
    target = "--python", "env/bin/python"
    programs.run(*pip, *target, *verb, *options, f"otel-llmstats{extra} @ {sources[source]}")
    llmstats = programs.directory / "env/bin/otel-llmstats"

    code = "import otel_llmstats as s; list(s.Model('m').stream(range(3))); s.prometheus_page()"
    env = {**collector.env, "OTEL_LLMSTATS_PROMETHEUS_SERVER": "false"}
    everywhere = "--export", "stderr,otlp,prometheus"
    done = programs.run(llmstats, "run", *everywhere, "--", "env/bin/python", "-c", code, env=env)
    assert (
        len(done.get_lines("request")) == len(done.get_lines("summary")) == collector.count() == 1
    )
    assert done.get_lines("warning") == []

    log = programs.write_script(LOG, "run.log")
    imported = programs.run(llmstats, "import", log, "--model", "m", "-o", "base.json")
    assert len(imported.get_lines("request")) == 12
    compared = programs.run(llmstats, "compare", "base.json", "base.json", status=0 if extra else 2)
    assert "No regression" in compared.out if extra else "'bench' extra" in compared.err
    for command in (["demo"], ["bench", "gpt2"], ["ops", "gpt2"]):
        [line] = programs.run(llmstats, *command, status=2).err.splitlines()
        assert "extra" in line
    [package] = programs.directory.glob("env/lib/*/site-packages/otel_llmstats")
    assert (package / "py.typed").exists()
    assert not package.with_name("torch").exists()


def test_it_leaves_an_installed_torch_alone(programs, sources):
    expected = f"otel-llmstats[transformers] @ {sources['wheel']}"
    plan = programs.run(
        sys.executable, "-m", "pip", "install", "-qq", "--dry-run", "--report", "-", expected
    )
    assert {it["metadata"]["name"] for it in json.loads(plan.out)["install"]} <= {"otel-llmstats"}


@pytest.mark.parametrize(
    "other",
    ["azure-monitor-opentelemetry", "bentoml", "google-adk", "opentelemetry-sdk==1.28.0"],
)
def test_installing_beside_another_package_changes_none_of_its_versions(programs, sources, other):
    def resolve(*requirements):
        path = programs.write_script("\n".join(requirements), "requirements.in")
        options = "--python", sys.executable, "--no-annotate", "--no-header"
        return set(programs.run(UV, "pip", "compile", "-q", *options, path).out.splitlines())

    ours = f"otel-llmstats @ {sources['wheel']}"
    alone = resolve(other)
    assert alone <= resolve(other, ours)  # both in one command

    programs.run(UV, "venv", "--python", sys.executable, "env")
    programs.run(UV, "pip", "install", "--python", "env", other)
    pip = BIN / "pip", "--python", "env", "install", "-qq", "--dry-run", "--report", "-"
    planned = {it["metadata"]["name"] for it in json.loads(programs.run(*pip, ours).out)["install"]}
    installed = {line.partition("==")[0] for line in alone}
    assert not {name.lower().replace("_", "-") for name in planned} & installed
    programs.run(UV, "pip", "install", "--python", "env", ours)
    programs.run(UV, "pip", "check", "--python", "env")
    frozen = programs.run(UV, "pip", "freeze", "--python", "env").out.splitlines()
    assert alone <= set(frozen)
    code = "import otel_llmstats as s; list(s.Model('m').stream(range(3))); s.prometheus_page()"
    env = {"OTEL_LLMSTATS_EXPORT": "stderr,prometheus", "OTEL_LLMSTATS_PROMETHEUS_SERVER": "false"}
    assert len(programs.run("env/bin/python", "-c", code, env=env).get_lines("request")) == 1
