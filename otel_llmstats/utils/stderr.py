"""Writes to stderr from a dedicated thread, so that a blocked stderr stalls nothing else."""

import atexit
import contextlib
import os
import sys
from collections import deque
from typing import Any

from otel_llmstats.utils import threads

MAX_QUEUED_LINES = 10_000


class _Writer:
    def __init__(self) -> None:
        self.queue: deque[str | threads.Latch] = deque()
        self._wakeup = threads.Event()
        self._has_thread = threads.start_thread(self._run)
        atexit.register(flush_stderr, 0.1)  # so that a warning just before exit still appears

    def put(self, item: str | threads.Latch) -> None:
        self.queue.append(item)
        if self._has_thread:
            self._wakeup.set()
        else:
            self._write_queued()

    def _run(self) -> None:
        while self._wakeup.wait(None):
            self._write_queued()

    def _write_queued(self) -> None:
        while self.queue:
            if not isinstance(self.queue[0], str):
                self.queue.popleft().set()  # type: ignore[union-attr]
                continue
            lines: list[Any] = []
            while self.queue and isinstance(self.queue[0], str) and len(lines) < 16:
                lines.append(self.queue.popleft())
            with contextlib.suppress(Exception):  # there is nowhere to report a broken stderr
                _write_text("".join(lines))


_writers: dict[int, _Writer] = {}  # by process id, so that a forked child starts its own thread


def start_writer_thread() -> _Writer:
    """Python 3.12 starts no thread during exit, so code that prints then calls this earlier."""
    return _writers.get(pid := os.getpid()) or _writers.setdefault(pid, _Writer())


def write_stderr(text: str) -> bool:
    """Queues `text` and a newline. Returns false if the queue is full."""
    writer = start_writer_thread()
    if len(writer.queue) >= MAX_QUEUED_LINES:
        return False
    writer.put(text + "\n")
    return True


def flush_stderr(timeout_s: float) -> bool:
    """Waits until all text queued so far is written."""
    if (writer := _writers.get(os.getpid())) is None:
        return True
    writer.put(written := threads.Latch())
    return written.wait(timeout_s)


def _write_text(text: str) -> None:
    stream: Any = sys.stderr
    original: Any = sys.__stderr__
    if stream is not original:
        stream.write(text)
        stream.flush()
        return
    # Bypasses the buffer: a thread that is blocked in it aborts the interpreter at exit.
    data = text.encode(stream.encoding, "replace")
    with open(stream.fileno(), "wb", buffering=0, closefd=False) as raw:  # suits Windows' console
        while data and (written_count := raw.write(data)):
            data = data[written_count:]
