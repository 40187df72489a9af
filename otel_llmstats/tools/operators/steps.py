"""Runs a transformers model's prefill and one decode step, and counts their operators."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from otel_llmstats.tools import pretrained
from otel_llmstats.tools.errors import UsageError, first_line
from otel_llmstats.tools.operators.counts import OperatorsError, Tally

PHASES = ("prefill", "decode")
DEFAULT_PROMPT_TOKENS = 128


class Steps:
    def __init__(self, name: str, prompt_tokens: int | None) -> None:
        try:
            self.model = pretrained.load_model(name)
        except UsageError as error:
            raise OperatorsError(str(error)) from error
        config = self.model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or 0
        longest = positions - len(PHASES) if positions > 0 else None
        self.prompt_tokens = prompt_tokens or min(longest or 2**31, DEFAULT_PROMPT_TOKENS)
        if longest and self.prompt_tokens > longest:
            raise OperatorsError(f"{name} has room for a prompt of {longest:,} tokens at most")
        self._name = name
        self._prompt = torch.arange(self.prompt_tokens)[None] % config.vocab_size

    def run(self, around: Callable[[str], AbstractContextManager[object]]) -> None:
        """Enters `around(phase)` for each of two forward passes; an encoder's is part of the first.

        They go through `generate`, which alone knows each architecture's cache and inputs.
        """
        model, prompt = self.model, self._prompt.to(self.model.device)
        waiting, entered = list(PHASES), False

        def enter(*_: object) -> None:
            nonlocal entered
            if waiting and not entered:
                entered = True
                phase.enter_context(around(waiting.pop(0)))

        def leave(*_: object) -> None:
            nonlocal entered
            entered = False
            phase.close()

        with contextlib.ExitStack() as hooks, torch.inference_mode():
            phase = hooks.enter_context(contextlib.ExitStack())
            if model.config.is_encoder_decoder:
                hooks.enter_context(model.get_encoder().register_forward_pre_hook(enter))
            hooks.enter_context(model.register_forward_pre_hook(enter))
            hooks.enter_context(model.register_forward_hook(leave))
            try:
                model.generate(
                    prompt,
                    attention_mask=torch.ones_like(prompt),
                    min_new_tokens=len(PHASES),
                    max_new_tokens=len(PHASES),
                    num_beams=1,
                    use_cache=True,
                    disable_compile=True,
                    pad_token_id=0,
                )
            except (RuntimeError, ValueError, IndexError) as error:
                raise OperatorsError(f"cannot run {self._name}: {first_line(error)}") from error

    def count(self) -> dict[str, Tally]:
        tallies = {phase: Tally() for phase in PHASES}
        self.run(lambda phase: _Counting(tallies[phase]))
        return tallies


class _Counting(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self._tally = tally

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._tally.own[operator._name] += 1
        return operator(*args, **(kwargs or {}))
