"""`transformers serve`, which takes requests in one process and runs the model in another.

The model's process reports them. What only the first knows travels with the request's id.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextvars import ContextVar
from time import perf_counter_ns
from types import ModuleType
from typing import Any

from opentelemetry.context import Context

from otel_llmstats.hooks import context_propagation
from otel_llmstats.integrations.registry import patches
from otel_llmstats.integrations.transformers import pending_requests
from otel_llmstats.integrations.transformers.loading import PROVIDER, get_loaded_model_name
from otel_llmstats.integrations.transformers.pending_requests import PendingRequest
from otel_llmstats.integrations.wrappers import Call, around
from otel_llmstats.records import Labels
from otel_llmstats.utils import errors

_CHAT_PATHS = ("/chat/completions", "/responses")
_scope: ContextVar[dict[str, Any] | None] = ContextVar("llmstats_asgi_scope", default=None)


class RequestId(int):
    """To transformers, and to a model's process that is not instrumented, just the number."""

    operation: str
    trace_headers: dict[str, str]
    sent_ns: int  # the clock is the same for every process of a machine


class _SerialQueue:
    """The pending requests of a runner that takes one request at a time."""

    def __init__(self) -> None:
        self.waiting: dict[int, PendingRequest] = {}
        self.unfinished: dict[int, PendingRequest] = {}
        self.serving: int | None = None

    def finish_serving(self) -> None:
        if self.serving is not None and (
            pending_request := self.unfinished.pop(self.serving, None)
        ):
            pending_request.discard()  # nothing, if it was redeemed

    def start_serving(self, request_id: int) -> None:
        self.serving = request_id
        pending_requests.current.set(self.waiting.pop(request_id, None))


_serial_queue = _SerialQueue()  # a process runs one model


def patch(module: ModuleType) -> None:
    missing = patches.apply_all(
        sys.modules[module.__name__.rpartition(".")[0]].utils,
        {
            "RequestIdMiddleware.__call__": around(_on_scope),
            "GenerateRunner._process_requests": around(_install_queue_hook),
            "GenerateRunner.generate": around(_on_enqueue),
            "GenerateRunner.submit": around(_on_enqueue),
            "GenerateRunner.cancel": around(_on_cancel),
            "CBGenerateRunner.generate": around(_join_batch),
        },
    ) or patches.apply_all(module, {"make_request_id": around(_tag_id)})
    if missing:
        errors.warn_once(
            f"this version of transformers has no {missing}, so the requests of `transformers "
            "serve` are reported only from when the model takes them up"
        )


def _on_scope(call: Call) -> Iterator[None]:
    _scope.set(call.first("scope"))  # each request has a task, and so a context, of its own
    yield


def _tag_id(call: Call) -> Iterator[None]:
    yield
    if type(call.result) is not int:
        return
    scope = _scope.get() or {}
    headers = {
        name.decode(): value.decode("latin-1")
        for name, value in scope.get("headers", ())
        if name in (b"traceparent", b"tracestate")
    }
    tagged = RequestId(call.result)
    tagged.operation = "chat" if scope.get("path", "").endswith(_CHAT_PATHS) else "text_completion"
    tagged.trace_headers = {}
    context_propagation.W3C.inject(
        tagged.trace_headers, context_propagation.get_parent_from_headers(headers)
    )
    tagged.sent_ns = perf_counter_ns()
    call.result = tagged


def _create_pending_request(call: Call) -> PendingRequest | None:
    """Takes the tag off the call's request id, which goes back with every token."""
    if len(call.args) < 3 or not isinstance(call.args[1], RequestId):
        return None
    runner, request_id, job, *rest = call.args
    call.args = runner, int(request_id), job, *rest
    # A job is a prompt, or a function of the model, of which only transcription generates.
    if callable(job) and getattr(job, "__name__", "") != "transcribe":
        return None
    labels = Labels(request_id.operation, PROVIDER, get_loaded_model_name(runner.model))
    pending_request = PendingRequest(labels, str(runner.model.device))
    if not callable(job):
        ids = job["input_ids"]
        pending_request.input_tokens = ids.shape[-1] if hasattr(ids, "shape") else len(ids)
    pending_request.start(context_propagation.W3C.extract(request_id.trace_headers, Context()))
    pending_request.started_ns = min(pending_request.started_ns, request_id.sent_ns)
    return pending_request


def _on_enqueue(call: Call) -> Iterator[None]:
    if pending_request := _create_pending_request(call):
        request_id = call.first("request_id")
        _serial_queue.waiting[request_id] = _serial_queue.unfinished[request_id] = pending_request
    yield


def _install_queue_hook(call: Call) -> Iterator[None]:
    patches.apply(call.owner, "queue.get", around(_on_dequeue))
    yield


def _on_dequeue(call: Call) -> Iterator[None]:
    _serial_queue.finish_serving()
    yield
    if call.error is None:
        _serial_queue.start_serving(call.result[0])


def _on_cancel(call: Call) -> Iterator[None]:
    request_id = call.first("request_id")
    if pending_request := _serial_queue.unfinished.get(request_id):
        pending_request.client_left = True
    yield
    if pending_request := _serial_queue.waiting.pop(
        request_id, None
    ):  # the runner will now pass it over
        pending_request.discard()


def _join_batch(call: Call) -> Iterator[None]:
    outer = pending_requests.current.set(pending_request := _create_pending_request(call))
    try:
        yield
    finally:
        pending_requests.current.reset(outer)
    if pending_request:
        pending_request.fail(call.error)  # nothing, if it was redeemed
