import re
import signal

import pytest

from otel_llmstats import catalogue
from tests.utils import models
from tests.utils.otlp import attributes
from tests.utils.processes import LLMSTATS

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("models") / "tiny")


def test_with_no_options_it_shows_a_real_models_breakdown_on_stderr(programs):
    demo = programs.run(LLMSTATS, "demo")

    assert "Paris" in demo.out
    assert "llmstats" not in demo.out
    [load] = demo.get_lines("load")
    assert "SmolLM2-135M-Instruct" in load
    figures = r"(\d+) → (\d+) tok +ttft \d.* prefill \d.* decode \d.* total \d"
    counts = [re.search(figures, line).groups() for line in demo.get_lines("request")]
    assert counts[0][0] == "37"  # the question, inside the model's chat template
    for (_, made), limit in zip(counts, (24, 48, 64), strict=True):
        assert 1 < int(made) <= limit
    table = demo.err.rpartition("llmstats request")[2]
    for phase in ("prefill", "decode"):
        assert re.search(rf"{phase}\W+3\W+\d", table), table


@pytest.mark.external
def test_keep_going_makes_varied_requests_until_it_is_interrupted(programs, collector, tiny):
    command = LLMSTATS, "demo", "--model", tiny, "--keep-going", "--device-pool", "laptop"
    demo = programs.start(*command, env=collector.env).wait_for_output("   9  ")
    demo.send_signal(signal.SIGINT)
    demo.wait_for_exit(130)

    assert "Traceback" not in demo.err
    spans = collector.spans("chat") + collector.spans("text_completion")
    assert {resource["device_pool"] for resource, _ in spans} == {"laptop"}
    in_order = sorted((span for _, span in spans), key=lambda span: span.start_time_unix_nano)
    requests = [attributes(span) for span in in_order[3:12]]
    outcomes = [request[catalogue.OUTCOME] for request in requests]
    assert outcomes == ["ok", "ok", "cancelled", "ok", "error", "ok", "ok", "ok", "ok"]
    assert requests[4][catalogue.ERROR_TYPE].endswith("DeliberateError")
    endings = re.findall(r"(?m)tokens  (\w+)", demo.out)[:9]
    assert endings == [{"ok": "answered", "error": "failed"}.get(it, it) for it in outcomes]
    assert len({request[catalogue.INPUT_TOKENS] for request in requests}) > 3
    assert len({len(request[catalogue.FINISH_REASONS]) for request in requests}) > 1
    assert collector.count(catalogue.GPU_DURATION.name) >= 9


@pytest.mark.external
def test_a_reader_that_leaves_early_is_no_error(programs, tiny):
    demo = programs.run(
        "bash", "-o", "pipefail", "-c", '"$0" demo --model "$1" | true', LLMSTATS, tiny
    )
    assert len(demo.get_lines("request")) == 3
    assert "Traceback" not in demo.err


@pytest.mark.parametrize("exists", [False, True], ids=["no directory", "an empty directory"])
def test_what_is_not_a_model_exits_2_with_one_line(programs, tmp_path, exists):
    directory = tmp_path / "model"
    if exists:
        directory.mkdir()

    demo = programs.run(LLMSTATS, "demo", "--model", directory, status=2)

    [line] = demo.err.splitlines()
    assert line.startswith(f"otel-llmstats: cannot load the model '{directory}': ")
    assert not demo.out


def test_a_model_without_weights_exits_2_and_is_reported_as_a_failed_load(programs, tmp_path):
    directory = models.save(tmp_path / "model")
    (directory / "model.safetensors").unlink()

    demo = programs.run(LLMSTATS, "demo", "--model", directory, status=2)

    [line] = re.findall(r"(?m)^otel-llmstats: .*", demo.err)
    assert "model.safetensors" in line
    [load] = demo.get_lines("load")
    assert "error OSError" in load
    assert "Traceback" not in demo.err
