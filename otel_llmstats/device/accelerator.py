"""The interface between this package and a device: everything that it asks of torch."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

_CAPTURE_MODE_RELAXED = 2  # the same in CUDA's driver and in HIP


class Event(Protocol):
    def query(self) -> bool: ...
    def elapsed_time(self, end: Any, /) -> float: ...


class Accelerator:
    """The kind of device that torch was built for. Nothing here starts it or waits for it."""

    def __init__(self, torch: Any, kind: str) -> None:
        self.kind = kind
        self._torch = torch
        self._module = module = torch.get_device_module(kind)
        self.is_started: Callable[[], bool] = module.is_initialized
        self.get_current_index: Callable[[], int] = torch.accelerator.current_device_index
        self._is_capturing = getattr(module, "is_current_stream_capturing", lambda: False)

    @classmethod
    def detect(cls, torch: Any) -> Self | None:
        # Before 2.7 the question itself woke the driver, after which a fork cannot use CUDA.
        device = torch.accelerator.current_accelerator() if torch.__version__ >= "2.7" else None
        # Apple's MPS is left out by this: reading one of its events waits for the whole device.
        if device is None or not hasattr(torch.get_device_module(device.type), "is_initialized"):
            return None
        return cls(torch, device.type)

    def get_indexes_in_use(self) -> list[int]:
        """The devices on which the program has a context; touching another would open one."""
        indexes = range(self._module.device_count())
        if self.kind == "cuda":
            return [index for index in indexes if self._torch._C._cuda_hasPrimaryContext(index)]
        return [index for index in indexes if self._module.max_memory_reserved(index)]

    def create_event(self) -> Event:
        event: Event = self._torch.Event(self.kind, enable_timing=True)
        return event

    def record(self, event: Any, index: int) -> bool:
        """Records on the device's current stream, unless that is being captured into a graph."""
        if self.get_current_index() != index:
            # Given a stream instead, `record` would switch back to an unused device and start it.
            with self._module.device(index):
                return self.record(event, index)
        if self._is_capturing():
            return False
        event.record()
        return True

    @contextlib.contextmanager
    def reading_events(self, index: int) -> Iterator[None]:
        """Within the block, this thread can query and time events without side effects."""
        with self._module.device(index):  # the thread's current device may be an unused one
            # In the default mode, a query from any thread invalidates a graph capture in progress.
            mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
            self._exchange_capture_mode(mode)
            try:
                yield
            finally:
                self._exchange_capture_mode(mode)

    def _exchange_capture_mode(self, mode: ctypes.c_int) -> None:
        if self.kind == "cuda" and (status := self._driver_exchange_function(ctypes.byref(mode))):
            raise OSError(status, "cannot change the stream capture mode")

    @functools.cached_property
    def _driver_exchange_function(self) -> Any:
        if self._torch.version.hip:
            return ctypes.PyDLL(self._torch._C.__file__).hipThreadExchangeStreamCaptureMode
        driver = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
        return ctypes.PyDLL(driver).cuThreadExchangeStreamCaptureMode

    def get_memory_bytes(self, index: int) -> dict[str, int]:
        stats = self._module.memory_stats_as_nested_dict(index)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        return {
            "allocated": allocated["current"],
            "reserved": reserved["current"],
            "peak": allocated["peak"],
        }

    def get_uuid(self, index: int) -> str:
        return str(self._module.get_device_properties(index).uuid)
