"""The demo's requests: an ordinary transformers program, but for one timer."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Iterator
from typing import Any

from otel_llmstats.api import gpu_timer

PROMPTS = (
    ("What is the capital of France?", 24),
    ("Explain in two sentences why the sky is blue.", 48),
    ("Write a short poem about waiting for a slow computer.", 64),
)

_BACKGROUND = "The river runs past the mill, under the old bridge and out to the sea. "
_LONGEST_PAUSE_S = 1.0


class DeliberateError(Exception):
    """What the demo fails a request with, so that it is not taken for a real fault."""


class _Interruption:
    """A streamer that ends its request with an exception, once there are some tokens."""

    AFTER_TOKENS = 3

    def __init__(self, error: Exception) -> None:
        self._error = error
        self._tokens = itertools.count()  # the prompt comes first

    def put(self, _: object) -> None:
        if next(self._tokens) == self.AFTER_TOKENS:
            raise self._error

    def end(self) -> None:
        pass


def reply(model: Any, tokenizer: Any, prompt: str, new_tokens: int, **options: Any) -> str:
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            return_dict=True,
            return_tensors="pt",
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    output, *_ = model.generate(
        **inputs.to(model.device), max_new_tokens=new_tokens, pad_token_id=pad, **options
    )
    start = 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return str(tokenizer.decode(output[start:], skip_special_tokens=True)).strip()


def traffic(model: Any, tokenizer: Any) -> Iterator[str]:
    """Makes requests of every size and outcome, without end, and describes each in a line."""
    chance = random.Random(0)
    timer = gpu_timer("reply", device=model.device)
    for number in itertools.count(1):
        prompt = _BACKGROUND * chance.choice((0, 0, 1, 3, 6)) + chance.choice(PROMPTS)[0]
        new_tokens, replies = chance.choice((4, 8, 16, 32, 64)), chance.choice((1, 1, 1, 2, 4))
        ending = "answered"
        try:
            with timer:
                options = {"do_sample": True, "num_return_sequences": replies, **_mishap(number)}
                reply(model, tokenizer, prompt, new_tokens, **options)
        except BrokenPipeError:
            ending = "cancelled on purpose"
        except DeliberateError:
            ending = "failed on purpose"
        size = f"{len(prompt.split()):>3} words in, {replies} × up to {new_tokens:>3} tokens"
        yield f"{number:>4}  {size}  {ending}"
        time.sleep(chance.uniform(0, _LONGEST_PAUSE_S))


def _mishap(number: int) -> dict[str, Any]:
    """Options with which one request in ten loses its client, and one in fifty fails."""
    error: Exception
    if number % 10 == 3:
        error = BrokenPipeError()
    elif number % 50 == 5:
        error = DeliberateError()
    else:
        return {}
    return {"streamer": _Interruption(error), "min_new_tokens": _Interruption.AFTER_TOKENS}
