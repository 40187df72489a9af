"""Calls back in a child that Python has forked, and keeps our threads from causing a warning."""

import contextlib
import functools
import os
import re
import threading
import warnings
from collections.abc import Callable

from otel_llmstats.utils import errors, threads

_WARNING_PATTERN = re.compile(r"This process \(pid=\d+\) is multi-threaded, use of fork")
_WARNING_FILTER = ("ignore", _WARNING_PATTERN, DeprecationWarning, None, 0)

_callbacks: list[Callable[[], object]] = []


def install(on_fork_in_child: Callable[[], object]) -> None:
    _callbacks[:] = [on_fork_in_child]
    _register()


def uninstall() -> None:
    """Python cannot unregister a fork hook, so ours stays and does nothing.

    A child then finds out from its process id, at its first measurement.
    """
    _callbacks.clear()
    _remove_warning_filter()


@functools.cache
def _register() -> None:
    threads.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


@errors.capture_internal_exceptions
def _before_fork() -> None:
    """Python warns about a fork in a process with threads. Ours are safe to fork."""
    _remove_warning_filter()
    if _callbacks and _count_application_threads() == 1:
        warnings.filters.insert(0, _WARNING_FILTER)  # type: ignore[attr-defined]


def _after_fork_in_child() -> None:
    for callback in list(_callbacks):
        callback()


def _remove_warning_filter() -> None:
    with contextlib.suppress(ValueError):
        warnings.filters.remove(_WARNING_FILTER)  # type: ignore[attr-defined]


def _count_application_threads() -> int:
    try:
        return len(set(map(int, os.listdir("/proc/self/task"))) - threads.native_ids)
    except FileNotFoundError:
        return threading.active_count()  # which does not include ours
