"""Calls an application's providers in the caller's context: at once, or else from the poller."""

import contextvars
import sys
from collections.abc import Callable
from time import perf_counter_ns
from types import FrameType

from otel_llmstats.device.poller import Poller
from otel_llmstats.hooks.garbage_collection import is_collecting_on_this_thread

STEP_BUDGET_NS = 1_000_000  # what one scheduler step may spend on the providers

# Modules that hold, or call code that holds, the SDK's locks, which are not reentrant.
_LOCKING_MODULES = (
    "opentelemetry.sdk.",
    "otel_llmstats.sdk_compat",
    "otel_llmstats.metrics.application",
    "otel_llmstats.trace.application",
)


def is_provider_call_safe() -> bool:
    """False in a finalizer, and in a signal handler or a callback that has interrupted the SDK."""
    if is_collecting_on_this_thread():
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_LOCKING_MODULES):
            return False
        frame = frame.f_back
    return True


class ProviderCalls:
    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self._step_spent_ns = 0
        self._last_call_ended_ns = 0

    def call[T](
        self, function: Callable[[], T], context: contextvars.Context | None, *, is_scheduled: bool
    ) -> T | None:
        """Returns None if the call was deferred. `context` defaults to the current one."""
        context = contextvars.copy_context() if context is None else context.copy()
        started_ns = perf_counter_ns()
        # The requests of one step end in a burst; a longer interval means that another has begun.
        if is_scheduled and started_ns - self._last_call_ended_ns > STEP_BUDGET_NS:
            self._step_spent_ns = 0
        try:
            if (
                is_scheduled and self._step_spent_ns >= STEP_BUDGET_NS
            ) or not is_provider_call_safe():
                self._poller.defer(lambda: context.run(function))
                return None
            return context.run(function)
        finally:
            if is_scheduled:
                self._last_call_ended_ns = perf_counter_ns()
                self._step_spent_ns += self._last_call_ended_ns - started_ns
