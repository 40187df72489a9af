"""The boundary at which an internal error stops: it is logged once and counted."""

import functools
import os
import traceback
from collections import deque
from collections.abc import Callable
from typing import Literal

from otel_llmstats.utils import stderr
from otel_llmstats.utils.text import escape_control_characters
from otel_llmstats.utils.threads import get_thread_id

DropReason = Literal[
    "internal_error",
    "queue_full",
    "span_export",
    "metric_export",
    "stderr_full",
    "gpu_overflow",
    "gpu_graph_capture",
    "gpu_untimed",
]

MAX_WARNINGS = 100

internal_errors: deque[str] = deque(maxlen=100)  # types and locations, for tests to inspect
_warnings: set[str] = set()
# The key includes the process id, so that a forked child does not repeat its parent's counts, and
# the thread id, so that no lock is needed.
_drop_counts: dict[tuple[int, int, str], int] = {}


def warn_once(message: str, *, key: str | None = None) -> None:
    if (key or message) not in _warnings and len(_warnings) < MAX_WARNINGS:
        _warnings.add(key or message)
        stderr.write_stderr(f"llmstats warning  {escape_control_characters(message)}")


def record_drop(reason: DropReason, count: int = 1) -> None:
    key = os.getpid(), get_thread_id(), reason
    _drop_counts.setdefault(key, 0)
    _drop_counts[key] += count


def get_drop_counts() -> dict[str, int]:
    totals: dict[str, int] = {}
    for (pid, _, reason), count in _drop_counts.copy().items():
        if pid == os.getpid():
            totals[reason] = totals.get(reason, 0) + count
    return totals


def report_internal_error(error: Exception) -> None:
    """Logs the type and location of `error`. Its message is omitted: it may quote a prompt."""
    locations = [
        f"{os.path.basename(frame.f_code.co_filename)}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    description = f"{type(error).__name__} at {' > '.join(locations[-3:])}"
    internal_errors.append(description)
    record_drop("internal_error")
    warn_once(f"internal error, so some telemetry is missing; the program goes on ({description})")


def call_safely[**P, T](function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
    """Calls `function`. If it raises an `Exception`, reports that and returns None."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        report_internal_error(error)
        return None


def capture_internal_exceptions[**P, T](function: Callable[P, T]) -> Callable[P, T | None]:
    """The decorator form of `call_safely`. It repeats that code to save a call."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            report_internal_error(error)
            return None

    return wrapper
