"""The hooks in `generate` and its decoding loops.

They are on the classes, add no argument to the user's call and never touch the model, so results,
compiled graphs and pickles are as they were. Each does nothing when no request is current.
"""

from __future__ import annotations

from contextvars import ContextVar
from types import ModuleType
from typing import Any, Literal

from otel_llmstats.hooks import context_propagation
from otel_llmstats.instrumentation import request
from otel_llmstats.instrumentation.dynamo import is_compiling
from otel_llmstats.integrations.registry import patches
from otel_llmstats.integrations.transformers import tokenization
from otel_llmstats.integrations.transformers.generation import Generation
from otel_llmstats.integrations.wrappers import call_after
from otel_llmstats.utils import errors
from otel_llmstats.utils.patching import Function, Wrap

# False inside a nested call, such as a draft model's, which is not a request.
_current: ContextVar[Generation | Literal[False] | None] = ContextVar(
    "llmstats_generation", default=None
)


def patch(module: ModuleType) -> None:
    context_propagation.install()
    patches.apply(module, "GenerationMixin.generate", wrap_generate)
    needed: dict[str, Wrap] = {
        "StoppingCriteriaList.__call__": _wrap_criteria,
        "GenerationMixin._has_unfinished_sequences": _wrap_loop_condition,
        "GenerationMixin._get_logits_processor": call_after(current, _on_start),
        "GenerationMixin._update_finished_beams": call_after(current, _on_beams),
    }
    if hasattr(module, "DeferredStopCheck"):
        needed["DeferredStopCheck.__init__"] = call_after(current, _on_deferred)
        needed["DeferredStopCheck.finish"] = call_after(current, _on_stop_check_finished)
    # Last, since it is what turns the others on.
    needed["GenerationMixin._get_stopping_criteria"] = call_after(current, _on_criteria)
    for path, wrap in needed.items():
        if not patches.apply(module, path, wrap):
            errors.warn_once(
                f"this version of transformers has no {path}, so requests are reported without "
                "their phases and output tokens"
            )
            return


def current(_: object) -> Generation | None:
    return (not is_compiling() and _current.get()) or None


def wrap_generate(generate: Function, kind: type[Generation] = Generation) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not patches.active:
            return generate(self, *args, **kwargs)
        enclosing = _current.get()
        if enclosing and enclosing.between_loops and kind is Generation:
            enclosing.restart_loop()
            try:
                return generate(self, *args, **kwargs)
            finally:
                enclosing.between_loops = True
        # The paged cache hands the prompts to continuous batching, which reports each of them.
        if enclosing is None and kwargs.get("cache_implementation") == "paged":
            return generate(self, *args, **kwargs)
        generation = errors.call_safely(kind, self, args, kwargs) if enclosing is None else None
        outer = _current.set(generation or False)
        outer_muted = tokenization.muted.set(True)
        outer_request = request.current_request.set(generation.request) if generation else None
        try:
            result = generate(self, *args, **kwargs)
        except BaseException as error:
            if generation:
                generation.end(error)
            raise
        finally:
            if outer_request:
                request.current_request.reset(outer_request)
            tokenization.muted.reset(outer_muted)
            _current.reset(outer)
        if generation:
            generation.end(None)
        return result

    return wrapper


def _wrap_criteria(check: Function) -> Function:
    def wrapper(self: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        generation = not is_compiling() and _current.get()
        if not generation or self is not generation.criteria or generation.is_idle:
            return check(self, input_ids, *args, **kwargs)
        criteria = self
        verdicts: list[Any] | None = None
        try:
            length = input_ids.shape[1]
            if length >= generation.limit_from:
                verdicts = []
                criteria = type(self)(generation.wrap_criteria(verdicts))
        except Exception as error:
            generation.disable(error)
            return check(self, input_ids, *args, **kwargs)
        done = check(criteria, input_ids, *args, **kwargs)
        # Assisted decoding also checks its drafts; the last check of a turn is the real one.
        generation.step = length, done, verdicts, input_ids if generation.has_beams else None
        return done

    return wrapper


def _wrap_loop_condition(has_unfinished: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        has_more_steps = has_unfinished(*args, **kwargs)
        if not is_compiling() and (generation := _current.get()) and generation.step:
            try:
                generation.end_step(generation.step)
                if args[2] and args[1]:  # synced GPUs: finished, it turns until the others are
                    generation.is_idle = True
            except Exception as error:
                generation.disable(error)
        return has_more_steps

    return wrapper


def _on_start(generation: Generation, _: Any, /, *__: Any, **given: Any) -> None:
    if "generation_config" in given and "input_ids_seq_length" in given:
        config, length = given["generation_config"], given["input_ids_seq_length"]
        generation.record_start(config, length, given.get("model_kwargs"))


def _on_criteria(generation: Generation, criteria: Any, /, *_: Any, **__: Any) -> None:
    generation.record_criteria(criteria)


def _on_beams(generation: Generation, finished: Any, /, *_: Any, **__: Any) -> None:
    generation.finished_beams = finished


def _on_deferred(generation: Generation, /, *_: Any, **__: Any) -> None:
    generation.deferred = True


def _on_stop_check_finished(
    generation: Generation, undone_steps: int, /, *_: Any, **__: Any
) -> None:
    if generation.criteria is not None:
        generation.finish_stop_check(undone_steps)
