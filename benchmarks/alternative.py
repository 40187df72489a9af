"""One tool's side of alternatives.py, run in that tool's environment. Prints JSON."""

import json
import os
import site
import statistics
import sys
import tempfile
import time
import types

tool, question, borrowed = sys.argv[1:]
site.addsitedir(borrowed)
import torch  # noqa: E402
import transformers  # noqa: E402
from opentelemetry import metrics, trace  # noqa: E402

MODEL = "distilbert/distilgpt2"
PROMPT = "Nobody who reads the telemetry should ever see this unmistakable sentence, and"


def switch_on():
    """Starts the tool with its outside fetches off, and returns its flush."""
    if tool.startswith("otel-llmstats"):
        import otel_llmstats

        otel_llmstats.instrument()
        return otel_llmstats.flush
    if tool == "openlit":
        import openlit
        from openlit._instrumentors import MODULE_NAME_MAP

        with tempfile.NamedTemporaryFile("w") as prices:
            print("{}", file=prices, flush=True)
            others = [name for name in MODULE_NAME_MAP if name != "transformers"]
            openlit.init(pricing_json=prices.name, disabled_instrumentors=others)
    else:
        os.environ.update(GENAI_AIR_GAPPED="true", GENAI_ENABLED_INSTRUMENTORS="transformers")
        import genai_otel

        genai_otel.instrument(enable_gpu_metrics=False, enable_mcp_instrumentation=False)
    providers = trace.get_tracer_provider(), metrics.get_meter_provider()
    return lambda: [provider.force_flush() for provider in providers]


def read_the_clock_alone():
    """The least that any Python hook which times each token of `generate` can do."""
    original, readings = transformers.GenerationMixin._has_unfinished_sequences, []

    def hook(*args, **kwargs):
        result = original(*args, **kwargs)
        readings.append(time.perf_counter_ns())
        return result

    transformers.GenerationMixin._has_unfinished_sequences = hook
    return readings.clear


def real_call():
    flush = switch_on()
    pipe = transformers.pipeline("text-generation", MODEL, device="cpu")
    inputs, steps = pipe.tokenizer(PROMPT, return_tensors="pt"), []
    pipe.model.register_forward_pre_hook(lambda *_: steps.append(time.perf_counter()))
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "do_sample": False}
    started = time.perf_counter()
    if question == "pipeline":
        pipe(PROMPT, **options)
    else:
        pipe.model.generate(**inputs, **options)
    flush()
    read = inputs["input_ids"].shape[1]
    return {"prompt": PROMPT, "input": read, "output": len(steps), "ttft": steps[1] - started}


def stub_transformers():
    """Leaves of `generate` only the calls that a tool could hook, with nothing behind them."""
    rows = {length: torch.ones(1, length, dtype=torch.long) for length in range(37, 300)}
    going, done = torch.tensor([False]), torch.tensor([True])
    config = types.SimpleNamespace(num_beams=1, num_return_sequences=1)
    mixin = transformers.GenerationMixin

    def generate(self, ids, max_new_tokens):
        end = 37 + max_new_tokens
        self._get_logits_processor(generation_config=config, input_ids_seq_length=37)
        criteria = self._get_stopping_criteria(end)
        for length in range(38, end + 1):
            criteria(rows[length], None)
            self._has_unfinished_sequences(False, False, device=None)
        return rows[end]

    def check(self, ids, scores):
        return done if ids is rows[self.end] else going

    def stopping_criteria(self, end):
        criteria = transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(end)])
        criteria.end = end
        return criteria

    transformers.StoppingCriteriaList.end = 37
    transformers.StoppingCriteriaList.__call__ = check
    mixin.generate, mixin._get_stopping_criteria = generate, stopping_criteria
    mixin._get_logits_processor = mixin._has_unfinished_sequences = lambda *_, **__: True
    transformers.TextGenerationPipeline.__call__ = lambda self, text, max_new_tokens: [
        {"generated_text": " word" * max_new_tokens}
    ]
    return rows[37]


def cost_us(request, tokens, flush):
    def once():
        thread, process = time.thread_time(), time.process_time()
        for _ in range(200):
            request(tokens)
        caller = time.thread_time() - thread
        flush()
        return caller / 200 * 1e6, (time.process_time() - process) / 200 * 1e6

    return [statistics.median(column) for column in zip(*(once() for _ in range(7)), strict=True)]


def costs():
    pipe = transformers.pipeline("text-generation", MODEL, device="cpu")
    ids = stub_transformers()

    def request(tokens):
        if tool == "openlit":  # it hooks pipelines alone
            return pipe(PROMPT, max_new_tokens=tokens)
        return pipe.model.generate(ids, max_new_tokens=tokens)

    stubs = {tokens: cost_us(request, tokens, lambda: None)[0] for tokens in (1, 256)}
    if tool == "direct SDK calls":
        from direct_sdk import DirectSdk

        sdk = DirectSdk()
        return {tokens: cost_us(sdk.request, tokens, sdk.flush) for tokens in stubs}
    flush = read_the_clock_alone() if tool.startswith("floor") else switch_on()
    if tool.endswith("manual API"):
        from harness import create_request_function

        return {tokens: cost_us(create_request_function(), tokens, flush) for tokens in stubs}
    return {
        tokens: [cost - stub for cost in cost_us(request, tokens, flush)]
        for tokens, stub in stubs.items()
    }


print(json.dumps(costs() if question == "cost" else real_call()))
