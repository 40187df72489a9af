"""ExecuTorch's real runners, on tiny models."""

import ctypes
import json
import threading
import time
import types

import pytest
import torch
from executorch.extension.llm import runner as llm
from opentelemetry.sdk.trace import TracerProvider

import otel_llmstats
from otel_llmstats import catalogue
from otel_llmstats.integrations import executorch as adapter
from otel_llmstats.integrations.executorch import stats
from otel_llmstats.tools.log_import.importer import Importer
from tests.utils import executorch as engine_utils
from tests.utils.spans import is_child, seconds, usage

pytestmark = pytest.mark.usefixtures("instrumented")

LONG_PROMPT = "a" * 300  # long enough for every phase to outlast the runner's millisecond


@pytest.fixture(scope="module")
def text_files(tmp_path_factory):
    return engine_utils.save(tmp_path_factory.mktemp("secret-customer"))


@pytest.fixture(scope="module")
def vision_files(tmp_path_factory):
    return engine_utils.save_multimodal(tmp_path_factory.mktemp("vision"))


@pytest.fixture
def runner(text_files, instrumented, telemetry):
    return llm.TextLLMRunner(*text_files)


@pytest.fixture
def vision(vision_files, instrumented, telemetry):
    return llm.MultimodalRunner(*vision_files)


def config(tokens, **others):
    return llm.GenerationConfig(max_new_tokens=tokens, **others)


def generate(runner, prompt, tokens, on_token=None, **others):
    """Returns what the runner itself says of the run."""
    said = []
    runner.generate(prompt, config(tokens, **others), on_token, said.append)
    return json.loads(said[0].to_json_string())


def ignore(piece):
    pass


def text(words):
    return llm.make_text_input(words)


@pytest.mark.parametrize("echo", [True, False])
def test_callbacks_still_run_and_the_echo_is_no_token(runner, telemetry, echo):
    pieces = []
    said = generate(runner, "hello", 5, pieces.append, echo=echo)

    assert "".join(pieces) == ("hellopqrst" if echo else "pqrst")
    assert said["generated_tokens"] == 4
    [request] = telemetry.requests()
    assert request.name == "text_completion tiny.pte"
    assert request.attributes[catalogue.PROVIDER] == "executorch"
    assert usage(request) == (5, 5, ("length",))
    assert telemetry.count("llmstats.inter_token_latency") == 4
    assert telemetry.total("llmstats.tokens", {"gen_ai.token.type": "output"}) == 5


def test_without_a_token_callback_the_figures_are_the_runners_own(runner, telemetry):
    said = generate(runner, LONG_PROMPT, 6)

    [request], [load] = telemetry.requests(), telemetry.spans("load")
    facts = request.attributes
    assert usage(request) == (300, 6, ("length",))
    assert facts[catalogue.PREFILL_RATE] == pytest.approx(said["prefill_token_per_sec"], rel=1e-4)
    assert facts[catalogue.DECODE_RATE] == pytest.approx(said["decode_token_per_sec"], rel=1e-4)
    assert facts[catalogue.TTFT] == (said["first_token_ms"] - said["inference_start_ms"]) / 1e3
    assert seconds(load) == (said["model_load_end_ms"] - said["model_load_start_ms"]) / 1e3
    assert request.start_time >= load.end_time - 200_000
    assert telemetry.count("llmstats.inter_token_latency") == 0


def test_half_a_character_does_not_fail_a_run_that_had_no_token_callback(runner, telemetry):
    runner.generate("#", config(4))
    assert [usage(request) for request in telemetry.requests()] == [(1, 4, ("length",))]


def test_delays_come_out_in_the_right_phase(runner, telemetry):
    delays_s = iter([0.2, 0, 0.1, 0, 0])  # at the echo, and after the second token
    generate(runner, "a", 4, lambda _: time.sleep(next(delays_s)))

    [request], [prefill], [decode] = map(telemetry.spans, ("text_completion", "prefill", "decode"))
    assert seconds(prefill) >= 0.2
    assert seconds(decode) >= decode.attributes[catalogue.WORST_GAP] >= 0.1
    assert seconds(prefill) + seconds(decode) <= seconds(request)
    assert request.attributes[catalogue.TPOT] == pytest.approx(seconds(decode) / 3)


