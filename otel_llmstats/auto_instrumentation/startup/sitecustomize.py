"""Runs in every Python process under `otel-llmstats run`, whatever its version or environment.

It imports nothing of ours until an engine is imported: even wrapt takes tens of milliseconds.
"""

import atexit
import os
import sys


class _EngineWatcher:
    """An import finder that finds nothing itself, and turns instrumentation on in time."""

    def __init__(self) -> None:
        self._modules = set(os.environ.get("OTEL_LLMSTATS_WATCH", "").split(","))

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in self._modules:
            return None
        self._modules = set()
        try:
            import otel_llmstats

            otel_llmstats.instrument()
        except Exception as error:
            message = (
                f"llmstats warning  {sys.executable} is not instrumented ({error!r}): install "
                "otel-llmstats in the same environment as the program\n"
            )
            if sys.stderr is not None:
                sys.stderr.write(message)
            return None
        import importlib.util

        return importlib.util.find_spec(name)  # again, so that the hooks just added see it


def _clean_up(root_pid: int) -> None:
    """A server's first process may never measure anything, yet it is the last to leave."""
    if os.getpid() == root_pid:
        try:
            from otel_llmstats.exporters.prometheus import directory_locks
        except ImportError:
            return
        directory_locks.remove_stale_directories(exiting_pid=root_pid)


def _run_the_one_we_hide() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() != "true":
    sys.meta_path.insert(0, _EngineWatcher())  # type: ignore[arg-type]
    if os.environ.get("OTEL_LLMSTATS_ROOT_PID") == str(os.getpid()) and any(
        "prometheus" in os.environ.get(name, "").lower()
        for name in ("OTEL_LLMSTATS_EXPORT", "OTEL_METRICS_EXPORTER")
    ):
        atexit.register(_clean_up, os.getpid())
_run_the_one_we_hide()
