"""Recognizes the lines with which a shell or the C++ runtime reports that a process died."""

from __future__ import annotations

import re

from otel_llmstats.tools.log_import.scanner import Line

ASSERTION_FAILURE = "assertion_failure"

_SIGNALS = {
    b"Aborted": "SIGABRT",
    b"Abort trap": "SIGABRT",
    b"Segmentation fault": "SIGSEGV",
    b"Illegal instruction": "SIGILL",
    b"Bus error": "SIGBUS",
    b"Killed": "SIGKILL",
}
_EXCEPTIONS = (b"terminate called after throwing", b"libc++abi: terminating")
MARKERS = (*_SIGNALS, *_EXCEPTIONS)

# Generated text can contain these words, so the whole line must have a shell's format.
_TIMESTAMP = re.compile(r"(\[?[\d:.TZ+-]{8,}\]? +)*")
_SUFFIX = re.compile(r"(: \d+)? *(\(core dumped\))? *")
_PROCESS_ID = re.compile(r"\S: +\d+ $")  # as in "run.sh: line 3: 4021 Killed  ./llama_main"


def parse_error_type(line: Line) -> str | None:
    is_line_start = _TIMESTAMP.fullmatch(line.before.lstrip("\ufeff"))
    if line.marker in _EXCEPTIONS:
        return "uncaught_exception" if is_line_start else None
    if (is_line_start and _SUFFIX.fullmatch(line.after)) or _PROCESS_ID.search(line.before):
        return _SIGNALS[line.marker]
    return None
