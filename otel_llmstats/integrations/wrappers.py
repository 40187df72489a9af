"""The shapes that a hook takes. Each keeps a failure of ours from the engine's caller."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from otel_llmstats.integrations.registry import patches
from otel_llmstats.utils import errors
from otel_llmstats.utils.patching import Function, Wrap


class Call:
    """One call of a hooked function. A hook may replace its arguments or its result."""

    result: Any = None
    error: BaseException | None = None

    def __init__(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function = function
        self.owner: Any = args[0] if args else None  # a method's `self` or `cls`
        self.args = args
        self.kwargs = kwargs

    def first(self, name: str) -> Any:
        """A method's first argument."""
        return self.args[1] if len(self.args) > 1 else self.kwargs.get(name)

    def named(self, name: str) -> Any:
        """An argument whose index differs between versions of an engine."""
        index = _find_parameter_index(self._function, name)
        return self.args[index] if index < len(self.args) else self.kwargs.get(name)


@functools.cache
def _find_parameter_index(function: Function, name: str) -> int:
    names = list(inspect.signature(function).parameters)
    return names.index(name) if name in names else sys.maxsize


def create_argument_reader(
    function: Function, *names: str
) -> Callable[[tuple[Any, ...], dict[str, Any]], list[Any]]:
    """Returns a function that finds the named arguments in a call of `function`."""
    indexes = [(_find_parameter_index(function, name), name) for name in names]
    return lambda args, kwargs: [
        args[index] if index < len(args) else kwargs.get(name) for index, name in indexes
    ]


Hook = Callable[[Call], Iterator[None]]


def around(hook: Hook) -> Wrap:
    """Runs the original where `hook` yields. A hook that returns before that leaves the call be.

    The original's exception is shown to the hook as `call.error`, and never passes through it.
    """

    def wrap(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not patches.active or not (entered := _enter(hook, original, args, kwargs)):
                return original(*args, **kwargs)
            call, rest = entered
            try:
                call.result = original(*call.args, **call.kwargs)
            except BaseException as error:
                call.error = error
                raise
            finally:
                _finish_hook(call, rest)
            return call.result

        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            if not patches.active or not (entered := _enter(hook, original, args, kwargs)):
                return await original(*args, **kwargs)
            call, rest = entered
            try:
                call.result = await original(*call.args, **call.kwargs)
            except BaseException as error:
                call.error = error
                raise
            finally:
                _finish_hook(call, rest)
            return call.result

        return async_wrapper if inspect.iscoroutinefunction(original) else wrapper

    return wrap


@errors.capture_internal_exceptions
def _enter(
    hook: Hook, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Call, Iterator[None]] | None:
    rest = hook(call := Call(original, args, kwargs))
    for _ in rest:
        return call, rest
    return None


@errors.capture_internal_exceptions
def _finish_hook(call: Call, rest: Iterator[None]) -> None:
    try:
        next(rest, None)
    finally:
        call.error = None  # a cycle through its traceback would keep the caller's tensors alive


class Tracker(Protocol):
    def disable(self, error: Exception) -> None:
        """Called once a step has been missed, after which its figures could be wrong."""


def call_after(find: Callable[[tuple[Any, ...]], Tracker | None], callback: Function) -> Wrap:
    """Calls `note` with what `find` gives for the arguments, the result and the arguments.

    It is lighter than `around`, for hooks that run at every step.
    """

    def wrap(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            follower = None
            try:
                if follower := find(args):
                    callback(follower, result, *args, **kwargs)
            except Exception as error:
                (follower.disable if follower else errors.report_internal_error)(error)
            return result

        return wrapper

    return wrap


def warn_on_use(message: str) -> Wrap:
    def warn(_: Call) -> Iterator[None]:
        errors.warn_once(message)
        yield

    return around(warn)
