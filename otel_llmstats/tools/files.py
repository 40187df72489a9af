"""Writes the files that commands make, whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import uuid
from pathlib import Path

from otel_llmstats.tools.errors import trying_to


def check_writable(*paths: Path | None) -> None:
    """Raises what `write` would, before there is anything to lose."""
    for path in filter(None, paths):
        with trying_to("write", path):
            if path.is_dir():
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            if _stream(path) is None:
                draft = _draft_for(path.resolve())
                draft.touch(exist_ok=False)
                draft.unlink()


def write(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, whole."""
    with trying_to("write", path):
        if (stream := _stream(path)) is None:
            _replace(path.resolve(), content)
        else:
            with open(stream, "wb", closefd=stream is path) as file:
                file.write(content)


def _stream(path: Path) -> Path | int | None:
    """What to open for a pipe, a device or our own output, none of which may be replaced."""
    if not path.exists():
        return None
    for descriptor in (1, 2):  # /dev/stdout is a plain file when the shell has redirected it
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None if path.is_file() else path


def _replace(target: Path, content: bytes) -> None:
    draft = _draft_for(target)
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _draft_for(target: Path) -> Path:
    return target.with_name(f".llmstats-{uuid.uuid4().hex}.tmp")
