"""The bounded queue between the threads that emit and one exporter's thread."""

import math
from collections import deque
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from otel_llmstats.utils import threads

MAX_QUEUE_BYTES = 32_000_000

type Entry = tuple[Any, int, int]  # a payload, its size in bytes, and the spans or points in it


def count_bytes(batch: Sequence[Entry]) -> int:
    return sum(map(itemgetter(1), batch))


def count_items(batch: Sequence[Entry]) -> int:
    return sum(map(itemgetter(2), batch))


class ExportQueue:
    """When it is full, the oldest entries are dropped. Every method is reentrant."""

    def __init__(self, max_item_count: float = math.inf) -> None:
        self.item_count = 0
        self._byte_count = 0
        self._max_item_count = max_item_count
        self._entries: deque[Entry] = deque()
        self._lock = threads.RLock()

    def put(self, entry: Entry) -> int:
        """Returns the number of items dropped to make room."""
        with self._lock:
            self._byte_count += entry[1]
            self.item_count += entry[2]
            self._entries.append(entry)
            if self._byte_count > MAX_QUEUE_BYTES or self.item_count > self._max_item_count:
                return self._drop_excess()
        return 0

    def put_back(self, batch: Sequence[Entry]) -> int:
        """Returns a batch to the front of the queue, and the number of items dropped."""
        byte_count, item_count = count_bytes(batch), count_items(batch)
        with self._lock:
            self._byte_count += byte_count
            self.item_count += item_count
            self._entries.extendleft(reversed(batch))
            return self._drop_excess()

    def take(self, max_bytes: float = math.inf, max_item_count: float = math.inf) -> list[Entry]:
        """Removes the oldest entries that fit the limits, and at least one."""
        batch: list[Entry] = []
        entries, byte_count, item_count = self._entries, 0, 0
        # A signal handler that flushes may have interrupted the thread that holds the lock.
        is_locked = self._lock.acquire(timeout=0.2)
        try:
            while entries:
                _, size, count = entries[0]
                if batch and (byte_count + size > max_bytes or item_count + count > max_item_count):
                    break
                batch.append(entries.popleft())
                byte_count += size
                item_count += count
            self._byte_count -= byte_count
            self.item_count -= item_count
        finally:
            if is_locked:
                self._lock.release()
        return batch

    def _drop_excess(self) -> int:
        dropped_count = 0
        while self._entries and (
            self._byte_count > MAX_QUEUE_BYTES or self.item_count > self._max_item_count
        ):
            _, size, count = self._entries.popleft()
            self._byte_count -= size
            self.item_count -= count
            dropped_count += count
        return dropped_count
