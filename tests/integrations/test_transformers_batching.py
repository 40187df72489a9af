"""Continuous batching: `generate_batch` and the manager."""

import itertools
import sys
import threading

import pytest
import torch
import transformers
from opentelemetry.sdk.trace import TracerProvider
from transformers.generation.continuous_batching import continuous_api

import otel_llmstats
from otel_llmstats.client import get_client
from otel_llmstats.integrations import scheduled
from otel_llmstats.integrations.transformers import batching, pending_requests
from tests.utils import models
from tests.utils.faults import break_function, list_request_functions
from tests.utils.processes import LLMSTATS, ROOT, require_program, wait_until
from tests.utils.spans import is_child, seconds, usage

pytestmark = pytest.mark.usefixtures("instrumented")

ACTIVE, CACHE_USE = "llmstats.requests.active", "llmstats.kv_cache.utilization"
GAPS, CACHED = "llmstats.inter_token_latency", "gen_ai.usage.cache_read.input_tokens"
NEVER = 99


@pytest.fixture
def model():
    return models.llama()


def options(tokens=6, end=NEVER, samples=1, **sizes):
    generation = transformers.GenerationConfig(
        max_new_tokens=tokens, eos_token_id=end, do_sample=samples > 1, num_return_sequences=samples
    )
    sizes = {"page_size": 16, "num_blocks": 32, "max_batch_tokens": 64, **sizes}
    return {
        "generation_config": generation,
        "continuous_batching_config": transformers.ContinuousBatchingConfig(**sizes),
    }


def manager_of(model, **changes):
    return model.continuous_batching_context_manager(**options(**changes), warmup=False)


def step_by_step(model):
    """Has each forward pass wait for a release of the semaphore that it returns."""
    may_run = threading.Semaphore(0)
    model.register_forward_pre_hook(lambda *_: may_run.acquire(timeout=60) and None)
    return may_run


def test_each_prompt_is_a_request_and_results_are_as_before(model, telemetry):
    prompts = [[3, 4, 5], [6] * 100, [7, 8]]  # the second takes more than one step to read

    def run(end):
        outputs = model.generate_batch(prompts, **options(tokens=12, end=end))
        return [output.generated_tokens for output in outputs.values()]

    otel_llmstats.uninstrument()
    end = run(NEVER)[0][3]
    off = run(end)
    otel_llmstats.instrument()
    with TracerProvider().get_tracer("application").start_as_current_span("caller") as caller:
        assert run(end) == off
    expected = [
        (len(prompt), len(made), ("stop" if made[-1] == end else "length",))
        for prompt, made in zip(prompts, off, strict=True)
    ]
    assert sorted(map(usage, telemetry.requests())) == sorted(expected)
    assert all(is_child(request, caller) for request in telemetry.requests())
    assert telemetry.count(GAPS) == sum(len(made) - 1 for made in off)


def test_injected_delays_land_in_their_phases(model, telemetry):
    with manager_of(model, tokens=3, max_requests_per_batch=1) as manager:
        wait_until(lambda: manager.batch_processor)
        models.slow_down(model, [0.4, 0.1, 0.3, 0.2])
        with manager.pause():
            manager.add_request([1, 2, 3])
            manager.add_request([4, 5])
    queues, prefills, decodes = (
        list(map(seconds, telemetry.spans(name))) for name in ("queue", "prefill", "decode")
    )
    assert prefills[0] >= 0.4
    assert decodes[0] >= 0.4
    assert queues[1] >= 0.8
    assert prefills[1] >= 0.2
    assert telemetry.spans("decode")[0].attributes["llmstats.gap.max"] >= 0.3
    for request, *phases in zip(telemetry.requests(), queues, prefills, decodes, strict=True):
        assert sum(phases) <= seconds(request)


def test_running_waiting_cache_use_and_cancellation(model, telemetry):
    with manager_of(model, tokens=50, max_requests_per_batch=1) as manager:
        wait_until(lambda: manager.batch_processor)
        may_run = step_by_step(model)
        first = manager.add_request([1] * 40, streaming=True)
        second = manager.add_request([2, 3])
        may_run.release(3)
        wait_until(lambda: len(manager.get_result(timeout=60).generated_tokens) == 3)
        assert telemetry.total(ACTIVE, {"llmstats.request.state": "running"}) == 1
        assert telemetry.total(ACTIVE, {"llmstats.request.state": "waiting"}) == 1
        cache = manager.batch_processor.cache
        assert 0 < telemetry.total(CACHE_USE) == pytest.approx(1 - cache.compute_free_capacity())
        manager.cancel_request(second)
        manager.cancel_request(first)
        may_run.release(99)
        wait_until(lambda: len(telemetry.requests()) == 2)
        assert telemetry.total(ACTIVE) == 0
        wait_until(lambda: telemetry.total(CACHE_USE) == pytest.approx(0))
    made = 3 + manager.output_router.output_queue.qsize()
    assert sorted(map(usage, telemetry.requests())) == [
        (2, 0, ("cancelled",)),
        (40, made, ("cancelled",)),
    ]
    assert len(telemetry.spans("queue")) == 1


