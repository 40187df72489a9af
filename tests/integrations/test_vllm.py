"""vLLM, in its own environment."""

import signal
from importlib import metadata

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.utils import models, vllm
from tests.utils.processes import LLMSTATS, ROOT, find_free_port, wait_until
from tests.utils.servers import Client

pytestmark = pytest.mark.external


def test_the_engines(programs, tmp_path):
    command = [vllm.python(), "-m", "pytest", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
    env = {**vllm.environment(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    inner = programs.start(*command, "tests/integrations/inside_vllm.py", env=env, cwd=ROOT)
    assert inner.wait(280) == 0, inner.out


def test_installing_us_gives_vllm_no_plugin():
    groups = {entry.group for entry in metadata.distribution("otel-llmstats").entry_points}
    assert groups
    assert not [group for group in groups if "vllm" in group]


def test_the_server(programs, collector, tmp_path):
    directory, port = models.save(tmp_path / "tiny"), find_free_port()
    server = programs.start(
        *(
            LLMSTATS,
            "run",
            "--",
            vllm.python(),
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            directory,
        ),
        *("--host", "127.0.0.1", "--port", port, "--enforce-eager", "--no-async-scheduling"),
        *("--block-size", 16, "--max-model-len", 2048),
        *("--distributed-executor-backend", vllm.OPTIONS["distributed_executor_backend"]),
        env={
            **vllm.environment(tmp_path),
            **collector.env,
            "OTEL_BSP_SCHEDULE_DELAY": 50,
        },
    )
    client = Client(server, port, collector, str(directory))
    client.check_usage_of_each_route()
    page = requests.get(f"{client.url}/metrics").text
    theirs = {
        sample.name: sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
    }
    client.check_usage("completions", False, prompt="abc def", max_tokens=7, n=2)

    connection, trace_id = client.send("completions", prompt="zzz", max_tokens=2000, stream=True)
    connection.getresponse().readline()
    connection.close()
    left, _ = client.spans(trace_id)
    assert left["llmstats.outcome"] == "cancelled"

    server.send_signal(signal.SIGTERM)
    server.wait(120)
    wait_until(lambda: collector.count() == 6)
    made = sum(point.sum for point in collector.points("llmstats.request.output_tokens"))
    assert made == theirs["vllm:generation_tokens_total"] + 14 + left["gen_ai.usage.output_tokens"]
    assert [span.name for _, span in collector.spans("load")] == ["load tiny"]
    assert not any(str(tmp_path).encode() in body for _, _, body in collector.received)
