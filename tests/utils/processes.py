"""Starting programs as a user would, and waiting on them."""

import contextlib
import itertools
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
LLMSTATS = BIN / "otel-llmstats"


def require_program(program):
    """A program that scripts/test installs. Its absence is a skip, but in CI a failure."""
    found = shutil.which(program) or (program if os.path.exists(program) else None)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return found


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=60):
    """The condition's first true value. Until the time is up, a network error counts as false."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if value := condition():
                return value
        time.sleep(0.05)
    value = condition()
    assert value, f"still {value!r} after {timeout_s} s"
    return value


class Program(subprocess.Popen):
    def __init__(self, command, files, **options):
        self._files = files
        with files[0].open("w") as out, files[1].open("w") as err:
            options = {"stdout": out, "stderr": err, "stdin": subprocess.DEVNULL, **options}
            super().__init__(list(map(str, command)), start_new_session=True, **options)

    @property
    def out(self):
        return self._files[0].read_text(errors="replace")

    @property
    def err(self):
        return self._files[1].read_text(errors="replace")

    def get_lines(self, kind):
        """Our stderr lines of one kind: load, request, warning and so on."""
        return [line for line in self.err.splitlines() if line.startswith(f"llmstats {kind}")]

    def wait_for_output(self, text):
        wait_until(lambda: text in self.out or self.poll() is not None, 120)
        assert text in self.out, self.err
        return self

    def wait_for_exit(self, status=0):
        assert self.wait(240) == status, self.err
        return self


class Programs(contextlib.AbstractContextManager):
    def __init__(self, directory):
        self.directory = directory
        self.tmp = Path(tempfile.mkdtemp())  # short, since it may have to hold a socket
        self._numbers = itertools.count()
        self._started = []

    def write_script(self, code, name=None):
        path = self.directory / (name or f"script_{next(self._numbers)}.py")
        path.write_text(textwrap.dedent(code))
        return path

    def start(self, *command, env=None, **options):
        ambient = {key: value for key, value in os.environ.items() if not key.startswith("OTEL_")}
        env = {**ambient, "TMPDIR": self.tmp, "PYTHONUNBUFFERED": "1", **(env or {})}
        number = next(self._numbers)
        files = [self.directory / f"{stream}_{number}.txt" for stream in ("stdout", "stderr")]
        options = {"cwd": self.directory, "env": {k: str(v) for k, v in env.items()}, **options}
        self._started.append(Program(command, files, **options))
        return self._started[-1]

    def run(self, *command, status=0, **options):
        return self.start(*command, **options).wait_for_exit(status)

    def run_with_terminal(self, *command):
        """Runs `command` with a terminal as its stderr, and returns the bytes written there."""
        controller, terminal = pty.openpty()
        program = self.start(*command, stderr=terminal, env={"TERM": "xterm"})
        os.close(terminal)
        output = b""
        with open(controller, "rb", buffering=0) as file, contextlib.suppress(OSError):
            while block := file.read(4096):
                output += block
        program.wait_for_exit()
        return output

    def run_python(self, code, *arguments, **options):
        return self.run(sys.executable, self.write_script(code), *arguments, **options)

    def __exit__(self, *_):
        for program in self._started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(program.pid, signal.SIGKILL)
            program.wait()
        shutil.rmtree(self.tmp, ignore_errors=True)
        for program in self._started:
            assert "internal error" not in program.err, program.err