def test_a_shared_prefix_is_cached(model, telemetry):
    with manager_of(model) as manager:
        for _ in range(2):
            manager.add_request([5] * 40)
            manager.get_result(timeout=60)
    assert [span.attributes[CACHED] for span in telemetry.requests()] == [0, 32]
    assert [usage(span)[0] for span in telemetry.requests()] == [40, 40]


def test_several_samples_count_the_prompt_once(model, telemetry):
    outputs = model.generate_batch([[3, 4, 5]], **options(tokens=20, end=[1, 2, 3], samples=3))
    lengths = [len(output.generated_tokens) for output in outputs.values()]
    [request] = telemetry.requests()
    assert usage(request)[:2] == (3, sum(lengths))
    assert len(usage(request)[2]) == 3
    assert telemetry.count(GAPS) == max(lengths) - 1


def test_a_preempted_request_is_counted_once(model, telemetry):
    prompts = [[number] * 10 for number in range(1, 5)]
    outputs = model.generate_batch(prompts, **options(tokens=60, num_blocks=8, safety_margin=0))
    assert [len(output.generated_tokens) for output in outputs.values()] == [60] * 4
    assert list(map(usage, telemetry.requests())) == [(10, 60, ("length",))] * 4
    assert telemetry.total("llmstats.preemptions") > 0
    assert telemetry.count(GAPS) == 4 * 59


def test_failures(model, telemetry):
    passes = itertools.count()

    def fail_at_the_third(*_):
        if next(passes) == 2:
            raise ZeroDivisionError("third")

    with manager_of(model, num_blocks=8) as manager:
        manager.add_request([1] * 5000)
        assert manager.get_result(timeout=60).error
        model.register_forward_pre_hook(fail_at_the_third)
        manager.add_request([1, 2, 3])
        assert manager.get_result(timeout=60).error
        assert manager.add_request([1, 2]) is None
    assert [(*usage(span), span.attributes["error.type"]) for span in telemetry.requests()] == [
        (5000, 0, ("error",), "ValueError"),
        (3, 2, ("error",), "ZeroDivisionError"),
        (2, None, ("error",), "_OTHER"),
    ]
    assert telemetry.total(ACTIVE) == 0


def test_two_managers_use_the_same_ids(telemetry):
    with manager_of(models.llama(), tokens=5) as one, manager_of(models.llama(), tokens=9) as two:
        assert one.add_request([1, 2]) == two.add_request([1, 2, 3])
    assert sorted(usage(span)[:2] for span in telemetry.requests()) == [(2, 5), (3, 9)]


def test_generate_with_the_paged_cache_is_not_counted_twice(model, telemetry):
    chat = models.tokenizer().apply_chat_template([{"role": "user", "content": "abc"}])
    prompt = torch.tensor([chat["input_ids"]])
    output = model.generate(prompt, cache_implementation="paged", **options())
    [request] = telemetry.requests()
    assert usage(request) == (4, output.shape[-1] - 4, ("length",))
    assert request.attributes["gen_ai.operation.name"] == "chat"
    assert len(telemetry.spans("tokenize")) == 1


def test_a_missing_hook_gives_one_warning_and_no_figures(
    model, telemetry, monkeypatch, read_warnings
):
    otel_llmstats.uninstrument()
    with monkeypatch.context() as older:
        older.delattr(continuous_api.Scheduler, "_schedule_request")
        otel_llmstats.instrument()
    assert read_warnings() == []  # not for those who never use it
    assert len(model.generate_batch([[1], [2]], **options())) == 2
    assert telemetry.spans() == []
    [warning] = read_warnings()
    assert "_schedule_request" in warning


@pytest.mark.external
def test_the_oldest_transformers_batches_with_one_warning_and_no_figures(programs):
    script = programs.write_script("""
        import transformers
        from tests.utils import models
        from transformers.generation.continuous_batching import cache

        cache.get_device_and_memory_breakdown = lambda: (None, 2**30, 0, 0)  # it asks only a GPU
        config = transformers.GenerationConfig(
            max_new_tokens=3, eos_token_id=99, num_blocks=8, max_batch_tokens=32
        )
        model = models.llama(attn_implementation="sdpa_paged")
        outputs = model.generate_batch([[1, 2], [3]], config, progress_bar=False)
        print([len(output.generated_tokens) for output in outputs.values()])
    """)
    path = f"{require_program(str(ROOT / '.envs/oldest-transformers'))}:{ROOT}"
    program = programs.run(LLMSTATS, "run", "--", sys.executable, script, env={"PYTHONPATH": path})
    assert "[3, 3]" in program.out
    assert program.get_lines("request") == []
    [warning] = program.get_lines("warning")
    assert "continuous batching" in warning


def test_no_function_of_ours_can_fail_a_request(model, telemetry, internal_errors):
    with manager_of(model, tokens=3) as manager:
        for function in list_request_functions(batching, scheduled, pending_requests):
            otel_llmstats.uninstrument()  # so that a manager that was given up on is followed again
            otel_llmstats.instrument()
            with break_function(function):
                manager.add_request([1, 2])
                assert len(manager.get_result(timeout=60).generated_tokens) == 3, function
            otel_llmstats.flush()
            get_client().active_requests.clear()
    assert {usage(span) for span in telemetry.requests()} == {(2, 3, ("length",))}
    assert internal_errors
    internal_errors.clear()
