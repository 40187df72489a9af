"""Starts a command so that every Python process under it is instrumented."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from otel_llmstats.integrations import ENGINES
from otel_llmstats.resources import service


def launch(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Becomes the command, which so has our process id, signals, streams and exit status."""
    startup = str(Path(__file__).with_name("startup"))
    rest = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != startup]
    environment = {
        **os.environ,
        **variables,
        "PYTHONPATH": os.pathsep.join([startup, *rest] if any(rest) else [startup]),
        "OTEL_LLMSTATS_WATCH": ",".join(module for engine in ENGINES for module in engine.hooks),
        service.ROOT_PID: str(service.find_nearest_root_pid()),
    }
    if os.name != "posix":  # there, exec starts a second process and returns at once
        signal.signal(signal.SIGINT, lambda *_: None)
        # By PATH: Windows would look first beside the base interpreter, outside any venv.
        program = shutil.which(command[0]) or command[0]
        return subprocess.call([program, *command[1:]], env=environment)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)
