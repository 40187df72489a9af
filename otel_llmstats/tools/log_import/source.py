"""A log's bytes, from a file or from a pipe that may stay open for hours."""

from __future__ import annotations

import codecs
import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Iterable, Iterator
from queue import Empty, Queue

from otel_llmstats.tools.errors import UsageError, trying_to
from otel_llmstats.utils import threads

BLOCK_BYTES = 65_536  # with much more, malloc maps fresh pages for each copy of a block
_PAUSE_S = 0.25


def transcode_utf16(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Converts a log with a UTF-16 byte-order mark, as Windows PowerShell writes it, to UTF-8."""
    blocks = iter(blocks)
    first = next(filter(None, blocks), b"")
    blocks = itertools.chain([first], blocks)
    if first[:2] not in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return blocks
    decoder = codecs.getincrementaldecoder("utf-16")("replace")
    return (decoder.decode(block).encode() for block in blocks)


class Source:
    """Raises at once for a log that cannot be read. `-` is standard input."""

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == "-" else path
        self._file = 0 if path == "-" else path
        with trying_to("read", self.name):
            self.status = os.stat(self._file)
            if stat.S_ISDIR(self.status.st_mode):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            if path != "-" and not os.access(path, os.R_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        self.live = not stat.S_ISREG(self.status.st_mode)

    def blocks(self) -> Iterator[bytes]:
        """A pipe gives an empty block now and then, while it has nothing to say."""
        return self._read_on_a_thread() if self.live else self._read()

    def _read(self) -> Iterator[bytes]:
        # Unbuffered, to take what has come; and a thread stuck in a buffer aborts Python's exit.
        with (
            trying_to("read", self.name),
            open(self._file, "rb", buffering=0, closefd=self._file != 0) as file,
        ):
            while block := file.read(BLOCK_BYTES):
                yield block

    def _read_on_a_thread(self) -> Iterator[bytes]:
        arrived: Queue[bytes | UsageError | None] = Queue(maxsize=32)

        def read() -> None:
            try:
                for block in self._read():
                    arrived.put(block)
            except UsageError as error:
                arrived.put(error)
            arrived.put(None)

        threads.start_thread(read)
        while True:
            block: bytes | UsageError | None = b""
            with contextlib.suppress(Empty):
                block = arrived.get(timeout=_PAUSE_S)
            if block is None:
                return
            if isinstance(block, UsageError):
                raise block
            yield block
