"""vLLM's real frontend, scheduler and cache. test_vllm.py runs this in vLLM's environment."""

import asyncio
import collections
import types

import prometheus_client
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from vllm import LLM, AsyncEngineArgs, SamplingParams
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers import frontend_selection
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.output_processor import OutputProcessor

import otel_llmstats
from otel_llmstats import testing
from otel_llmstats.client import get_client
from otel_llmstats.instrumentation.request import MAX_TIMESTAMPS
from otel_llmstats.integrations import scheduled
from otel_llmstats.integrations.vllm import chats, frontend, hooks
from tests.utils import models
from tests.utils.faults import break_function, list_request_functions
from tests.utils.spans import is_child, seconds, usage
from tests.utils.vllm import OPTIONS

pytestmark = pytest.mark.usefixtures("instrumented")

GAPS, ACTIVE = "llmstats.inter_token_latency", "llmstats.requests.active"
CACHE_USE, CACHED = "llmstats.kv_cache.utilization", "gen_ai.usage.cache_read.input_tokens"
tracer = TracerProvider().get_tracer("application")


def tokens(count, **more):
    return SamplingParams(max_tokens=count, **more)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return str(models.save(tmp_path_factory.mktemp("models") / "tiny"))


@pytest.fixture(scope="module")
def started(directory):
    otel_llmstats.instrument()
    with testing.capture() as telemetry:
        llm = LLM(directory, **OPTIONS)
    yield llm, telemetry.spans()
    llm.llm_engine.engine_core.shutdown()


@pytest.fixture
def llm(started):
    started[0].reset_prefix_cache()
    return started[0]


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


def start_async(run, directory, **options):
    async def start():
        return AsyncLLM.from_engine_args(AsyncEngineArgs(directory, **OPTIONS, **options))

    otel_llmstats.instrument()
    return run(start())


@pytest.fixture(scope="module")
def engine(run, directory):
    """Its cache holds 16 blocks of 16 tokens, so that requests wait and are preempted."""
    engine = start_async(run, directory, num_gpu_blocks_override=17, served_model_name="served")
    yield engine
    engine.shutdown()


async def complete(engine, prompt, params, name="request", **options):
    return [output async for output in engine.generate(prompt, params, name, **options)][-1]


def vllms_own():
    totals = collections.Counter()
    for family in prometheus_client.REGISTRY.collect():
        for sample in family.samples:
            totals[sample.name.removeprefix("vllm:")] += sample.value
    return totals


def test_starting_an_engine_is_one_load(started):
    [load] = started[1]
    assert (load.name, load.attributes["gen_ai.provider.name"]) == ("load tiny", "vllm")
    assert load.attributes["llmstats.dtype"] == "bfloat16"


def test_each_offline_prompt_is_a_request_with_every_phase(llm, telemetry):
    with tracer.start_as_current_span("caller") as caller:
        outputs = llm.generate(["abcde", "abc?"], tokens(30), use_tqdm=False)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [30, 27]
    requests = telemetry.requests()
    assert sorted(map(usage, requests)) == [(4, 27, ("stop",)), (5, 30, ("length",))]
    assert telemetry.count(GAPS) == 29 + 26
    for request in requests:
        assert is_child(request, caller)
        phases = [span.name for span in telemetry.spans() if is_child(span, request)]
        assert phases == ["queue", "prefill", "decode"]
    assert min(map(seconds, telemetry.spans("decode"))) >= 26 * 0.002


def test_a_batchs_gaps_are_those_of_its_requests(llm, telemetry):
    lengths = range(1, 41)
    llm.generate(["abc"] * 40, [tokens(it, ignore_eos=True) for it in lengths], use_tqdm=False)
    [gaps], decodes = telemetry.points(GAPS), telemetry.spans("decode")
    assert gaps.count == sum(lengths) - 40
    assert gaps.sum == pytest.approx(sum(map(seconds, decodes)))
    assert gaps.max == max(span.attributes["llmstats.gap.max"] for span in decodes)


