"""The arguments that name files to write, and printing a report."""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
from pathlib import Path

PLOT_TYPES = (".png", ".svg", ".pdf")


def plot_file(text: str) -> Path:
    if Path(text).suffix.lower() not in PLOT_TYPES:
        raise argparse.ArgumentTypeError(f"{text!r} must end in one of {', '.join(PLOT_TYPES)}")
    return Path(text)


def records_file(text: str) -> Path:
    if text == "-":
        raise argparse.ArgumentTypeError("give a file's name, or /dev/stdout")
    return Path(text)


def show(text: str) -> None:
    """Prints a report. Neither a narrow encoding nor `| head` may change the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        if sys.stdout.closed:
            return
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(f"{text}\n", end="", flush=True)  # at once, so that no line of ours lands inside it
    except BrokenPipeError:
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.close()
