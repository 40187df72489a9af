"""Records long garbage collections, and which thread is collecting now."""

import gc
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from operator import itemgetter, sub
from time import perf_counter_ns
from typing import Any

from otel_llmstats.utils.threads import get_thread_id

LONG_COLLECTION_NS = 10_000_000

_collecting_thread: deque[int | None] = deque([None], maxlen=1)
_installed: list[Any] = []


def create_callback(pauses: deque[Any]) -> partial[object]:
    """Creates a `gc.callbacks` entry that appends to `pauses` without running Python code.

    In a Python function, a Ctrl-C that arrived during the collection would be raised, and the
    collector would swallow it. torch.compile would also try to compile the function.
    """
    clock = iter(perf_counter_ns, None)
    latest_start = deque([perf_counter_ns()], maxlen=1)
    starts = map(itemgetter(0), repeat(latest_start))
    is_long = map(LONG_COLLECTION_NS.__le__, map(sub, clock, starts))
    targets = map((deque[Any](maxlen=0), pauses).__getitem__, is_long)
    collections: Iterator[Any] = zip(clock, starts, repeat("gc"), repeat(None))
    set_thread = map(_collecting_thread.append, iter(get_thread_id, None))
    clear_thread = map(_collecting_thread.append, repeat(None))
    on_start = zip(set_thread, map(latest_start.append, clock), strict=False)
    on_stop = zip(map(deque.append, targets, collections), clear_thread, strict=False)

    class Phases:  # reading an attribute advances its iterator by one step
        start = property(partial(next, on_start))
        stop = property(partial(next, on_stop))

    return partial(getattr, Phases())  # called with the phase's name, and a dict as the default


def is_collecting_on_this_thread() -> bool:
    """True in a finalizer that the collector called, which may have interrupted any code."""
    return _collecting_thread[0] == get_thread_id()


def install(pauses: deque[Any]) -> None:
    uninstall()
    _installed.append(callback := create_callback(pauses))
    gc.callbacks.append(callback)


def uninstall() -> None:
    while _installed:
        if (callback := _installed.pop()) in gc.callbacks:
            gc.callbacks.remove(callback)
    _collecting_thread.append(None)
