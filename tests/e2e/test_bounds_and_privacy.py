"""Memory and series stay bounded, and nothing of the user's text gets out."""

import json
import sys

import pytest

import otel_llmstats as llmstats
from otel_llmstats.metrics.recorder import MAX_NAMES
from tests.utils import models
from tests.utils.processes import LLMSTATS, find_free_port
from tests.utils.prometheus import exporting_on

OVERFLOW = {"otel.metric.overflow": True}
DURATION = "gen_ai.server.request.duration"


def test_ten_thousand_names_fold_with_totals_intact(telemetry):
    for number in range(10_000):
        model = llmstats.Model(f"model {number}")
        with model.load(), llmstats.gpu_timer(f"timer {number}"):
            list(model.stream(range(2)))
    for metric in (
        DURATION,
        "llmstats.inter_token_latency",
        "llmstats.model_load.duration",
        "llmstats.gpu.duration",
    ):
        assert len(telemetry.points(metric)) == MAX_NAMES + 1
        assert (telemetry.count(metric), telemetry.count(metric, OVERFLOW)) == (10_000, 9_000)
    assert telemetry.total("llmstats.tokens") == 20_000
    assert telemetry.total("llmstats.requests.active") == 0


def test_finish_reasons_without_end_fold_too(telemetry, monkeypatch):
    monkeypatch.setattr("otel_llmstats.metrics.aggregations.MAX_SERIES", 20)
    for number in range(100):
        with llmstats.Model("m").request() as request:
            request.finish_reason = f"reason {number}"
    assert len(telemetry.points("llmstats.sequences")) <= 20
    assert telemetry.total("llmstats.sequences") == 100


def test_a_million_tokens_and_a_million_requests_leave_memory_flat(programs):
    code = """
    import gc, json, sys
    import otel_llmstats as llmstats
    from otel_llmstats.utils import errors
    llmstats.configure(export="prometheus")
    model = llmstats.Model("m")

    def blocks():
        assert llmstats.flush(100)
        gc.collect()
        return sys.getallocatedblocks()

    during = [blocks() for token in model.stream(range(1_000_001)) if token % 250_000 == 0]
    between = []
    for _ in range(40):
        for _ in range(25_000):
            with model.request() as request:
                request.token()
        between.append(blocks())
    print(json.dumps([during, between, errors.get_drop_counts()]))
    """
    env = {"OTEL_LLMSTATS_PROMETHEUS_SERVER": "false"}
    during, between, dropped = json.loads(programs.run_python(code, env=env).out)
    assert max(during) - min(during) < 20_000  # one list of readings, not one block a token
    assert between[-1] - between[0] < 5_000
    assert dropped == {}


@pytest.mark.engine
def test_a_marker_reaches_no_exporter_nor_doctor(programs, collector):
    code = """
    import sys, transformers, otel_llmstats as llmstats
    pipe = transformers.pipeline("text-generation", sys.argv[1], device="cpu")
    ids = pipe.tokenizer.encode("marker")

    def spell(input_ids, scores):
        scores[:, ids[input_ids.shape[1] % 6]] = 1e9
        return scores

    def fail(*_):
        raise ValueError("marker")

    [output] = pipe("marker", max_new_tokens=6, logits_processor=[spell], do_sample=False)
    assert output["generated_text"] == "markermarker"
    for attempt in (
        lambda: pipe("marker", logits_processor=[fail]),
        lambda: transformers.LlamaForCausalLM.from_pretrained(sys.argv[1] + "-missing"),
        lambda: list(llmstats.Model("m").stream(map(fail, ["marker"]))),
        lambda: list(llmstats.Model("m").stream(["marker"], count=fail, input_tokens="marker")),
        llmstats.gpu_timer("region", callback=fail)(fail),
    ):
        try:
            attempt()
        except (ValueError, OSError):
            pass
    llmstats.flush()
    print(llmstats.prometheus_page()[0].decode())
    """
    env = {
        **collector.env,
        **exporting_on(find_free_port()),
        "OTEL_LLMSTATS_EXPORT": "stderr,otlp,prometheus",
        "OTEL_EXPORTER_OTLP_HEADERS": "key=marker,badly written marker",
    }
    directory = models.save(programs.directory / "marker" / "tiny")
    script = programs.write_script(code)
    done = programs.run(LLMSTATS, "run", "--", sys.executable, script, directory, env=env)
    assert collector.count() == len(done.get_lines("request")) == 4
    assert "gen_ai_request_model" in done.out
    assert "marker" not in done.out + done.err
    assert not any(b"marker" in body for _, _, body in collector.received)

    env["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url.replace("//", "//me:marker@") + "/marker"
    report = programs.run(LLMSTATS, "doctor", env=env)
    assert "marker" not in report.out + report.err
    collector.status = 401
    refused = programs.run_python(
        "import otel_llmstats as s; list(s.Model('m').stream([1]))", env=env
    )
    assert "(status 401)" in refused.err
    assert "marker" not in refused.err
