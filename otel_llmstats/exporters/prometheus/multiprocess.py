"""The private directory through which a service's processes add up their metrics. POSIX only.

Each member rewrites its files `<slot>.<part>`, and holds a lock on byte `<slot>` of the file
`locks`. The kernel releases that lock however the process ends, and a forked child does not inherit
it. A dead member's counts are merged into `retired`, so the directory does not grow.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path

from otel_llmstats.exporters.prometheus import directory_locks
from otel_llmstats.exporters.prometheus.directory_locks import try_lock
from otel_llmstats.exporters.prometheus.merging import merge_points, parse_point, select_cumulative
from otel_llmstats.metrics.points import Point
from otel_llmstats.resources import service
from otel_llmstats.utils.threads import NO_THROTTLE, Throttle

_DIRECTORY_BYTE, _PORT_BYTE, _FIRST_SLOT = 0, 1, 2
_RETIRED, _SCRAPED, _DRAFT_SUFFIX = "retired", "scraped", ".draft"
_POINTS_PER_LINE = 32  # `json` holds the GIL for a whole line


class MultiProcessStore:
    """One process's membership. The locks belong to the process, so callers must serialize."""

    def __init__(self, key: str) -> None:
        directory_locks.remove_stale_directories()
        digest = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16]
        name = f"{directory_locks.get_prefix()}{service.get_root_pid()}-{digest}"
        self._path = Path(tempfile.gettempdir(), name)
        self._slot = _FIRST_SLOT + secrets.randbits(48)
        self._join()
        with contextlib.suppress(OSError), self._lock_directory():
            self._retire_dead_members()  # so that the directory stays small without scrapes

    def refresh(self) -> bool:
        """Returns true if a cleaner of temporary files had removed our files."""
        is_removed = not os.fstat(self._locks).st_nlink
        if is_removed:
            os.close(self._locks)
            self._join()
        os.utime(self._locks)
        return is_removed

    def publish(self, part: str, points: list[Point], throttle: Throttle = NO_THROTTLE) -> None:
        self._write(f"{self._slot}.{part}", [], points, throttle)

    def read_other_members(self, throttle: Throttle = NO_THROTTLE) -> list[list[Point]]:
        """The points of all other members, living and dead."""
        with self._lock_directory():
            with contextlib.suppress(OSError):  # the file system may be full
                self._retire_dead_members()
            retired_slots, retired = self._read(self._path / _RETIRED, throttle)
            groups = [retired]
            for slot in self._list_slots() - {self._slot, *retired_slots}:
                points = self._read_member(slot, throttle)
                groups.append(select_cumulative(points) if self._is_dead(slot) else points)
            return groups

    def has_other_members(self) -> bool:
        """Whether another process has published, or may read what this one publishes."""
        return service.get_root_pid() != os.getpid() or bool(self._list_slots() - {self._slot})

    def is_last_member(self) -> bool:
        return all(self._is_dead(slot) for slot in self._list_slots() - {self._slot})

    def mark_scraped(self) -> None:
        (self._path / _SCRAPED).touch()

    def was_scraped(self) -> bool:
        return (self._path / _SCRAPED).exists()

    def claim_port(self) -> bool:
        """True for exactly one living member, which should then serve the port."""
        return try_lock(self._locks, _PORT_BYTE)

    def leave(self) -> None:
        os.close(self._locks)
        directory_locks.remove_stale_directories(exiting_pid=os.getpid())

    def _join(self) -> None:
        while True:
            self._path.mkdir(mode=0o700, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                self._locks = directory_locks.open_lock_file(self._path)
                fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, self._slot)
                if os.fstat(self._locks).st_nlink:
                    return
                os.close(self._locks)  # the directory was removed before we had the lock

    @contextlib.contextmanager
    def _lock_directory(self) -> Iterator[None]:
        fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, _DIRECTORY_BYTE)
        try:
            yield
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, _DIRECTORY_BYTE)

    def _retire_dead_members(self) -> None:
        if not (dead_slots := set(filter(self._is_dead, self._list_slots()))):
            return
        # The file lists the slots just merged, in case this process dies before it removes them.
        retired_slots, retired = self._read(self._path / _RETIRED)
        if new_slots := dead_slots - set(retired_slots):
            groups = [select_cumulative(self._read_member(slot)) for slot in new_slots]
            self._write(_RETIRED, dead_slots, merge_points([retired, *groups]))
        for slot in dead_slots:
            for path in self._path.glob(f"{slot}.*"):
                path.unlink()

    def _list_slots(self) -> set[int]:
        with contextlib.suppress(FileNotFoundError):
            return {int(it.partition(".")[0]) for it in os.listdir(self._path) if it[0].isdigit()}
        return set()

    def _is_dead(self, slot: int) -> bool:
        if slot == self._slot or not try_lock(self._locks, slot):
            return False
        fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, slot)
        return True

    def _read_member(self, slot: int, throttle: Throttle = NO_THROTTLE) -> list[Point]:
        paths = [path for path in self._path.glob(f"{slot}.*") if path.suffix != _DRAFT_SUFFIX]
        return [point for path in paths for point in self._read(path, throttle)[1]]

    def _read(self, path: Path, throttle: Throttle = NO_THROTTLE) -> tuple[list[int], list[Point]]:
        try:
            slots_line, *lines = path.read_bytes().splitlines()
        except FileNotFoundError:
            return [], []
        points: list[Point] = []
        for line in lines:
            points += filter(None, map(parse_point, json.loads(line)))
            throttle.pause_if_due()
        return json.loads(slots_line), points

    def _write(
        self, name: str, slots: Iterable[int], points: list[Point], throttle: Throttle = NO_THROTTLE
    ) -> None:
        lines = [json.dumps(list(slots))]
        for batch in batched(points, _POINTS_PER_LINE):
            lines.append(json.dumps(batch, separators=(",", ":")))
            throttle.pause_if_due()
        draft = self._path / f"{name}{_DRAFT_SUFFIX}"
        draft.write_text("\n".join(lines))
        draft.replace(self._path / name)
