"""The hooks in vLLM's frontend.

vLLM's own logger plug-ins would miss the offline `LLM`, aborts and the caller's trace, and merely
installing one changes every vLLM in the environment.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from time import perf_counter_ns
from types import ModuleType
from typing import Any

from otel_llmstats.hooks import context_propagation
from otel_llmstats.instrumentation.load import Load
from otel_llmstats.integrations.registry import patches
from otel_llmstats.integrations.vllm import chats
from otel_llmstats.integrations.vllm.frontend import (
    PROVIDER,
    CoreRequest,
    Frontend,
    convert_wall_time,
    get_model_name,
)
from otel_llmstats.integrations.wrappers import (
    Call,
    around,
    call_after,
    create_argument_reader,
    warn_on_use,
)
from otel_llmstats.utils import errors
from otel_llmstats.utils.patching import Function, Wrap

_frontends: dict[int, Frontend] = {}  # by the processor's id, since a weak dictionary is slow
_arriving: ContextVar[CoreRequest | None] = ContextVar("llmstats_vllm_request", default=None)
patches.on_undo.append(_frontends.clear)


def patch_async(module: ModuleType) -> None:
    _patch(
        module,
        "AsyncLLM",
        {"EngineCoreClient.make_async_mp_client": around(_enable_event_timestamps)},
    )


def patch_offline(module: ModuleType) -> None:
    needed = {
        "EngineCoreClient.make_client": around(_enable_event_timestamps),
        "LLMEngine.step": around(_on_step),
    }
    _patch(module, "LLMEngine", needed)


def patch_selection(module: ModuleType) -> None:
    patches.apply(module, "resolve_frontend", around(_warn_of_rust))


def _patch(module: ModuleType, engine: str, needed: dict[str, Wrap]) -> None:
    missing = patches.apply_all(
        module,
        {
            "OutputProcessor.add_request": call_after(_find_frontend, _on_added),
            "OutputProcessor.process_outputs": _wrap_process_outputs,
            "OutputProcessor._update_stats_from_finished": call_after(_find_frontend, _on_finished),
            "OutputProcessor.update_scheduler_stats": call_after(_find_frontend, Frontend.on_stats),
            "OutputProcessor.abort_requests": call_after(_find_frontend, _on_aborted),
            "OutputProcessor.propagate_error": call_after(_find_frontend, _on_error),
            f"{engine}.add_request": _wrap_add_request,
            **needed,
        },
    )
    patches.apply(module, f"{engine}.__init__", around(_time_load))
    if missing:
        message = f"this version of vLLM has no {missing}, so its requests are not reported"
        patches.apply(module, f"{engine}.add_request", warn_on_use(message))


def _warn_of_rust(call: Call) -> Iterator[None]:
    yield
    if getattr(call.result, "frontend", None) == "rust":
        errors.warn_once("vLLM's Rust frontend cannot be measured: set VLLM_USE_RUST_FRONTEND=0")


def _enable_event_timestamps(call: Call) -> Iterator[None]:
    """Has the core stamp its events, as for vLLM's own tracing. It starts no logger."""
    if "collect_stats" in call.kwargs:
        call.kwargs["collect_stats"] = True
        yield


def _time_load(call: Call) -> Iterator[None]:
    if call.named("client_addresses"):  # one of several API servers joins an engine that is up
        return
    config = call.named("vllm_config")
    load = Load(PROVIDER, get_model_name(config), device=config.device_config.device_type)
    load.dtype = config.model_config.dtype
    load.start(context_propagation.get_parent_context())
    yield
    load.end(call.error)


def _wrap_add_request(add_request: Function) -> Function:
    """Like `around`, at half the cost: this runs on the event loop with cold caches."""
    read_arguments = create_argument_reader(add_request, "prompt", "params", "trace_headers")

    @errors.capture_internal_exceptions
    def start(args: tuple[Any, ...], kwargs: dict[str, Any]) -> CoreRequest | None:
        return _start_request(args[0], *read_arguments(args, kwargs)) if patches.active else None

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        request = start(args, kwargs)
        try:
            result = add_request(*args, **kwargs)
        except BaseException as error:
            _on_add_returned(request, error)
            raise
        _on_add_returned(request, None)
        return result

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        request = start(args, kwargs)
        try:
            result = await add_request(*args, **kwargs)
        except BaseException as error:
            _on_add_returned(request, error)
            raise
        _on_add_returned(request, None)
        return result

    return async_wrapper if inspect.iscoroutinefunction(add_request) else wrapper


def _start_request(engine: Any, prompt: Any, params: Any, headers: Any) -> CoreRequest | None:
    # Pooling generates nothing, and a prompt that is itself a stream has no single prefill.
    if not hasattr(params, "max_tokens") or hasattr(prompt, "__aiter__"):
        return None
    if (frontend := _frontends.get(key := id(engine.output_processor))) is None:
        frontend = _frontends[key] = Frontend(engine)
        weakref.finalize(engine.output_processor, _frontends.pop, key, None).atexit = False
    if not frontend.is_enabled:
        return None
    labels = frontend.chat_labels if chats.is_chat(prompt) else frontend.completion_labels
    request = CoreRequest(frontend, labels)
    if isinstance(prompt, dict) and (ids := prompt.get("prompt_token_ids")) is not None:
        request.input_tokens = len(ids)  # in case it is refused
    request.start(context_propagation.get_parent_from_headers(headers))
    _arriving.set(request)
    return request


@errors.capture_internal_exceptions
def _on_add_returned(request: CoreRequest | None, error: BaseException | None) -> None:
    if request is not None:
        _arriving.set(None)  # not `reset`: a coroutine may be closed in another context
        if error is not None:
            request.fail(error)
        elif not request.produced:
            request.forget()


def _on_step(call: Call) -> Iterator[None]:
    yield
    if not isinstance(call.error, Exception):  # after Ctrl-C too, the requests can go on
        return
    if frontend := _frontends.get(id(call.owner.output_processor)):
        frontend.fail_all(call.error)


def _wrap_process_outputs(process: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        seen_ns = perf_counter_ns()
        result = process(self, *args, **kwargs)  # first: it takes back tokens past a stop string
        if (frontend := _frontends.get(id(self))) and frontend.sequences:
            try:
                frontend.on_outputs(seen_ns, *args, **kwargs)
            except Exception as error:
                frontend.disable(error)
        return result

    return wrapper


def _find_frontend(args: tuple[Any, ...]) -> Frontend | None:
    frontend = _frontends.get(id(args[0]))
    return frontend if frontend and frontend.is_enabled else None


def _on_added(
    frontend: Frontend, _: None, processor: Any, request: Any, *__: Any, **___: Any
) -> None:
    if arriving := _arriving.get():
        arriving.input_tokens = processor.request_states[request.request_id].prompt_len
        if not arriving.produced:  # its arrival comes before its tokenizing
            arriving.started_ns = min(arriving.started_ns, convert_wall_time(request.arrival_time))
        arriving.sequence_id = request.request_id
        frontend.add(request.request_id, arriving)


def _on_finished(frontend: Frontend, _: Any, __: Any, state: Any, reason: Any, *___: Any) -> None:
    if state.request_id in frontend.sequences:
        frontend.endings.append((state.request_id, reason))


def _on_aborted(frontend: Frontend, aborted: list[str], *_: Any, **__: Any) -> None:
    for sequence_id in aborted:
        frontend.finish(sequence_id, "cancelled")


def _on_error(frontend: Frontend, _: Any, __: Any, error: Exception) -> None:
    frontend.fail_all(error)
