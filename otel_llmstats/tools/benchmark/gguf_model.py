"""A GGUF file, run by llama-cpp-python."""

from __future__ import annotations

import functools
import math
import random
from typing import Any, override

from otel_llmstats.records import LoadRecord
from otel_llmstats.tools.benchmark.plan import Case, Plan, Variant
from otel_llmstats.tools.benchmark.target import Requests, Runner, Target, observed
from otel_llmstats.tools.errors import UsageError

LOAD_CONTEXT = 512
_LOG_ERROR = 4  # GGML_LOG_LEVEL_ERROR

_callbacks: list[object] = []  # llama.cpp may log until the process ends


class Model(Target):
    distributions = ("llama-cpp-python",)
    _llama: Any = None

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        try:
            import llama_cpp
        except ImportError:
            raise UsageError("a GGUF needs llama-cpp-python: install it") from None
        self._engine = llama_cpp
        # Even when told to be quiet, it warns at each load that the context could be larger.
        self._errors: list[bytes] = []
        log = llama_cpp.llama_log_callback(
            lambda level, line, _: self._errors.append(line) if level == _LOG_ERROR else None
        )
        llama_cpp.llama_log_set(log, None)
        _callbacks.append(log)
        offloads = llama_cpp.llama_supports_gpu_offload()
        if plan.device not in (None, "cpu", "gpu" if offloads else "cpu"):
            choices = "cpu or gpu" if offloads else "cpu alone, as it was built"
            raise UsageError(
                f"llama-cpp-python has no device {plan.device!r}: it runs on {choices}"
            )
        self.device = plan.device or ("gpu" if offloads else "cpu")
        self.threads = plan.threads

    @override
    def load(self, context: int = LOAD_CONTEXT) -> None:
        try:
            self._llama = self._engine.Llama(
                self.plan.model,
                n_ctx=context,
                n_gpu_layers=0 if self.device == "cpu" else -1,
                n_threads=self.threads,
                n_threads_batch=self.threads,
                verbose=False,
            )
        except ValueError as error:
            if context != LOAD_CONTEXT:
                raise
            raise UsageError(f"cannot load {self.plan.model!r}: {self.explain(error)}") from None

    @override
    def unload(self) -> None:
        self._llama.close()

    @override
    def runners(self, case: Case) -> dict[Variant, Runner]:
        prompt, new = case.prompt or 0, case.new or 0
        self.unload()  # each case has a context of its own size, which is part of its memory
        for load in observed(lambda: self.load(prompt + new + 1)):
            self.dtype = load.dtype if isinstance(load, LoadRecord) else None
        llama, barred = self._llama, self._barred
        ids = random.Random(0).choices(range(llama.n_vocab()), k=prompt)

        def bar(_: Any, scores: Any) -> Any:
            scores[barred] = -math.inf
            return scores

        def request() -> None:
            llama.reset()  # else the prompt would come from the cache
            processors = self._engine.LogitsProcessorList([bar])
            llama.create_completion(ids, max_tokens=new, temperature=0, logits_processor=processors)

        return {"": Requests(case, request)}

    @override
    def explain(self, error: BaseException) -> str:
        return (
            self._errors[0].decode(errors="replace").strip()
            if self._errors
            else super().explain(error)
        )

    @functools.cached_property
    def _barred(self) -> Any:
        """End tokens, and parts of characters: the engine runs past its limit to finish one."""
        import numpy as np

        llama = self._llama
        vocabulary = self._engine.llama_model_get_vocab(llama.model)
        return np.flatnonzero(
            [
                self._engine.llama_vocab_is_eog(vocabulary, token)
                or "\ufffd" in llama.detokenize([token]).decode(errors="replace")
                for token in range(llama.n_vocab())
            ]
        )