def test_the_offline_engine_still_keeps_no_statistics_of_its_own(llm):
    [output] = llm.generate("abc", tokens(2), use_tqdm=False)
    assert output.metrics is None
    assert llm.llm_engine.logger_manager is None


def test_chat_is_told_from_completion(llm, telemetry):
    llm.chat([{"role": "user", "content": "abc"}], tokens(2), use_tqdm=False)
    llm.generate("abc", tokens(2), use_tqdm=False)
    assert [span.name for span in telemetry.requests()] == ["chat tiny", "text_completion tiny"]


def test_cached_tokens_are_input_but_not_prefill(llm, telemetry):
    outputs = [llm.generate("abcd" * 10, tokens(2), use_tqdm=False)[0] for _ in range(2)]
    assert [output.num_cached_tokens for output in outputs] == [0, 32]
    assert [span.attributes[CACHED] for span in telemetry.requests()] == [0, 32]
    prefill = telemetry.spans("prefill")[1]
    assert prefill.attributes["llmstats.prefill.tokens_per_second"] == pytest.approx(
        8 / seconds(prefill)
    )


def test_several_samples_count_the_prompt_once(llm, telemetry):
    [output] = llm.generate("abcd" * 10, tokens(4, n=3), use_tqdm=False)
    [request] = telemetry.requests()
    assert usage(request) == (40, 12, ("length",) * 3)
    assert request.attributes[CACHED] == output.num_cached_tokens
    assert telemetry.total("llmstats.tokens", {"gen_ai.token.type": "input"}) == 40
    assert telemetry.total("llmstats.tokens", {"gen_ai.token.type": "output"}) == 12


@pytest.mark.parametrize("limit", [4, 20])
def test_a_stop_string_is_a_stop(llm, telemetry, limit):
    [output] = llm.generate("abc", tokens(limit, stop="cd"), use_tqdm=False)
    assert len(output.outputs[0].token_ids) == 4
    assert [usage(span) for span in telemetry.requests()] == [(3, 4, ("stop",))]


def test_an_offline_abort_and_a_refusal(llm, telemetry):
    engine = llm.llm_engine
    engine.add_request("left", "abc", tokens(200))
    made = 0
    while made < 3:
        made = sum(len(output.outputs[0].token_ids) for output in engine.step()) or made
    engine.abort_request(["left"])
    with pytest.raises(Exception, match="length") as refused:
        engine.add_request("long", {"type": "token", "prompt_token_ids": [1] * 300}, tokens(1))
    left, long = telemetry.requests()
    assert usage(left) == (3, made, ("cancelled",))
    assert usage(long) == (300, None, ("error",))
    assert long.attributes["error.type"].endswith(refused.type.__name__)
    assert telemetry.total(ACTIVE) == telemetry.total(CACHE_USE) == 0


def test_tokens_that_come_together_or_for_a_long_time(llm, telemetry):
    engine, steps = llm.llm_engine, MAX_TIMESTAMPS + 3 * frontend._SWEEP_STEPS
    core, engine.engine_core = engine.engine_core, types.SimpleNamespace(add_request=id)
    try:
        name = engine.add_request("long", "abc", tokens(9, detokenize=False))
    finally:
        engine.engine_core = core
    for step in range(steps):
        output = EngineCoreOutput(name, [1] * (1 if step % 5000 else 3))
        engine.output_processor.process_outputs([output], 1e6 + step / 1e9)  # a distant clock
        engine.output_processor.update_scheduler_stats(None)  # as the engine ends each step
    assert telemetry.count(GAPS) >= MAX_TIMESTAMPS
    engine.output_processor.abort_requests([name], internal=True)
    [request], [decode] = telemetry.requests(), telemetry.spans("decode")
    assert usage(request)[1] == steps + 2 * 3
    assert telemetry.count(GAPS) == steps - 1
    assert request.start_time <= decode.start_time < decode.end_time <= request.end_time
    assert telemetry.spans("prefill") == telemetry.spans("queue") == []  # it had no events


