"""Remembers recent tokenizer calls, so that the one that leads to a request is reported with it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from time import perf_counter_ns
from types import ModuleType
from typing import Any

from otel_llmstats.hooks import context_propagation
from otel_llmstats.instrumentation.dynamo import is_compiling
from otel_llmstats.integrations import wrappers
from otel_llmstats.integrations.registry import patches
from otel_llmstats.records import Phase
from otel_llmstats.utils import errors

MAX_REMEMBERED = 256  # a pipeline tokenizes each prompt of a batch apart


class Call:
    """One tokenizer call: its times and the shape and sum of its result, but no text or ids."""

    def __init__(self, phase: Phase, ids: Any, chat: bool) -> None:
        self.phase = phase
        self.chat = chat
        self.claimed = False
        self.shape = _get_shape(ids)
        self.sum = _sum(ids)
        self.ids: Callable[[], Any] = weakref.ref(ids) if hasattr(ids, "shape") else lambda: None


# True within a tokenizer call or a request, where further calls lead to no request of their own.
muted: ContextVar[bool] = ContextVar("llmstats_tokenizer_muted", default=False)
_recent: ContextVar[tuple[Call, ...]] = ContextVar("llmstats_tokenized", default=())
_chat_hash: ContextVar[int | None] = ContextVar("llmstats_chat_hash", default=None)
context_propagation.propagate_variable(_recent)


def claim(ids: Any) -> list[Call]:
    """The calls that made this tensor. A copy, as on a device, is known by shape and sum."""
    if not (
        calls := [call for call in context_propagation.get_variable(_recent) if not call.claimed]
    ):
        return []
    rows, length = shape = _get_shape(ids)
    found = [call for call in calls if call.ids() is ids]
    if not found and (alike := [call for call in calls if call.shape == shape]):
        total = _sum(ids)  # may wait for the device, as `generate` is about to do anyway
        found = [call for call in alike if call.sum == total][-1:]
    batch = calls[-rows:]
    if not found and 1 < rows == len(batch) and max(call.shape for call in batch) == (1, length):
        found = batch
    for call in found:
        call.claimed = True
    return found


def _get_shape(ids: Any) -> tuple[int, int]:
    if hasattr(ids, "shape"):
        return (ids.shape[0] if len(ids.shape) > 1 else 1), ids.shape[-1]
    if ids and isinstance(ids[0], list):
        return len(ids), max(map(len, ids))
    return 1, len(ids)


def _sum(ids: Any) -> int:
    if not hasattr(ids, "shape"):
        return sum(map(sum, ids)) if ids and isinstance(ids[0], list) else sum(ids)
    return int(ids.sum()) if ids.dtype != object else 0  # numpy's type for rows of unequal length


def _hash_text(text: object) -> int | None:
    first = text[0] if isinstance(text, list) and text else text
    return hash(first) if isinstance(first, str) else None


@errors.capture_internal_exceptions
def _store_result(started_ns: int, text: object, result: Any, *, chat: bool) -> None:
    phase = Phase("tokenize", started_ns, perf_counter_ns())
    ids = result.get("input_ids") if isinstance(result, Mapping) else result
    if (rendered := _hash_text(ids)) is not None:
        _chat_hash.set(rendered)  # a chat rendered as text, to be tokenized next
    elif isinstance(ids, list) or hasattr(ids, "sum"):
        chat = chat or (_chat_hash.get() is not None and _hash_text(text) == _chat_hash.get())
        recent = _recent.get()
        if recent and recent[-1].claimed:
            recent = tuple(call for call in recent if not call.claimed)
        _recent.set((*recent[1 - MAX_REMEMBERED :], Call(phase, ids, chat)))


def _wrap(tokenize: Callable[..., Any], *, chat: bool = False) -> Callable[..., Any]:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or muted.get() or not patches.active:
            return tokenize(self, *args, **kwargs)
        outer = muted.set(True)
        started_ns = perf_counter_ns()
        try:
            result = tokenize(self, *args, **kwargs)
        finally:
            muted.reset(outer)
        _store_result(started_ns, args[0] if args else kwargs.get("text"), result, chat=chat)
        return result

    return wrapper


def patch(module: ModuleType) -> None:
    for method in ("__call__", "encode", "encode_plus", "batch_encode_plus"):
        patches.apply(module, f"PreTrainedTokenizerBase.{method}", _wrap)
    patches.apply(
        module, "PreTrainedTokenizerBase.apply_chat_template", lambda call: _wrap(call, chat=True)
    )


def patch_processors(module: ModuleType) -> None:
    patches.apply(module, "ProcessorMixin.apply_chat_template", wrappers.around(_mark_as_chat))


def _mark_as_chat(_: wrappers.Call) -> Iterator[None]:
    """A processor renders a chat itself, and hands its tokenizer plain text."""
    earlier = _recent.get()
    yield
    for call in set(_recent.get()).difference(earlier):
        call.chat = True
