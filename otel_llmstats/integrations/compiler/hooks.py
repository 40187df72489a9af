"""Each torch.compile compilation, as a span under the request that it delayed.

Torch enters a `MetricsContext` around each one, and that is what we hook. Its compile callbacks
would not do: `torch._dynamo.reset()` clears them, they end before the facts are in, and they
pass over a compile that overlaps another.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from time import perf_counter_ns
from types import FrameType, ModuleType
from typing import Any

from opentelemetry.context import get_current

from otel_llmstats import catalogue
from otel_llmstats.client import get_started_client
from otel_llmstats.integrations.compiler import counters, frames, reasons
from otel_llmstats.integrations.registry import patches
from otel_llmstats.records import Pause, SpanData
from otel_llmstats.sdk_compat import is_suppressed
from otel_llmstats.trace.spans import omit_none
from otel_llmstats.utils import errors
from otel_llmstats.utils.patching import Function

_open: dict[object, _Compile] = {}  # by torch's context, of which each thread has one
_functions: dict[int, tuple[str, str]] = {}  # by torch's frame id, to name a backward graph


def patch(dynamo: ModuleType) -> None:
    context = "metrics_context.MetricsContext"
    if not (
        hasattr(dynamo.eval_frame, "FrameExecStrategy")
        and patches.apply(dynamo, f"{context}.__exit__", _wrap_exit)
        and patches.apply(dynamo, f"{context}.__enter__", _wrap_enter)
    ):
        errors.warn_once(
            "compiles cannot be watched in this version of torch, and are not reported"
        )
        return
    # A backward graph may be compiled while Dynamo is looking at every frame that runs.
    hooked, evaluator = dynamo.metrics_context.MetricsContext, dynamo.eval_frame
    skip = evaluator.FrameAction.SKIP
    skip_deeply = evaluator.FrameExecStrategy(skip, skip)
    for wrapper, work in ((hooked.__enter__, _begin), (hooked.__exit__, _end)):
        evaluator.skip_code(wrapper.__code__)
        evaluator.set_code_exec_strategy(work.__code__, skip_deeply)


def _wrap_enter(enter: Function) -> Function:
    def wrapper(self: Any) -> Any:
        if patches.active:
            _begin(self, sys._getframe(1))
        return enter(self)

    return wrapper


def _wrap_exit(leave: Function) -> Function:
    def wrapper(self: Any, kind: type | None, *details: Any) -> Any:
        try:
            return leave(self, kind, *details)
        finally:
            _end(self, kind)

    return wrapper


def _begin(context: Any, caller: FrameType) -> None:
    try:
        if not context.in_progress():  # one inside another is part of it
            _open[context] = _Compile(caller)
    except Exception as error:
        errors.report_internal_error(error)


def _end(context: Any, failure: type | None) -> None:
    try:
        if not context.in_progress() and (compilation := _open.pop(context, None)):
            compilation.end(context._metrics, failure)
    except Exception as error:
        errors.report_internal_error(error)


class _Compile:
    def __init__(self, caller: FrameType) -> None:
        self._started_ns = perf_counter_ns()
        self._id = sys.modules["torch._guards"].CompileContext.current_compile_id()
        self._function = frames.get_compiled_function(caller)
        self._request = frames.find_blocked_request(caller)
        self._counters = counters.read()
        utils, code = sys.modules["torch._dynamo.utils"], frames.get_compiled_code(caller)
        self._breaks = _track_new_entries(lambda: utils.graph_break_reasons)
        self._failed_guards = _track_new_entries(lambda: utils.guard_failures.get(code, ()))

    def end(self, metrics: Mapping[str, Any], failure: type | None) -> None:
        ended_ns = perf_counter_ns()
        if is_suppressed(get_current()):
            return
        if "is_forward" not in metrics:  # it never began, as when the recompile limit is reached
            return
        pipeline = get_started_client().pipeline
        pipeline.pauses.append(Pause(ended_ns, self._started_ns, "compile", get_ident()))
        work = counters.since(self._counters)
        recompile = bool(self._id and self._id.frame_compile_id)
        facts = {
            catalogue.RECOMPILE: recompile,
            catalogue.COMPILE_CACHE: work.cache,
            catalogue.FUSIONS: _format_fusions(work.fusions),
            catalogue.COMPILE_ABANDONED: failure.__name__ if failure else None,
            **(self._forward(metrics, failure) if metrics["is_forward"] else self._backward()),
        }
        span = SpanData("compile", self._started_ns, ended_ns, omit_none(facts))
        pipeline.emit_span(span, self._request or get_current())
        duration_s = (ended_ns - self._started_ns) / 1e9
        pipeline.emit_value(
            catalogue.COMPILE_DURATION, duration_s, {catalogue.RECOMPILE: recompile}
        )
        for name, groups in (work.fusions or {}).items():
            pipeline.emit_value(catalogue.COMPILE_FUSIONS, groups, {catalogue.FUSION_PASS: name})

    def _forward(self, metrics: Mapping[str, Any], failure: type | None) -> dict[str, Any]:
        function, location = _functions[self._id.frame_id] = self._function or (
            metrics["co_name"],
            frames.location(metrics["co_filename"], metrics["co_firstlineno"]),
        )
        # A set, since torch may trace a function more than once in one compile.
        breaks = {
            frames.location(line.filename, line.lineno)
            for found in self._breaks()
            for line in found.user_stack[-1:]
        }
        # Torch lists no break where it cannot resume after one, and gives the function up.
        unresumable = failure is not None and failure.__name__ == "Unsupported"
        # One for each earlier graph. The metrics have only the first, which may tell the least.
        guards = self._failed_guards() or filter(None, [metrics.get("recompile_reason")])
        return {
            catalogue.COMPILE_FUNCTION: function,
            catalogue.COMPILE_LOCATION: location,
            catalogue.COMPILE_REASON: reasons.explain(guards) or None,
            catalogue.GRAPH_BREAKS: len(breaks) or int(unresumable),
            catalogue.GRAPH_BREAK_LOCATION: ", ".join(sorted(breaks)) or None,
        }

    def _backward(self) -> dict[str, Any]:
        function, location = _functions.get(self._id and self._id.frame_id, (None, None))
        return {
            catalogue.COMPILE_FUNCTION: function,
            catalogue.COMPILE_LOCATION: location,
            catalogue.COMPILE_BACKWARD: True,
        }


def _track_new_entries(log: Callable[[], Sequence[Any]]) -> Callable[[], Sequence[Any]]:
    """A function that gives the entries that one of torch's lists has gained since now."""
    earlier = len(log())
    return lambda: log()[earlier:]


def _format_fusions(fusions: Mapping[str, int] | None) -> str | None:
    if fusions is None:
        return None
    return ", ".join(f"{name}={groups}" for name, groups in fusions.items()) or "none"
