"""Continuous batching: the manager, and so `generate_batch`. Each prompt is one request."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from time import perf_counter_ns
from types import ModuleType
from typing import Any, override

from otel_llmstats.hooks import context_propagation
from otel_llmstats.integrations.registry import patches
from otel_llmstats.integrations.scheduled import Schedule, ScheduledRequest
from otel_llmstats.integrations.transformers import pending_requests, tokenization
from otel_llmstats.integrations.transformers.loading import PROVIDER, get_loaded_model_name
from otel_llmstats.integrations.wrappers import Call, around, call_after, warn_on_use
from otel_llmstats.records import Labels


class Batcher(Schedule):
    """One manager."""

    step_ns = 0  # when the current step's tokens reached the host; 0 until they have

    def __init__(self, manager: Any) -> None:
        super().__init__(manager.output_router, PROVIDER, get_loaded_model_name(manager.model))
        self._manager = weakref.ref(manager)

    @override
    def get_cache_utilization(self) -> float | None:
        if (processor := getattr(self._manager(), "batch_processor", None)) is None:
            return None
        cache = processor.cache
        # Blocks that are kept only in case a prompt repeats are given up when needed.
        kept = sum(
            len(allocator.ledger.cached_blocks) * allocator.bytes_per_block
            for allocator in cache.cache_allocators.values()
        )
        free = cache.compute_free_capacity() + kept / (cache.num_sectors * cache.bytes_per_sector)
        return max(0.0, 1 - float(free))


class BatchedRequest(ScheduledRequest):
    def __init__(self, batcher: Batcher, device: str, input_ids: Any) -> None:
        tokenized = tokenization.claim(input_ids) if len(input_ids) else []
        chat = any(call.chat for call in tokenized)
        operation = pending_requests.operation("chat" if chat else "text_completion")
        super().__init__(Labels(operation, PROVIDER, batcher.model), device)
        self.batcher = batcher
        self.tokenized_before = tuple(call.phase for call in tokenized)
        self.input_tokens = len(input_ids)


# By output router, which is what a manager and its batch processor have in common.
_batchers: weakref.WeakKeyDictionary[Any, Batcher] = weakref.WeakKeyDictionary()
_arriving: ContextVar[BatchedRequest | None] = ContextVar("llmstats_batched", default=None)
_loop = threading.local()  # `router` is that of the manager whose loop this thread runs
_making = threading.Lock()
patches.on_undo.append(_batchers.clear)


def patch(module: ModuleType) -> None:
    add_request = "ContinuousBatchingManager.add_request"
    missing = patches.apply_all(
        module,
        {
            "ContinuousBatchProcessor.prepare_next_batch": around(_begin_step),
            "Scheduler._schedule_request": call_after(_find_running_batcher, _on_scheduled),
            "Scheduler.add_waiting_request": call_after(_find_running_batcher, _on_waiting),
            "Scheduler.clear_cancelled_requests": call_after(_find_running_batcher, _on_cancelled),
            "RequestState.update_and_check_completion": call_after(
                _find_running_batcher, _on_token
            ),
            "RequestState.__post_init__": call_after(_find_receiving_batcher, _on_new_state),
            "OutputRouter.fail_and_deliver": around(_on_failure),
            add_request: around(_on_request_added),
        },
    )
    if missing:
        message = (
            f"this version of transformers has no {missing}, so requests are not reported "
            "under continuous batching"
        )
        patches.apply(module, add_request, warn_on_use(message))


def _on_request_added(call: Call) -> Iterator[None]:
    manager, input_ids = call.owner, call.first("input_ids")
    if not manager.is_tp_driver:  # the other ranks only follow
        return
    with _making:
        if (batcher := _batchers.get(manager.output_router)) is None:
            batcher = _batchers[manager.output_router] = Batcher(manager)
    if not batcher.is_enabled or not hasattr(input_ids, "__len__"):
        return
    request = BatchedRequest(batcher, str(manager.model.device), input_ids)
    request.start(context_propagation.get_parent_context())
    pending_requests.claim_pending_request(request)
    outer = _arriving.set(request)
    try:
        yield
    finally:
        _arriving.reset(outer)
    if call.result is None:  # it raised, or was refused because the manager is stopping or dead
        request.fail(call.error)
    elif not request.produced:
        request.forget()


def _get_child_ids(state: Any) -> list[str]:
    """The sequences that will be forked from this one at the end of its prefill."""
    return [f"{state.request_id}__child#{number}" for number in range(state.num_children)]


def _find_receiving_batcher(_: object) -> Batcher | None:
    return request.batcher if (request := _arriving.get()) else None


def _on_new_state(batcher: Batcher, _: None, state: Any, *__: Any) -> None:
    """The only moment at which a request has its id, and the loop cannot yet have seen it."""
    if request := _arriving.get():
        for sequence_id in (*_get_child_ids(state), state.request_id):  # as results are ordered
            batcher.add(sequence_id, request)


def _begin_step(call: Call) -> Iterator[None]:
    # The router, not its batcher, which is only made when the first request arrives.
    _loop.router = getattr(call.owner, "output_router", None)
    if batcher := _find_running_batcher(None):
        batcher.step_ns = 0
    yield


def _find_running_batcher(_: object) -> Batcher | None:
    router = getattr(_loop, "router", None)
    return None if router is None else _batchers.get(router)


def _on_scheduled(batcher: Batcher, _: None, __: Any, state: Any, *___: Any) -> None:
    if sequence := batcher.sequences.get(state.request_id):
        request = sequence[0]
        request.state = "running"
        if request.scheduled_ns is None:
            request.scheduled_ns = perf_counter_ns()
            request.record_cached_tokens(state.position_offset)


def _on_waiting(batcher: Batcher, _: None, __: Any, state: Any) -> None:
    if sequence := batcher.sequences.get(state.request_id):
        request, index = sequence
        alone = len(request.produced) == 1
        # A fork that found no room also comes this way, but it has never run.
        if request.produced[index] or (alone and request.scheduled_ns):
            batcher.count_preemptions(1)
            if alone:
                request.state = "waiting"


def _on_cancelled(batcher: Batcher, cancelled: list[Any], _: Any) -> None:
    for state in cancelled:
        for sequence_id in (*_get_child_ids(state), state.request_id):
            batcher.finish(sequence_id, "cancelled")


def _on_token(batcher: Batcher, ended: bool, state: Any, token_id: int, *_: Any) -> None:
    if sequence := batcher.sequences.get(state.request_id):
        request, index = sequence
        batcher.step_ns = batcher.step_ns or perf_counter_ns()
        # A preempted request starts again with what it had produced as part of its prompt.
        produced = len(state.initial_tokens) + len(state.generated_tokens) - request.input_tokens
        if new := produced - request.produced[index]:
            request.deliver(index, new, batcher.step_ns)
        if ended:
            reason = "stop" if token_id in state._eos_token_ids else "length"
            batcher.finish(state.request_id, reason)


def _on_failure(call: Call) -> Iterator[None]:
    """Beforehand, so that a caller who has the result finds it reported."""
    if batcher := _batchers.get(call.owner):
        state = call.named("state")
        for sequence_id in (*_get_child_ids(state), state.request_id):
            batcher.fail(sequence_id, call.named("error"))
    yield