def test_a_warm_up_is_no_request_and_a_load_counts_once(runner, telemetry):
    generate(runner, "a", 3, ignore, warming=True)
    assert (len(telemetry.spans("load")), telemetry.requests()) == (1, [])

    generate(runner, "a", 2)
    runner.reset()
    generate(runner, "a", 2)
    assert telemetry.count("llmstats.model_load.duration") == 1
    assert telemetry.total("llmstats.tokens", {"gen_ai.token.type": "output"}) == 4


def test_running_totals_become_each_requests_own(runner, telemetry):
    def total(prompt):
        return generate(runner, prompt, 8)["aggregate_model_execution_time_ms"]

    first, second = total("a" * 200), total("a" * 200)
    runner.reset()
    third = total("a" * 200)
    runner.prefill("abc", config(1))
    total("a" * 200)

    *known, unknown = (it.attributes.get(catalogue.EXECUTION_TIME) for it in telemetry.requests())
    assert known == [first / 1e3, (second - first) / 1e3, third / 1e3]
    assert unknown is None


def test_the_end_token_counts_and_one_token_has_no_decode(runner, telemetry):
    generate(runner, "x.", 9, ignore)
    generate(runner, "x", 1, ignore)
    runner.reset()
    generate(runner, "abc", -1, seq_len=7)

    ended, single, limited = telemetry.requests()
    assert usage(ended) == (2, 3, None)
    assert usage(single) == (1, 1, ("length",))
    assert catalogue.TPOT not in single.attributes
    assert usage(limited) == (3, 4, ("length",))


def test_a_failure_is_a_request(runner, telemetry):
    with pytest.raises(RuntimeError, match="Generation failed"):
        runner.generate("a" * (engine_utils.CONTEXT + 1), config(3))

    [request] = telemetry.requests()
    assert request.attributes[catalogue.ERROR_TYPE] == "RuntimeError"
    assert usage(request) == (None, None, ("error",))


@pytest.mark.parametrize(
    ("error", "outcome"), [(KeyError("secret"), "error"), (KeyboardInterrupt(), "cancelled")]
)
def test_a_callbacks_exception_passes_through(runner, telemetry, error, outcome):
    def fail_at_the_third(piece):
        if piece == "d":
            raise error

    with pytest.raises(type(error)) as raised:
        generate(runner, "a", 9, fail_at_the_third)

    assert raised.value is error
    [request] = telemetry.requests()
    assert (request.attributes[catalogue.OUTCOME], usage(request)[1]) == (outcome, 3)
    assert "secret" not in "".join(span.to_json() for span in telemetry.spans())


def test_stop_cancels(runner, telemetry):
    generate(runner, "a", 9, lambda piece: piece == "d" and runner.stop())
    generate(runner, "a", 2)
    assert [usage(it) for it in telemetry.requests()] == [
        (1, 3, ("cancelled",)),
        (1, 2, ("length",)),
    ]


def test_a_prompt_prefilled_earlier_is_cached(runner, telemetry):
    runner.prefill("abcd", config(1))
    generate(runner, "", 3, ignore)

    [request] = telemetry.requests()
    assert usage(request) == (4, 3, ("length",))
    assert request.attributes[catalogue.CACHED_TOKENS] == 4
    assert catalogue.PREFILL_RATE not in request.attributes


def test_a_model_that_cannot_be_opened_is_a_failed_load(text_files, telemetry):
    with pytest.raises(RuntimeError):
        llm.TextLLMRunner("customer/missing.pte", text_files[1])
    [load] = telemetry.spans()
    assert (load.name, load.attributes[catalogue.ERROR_TYPE]) == (
        "load missing.pte",
        "RuntimeError",
    )


def test_keywords_work_and_a_wrong_call_is_the_runners_to_refuse(runner, telemetry):
    pieces = []
    runner.generate(config=config(2, echo=False), token_callback=pieces.append, prompt="a")
    for args, kwargs in [(("a",), {}), (("a", config(2)), {"prompt": "b"})]:
        with pytest.raises(TypeError, match="incompatible function arguments"):
            runner.generate(*args, **kwargs)
    assert pieces == ["b", "c"]
    assert len(telemetry.requests()) == 1


def test_a_thread_generates_in_its_starters_trace(runner, telemetry):
    with TracerProvider().get_tracer("app").start_as_current_span("outer") as outer:
        thread = threading.Thread(target=runner.generate, args=("a", config(2)))
        thread.start()
        thread.join()
    assert all(is_child(*telemetry.spans(name), outer) for name in ("text_completion", "load"))


