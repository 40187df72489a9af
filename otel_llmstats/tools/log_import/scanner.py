"""Finds the few lines that matter in a large log, without splitting it into lines.

Each search for a string costs a third of what reading the lines would. So only a few `triggers`
are looked for everywhere, and the `markers` of single lines only near those and at both ends.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

BEHIND_BYTES = 4096  # how far back from a trigger the markers are looked for
_PREFIX_BYTES, _REST_BYTES = 512, 4096  # as much of a line as is read, around its marker

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_REST_OF_LINE = re.compile(rb"[^\r\n]*")


class Line(NamedTuple):
    number: int
    marker: bytes
    before: str
    after: str

    @property
    def text(self) -> str:
        return f"{self.before}{self.marker.decode()}{self.after}"


class Scanner:
    """`triggers` gives, for each, how many bytes after it belong to its neighbourhood."""

    def __init__(self, triggers: Mapping[bytes, int], markers: Collection[bytes]) -> None:
        self._triggers, self._markers = triggers, markers
        self.unbroken_from = 1  # no marker was passed over from this line on
        self._data = b""
        self._number = 1
        # Offsets in `_data`: how far each job has come, and how far the last neighbourhood goes.
        self._triggers_to = self._markers_to = self._counted_to = 0
        self._reach = BEHIND_BYTES

    def feed(self, block: bytes) -> Iterator[Line]:
        data = self._data + block
        if b"\xa0" in block:  # a log that was copied from a web page has no-break spaces
            data = data.replace("\N{NO-BREAK SPACE}".encode(), b" ")
        self._data = data
        whole_to = max(data.rfind(b"\n") + 1, len(data) - _REST_BYTES, self._triggers_to)
        yield from self._scan(whole_to, [])
        self._drop(max(0, whole_to - BEHIND_BYTES - _PREFIX_BYTES))

    def finish(self) -> Iterator[Line]:
        end = len(self._data)
        return self._scan(end, [(end - BEHIND_BYTES, end)])

    def _scan(self, limit: int, windows: list[tuple[int, int]]) -> Iterator[Line]:
        windows.append((self._markers_to, self._reach))
        for at, trigger in self._find(self._triggers, self._triggers_to, limit):
            windows.append((at - BEHIND_BYTES, at + len(trigger) + self._triggers[trigger]))
        self._triggers_to = limit
        for start, end in sorted(windows):
            if start > self._markers_to:
                self.unbroken_from = self._line_number(start)
                self._markers_to = start
            self._reach = max(self._reach, end)
            stop = min(self._reach, limit)
            for at, marker in self._find(self._markers, self._markers_to, stop):
                yield self._line(at, marker)
            self._markers_to = max(self._markers_to, stop)

    def _find(self, needles: Collection[bytes], start: int, stop: int) -> list[tuple[int, bytes]]:
        found = []
        for needle in needles if start < stop else ():
            at, end = start - 1, stop + len(needle) - 1
            while (at := self._data.find(needle, at + 1, end)) >= 0:
                found.append((at, needle))
        return sorted(found)

    def _line(self, at: int, marker: bytes) -> Line:
        before = self._data[max(0, at - _PREFIX_BYTES) : at]
        before = before.rpartition(b"\n")[2].rpartition(b"\r")[2]
        rest = _REST_OF_LINE.match(self._data, at + len(marker), at + _REST_BYTES)
        assert rest
        return Line(self._line_number(at), marker, _plain(before), _plain(rest[0]))

    def _line_number(self, at: int) -> int:
        if at > self._counted_to:
            passed = self._data[self._counted_to : at]
            self._number += len(passed) - len(passed.replace(b"\n", b""))  # twice `count`'s speed
            self._counted_to = at
        return self._number

    def _drop(self, size: int) -> None:
        self._line_number(size)
        self._data = self._data[size:]
        self._triggers_to -= size
        self._markers_to -= size
        self._counted_to -= size
        self._reach -= size


def _plain(text: bytes) -> str:
    return _COLOUR.sub("", text.decode(errors="replace"))
