"""The hooks on `TextLLMRunner` and `MultimodalRunner`, whose instances are read-only."""

from __future__ import annotations

import contextlib
import os
import re
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from otel_llmstats.hooks import context_propagation
from otel_llmstats.instrumentation import request
from otel_llmstats.instrumentation.load import Load
from otel_llmstats.integrations.executorch.generation import Generation, Runner
from otel_llmstats.integrations.executorch.stats import PROVIDER
from otel_llmstats.integrations.naming import model_name
from otel_llmstats.integrations.registry import patches
from otel_llmstats.integrations.wrappers import Call, Hook, around
from otel_llmstats.utils import errors

_CONFIG_FIELDS = ("echo", "warming", "max_new_tokens", "seq_len")
_PARAMETERS = {
    "TextLLMRunner": ("prompt", "config", "token_callback", "stats_callback"),
    "MultimodalRunner": ("inputs", "config", "token_callback", "stats_callback"),
}

_runners: weakref.WeakKeyDictionary[Any, Runner] = weakref.WeakKeyDictionary()


def patch(module: ModuleType) -> None:
    if not _is_supported(module):
        errors.warn_once("this version of ExecuTorch has runners that we cannot measure")
        return
    context_propagation.install()
    hooks: dict[str, Hook] = {
        "__init__": _on_runner_created,
        "generate": _time_generate,
        "generate_text": _time_generate_text,
        "prefill": _create_runner_hook(Runner.invalidate_position),
        "reset": _create_runner_hook(Runner.clear),
        "stop": _create_runner_hook(_on_stop),
    }
    for kind in _PARAMETERS:
        for method, hook in hooks.items():
            patches.apply(module, f"{kind}.{method}", around(hook))


def _is_supported(module: ModuleType) -> bool:
    """pybind11 gives a method's signature only in its docstring."""
    for kind, names in _PARAMETERS.items():
        signature = getattr(getattr(module, kind, None), "generate", None).__doc__ or ""
        if tuple(re.findall(r", (\w+): ", signature)[: len(names)]) != names:
            return False
    return all(hasattr(getattr(module, "GenerationConfig", None), it) for it in _CONFIG_FIELDS)


def _get_runner(instance: Any) -> Runner:
    """One that was made before `instrument()` is known only by its class."""
    if instance not in _runners:
        _runners[instance] = Runner(type(instance).__name__, hasattr(instance, "generate_text"))
    return _runners[instance]


def _invalidate_positions() -> None:
    for runner in list(_runners.values()):
        runner.invalidate_position()


patches.on_undo.append(_invalidate_positions)


def _on_stop(runner: Runner) -> None:
    runner.stopped = True


def _create_runner_hook(note: Callable[[Runner], None]) -> Hook:
    def hook(call: Call) -> Iterator[None]:
        note(_get_runner(call.owner))
        yield

    return hook


def _on_runner_created(call: Call) -> Iterator[None]:
    """A runner loads its model on first use, and `Stats` times that. Only a failure shows here."""
    load = Load(PROVIDER, model_name(os.path.abspath(str(call.first("model_path")))))
    load.start(context_propagation.get_parent_context())
    yield
    if call.error is not None:
        load.end(call.error)
    else:
        runner = _get_runner(call.owner)
        runner.model = load.model
        runner.clear()


def _begin(call: Call) -> tuple[Generation, dict[str, Any]] | None:
    """The generation, and the call's arguments by name."""
    runner, args = _get_runner(call.owner), call.args[1:]
    names = _PARAMETERS["MultimodalRunner" if runner.multimodal else "TextLLMRunner"]
    with contextlib.suppress(AttributeError, TypeError):  # a wrong call is the runner's to refuse
        if len(args) <= len(names):
            given = dict.fromkeys(names) | dict(
                **dict(zip(names, args, strict=False)), **call.kwargs
            )
            prompt, config, on_token, *_ = given.values()
            return Generation(runner, prompt, config, sees_tokens=on_token is not None), given
    runner.invalidate_position()
    return None


def _run(generation: Generation, call: Call) -> Iterator[None]:
    outer = request.current_request.set(
        generation.request if generation.request.started_ns else None
    )
    try:
        yield
    finally:
        request.current_request.reset(outer)
    generation.request.end(call.error)


def _time_generate(call: Call) -> Iterator[None]:
    if (begun := _begin(call)) is None:
        return
    generation, given = begun
    their_token, their_stats = given["token_callback"], given["stats_callback"]
    record_token = generation.request.token

    def on_token(piece: str) -> None:
        if generation.echoes:
            generation.echoes = False
        else:
            record_token()
        their_token(piece)

    def on_stats(stats: Any) -> None:
        generation.on_stats(stats)
        if their_stats is not None:
            their_stats(stats)

    given["stats_callback"] = on_stats
    # Never one of our own: with any callback, a token that is half a character fails the run.
    if their_token is not None:
        given["token_callback"] = on_token
    call.args, call.kwargs = (call.owner,), given
    yield from _run(generation, call)


def _time_generate_text(call: Call) -> Iterator[None]:
    """It takes no callbacks, so only its duration and outcome are known."""
    if begun := _begin(call):
        yield from _run(begun[0], call)