def test_undoing_lets_go_of_requests_under_way(llm, telemetry):
    llm.enqueue("abc", tokens(3), use_tqdm=False)
    otel_llmstats.uninstrument()
    otel_llmstats.instrument()
    assert len(llm.wait_for_completion(use_tqdm=False)) == 1
    assert (telemetry.requests(), telemetry.total(ACTIVE)) == ([], 0)


def test_a_missing_hook_gives_one_warning_and_no_figures(
    llm, telemetry, monkeypatch, read_warnings
):
    otel_llmstats.uninstrument()
    with monkeypatch.context() as older:
        older.delattr(OutputProcessor, "_update_stats_from_finished")
        otel_llmstats.instrument()
    assert len(llm.generate(["abc", "abc"], tokens(3), use_tqdm=False)) == 2
    assert telemetry.spans() == []
    [warning] = read_warnings()
    assert "_update_stats_from_finished" in warning


def test_outputs_of_another_shape_fail_no_request(
    llm, telemetry, monkeypatch, read_warnings, internal_errors
):
    monkeypatch.setattr(frontend.CoreRequest, "record_events", lambda _, events: events.renamed)
    for _ in range(2):
        assert len(llm.generate(["abc", "abc"], tokens(3), use_tqdm=False)) == 2
    assert (telemetry.spans(), telemetry.total(ACTIVE)) == ([], 0)
    assert len(read_warnings()) == len(internal_errors) == 1
    internal_errors.clear()


def test_counts_and_sums_agree_with_vllms_own(run, engine, telemetry):
    async def serve(text):
        # Rendered first, as by the server. Raw text waits for a thread before vLLM dates it.
        [prompt] = await engine.renderer.render_cmpl_async([{"prompt": text}])
        await complete(engine, prompt, tokens(50 + len(text)), text)

    async def crowd():
        prompts = ["abcd" * 8 + "xyz"[number % 3] * (number + 1) for number in range(12)]
        await asyncio.gather(*map(serve, prompts))

    before = vllms_own()
    run(crowd())
    theirs = vllms_own()
    theirs.subtract(before)
    assert {span.name for span in telemetry.requests()} == {"text_completion served"}
    for ours, name, slack in [
        (GAPS, "inter_token_latency_seconds", 0),
        ("llmstats.queue.duration", "request_queue_time_seconds", 0),
        ("llmstats.prefill.duration", "request_prefill_time_seconds", 0),
        ("llmstats.decode.duration", "request_decode_time_seconds", 0),
        ("gen_ai.server.time_per_output_token", "request_time_per_output_token_seconds", 0),
        ("llmstats.request.input_tokens", "request_prompt_tokens", 0),
        ("llmstats.request.output_tokens", "request_generation_tokens", 0),
        # For these two, each of us reads a clock of its own, a moment apart.
        ("gen_ai.server.time_to_first_token", "time_to_first_token_seconds", 0.1),
        ("gen_ai.server.request.duration", "e2e_request_latency_seconds", 0.1),
    ]:
        assert telemetry.count(ours) == theirs[f"{name}_count"] >= 12
        assert telemetry.total(ours) == pytest.approx(
            theirs[f"{name}_sum"], rel=slack, abs=1e-6 + slack
        )
    for kind, name in [("input", "prompt_tokens_total"), ("output", "generation_tokens_total")]:
        assert telemetry.total("llmstats.tokens", {"gen_ai.token.type": kind}) == theirs[name]
    cached = sum(span.attributes[CACHED] for span in telemetry.requests())
    assert cached == theirs["prompt_tokens_cached_total"] > 0
    assert telemetry.total("llmstats.preemptions") == theirs["num_preemptions_total"] > 0


