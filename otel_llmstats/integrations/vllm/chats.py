"""Tells which prompts were rendered from a chat; by the time the engine has them, all are ids."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from types import ModuleType

from otel_llmstats.integrations.registry import patches
from otel_llmstats.integrations.wrappers import Call, around

MAX_REMEMBERED = 4096

# A rendered prompt carries the time at which rendering began, and is known by it.
_arrivals: OrderedDict[float, None] = OrderedDict()


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, dict) and prompt.get("arrival_time") in _arrivals


def _store_result(call: Call) -> Iterator[None]:
    yield
    for prompt in call.result[1] if call.error is None else ():
        _arrivals[prompt["arrival_time"]] = None
    while len(_arrivals) > MAX_REMEMBERED:
        _arrivals.popitem(last=False)


def patch(module: ModuleType) -> None:
    for method in ("render_chat", "render_chat_async"):
        patches.apply(module, f"BaseRenderer.{method}", around(_store_result))
