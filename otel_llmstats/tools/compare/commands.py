"""Runs the shell commands of `compare --run`, each with an output file of its own."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from otel_llmstats.tools.errors import UsageError, trying_to

PLACEHOLDER = "{output}"
TERMINATE_TIMEOUT_S = 5


@contextlib.contextmanager
def create_shell_safe_path(directory: Path) -> Iterator[Path]:
    """Yields a path to `directory` that needs no quoting.

    The placeholder may be unquoted, inside either kind of quotes, or in a nested command, so no
    one way of quoting a path is correct. A symlink stands in for a path with special characters.
    """
    if _is_shell_safe(directory := directory.absolute()):
        yield directory
        return
    with tempfile.TemporaryDirectory() as temporary:
        if not _is_shell_safe(link := Path(temporary, "runs")):
            raise UsageError(
                f"both {directory} and the temporary directory have characters that a shell "
                "interprets; pass an --output-directory without them"
            )
        with trying_to("create", link):
            link.symlink_to(directory, target_is_directory=True)
        yield link


def _is_shell_safe(path: Path) -> bool:
    return shlex.quote(path.as_posix()) == path.as_posix()


def run_command(command: str, output: Path, log: Path, timeout_s: float) -> int | None:
    """Returns the exit status, or None after a timeout. Both output streams go to `log`."""
    with trying_to("write", log), log.open("wb") as log_file:
        process = subprocess.Popen(
            command.replace(PLACEHOLDER, output.as_posix()),
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        return process.wait(timeout_s)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.returncode is None:
            _terminate_process_group(process)


def _terminate_process_group(process: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        process.kill()
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(TERMINATE_TIMEOUT_S)
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
