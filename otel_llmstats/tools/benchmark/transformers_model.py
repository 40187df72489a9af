"""A transformers model, by its hub name or directory."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, override

import torch
import transformers

from otel_llmstats.tools import pretrained
from otel_llmstats.tools.benchmark import compilation, machine
from otel_llmstats.tools.benchmark.plan import Case, Plan, Variant
from otel_llmstats.tools.benchmark.target import Requests, Runner, Target


class Model(Target):
    distributions = ("transformers", "torch")
    _model: Any = None

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        machine.set_up_torch(self)
        self._options = compilation.inductor_options(plan)

    @override
    def load(self) -> None:
        plan = self.plan
        model = self._model = pretrained.load_model(
            plan.model, self.device, plan.dtype, random_weights=plan.random_weights
        )
        self.dtype = str(model.dtype).removeprefix("torch.")
        # Greedy and with no end token, whatever the checkpoint prefers: so lengths are exact.
        own = model.generation_config
        start = getattr(own, "decoder_start_token_id", None)
        model.generation_config = transformers.GenerationConfig(
            decoder_start_token_id=start, bos_token_id=own.bos_token_id
        )

    @override
    def unload(self) -> None:
        self._model = None

    @override
    def runners(self, case: Case) -> dict[Variant, Runner]:
        vocabulary = self._model.get_input_embeddings().weight.shape[0]
        seeded = torch.Generator().manual_seed(0)
        ids = torch.randint(vocabulary, (case.batch, case.prompt), generator=seeded).to(self.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return {
            variant: _Generations(
                case, functools.partial(self._generate(variant), **inputs, max_new_tokens=case.new)
            )
            for variant in self.plan.variants
        }

    @override
    def explain(self, error: BaseException) -> str:
        config = getattr(self._model, "config", None)
        positions = getattr(config, "max_position_embeddings", None)
        hint = f" (the model has {positions} positions)" if positions else ""
        return super().explain(error) + (hint if isinstance(error, IndexError) else "")

    def _generate(self, variant: Variant) -> Any:
        if not variant:
            return self._model.generate
        # As transformers does it: the decode step is compiled, over a cache of a fixed size.
        options = {**self._options[variant], "triton.cudagraphs": self.device.type == "cuda"}
        config = transformers.CompileConfig(mode=None, dynamic=False, options=options)
        config._compile_all_devices = True
        model = copy.copy(self._model)  # the same weights, with its own cache and compiled call
        return functools.partial(
            model.generate, cache_implementation="static", compile_config=config
        )


class _Generations(Requests):
    def __init__(self, case: Case, generate: Callable[..., object]) -> None:
        super().__init__(case, generate)
        self._generate = generate

    @override
    def output(self) -> Any:
        """The first decode step's scores. After it, a tie broken otherwise changes the input."""
        steps: list[Any] = []

        def keep(_: Any, scores: Any) -> Any:
            if len(steps) < 2:
                steps.append(scores.clone())
            return scores

        self._generate(logits_processor=transformers.LogitsProcessorList([keep]))
        return steps[-1]
