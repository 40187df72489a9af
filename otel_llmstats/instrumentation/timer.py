"""`gpu_timer`: records an event at both ends of a region, which the poller reads later."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable
from sys import _getframe
from threading import get_ident
from time import perf_counter_ns
from types import FrameType
from typing import Any, NamedTuple, Self, cast, override

from opentelemetry import trace
from opentelemetry.context import Context, get_current

from otel_llmstats import catalogue, config
from otel_llmstats.active_requests import ActiveRequest
from otel_llmstats.client import Client, get_started_client
from otel_llmstats.device.devices import parse_device
from otel_llmstats.instrumentation import dynamo
from otel_llmstats.instrumentation.dynamo import is_compiling
from otel_llmstats.instrumentation.request import current_request
from otel_llmstats.records import SpanData
from otel_llmstats.sdk_compat import is_suppressed
from otel_llmstats.utils import errors
from otel_llmstats.utils.text import sanitize_text

MAX_SPANS_PER_PARENT = 128

is_in_use = False  # until then, a stream need not make its request current for each item

_span_counts: weakref.WeakKeyDictionary[trace.Span, int] = weakref.WeakKeyDictionary()
_UNTIMED = object()

type Parent = ActiveRequest | Context


class Timing(NamedTuple):
    """One result of a `gpu_timer`, as its callback receives it."""

    name: str
    device: str
    duration_s: float


type Callback = Callable[[Timing], object]


def gpu_timer(
    name: str, *, device: object = None, spans: bool = True, callback: Callback | None = None
) -> "Timer":
    """Times a region on its device's current stream, without ever waiting for the device.

    It is a context manager and a decorator; one timer may be nested, and shared by threads and
    tasks. Without `device` it uses the current accelerator if the program has started one, and
    otherwise the host's clock. `callback` receives each `Timing` on a background thread. Inside
    code that torch.compile traces, it does nothing.
    """
    if is_compiling():
        return contextlib.nullcontext()  # type: ignore[return-value]
    return Timer(name, device, spans, callback)


class Timer:
    def __init__(self, name: str, device: object, spans: bool, callback: Callback | None) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError("a timer's name must be a string that is not empty: gpu_timer('name')")
        self.name = sanitize_text(name)
        self.callback = callback
        self._has_spans = spans
        self._kind: str | None
        self._index: int | None
        self._kind, self._index = (None, None) if device is None else parse_device(device)
        # By the frame of the `with` statement, which threads, tasks and interleaved generators
        # never share. Each entry links to the one that it is nested in.
        self._open_regions: dict[FrameType, tuple[Any, ...]] = {}
        _install_dynamo_patch()

    def __enter__(self) -> Self:
        if is_compiling():
            return self
        global is_in_use
        is_in_use = True
        frame = _getframe(1)
        client, device, start, parent = None, None, _UNTIMED, None
        try:
            client, context = get_started_client(), get_current()
            if not (client.is_disabled or (context and is_suppressed(context))):
                if not dynamo.is_installed():  # after `uninstrument`
                    _install_dynamo_patch()
                if self._has_spans:
                    parent = _claim_parent(client, context)
                device = client.devices.find_device(self._kind, self._index)
                start = (device.timer_events.record_event() or _UNTIMED) if device else None
        except Exception as error:
            errors.report_internal_error(error)
        outer = self._open_regions.get(frame)
        region = client, device, start, parent, get_ident(), outer, perf_counter_ns()
        self._open_regions[frame] = region
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if is_compiling():
            return
        ended_ns = perf_counter_ns()
        try:
            frame: FrameType | None = _getframe(1)
            if frame not in self._open_regions:
                frame = self._find_newest_frame()
            if frame is None:
                errors.record_drop("gpu_untimed")
                return
            client, device, start, parent, _, outer, started_ns = self._open_regions.pop(frame)
            if outer is not None:
                self._open_regions[frame] = outer
            if start is _UNTIMED:
                return
            on_result = None
            if parent is not None or self.callback is not None:
                on_result = functools.partial(self._on_result, client, parent, started_ns)
            if device is not None:
                if (end := device.timer_events.record_event()) is None:
                    device.timer_events.free_events.append(start)
                else:
                    client.regions.add((self.name, device, start, end, ended_ns, on_result))
            elif self._kind == "cpu" or self._is_host_clock_valid(client):
                client.pipeline.emit_timing(self.name, "cpu", ended_ns - started_ns)
                if on_result is not None:
                    on_result("cpu", ended_ns - started_ns, is_on_caller=True)
            else:
                errors.record_drop("gpu_untimed")
        except Exception as internal_error:
            errors.report_internal_error(internal_error)

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("gpu_timer cannot decorate a generator: use `with` inside it")

        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def sync_wrapper(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        wrapper = async_wrapper if inspect.iscoroutinefunction(function) else sync_wrapper
        # Its own code object: torch.compile limits how often any one of those is compiled.
        wrapper.__code__ = wrapper.__code__.replace()
        return cast(F, functools.wraps(function)(wrapper))

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open_regions": {}}  # so that a module that holds a timer pickles

    def _on_result(
        self,
        client: Client,
        parent: Parent | None,
        started_ns: int,
        device: str,
        duration_ns: int,
        *,
        is_on_caller: bool = False,
    ) -> None:
        if parent is not None:
            attributes = {catalogue.TIMER_NAME: self.name, catalogue.DEVICE: device}
            span = SpanData(f"gpu {self.name}", started_ns, started_ns + duration_ns, attributes)
            client.pipeline.emit_span(span, parent)
        if self.callback is not None:
            timing = Timing(self.name, device, duration_ns / 1e9)
            if is_on_caller:
                client.poller.defer(functools.partial(_run_callback, self.callback, timing))
            else:
                _run_callback(self.callback, timing)

    def _is_host_clock_valid(self, client: Client) -> bool:
        """False if an accelerator started inside the region, or is one that we cannot time."""
        if self._kind == "mps":
            errors.warn_once("gpu_timer cannot time MPS without waiting for it, so records nothing")
            return False
        return not client.devices.is_any_in_use(self._kind)

    def _find_newest_frame(self) -> FrameType | None:
        """For a region entered and left from different functions, as `ExitStack` and hooks do."""
        thread = get_ident()
        regions = reversed(list(self._open_regions.items()))
        return next((frame for frame, region in regions if region[4] == thread), None)


@errors.capture_internal_exceptions
def _install_dynamo_patch() -> None:
    if not dynamo.is_installed() and not config.is_sdk_disabled():
        dynamo.install(Timer)


def _run_callback(callback: Callback, timing: Timing) -> None:
    try:
        callback(timing)
    except Exception as error:
        errors.warn_once(f"a gpu_timer callback raised {type(error).__name__}")


def _claim_parent(client: Client, context: Context) -> Parent | None:
    """The parent of this region's span; None if there is none, or it has reached its limit."""
    request = current_request.get()
    if request is not None and request in client.active_requests:
        if request.gpu_span_count >= MAX_SPANS_PER_PARENT:
            request.gpu_spans_omitted += 1
            return None
        request.gpu_span_count += 1
        return request
    if not context:
        return None
    span = trace.get_current_span(context)
    if not span.get_span_context().trace_flags.sampled:
        return None
    count = _span_counts[span] = _span_counts.get(span, 0) + 1
    if count <= MAX_SPANS_PER_PARENT:
        return context
    if span.is_recording():
        span.set_attribute(catalogue.GPU_SPANS_OMITTED, count - MAX_SPANS_PER_PARENT)
    return None
