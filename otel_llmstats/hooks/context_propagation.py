"""Carries the caller's trace into the thread that generates for it.

`Thread(target=model.generate)` is the usual way to stream, and a new thread starts with an empty
context. Only our spans use what is carried; the application's own are left as they were.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context, get_current
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_llmstats.hooks.imports import ImportHooks
from otel_llmstats.utils import errors
from otel_llmstats.utils.patching import Patches

_patches = Patches()
_import_hooks = ImportHooks()
W3C = TraceContextTextMapPropagator()
_POOL_MODULE = "concurrent.futures.thread"


class _Origin:
    """What one thread had when it handed work to another."""

    def __init__(self) -> None:
        self.context = _find_context()
        self.variables = {variable: get_variable(variable) for variable in _propagated_variables}
        self.used = False


_propagated_variables: list[ContextVar[Any]] = []
_origins: weakref.WeakKeyDictionary[threading.Thread, _Origin] = weakref.WeakKeyDictionary()


def propagate_variable(variable: ContextVar[Any]) -> None:
    """Has `get_variable` find this variable in the thread that handed over the work."""
    _propagated_variables.append(variable)


def get_variable[T](variable: ContextVar[T]) -> T:
    value = variable.get()
    if not value and (origin := _origins.get(threading.current_thread())):
        return origin.variables.get(variable, value)  # type: ignore[no-any-return]
    return value


def get_parent_context() -> Context:
    """The context in which a request that starts now belongs."""
    if (origin := _origins.get(threading.current_thread())) is None:
        return get_current()
    context = _find_context()
    origin.used = True
    return context


def get_parent_from_headers(headers: Mapping[str, str] | None) -> Context:
    """As `get_parent_context`, unless the request's headers name another trace."""
    current = get_parent_context() if _patches.active else get_current()
    if not headers:
        return current
    given = W3C.extract(headers, current)
    ours, theirs = (trace.get_current_span(it).get_span_context() for it in (current, given))
    return current if ours.trace_id == theirs.trace_id else given


def _find_context() -> Context:
    context = get_current()
    if not trace.get_current_span(context).get_span_context().is_valid:
        origin = _origins.get(threading.current_thread())
        # A thread that outlives the span it was started in goes on to serve other callers.
        if origin and (not origin.used or trace.get_current_span(origin.context).is_recording()):
            return origin.context
    return context


def install() -> None:
    _patches.apply(threading.Thread, "start", _wrap_start)
    _import_hooks.install({_POOL_MODULE: _patch_pool})  # it cannot be imported during exit


def uninstall() -> None:
    _import_hooks.uninstall()
    _patches.undo()


def _patch_pool(module: ModuleType) -> None:
    _patches.apply(module, "ThreadPoolExecutor.submit", _wrap_submit)


@errors.capture_internal_exceptions
def _set_origin(thread: threading.Thread, origin: _Origin | None = None) -> None:
    _origins[thread] = origin or _Origin()


def _wrap_start(start: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(self: threading.Thread, *args: Any, **kwargs: Any) -> Any:
        # A pool's thread serves many callers, so it must not keep the one that made it start.
        pooled = getattr(getattr(self, "_target", None), "__module__", "") == _POOL_MODULE
        if _patches.active and not pooled and type(self).__hash__ is not None:
            _set_origin(self)
        return start(self, *args, **kwargs)

    return wrapper


def _wrap_submit(submit: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        origin = errors.call_safely(_Origin) if _patches.active else None
        # Python 3.14's subclass sends the function to another interpreter.
        if origin is None or type(self).__name__ == "InterpreterPoolExecutor":
            return submit(self, fn, *args, **kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            _set_origin(threading.current_thread(), origin)
            try:
                return fn(*args, **kwargs)
            finally:
                _origins.pop(threading.current_thread(), None)

        return submit(self, run, *args, **kwargs)

    return wrapper
