"""Calls back when the process exits normally, or through `os._exit`."""

import atexit
import os
import weakref
from collections.abc import Callable
from typing import Any

from otel_llmstats.utils.patching import Function, Patches

type Callback = Callable[[], object]

_patches = Patches()
_on_os_exit: list[Callback] = []
_sentinels: weakref.WeakSet["_LastExitHook"] = weakref.WeakSet()


class _LastExitHook:
    """Runs after every `atexit` hook, including those that were registered before it.

    `atexit` releases its hooks once all have run, also one that was registered during the exit and
    so never ran. Daemon threads are still running at that point.
    """

    def __init__(self, callback: Callback) -> None:
        self._callback = callback

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        self._callback()


def install(on_exit: Callback, on_os_exit: Callback) -> None:
    if not _sentinels:  # multiprocessing clears the hooks in a forked child
        _sentinels.add(sentinel := _LastExitHook(on_exit))
        atexit.register(sentinel)
    _on_os_exit[:] = [on_os_exit]
    _patches.apply(os, "_exit", _wrap_os_exit)  # forked workers end this way, without `atexit`


def register_first(callback: Callback) -> None:
    """Has `callback` run before the `atexit` hooks that exist now."""
    atexit.unregister(callback)
    atexit.register(callback)


def uninstall() -> None:
    """The `atexit` hooks stay, so that what was measured earlier is still delivered."""
    _on_os_exit.clear()
    _patches.undo()


def _wrap_os_exit(os_exit: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            for callback in _on_os_exit:
                callback()
        finally:
            os_exit(*args, **kwargs)

    return wrapper
