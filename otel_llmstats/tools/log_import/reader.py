"""What the readers of the two formats share."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import ClassVar, Protocol

from otel_llmstats.records import Labels, LoadRecord, RequestRecord
from otel_llmstats.tools.log_import.programs import Program
from otel_llmstats.tools.log_import.scanner import Line

UNKNOWN_MODEL = "unknown"
MAX_HELD = 1000  # runs that wait for another line about them
MAX_REMEMBERED = 40_000  # keys, of which a run has three at most


class Sink(Protocol):
    runs_seen: int  # repeats included
    failures: int
    active_labels: Labels | None  # of the process that a crash would belong to

    def add(self, record: RequestRecord | LoadRecord, *, dated: bool = False) -> None:
        """A `dated` record's times are on the device's wall clock; others' on no clock at all."""

    def start_process(self, labels: Labels) -> None: ...

    def add_failure(self, labels: Labels, error_type: str, *, is_load: bool = False) -> None: ...

    def refuse(self, program: Program) -> None: ...

    def skip(self, line_number: int, what: str) -> None: ...


class Reader:
    """Lives through all the logs of an import, so that a run in two of them counts once."""

    TRIGGERS: ClassVar[Mapping[bytes, int]]
    handlers: Mapping[bytes, Callable[[Line], None]]  # by marker

    def __init__(self, sink: Sink, model: str | None) -> None:
        self._sink = sink
        self._given_model = model
        self._seen = Seen()

    def end_log(self, unbroken_from: int) -> None:
        raise NotImplementedError

    def release(self, held_before: float) -> None:
        """Stops waiting for more about the runs held since before this `time.monotonic()`."""
        raise NotImplementedError


class Seen:
    """The latest keys, so that memory stays flat."""

    def __init__(self) -> None:
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return hash(key) in self._hashes

    def add(self, *key: Hashable) -> bool:
        """True if it is new."""
        new = key not in self
        self._hashes[hash(key)] = None
        self._hashes.move_to_end(hash(key))
        if len(self._hashes) > MAX_REMEMBERED:
            self._hashes.popitem(last=False)
        return new

    def take(self, *key: Hashable) -> bool:
        """Forgets it; true if it was there."""
        found = key in self
        self._hashes.pop(hash(key), None)
        return found
