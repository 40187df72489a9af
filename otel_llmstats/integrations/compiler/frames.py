"""What the stack says as a compile begins: which function it is for, and who is waiting."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from otel_llmstats.instrumentation import stream
from otel_llmstats.instrumentation.request import Request, current_request

_TORCHS_WRAPPER = ("inner", "external_utils.py")  # put around what torch itself defines
_STREAMS = (stream.stream.__code__, stream.async_stream.__code__)


def location(path: str, line: int) -> str:
    return f"{os.path.basename(path)}:{line}"


def get_compiled_code(dynamo: FrameType) -> CodeType | None:
    code = dynamo.f_locals.get("code")
    return code if isinstance(code, CodeType) else None


def get_compiled_function(dynamo: FrameType) -> tuple[str, str] | None:
    """Its name and place, where we can do better than torch, which often names a wrapper."""
    code, arguments = get_compiled_code(dynamo), dynamo.f_locals.get("locals")
    if code is None or not isinstance(arguments, Mapping):
        return None
    if (code.co_name, os.path.basename(code.co_filename)) == _TORCHS_WRAPPER:
        wrapped = arguments.get("fn")
        if inspect.isfunction(wrapped):
            return _describe_function(wrapped.__name__, wrapped)
        if inspect.ismethod(wrapped):
            return _describe_function(
                f"{type(wrapped.__self__).__name__}.{wrapped.__name__}", wrapped
            )
        owner = type(wrapped)
        return _describe_function(f"{owner.__name__}.forward", getattr(owner, "forward", None))
    first = arguments.get(next(iter(code.co_varnames), None))  # `self`, or a decorator's `*args`
    owner = type(first[0] if type(first) is tuple and first else first)
    forward = getattr(owner, "forward", None)
    # Torch names whichever of its decorators it happened to start at.
    layer = inspect.unwrap(forward or object, stop=lambda it: getattr(it, "__code__", None) is code)
    if getattr(layer, "__code__", None) is code:
        return _describe_function(f"{owner.__name__}.forward", forward)
    return None


def _describe_function(name: str, function: Any) -> tuple[str, str] | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and (name, location(code.co_filename, code.co_firstlineno))


def find_blocked_request(frame: FrameType) -> Request | None:
    """The innermost, where one runs inside another."""
    return max(_iterate_requests(frame), key=lambda request: request.started_ns, default=None)


def _iterate_requests(frame: FrameType | None) -> Iterator[Request]:
    if (request := current_request.get()) is not None and request.is_active():
        yield request
    while frame is not None:
        # To save time on each token, a stream makes its request current only for the first.
        if any(frame.f_code is code for code in _STREAMS):
            yield frame.f_locals["request"]
        frame = frame.f_back
