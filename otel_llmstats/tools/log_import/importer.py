"""Reads logs in sequence, and passes each run, load and failure in them to a destination."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from otel_llmstats.records import Labels, LoadRecord, RequestRecord
from otel_llmstats.tools.log_import import crashes, programs
from otel_llmstats.tools.log_import.executorch import ExecuTorchReader
from otel_llmstats.tools.log_import.llama_cpp import LlamaCppReader
from otel_llmstats.tools.log_import.programs import Program
from otel_llmstats.tools.log_import.scanner import Line, Scanner
from otel_llmstats.tools.log_import.source import transcode_utf16
from otel_llmstats.utils import stderr
from otel_llmstats.utils.text import escape_control_characters

EXPECTED_LINES = (
    "ExecuTorch's 'PyTorchObserver {\"prompt_tokens\"...' line or 'Prompt Tokens:' report, "
    "and llama.cpp's 'prompt eval time =' lines, in uncompressed UTF-8 or UTF-16 text"
)
HOLD_S = 2  # in a live log, how long a run waits for another line about it


class Destination(Protocol):
    def __call__(self, record: RequestRecord | LoadRecord, *, dated: bool) -> None: ...


class Importer:
    def __init__(self, destination: Destination, model: str | None = None) -> None:
        self.runs = self.loads = self.failures = self.skipped = self.runs_seen = 0
        self.refusals: dict[str, Program] = {}  # by the name of the log
        self.active_labels: Labels | None = None
        self._destination = destination
        self._name = ""
        self._executorch = ExecuTorchReader(self, model)
        self._llama_cpp = LlamaCppReader(self, model)
        self._readers = self._executorch, self._llama_cpp
        self._program: Program | None = None
        self._runs_seen_at_failure: int | None = None
        self._triggers: dict[bytes, int] = {}
        self._handlers: dict[bytes, Callable[[Line], None]] = {
            **dict.fromkeys(crashes.MARKERS, self._on_crash_line),
            **dict.fromkeys(programs.MARKERS, self._on_signature_line),
        }
        for reader in self._readers:
            self._triggers |= reader.TRIGGERS
            self._handlers |= reader.handlers

    @property
    def peak_memory_mib(self) -> dict[Labels, list[float]]:
        """One value for each process."""
        return self._executorch.peak_memory_mib

    def read(self, name: str, blocks: Iterable[bytes], *, live: bool = False) -> bool:
        """False if the log has no failure and no run, not even one that an earlier log had."""
        self._name, counts_before = name, (self.runs_seen, self.failures)
        self._program = self.active_labels = self._runs_seen_at_failure = None
        scanner = Scanner(self._triggers, self._handlers)
        try:
            for block in transcode_utf16(blocks):
                self._handle(scanner.feed(block))
                if live:
                    self._release(time.monotonic() - HOLD_S)
            self._handle(scanner.finish())
        finally:
            for reader in self._readers:
                reader.end_log(scanner.unbroken_from)
        has_records = (self.runs_seen, self.failures) != counts_before
        if self._program and not has_records:
            self.refusals[name] = self._program
        return has_records

    def finish(self) -> None:
        self._release(math.inf)

    def add(self, record: RequestRecord | LoadRecord, *, dated: bool = False) -> None:
        if isinstance(record, LoadRecord):
            self.loads += 1
        else:
            self.runs += 1
        self._destination(record, dated=dated)

    def start_process(self, labels: Labels) -> None:
        self.active_labels, self._runs_seen_at_failure = labels, None

    def add_failure(self, labels: Labels, error_type: str, *, is_load: bool = False) -> None:
        if self._runs_seen_at_failure == self.runs_seen:  # another line about the same failure
            return
        self._runs_seen_at_failure = self.runs_seen
        self.failures += 1
        record: RequestRecord | LoadRecord
        if is_load:
            record = LoadRecord(labels.provider, labels.model, None, 0, 0, error_type=error_type)
        else:
            record = RequestRecord(labels, None, 0, 0, "error", error_type, timed=False)
        self._destination(record, dated=False)

    def refuse(self, program: Program) -> None:
        self.refusals.setdefault(self._name, program)

    def skip(self, line_number: int, what: str) -> None:
        self.skipped += 1
        where = f"{escape_control_characters(self._name)}, line {line_number}"
        while not stderr.write_stderr(f"llmstats warning  {where}: skipped {what}"):
            stderr.flush_stderr(1)

    def _on_crash_line(self, line: Line) -> None:
        if self.active_labels and (error_type := crashes.parse_error_type(line)):
            self.add_failure(self.active_labels, error_type)

    def _on_signature_line(self, line: Line) -> None:
        if program := programs.identify_program(line):
            self._program = program
            if program.prints_timings:
                self._llama_cpp.unsupported_program = program

    def _handle(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self._handlers[line.marker](line)

    def _release(self, held_before: float) -> None:
        for reader in self._readers:
            reader.release(held_before)
