"""A simulated accelerator whose events finish late, for machines without a real one."""

import contextlib
import threading
import time


class Event:
    def __init__(self, gpu):
        self._gpu, self.at_ns, self.index = gpu, None, None

    def query(self):
        self._gpu.check_reader()
        return self.at_ns <= time.perf_counter_ns() and self.stream not in self._gpu.stuck

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("event not ready")
        return (end.at_ns - self.at_ns) / 1e6


class SimulatedGpu:
    """Stands where `device.accelerator.Accelerator` does, and notes whatever would harm a host."""

    kind = "cuda"

    def __init__(self):
        self.contexts = [0]
        self.current = 0
        self.stream = "default"
        self.stuck = set()  # streams on which nothing finishes
        self.capturing_thread = None
        self.events_made = 0
        self.harm = []
        self._busy_until_ns = {}
        self._readers = []

    def launch(self, seconds):
        """Queues work on the current stream and returns at once, as a kernel launch does."""
        self._busy_until_ns[self.stream] = self._free_at_ns() + round(seconds * 1e9)

    def wait_for(self, at_ns):
        time.sleep(max(0, at_ns - time.perf_counter_ns()) / 1e9)

    def _free_at_ns(self):
        return max(time.perf_counter_ns(), self._busy_until_ns.get(self.stream, 0))

    def check_reader(self):
        if threading.get_ident() not in self._readers:
            self.harm.append("a query from a thread on which it would break a graph capture")

    def is_started(self):
        return bool(self.contexts)

    def get_current_index(self):
        return self.current

    def get_indexes_in_use(self):
        return list(self.contexts)

    def create_event(self):
        self.events_made += 1
        return Event(self)

    def record(self, event, index):
        if index not in self.contexts or event.index not in (None, index):
            self.harm.append(f"touched device {index}")
        if self.capturing_thread == threading.get_ident():
            return False
        event.at_ns, event.index, event.stream = self._free_at_ns(), index, self.stream
        return True

    @contextlib.contextmanager
    def reading_events(self, index):
        self._readers.append(thread := threading.get_ident())
        try:
            yield
        finally:
            self._readers.remove(thread)

    def get_memory_bytes(self, index):
        return {"allocated": 10 + index, "reserved": 20, "peak": 30}

    def get_uuid(self, index):
        return f"card-{index}"
