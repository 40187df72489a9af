"""The engines that engines.py times, on the tests' tiny models. Each imports only what it needs.

An engine's `cases` are a description, the number of requests in a call, and the call, which takes
a number of tokens and returns how many each sequence got.
"""

import functools
import time

BATCHES, CONCURRENT = (1, 16, 256), 16
PROMPT = "a prompt of just thirty seven letters"
NEVER = 99  # an end token outside the vocabulary


class Engine:
    forward_s = 0.0  # CPU time so far in code that we do not hook, where it can be told apart


class Generate(Engine):
    def __init__(self):
        import torch

        from tests.utils import models

        torch.set_num_threads(1)
        self.model, self.ids = models.llama(num_hidden_layers=1), models.tokenizer().encode(PROMPT)
        self.model.register_forward_pre_hook(functools.partial(self._clock, -1))
        self.model.register_forward_hook(functools.partial(self._clock, +1))

    def _clock(self, sign, *_):
        self.forward_s += sign * time.thread_time()

    def cases(self):
        import torch

        for batch in BATCHES:
            ids = torch.tensor([self.ids] * batch)
            yield f"generate, batch of {batch}", 1, functools.partial(self._generate, ids)

    def _generate(self, ids, tokens):
        options = {"attention_mask": ids.sign(), "max_new_tokens": tokens, "eos_token_id": NEVER}
        return self.model.generate(ids, **options).shape[1] - ids.shape[1]


class Batching(Generate):
    def cases(self):
        yield f"continuous batching, {CONCURRENT} at once", CONCURRENT, self._generate_batch

    def _generate_batch(self, tokens):
        import transformers

        sizes = {"page_size": 16, "num_blocks": 256, "max_batch_tokens": 256}
        outputs = self.model.generate_batch(
            [self.ids] * CONCURRENT,
            transformers.GenerationConfig(max_new_tokens=tokens, eos_token_id=NEVER),
            continuous_batching_config=transformers.ContinuousBatchingConfig(**sizes),
            progress_bar=False,
            warmup=False,
        )
        return min(len(output.generated_tokens) for output in outputs.values())


class LlamaCpp(Engine):
    def __init__(self, path):
        from llama_cpp import Llama

        self.llama = Llama(path, n_threads=1, n_threads_batch=1, verbose=False)

    def cases(self):
        yield "llama-cpp-python", 1, self._complete
        yield "llama-cpp-python, streamed", 1, self._stream

    def _complete(self, tokens):
        return self.llama(PROMPT, max_tokens=tokens, temperature=0)["usage"]["completion_tokens"]

    def _stream(self, tokens):
        chunks = self.llama(PROMPT, max_tokens=tokens, temperature=0, stream=True)
        return sum(len(chunk["choices"][0]["text"]) for chunk in chunks)


class ExecuTorch(Engine):
    """The multimodal runner, whose tiny model has a KV cache. The text runner has the same hook."""

    def __init__(self, *files):
        from executorch.extension.llm import runner

        self.runner, self._config = runner.MultimodalRunner(*files), runner.GenerationConfig
        self._inputs = [runner.make_text_input(PROMPT)]

    def cases(self):
        yield "ExecuTorch", 1, self._generate

    def _generate(self, tokens):
        self.runner.reset()
        pieces, config = [], self._config(max_new_tokens=tokens, echo=False)
        self.runner.generate(self._inputs, config, pieces.append)
        return len(pieces)