def test_images_count_and_a_later_turn_has_a_cached_context(vision, telemetry):
    image = llm.make_image_input(torch.zeros(3, 2, 2))
    generate(vision, [image, text("hi")], 4, ignore)
    vision.generate_hf([text("abc"), image], config(3), token_callback=ignore)  # so, no echo

    first, second = telemetry.requests()
    assert usage(first) == (engine_utils.IMAGE_TOKENS + 2, 4, ("length",))
    assert usage(second) == (9 + 3 + engine_utils.IMAGE_TOKENS, 3, ("length",))
    assert second.attributes[catalogue.CACHED_TOKENS] == 9
    computed = second.attributes[catalogue.PREFILL_RATE] * seconds(telemetry.spans("prefill")[1])
    assert computed == pytest.approx(3 + engine_utils.IMAGE_TOKENS)
    assert telemetry.count("llmstats.inter_token_latency") == 3 + 2
    assert [span.name for span in telemetry.spans("load")] == ["load tiny-vision.pte"]


def test_generate_text_gives_only_a_duration_and_no_wrong_rate_after_it(vision, telemetry):
    assert vision.generate_text([text("a")], config(3, echo=False)) == "bcd"
    generate(vision, [text("a")], 2, ignore)

    plain, later = telemetry.requests()
    assert (plain.attributes[catalogue.OUTCOME], usage(plain)) == ("ok", (None, None, None))
    assert not {catalogue.PREFILL_RATE, catalogue.CACHED_TOKENS} & later.attributes.keys()


def test_uninstrument_puts_the_classes_back(runner, telemetry):
    otel_llmstats.uninstrument()
    assert not any(hasattr(it, "__wrapped__") for it in vars(llm.TextLLMRunner).values())
    generate(runner, LONG_PROMPT, 3)
    assert telemetry.spans() == []

    otel_llmstats.instrument()
    generate(runner, "a" * 200, 3)
    assert catalogue.EXECUTION_TIME not in telemetry.requests()[0].attributes


def test_what_only_other_builds_set_is_reported(runner, telemetry, monkeypatch):
    parse = stats.parse

    def as_another_build(fields):
        encoded_ms = fields["inference_start_ms"] + 1
        extra = {
            "gpu_total_bytes": 2**34,
            "gpu_peak_usage_mb": 1.5,
            "aggregate_sampling_time_ms": 2,
        }
        return parse({**fields, **extra, "token_encode_end_ms": encoded_ms})

    monkeypatch.setattr(stats, "parse", as_another_build)
    generate(runner, LONG_PROMPT, 4)

    facts = telemetry.requests()[0].attributes
    assert (facts[catalogue.GPU_TOTAL], facts[catalogue.GPU_PEAK]) == (2**34, 3 * 2**19)
    assert telemetry.total("llmstats.sampling.duration") == 0.002
    assert telemetry.total("llmstats.tokenize.duration") == 0.001


def test_unknown_stats_give_coarser_telemetry(runner, telemetry, monkeypatch, read_warnings):
    monkeypatch.delattr(llm.Stats, "to_json_string")
    for _ in range(2):
        runner.generate("a", config(3), ignore)

    assert [usage(request) for request in telemetry.requests()] == [(None, 3, None)] * 2
    assert len(read_warnings()) == 1


def test_unknown_runners_are_left_alone(read_warnings):
    module = types.SimpleNamespace(TextLLMRunner=type("Runner", (), {"generate": print}))
    adapter.patch(module)
    assert module.TextLLMRunner.generate is print
    assert len(read_warnings()) == 1


def test_importing_its_output_gives_the_same_figures(runner, telemetry, capfd):
    for tokens in (4, 6):
        runner.generate("a" * 200, config(tokens))
    ctypes.CDLL(None).fflush(None)
    imported = []
    importer = Importer(lambda record, dated: imported.append(record))
    for name, printed in capfd.readouterr()._asdict().items():
        importer.read(name, [printed.encode()])
    importer.finish()

    load, *requests = imported
    assert load.duration_s == seconds(*telemetry.spans("load"))
    for request, span in zip(requests, telemetry.requests(), strict=True):
        assert (request.input_tokens, request.output_tokens) == usage(span)[:2]
        assert request.derived.decode_rate == span.attributes[catalogue.DECODE_RATE]
        assert (
            request.details[catalogue.EXECUTION_TIME] == span.attributes[catalogue.EXECUTION_TIME]
        )
