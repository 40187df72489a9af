"""An exporter that sends the entries of a bounded queue in batches, and counts what it loses."""

import math
import time
from collections.abc import Sequence
from typing import override

from otel_llmstats.exporters.base import Exporter, Retry
from otel_llmstats.exporters.queue import Entry, ExportQueue, count_items
from otel_llmstats.utils import errors, stderr
from otel_llmstats.utils.text import escape_control_characters

MAX_BATCH_BYTES = 2_000_000  # half of gRPC's default message limit
_WAKE_ITEM_COUNT = 4096  # a request costs over a millisecond, whatever its size
_WARNING_INTERVAL_S = 600


class BatchExporter(Exporter):
    def __init__(
        self,
        name: str,
        interval_s: float,
        drop_reason: errors.DropReason,
        max_queue_items: float = math.inf,
        max_batch_items: float = math.inf,
    ) -> None:
        super().__init__(name, interval_s)
        self.queue = ExportQueue(max_queue_items)
        self.max_batch_bytes = MAX_BATCH_BYTES
        self._max_batch_items = max_batch_items
        self._wake_item_count = min(_WAKE_ITEM_COUNT, max_batch_items, max_queue_items / 2)
        self._drop_reason = drop_reason
        self._is_failing = False
        self._warning_time = -math.inf

    def send_batch(self, batch: Sequence[Entry]) -> Retry | bool:
        """Returns false to have the entries sent again at once, with `max_batch_bytes` lowered."""
        raise NotImplementedError

    def enqueue(self, entry: Entry) -> None:
        if dropped_count := self.queue.put(entry):
            self._record_overflow(dropped_count)
        if self.queue.item_count >= self._wake_item_count:
            self.wake()

    @override
    def send(self) -> Retry | None:
        remaining_count = self.queue.item_count  # later entries must not prolong a flush
        while remaining_count > 0 and (
            batch := self.queue.take(self.max_batch_bytes, self._max_batch_items)
        ):
            item_count = count_items(batch)
            try:
                result = self.send_batch(batch)
            except Exception:
                self.record_loss(item_count)
                raise
            if result is True:
                remaining_count -= item_count
                continue
            if dropped_count := self.queue.put_back(batch):
                self._record_overflow(dropped_count)
            if result is not False:
                self.report_failure(result.cause, "will retry")
                return result
        return None

    @override
    def abandon(self) -> None:
        if item_count := count_items(self.queue.take()):
            self.record_loss(item_count)

    def record_loss(self, item_count: int) -> None:
        self.has_lost_data = True
        errors.record_drop(self._drop_reason, item_count)

    def report_success(self) -> None:
        self.last_progress_time = time.monotonic()
        if self._is_failing:
            self._is_failing = False
            stderr.write_stderr(
                f"llmstats notice   exporting {escape_control_characters(self.name)} again"
            )

    def report_failure(self, cause: str, consequence: str) -> None:
        if time.monotonic() - self._warning_time > _WARNING_INTERVAL_S:
            self._is_failing, self._warning_time = True, time.monotonic()
            message = f"cannot export {self.name} ({cause}); {consequence}"
            stderr.write_stderr(f"llmstats warning  {escape_control_characters(message)}")

    def _record_overflow(self, item_count: int) -> None:
        self.record_loss(item_count)
        errors.warn_once(f"the queue of {self.name} is full; its oldest entries are dropped")
