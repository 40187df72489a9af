"""`transformers serve`, with and without continuous batching."""

import signal

import pytest

from tests.utils import models
from tests.utils.processes import BIN, LLMSTATS, find_free_port, wait_until
from tests.utils.servers import Client

pytestmark = pytest.mark.external

BATCHING = ["--continuous-batching", "--cb-num-blocks", 256, "--cb-max-batch-tokens", 256]
ENDLESS = {"prompt": "abc", "max_tokens": 30_000}


@pytest.mark.parametrize("options", [[], BATCHING], ids=["plain", "continuous batching"])
def test_the_server(programs, collector, tmp_path, options):
    directory, port = tmp_path / "tiny", find_free_port()
    model = models.llama(max_position_embeddings=32_768)
    model.generation_config.eos_token_id = model.config.eos_token_id = 99  # it never comes
    model.save_pretrained(directory)
    models.tokenizer().save_pretrained(directory)
    often = {"OTEL_BSP_SCHEDULE_DELAY": 50, "OTEL_METRIC_EXPORT_INTERVAL": 200}
    server = programs.start(
        *(LLMSTATS, "run", "--", BIN / "transformers", "serve", directory, *options),
        *("--host", "127.0.0.1", "--port", port, "--device", "cpu"),
        env={**collector.env, **often, "HF_HUB_OFFLINE": 1},
    )
    client = Client(server, port, collector, str(directory))
    client.check_usage_of_each_route()

    def active(state):
        points = collector.points("llmstats.requests.active", {"llmstats.request.state": state})
        return sum(point.as_int for point in points)

    def cancelled(trace_id):
        request, phases = client.spans(trace_id)
        assert request["llmstats.outcome"] == "cancelled"
        assert request["gen_ai.response.finish_reasons"] == ["cancelled"]
        assert request["gen_ai.usage.input_tokens"] == 3
        return request.get("gen_ai.usage.output_tokens"), set(phases)

    streaming, first = client.send("completions", **ENDLESS, stream=True)
    streaming.getresponse().readline()
    wait_until(lambda: active("running") == 1)
    behind, second = client.send("completions", **ENDLESS, stream=True)
    if options:
        wait_until(lambda: active("running") == 2)
        wait_until(lambda: collector.points("llmstats.kv_cache.utilization")[0].as_double > 0)
        behind.close()
        assert "queue" in cancelled(second)[1]
    else:
        wait_until(lambda: active("waiting") == 1)
        behind.close()
        assert cancelled(second) == (None, set())
    streaming.close()
    assert cancelled(first)[0] >= 1
    wait_until(lambda: active("running") == active("waiting") == 0)

    waiting, third = client.send("completions", **ENDLESS)  # not a stream
    wait_until(lambda: active("running") == 1)
    waiting.close()
    cancelled(third)

    server.send_signal(signal.SIGTERM)
    server.wait(120)
    wait_until(lambda: collector.count() == 7)
    assert [span.name for _, span in collector.spans("load")] == ["load tiny"]
    assert not server.get_lines("warning")
    read = collector.points("llmstats.tokens", {"gen_ai.token.type": "input"})
    assert sum(point.as_int for point in read) == 2 * (7 + 4) + 3 * 3
