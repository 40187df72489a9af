"""Timed regions whose device events have not been read yet."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from otel_llmstats.device.devices import Device
from otel_llmstats.device.poller import PendingWork, Poller
from otel_llmstats.utils import errors

_URGENT_REGION_COUNT = 4096

type OnResult = Callable[[str, int], object]  # takes the device's name and the duration in ns
# The timer's name, the device, two events, the host's time at the end, and any further action.
type Region = tuple[str, Device, Any, Any, int, OnResult | None]
type OnDurations = Callable[[str, str, list[int]], object]  # a timer's name, a device's, and ns


class RegionReader:
    def __init__(self, poller: Poller, on_durations: OnDurations) -> None:
        self._poller = poller
        self._on_durations = on_durations
        self._new_regions: deque[Region] = deque()
        self._incomplete: dict[Device, list[Region]] = {}
        poller.add_source(self._poll)

    def add(self, region: Region) -> None:
        regions = self._new_regions
        regions.append(region)
        if len(regions) <= 1 or len(regions) == _URGENT_REGION_COUNT:
            self._poller.notify(is_urgent=len(regions) > 1)

    def _poll(self) -> list[PendingWork]:
        while self._new_regions:
            region = self._new_regions.popleft()
            self._incomplete.setdefault(region[1], []).append(region)
        for device in list(self._incomplete):
            regions = self._incomplete.pop(device)
            try:
                with device.reading_events():
                    complete, incomplete = _split_complete(regions)
                    durations_ms = [start.elapsed_time(end) for _, _, start, end, _, _ in complete]
            except Exception as error:
                errors.report_internal_error(error)
                errors.record_drop("gpu_untimed", len(regions))
                continue
            if incomplete:
                self._incomplete[device] = incomplete
            self._report(device, complete, durations_ms)
        return [PendingWork(regions[0][4]) for regions in self._incomplete.values()]

    def _report(self, device: Device, regions: list[Region], durations_ms: list[float]) -> None:
        durations_ns: defaultdict[str, list[int]] = defaultdict(list)
        for (name, _, start, end, _, on_result), duration_ms in zip(
            regions, durations_ms, strict=True
        ):
            device.timer_events.free_events += start, end
            if duration_ms < 0:  # it ended on another stream, which got there first
                errors.record_drop("gpu_untimed")
                continue
            durations_ns[name].append(duration_ns := round(duration_ms * 1e6))
            if on_result is not None:
                errors.call_safely(on_result, device.name, duration_ns)
        for name, values_ns in durations_ns.items():
            self._on_durations(name, device.name, values_ns)


def _split_complete(regions: list[Region]) -> tuple[list[Region], list[Region]]:
    """Returns the complete regions and the others, each oldest first.

    They are queried newest first. If one is complete, every earlier one on its stream is too by
    the time it is queried, so each stream stays in order and a slow one delays no other.
    """
    complete: list[Region] = []
    incomplete: list[Region] = []
    for region in reversed(regions):
        (complete if region[3].query() and region[2].query() else incomplete).append(region)
    return complete[::-1], incomplete[::-1]
