"""The devices that the program uses, and their bounded pools of timing events."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from otel_llmstats.device.accelerator import Accelerator, Event
from otel_llmstats.utils import errors

MAX_EVENTS = 32_768  # in each pool; this bounds the pending work on a device


class EventPool:
    def __init__(self, accelerator: Accelerator, index: int) -> None:
        self.free_events: list[Event] = []
        self._accelerator = accelerator
        self._index = index
        self._created_count = 0

    def record_event(self) -> Event | None:
        """Returns a recorded event, to be put back in `free_events`; or counts a drop."""
        try:
            event = self.free_events.pop()
        except IndexError:
            if self._created_count >= MAX_EVENTS:
                errors.record_drop("gpu_overflow")
                return None
            self._created_count += 1
            event = self._accelerator.create_event()
        if self._accelerator.record(event, self._index):
            return event
        self.free_events.append(event)
        errors.record_drop("gpu_graph_capture")
        return None


class Device:
    def __init__(self, accelerator: Accelerator, index: int) -> None:
        self.name = f"{accelerator.kind}:{index}"
        # Two pools, so that timers cannot use up the events that a request's phases need.
        self.timer_events = EventPool(accelerator, index)
        self.request_events = EventPool(accelerator, index)
        self._accelerator = accelerator
        self._index = index

    def reading_events(self) -> AbstractContextManager[None]:
        return self._accelerator.reading_events(self._index)


class DeviceRegistry:
    def __init__(self) -> None:
        self.accelerator: Accelerator | None = None
        self._has_seen_torch = False
        self._devices: dict[int, Device] = {}

    def get_started_accelerator(self, kind: str | None = None) -> Accelerator | None:
        """The accelerator, if the program has started it and it is of `kind` (any, for None)."""
        accelerator = self.accelerator if self._has_seen_torch else self._detect_accelerator()
        if accelerator is None:
            return None
        return (
            accelerator if kind in (None, accelerator.kind) and accelerator.is_started() else None
        )

    def is_any_in_use(self, kind: str | None) -> bool:
        """Merely asking torch about a GPU starts CUDA, without putting any work there."""
        accelerator = self.get_started_accelerator(kind)
        return accelerator is not None and bool(accelerator.get_indexes_in_use())

    def find_device(self, kind: str | None, index: int | None) -> Device | None:
        """The device, if the program uses it. Without `index`, this thread's current device."""
        if (accelerator := self.get_started_accelerator(kind)) is None:
            return None
        requested = accelerator.get_current_index() if index is None else index
        if (device := self._devices.get(requested)) is None:
            in_use = accelerator.get_indexes_in_use()
            if index is None and len(in_use) == 1:
                requested = in_use[0]  # a program on "cuda:1" need never have made that current
            if requested in in_use:
                device = self._devices.setdefault(requested, Device(accelerator, requested))
        return device

    def _detect_accelerator(self) -> Accelerator | None:
        torch: Any = sys.modules.get("torch")
        if (
            self.accelerator is None
            and torch is not None
            and not getattr(torch.__spec__, "_initializing", False)
        ):
            try:
                self.accelerator = Accelerator.detect(torch)
            finally:
                self._has_seen_torch = True
        return self.accelerator


def parse_device(device: object) -> tuple[str, int | None]:
    """The kind and index in `"cuda:1"`, a `torch.device` or, as for torch, a CUDA index."""
    if isinstance(device, int):
        return "cuda", device
    kind, colon, index = str(device).strip().lower().partition(":")
    if not kind.isidentifier() or (colon and not index.isdecimal()):
        raise ValueError(f"unknown device {device!r}: use a name such as 'cpu', 'cuda' or 'cuda:1'")
    return kind, int(index) if colon else None
