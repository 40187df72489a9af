"""The hooks on `Llama`. Those below the two calls do nothing when no completion is current."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterator
from time import perf_counter_ns
from types import ModuleType
from typing import Any

from otel_llmstats.hooks import context_propagation
from otel_llmstats.instrumentation.load import Load
from otel_llmstats.integrations.llama_cpp.completion import (
    PROVIDER,
    Completion,
    current,
    get_loaded_model_name,
)
from otel_llmstats.integrations.registry import patches
from otel_llmstats.integrations.wrappers import Call, around
from otel_llmstats.utils import errors
from otel_llmstats.utils.patching import Function

Tokens = Generator[int, Any, None]


def patch(module: ModuleType) -> None:
    context_propagation.install()
    library = getattr(module, "llama_cpp", None)  # the C functions
    calls = {"create_completion": "text_completion", "create_chat_completion": "chat"}
    patches.apply(module, "Llama.__init__", around(functools.partial(_time_load, library)))
    for method, operation in calls.items():
        patches.apply(module, f"Llama.{method}", around(functools.partial(_time_call, operation)))
    needed = [(module.Llama, name) for name in ("tokenize", "eval", "generate")]
    needed += [(library, "llama_model_get_vocab"), (library, "llama_vocab_is_eog")]
    if missing := [name for owner, name in needed if not hasattr(owner, name)]:
        errors.warn_once(
            f"this version of llama-cpp-python has no {missing[0]}, so requests are reported "
            "without their phases"
        )
        return
    patches.apply(module, "Llama.tokenize", around(_time_tokenize))
    patches.apply(module, "Llama.eval", _wrap_eval)
    patches.apply(module, "Llama.generate", around(functools.partial(_wrap_tokens, library)))


def _time_load(library: Any, call: Call) -> Iterator[None]:
    if call.kwargs.get("vocab_only"):
        return
    load = Load(PROVIDER, get_loaded_model_name(call.first("model_path"))).start(
        context_propagation.get_parent_context()
    )
    yield
    if call.error is None:
        _describe(load, call.owner, library)
    load.end(call.error)


@errors.capture_internal_exceptions
def _describe(load: Load, llama: Any, library: Any) -> None:
    load.parameters = library.llama_model_n_params(llama.model)
    if not (llama.model_params.n_gpu_layers and library.llama_supports_gpu_offload()):
        load.device = "cpu"
    file_type = llama.metadata.get("general.file_type")
    for name, number in vars(library).items():
        if name.startswith("LLAMA_FTYPE_") and str(number) == file_type:
            load.dtype = name.split("_", 3)[-1].lower()  # LLAMA_FTYPE_MOSTLY_Q4_K_M is q4_k_m


def _time_call(operation: str, call: Call) -> Iterator[None]:
    outer = current.get()  # a chat handler's or a draft model's own call is not a request
    completion = outer or Completion(call.owner, operation)
    prompt = call.first("prompt") if operation != "chat" else None
    if completion.llama is call.owner and isinstance(prompt, list):
        completion.record_submitted_tokens(len(prompt))
    if outer:
        return
    with completion:
        yield
    if isinstance(call.result, Iterator):
        next(chunks := completion.follow(call.result))
        call.result = chunks
    else:
        completion.record_reply(call.result)
        completion.request.end(call.error)


def _time_tokenize(call: Call) -> Iterator[None]:
    if (completion := current.get()) and completion.llama is call.owner:
        started_ns = perf_counter_ns()
        yield
        completion.record_tokenized(started_ns)


def _wrap_eval(evaluate: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            (completion := current.get())
            and not completion.prefill_seen
            and completion.llama is self
        ):
            completion.record_prefill()
        return evaluate(self, *args, **kwargs)

    return wrapper


def _wrap_tokens(library: Any, call: Call) -> Iterator[None]:
    if (completion := current.get()) and completion.llama is call.owner:
        vocabulary = library.llama_model_get_vocab(completion.llama.model)
        is_end = errors.capture_internal_exceptions(
            functools.partial(library.llama_vocab_is_eog, vocabulary)
        )
        yield
        if call.error is None:
            completion.record_prompt(len(call.first("tokens")))
            call.result = _observe_tokens(call.result, completion, is_end)


def _observe_tokens(tokens: Tokens, completion: Completion, is_end: Callable[[int], Any]) -> Tokens:
    """`usage` leaves out the end token, so the count and the decode phase do too."""
    record_token, sent = completion.request.token, None
    while True:
        try:
            token = tokens.send(sent)
        except StopIteration:
            return
        if is_end(token):
            completion.end_token_ns = completion.end_token_ns or perf_counter_ns()
        else:
            record_token()
        sent = yield token
