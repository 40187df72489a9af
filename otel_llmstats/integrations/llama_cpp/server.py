"""`python -m llama_cpp.server`, whose queue is the wait for its one model."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from time import perf_counter_ns
from types import ModuleType
from typing import Any, NamedTuple

from otel_llmstats.instrumentation.request import Request
from otel_llmstats.integrations.registry import patches
from otel_llmstats.utils import errors


class LockWait(NamedTuple):
    """One client's use of the model."""

    arrived_ns: int
    granted_ns: int
    requests: list[Request]


turn: ContextVar[LockWait | None] = ContextVar("llmstats_llama_turn", default=None)


def patch(module: ModuleType) -> None:
    if inspect.isasyncgenfunction(getattr(module, "get_llama_proxy", None)):
        patches.apply(module, "get_llama_proxy", _wrap_get_proxy)
    else:
        errors.warn_once(
            "this version of llama-cpp-python's server queues in another way, so requests are "
            "reported without their wait"
        )


def _wrap_get_proxy(get_proxy: Callable[..., Any]) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        arrived_ns = perf_counter_ns()
        async with contextlib.asynccontextmanager(get_proxy)(*args, **kwargs) as proxy:
            granted = LockWait(arrived_ns, perf_counter_ns(), [])
            turn.set(granted)
            try:
                yield proxy
            finally:
                turn.set(None)
                # The server drops the stream of a client that left, and never closes it.
                for request in granted.requests:
                    request.end(None if request.finish_reason else GeneratorExit())

    return wrapper