def test_gauges_agree_with_vllms_own(run, engine, telemetry):
    async def watch():
        seen = set()
        work = asyncio.gather(
            *(complete(engine, letter * 60, tokens(60), letter) for letter in "abcde")
        )
        while not work.done():
            await asyncio.sleep(0.01)
            theirs = vllms_own()  # the loop is held from here, so neither side moves
            running, waiting = theirs["num_requests_running"], theirs["num_requests_waiting"]
            if running and running + waiting == telemetry.total(ACTIVE):
                assert telemetry.total(ACTIVE, {"llmstats.request.state": "running"}) == running
                assert telemetry.total(CACHE_USE, {"gen_ai.request.model": "served"}) == (
                    pytest.approx(theirs["kv_cache_usage_perc"])
                )
                seen.add(waiting > 0)
        await work
        return seen

    assert any(True in run(watch()) for _ in range(5))  # a busy machine may miss the queue
    assert telemetry.total(ACTIVE) == telemetry.total(CACHE_USE) == 0


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("how", ["close", "abort"])
def test_a_client_that_leaves_is_cancelled(run, engine, telemetry, how, samples):
    async def leave():
        stream = engine.generate("zzz", tokens(250, n=samples), "leaving")
        await anext(stream)
        await (stream.aclose() if how == "close" else engine.abort("leaving"))
        async for _ in stream:
            pass

    run(leave())
    [request] = telemetry.requests()
    assert request.attributes["llmstats.outcome"] == "cancelled"
    read, made, reasons = usage(request)
    assert (read, reasons) == (3, ("cancelled",) * samples)
    assert made >= 1
    assert telemetry.total(ACTIVE) == 0


def test_concurrent_requests_are_each_in_their_callers_trace(run, engine, telemetry):
    async def in_span(length):
        with tracer.start_as_current_span("caller") as caller:
            await complete(engine, "a" * length, tokens(3), str(length))
        return caller

    async def three():
        headers = {"traceparent": f"00-{7:032x}-{8:016x}-01"}
        remote = complete(engine, "aaa", tokens(3), trace_headers=headers)
        return await asyncio.gather(in_span(1), in_span(2), remote)

    callers = run(three())
    first, second, third = sorted(telemetry.requests(), key=usage)
    assert is_child(first, callers[0])
    assert is_child(second, callers[1])
    assert (third.context.trace_id, third.parent.span_id) == (7, 8)
    assert not trace.get_current_span().get_span_context().is_valid


def test_a_dead_engine_fails_its_requests(run, directory, telemetry):
    engine = start_async(run, directory, disable_log_stats=True)
    run(complete(engine, "abc", tokens(2)))
    assert len(telemetry.spans("queue")) == 1  # with vLLM's own statistics off
    with pytest.raises(EngineDeadError):
        run(complete(engine, "crash", tokens(2)))
    engine.shutdown()
    failed = telemetry.requests()[1]
    assert usage(failed) == (5, 0, ("error",))
    assert failed.attributes["error.type"].endswith("EngineDeadError")
    assert telemetry.total(ACTIVE) == 0


def test_the_rust_frontend_gets_a_warning(directory, monkeypatch, read_warnings):
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(["--model", directory])
    assert frontend_selection.resolve_frontend(args).frontend == "python"
    assert read_warnings() == []
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    assert frontend_selection.resolve_frontend(args).frontend == "rust"
    [warning] = read_warnings()
    assert "VLLM_USE_RUST_FRONTEND=0" in warning


def test_no_function_of_ours_can_fail_a_request(llm, telemetry, internal_errors):
    def work():
        otel_llmstats.uninstrument()  # so that an engine that was given up on is followed again
        otel_llmstats.instrument()
        chat = [{"role": "user", "content": "ab"}]
        return llm.chat(chat, tokens(3), use_tqdm=False)[0].outputs[0].text

    for function in list_request_functions(chats, frontend, hooks, scheduled):
        with break_function(function):
            assert work() == "abc", function
        otel_llmstats.flush()
        get_client().active_requests.clear()
    assert {usage(span) for span in telemetry.requests()} == {(3, 3, ("length",))}
    assert internal_errors
    internal_errors.clear()
