"""Puts one engine through the conformance scenes, as a program that knows nothing of us.

    python -m tests.utils.drivers ENGINE MODEL_FILES...

Each scene has a trace of its own. `complete` returns the engine's own input and output counts.
"""

import asyncio
import contextlib
import json
import sys
import time

from opentelemetry import trace

PROMPT = "zzsecretzz"
TOKENS = 8
SCENES = ("load", "several tokens", "one token", "cancelled", "failed")
CALLER_SPAN = 7


def trace_id(scene):
    return SCENES.index(scene) + 1


class Hand:
    def __init__(self):
        import otel_llmstats

        self.model = otel_llmstats.Model("tiny")
        with self.model.load():
            time.sleep(0.01)

    def stream(self, tokens):
        return self.model.stream(tokens, input_tokens=len(PROMPT))

    def complete(self, tokens):
        with self.model.request(input_tokens=len(PROMPT)) as request:
            for _ in range(tokens):
                request.token()
            request.finish_reason = "length"
        return len(PROMPT), tokens

    def cancel(self):
        with contextlib.closing(self.stream(range(99))) as stream:
            next(stream)

    def fail(self):
        list(self.stream(map(int, [PROMPT])))


class Generate:
    def __init__(self, directory):
        import transformers

        self.model = transformers.AutoModelForCausalLM.from_pretrained(directory)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(directory)

    def complete(self, tokens, **options):
        ids = self.tokenizer(PROMPT, return_tensors="pt").input_ids
        output = self.model.generate(ids, max_new_tokens=tokens, min_new_tokens=tokens, **options)
        return ids.shape[1], output.shape[1] - ids.shape[1]

    def cancel(self):
        def interrupt(ids, scores):
            if ids.shape[1] > len(PROMPT):
                raise KeyboardInterrupt
            return scores

        with contextlib.suppress(KeyboardInterrupt):
            self.complete(99, logits_processor=[interrupt])

    def fail(self):
        self.complete(9, **{PROMPT: 1})


class Batching(Generate):
    def manager(self):
        import transformers

        return self.model.continuous_batching_context_manager(
            transformers.GenerationConfig(eos_token_id=99),
            continuous_batching_config=transformers.ContinuousBatchingConfig(
                num_blocks=256, max_batch_tokens=64
            ),
        )

    def complete(self, tokens):
        with self.manager() as manager:
            manager.add_request(self.tokenizer.encode(PROMPT), max_new_tokens=tokens)
            output = manager.get_result(timeout=120)
        return len(output.prompt_ids), len(output.generated_tokens)

    def cancel(self):
        with self.manager() as manager:
            ids = self.tokenizer.encode(PROMPT)
            name = manager.add_request(ids, max_new_tokens=50_000, streaming=True)
            manager.get_result(timeout=120)
            manager.cancel_request(name)

    def fail(self):
        with self.manager() as manager:
            self.model.register_forward_pre_hook(lambda *_: int(PROMPT))
            manager.add_request(self.tokenizer.encode(PROMPT), max_new_tokens=9)
            raise RuntimeError(manager.get_result(timeout=120).error)


class OfflineVllm:
    def __init__(self, directory):
        import vllm

        from tests.utils.vllm import OPTIONS

        self.llm = vllm.LLM(directory, **OPTIONS)
        self.params = vllm.SamplingParams

    def complete(self, tokens, prompt=PROMPT):
        [output] = self.llm.generate(prompt, self.params(max_tokens=tokens), use_tqdm=False)
        return len(output.prompt_token_ids), len(output.outputs[0].token_ids)

    def cancel(self):
        engine = self.llm.llm_engine
        engine.add_request("leaving", PROMPT, self.params(max_tokens=200))
        while not engine.step():
            pass
        engine.abort_request(["leaving"])

    def fail(self):
        self.complete(9, "crash")


class AsyncVllm(OfflineVllm):
    def __init__(self, directory):
        import vllm
        from vllm.v1.engine.async_llm import AsyncLLM

        from tests.utils.vllm import OPTIONS

        self.engine = AsyncLLM.from_engine_args(vllm.AsyncEngineArgs(directory, **OPTIONS))
        self.params = vllm.SamplingParams
        self.run = asyncio.new_event_loop().run_until_complete

    def complete(self, tokens, prompt=PROMPT):
        async def last():
            stream = self.engine.generate(prompt, self.params(max_tokens=tokens), "staying")
            return [output async for output in stream][-1]

        output = self.run(last())
        return len(output.prompt_token_ids), len(output.outputs[0].token_ids)

    def cancel(self):
        stream = self.engine.generate(PROMPT, self.params(max_tokens=200), "leaving")
        self.run(anext(stream))
        self.run(stream.aclose())


class ExecuTorch:
    def __init__(self, model, tokenizer):
        from executorch.extension.llm import runner

        self.runner = runner.TextLLMRunner(model, tokenizer)
        self.config = runner.GenerationConfig

    def complete(self, tokens, on_token=len):
        said = []
        config = self.config(max_new_tokens=tokens, echo=False)
        self.runner.generate(PROMPT, config, lambda text: on_token(text) and None, said.append)
        stats = json.loads(said[0].to_json_string())
        return stats["prompt_tokens"], stats["generated_tokens"] + 1  # it leaves out the first

    def cancel(self):
        self.complete(99, lambda text: text == "c" and self.runner.stop())

    def fail(self):
        self.complete(9, lambda _: int(PROMPT))


class LlamaCpp:
    def __init__(self, path):
        from llama_cpp import Llama

        self.llama = Llama(path, verbose=False)

    def complete(self, tokens, prompt=PROMPT):
        usage = self.llama(prompt, max_tokens=tokens)["usage"]
        return usage["prompt_tokens"], usage["completion_tokens"]

    def cancel(self):
        with contextlib.closing(self.llama(PROMPT, max_tokens=99, stream=True)) as stream:
            next(stream)

    def fail(self):
        self.complete(9, PROMPT * 999)


def during(scene):
    caller = trace.SpanContext(trace_id(scene), CALLER_SPAN, True, trace.TraceFlags(1))
    return trace.use_span(trace.NonRecordingSpan(caller))


def main(name, *files):
    counts = {}
    with during("load"):
        engine = globals()[name](*files)
    for scene, tokens in (("several tokens", TOKENS), ("one token", 1)):
        with during(scene):
            counts[scene] = engine.complete(tokens)
    with during("cancelled"):
        engine.cancel()
    try:
        with during("failed"):
            engine.fail()
    except Exception:
        print("\ncounts:", json.dumps(counts), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
