"""`from_pretrained`, and the first move to a device that follows it."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from otel_llmstats.hooks import context_propagation
from otel_llmstats.instrumentation.load import Load
from otel_llmstats.integrations.naming import model_name
from otel_llmstats.integrations.registry import patches
from otel_llmstats.integrations.wrappers import Call, around
from otel_llmstats.utils import errors

PROVIDER = "transformers"

_loading: ContextVar[bool] = ContextVar("llmstats_loading", default=False)
# Settled once: whether a name is a directory depends on the working directory, which may change.
_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_unmoved: weakref.WeakSet[Any] = weakref.WeakSet()


def get_loaded_model_name(model: Any) -> str:
    name = _names.get(model)
    if name is None:
        source = getattr(model.config, "name_or_path", "")
        name = _names[model] = model_name(source) if source else type(model).__name__
    return name


def patch(module: ModuleType) -> None:
    patches.apply(module, "PreTrainedModel.from_pretrained", around(_time_read))
    for method in ("to", "cuda"):
        patches.apply(module, f"PreTrainedModel.{method}", around(_time_move))


def _time_read(call: Call) -> Iterator[None]:
    if _loading.get():  # a composite model loads its parts the same way
        return
    source = call.first("pretrained_model_name_or_path")
    load = Load(PROVIDER, model_name(source) if source else call.owner.__name__)
    load.start(context_propagation.get_parent_context())
    outer = _loading.set(True)
    try:
        yield
    finally:
        _loading.reset(outer)
    if call.error is None:
        model = call.result[0] if isinstance(call.result, tuple) else call.result  # with its info
        _names[model] = load.model
        _unmoved.add(model)
        _describe(load, model)
    load.end(call.error)


def _time_move(call: Call) -> Iterator[None]:
    if (model := call.owner) not in _unmoved:
        return
    device_before = model.device
    load = Load(PROVIDER, get_loaded_model_name(model), "transfer").start(
        context_propagation.get_parent_context()
    )
    yield
    if call.error is not None:
        load.end(call.error)
    elif model.device != device_before:  # else it only changed type, or was there already
        _unmoved.discard(model)
        _describe(load, model)
        load.end()


@errors.capture_internal_exceptions
def _describe(load: Load, model: Any) -> None:
    load.device, load.dtype = model.device, model.dtype
    load.parameters = model.num_parameters()
