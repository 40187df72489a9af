"""An ExecuTorch .pte, run by its text runner."""

from __future__ import annotations

import itertools
import os
import string
import sys
import tempfile
from pathlib import Path
from typing import Any, override

from otel_llmstats.tools.benchmark.plan import Case, Plan, Variant
from otel_llmstats.tools.benchmark.target import Requests, Runner, Target
from otel_llmstats.tools.errors import UsageError

TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tokenizer.bin")
MAX_GUESSES = 8


class Model(Target):
    distributions = ("executorch", "torch")
    _runner: Any = None
    _follows_tokens = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        beside = (Path(plan.model).with_name(name) for name in TOKENIZERS)
        self._tokenizer = plan.tokenizer or next((str(it) for it in beside if it.exists()), "")
        if not os.path.isfile(self._tokenizer):
            raise UsageError(f"found no tokenizer for {plan.model!r}: give one with --tokenizer")
        self._log = _divert_native_output()
        try:
            from executorch.extension.llm import runner
        except ImportError:
            raise UsageError("a .pte needs executorch: install it") from None
        self._engine = runner

    @override
    def load(self) -> None:
        try:
            self._runner = self._engine.TextLLMRunner(self.plan.model, self._tokenizer)
            self._generate("a", 1)  # the runner reads its weights for its first request
        except RuntimeError as error:
            raise UsageError(f"cannot load {self.plan.model!r}: {self.explain(error)}") from None

    @override
    def unload(self) -> None:
        self._runner = None

    @override
    def runners(self, case: Case) -> dict[Variant, Runner]:
        prompt = self._prompt_of(case.prompt or 0)
        self._generate(prompt, case.new or 0)  # settles whether its tokens can be followed
        return {"": Requests(case, lambda: self._generate(prompt, case.new or 0))}

    @override
    def explain(self, error: BaseException) -> str:
        """The runner's exceptions say only that it failed; the last line of its log says why."""
        if not isinstance(error, RuntimeError):
            return super().explain(error)
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return ": ".join([super().explain(error), *lines[-1:]])

    def _generate(self, prompt: str, new: int) -> int:
        """Returns the number of tokens in the prompt."""
        self._log.truncate(0)
        self._runner.reset()
        on_token = (lambda _: None) if self._follows_tokens else None
        counts: list[int] = []
        config = self._engine.GenerationConfig(echo=False, max_new_tokens=new, temperature=0)
        try:
            self._runner.generate(
                prompt, config, on_token, lambda stats: counts.append(stats.num_prompt_tokens)
            )
        except UnicodeDecodeError:
            if not self._follows_tokens:
                raise
            # Part of a character cannot reach Python, which leaves the runner's coarser stamps.
            self._follows_tokens = False
            return self._generate(prompt, new)
        return counts[0]

    def _prompt_of(self, tokens: int) -> str:
        """The runner takes only text, and cannot be told to pass over an end token.

        So this is the alphabet again and again, which a model goes on repeating, cut to size.
        """
        length = tokens  # no more tokens than characters, so the first guess fits the context
        for _ in range(MAX_GUESSES):
            letters = itertools.cycle(" ".join(string.ascii_lowercase) + " ")
            text = "".join(itertools.islice(letters, length))
            if (counted := self._generate(text, 1)) == tokens:
                break
            length = max(1, length + round((tokens - counted) * max(1, length / counted)))
        return text


def _divert_native_output() -> Any:
    """The runner prints all that it generates, and some fifteen lines of log for each request."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="replace")
    log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - open as long as the process
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(log.fileno(), 2)
    return log
