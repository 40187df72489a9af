"""Memory, utilization, power and energy of the devices in use, read at collection time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from otel_llmstats import catalogue
from otel_llmstats.device.devices import DeviceRegistry
from otel_llmstats.records import Attributes

# NVML reports percent, milliwatts and millijoules.
_NVML_READERS: dict[str, Callable[[Any, Any], float]] = {
    catalogue.GPU_UTILIZATION.name: lambda nvml, gpu: (
        nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100
    ),
    catalogue.GPU_POWER.name: lambda nvml, gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    catalogue.GPU_ENERGY.name: lambda nvml, gpu: (
        nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000
    ),
}


@functools.cache
def _load_nvml() -> Any:
    with contextlib.suppress(Exception):  # without the extra, or without NVIDIA's driver
        import pynvml

        pynvml.nvmlInit()
        return pynvml
    return None


class DeviceObserver:
    def __init__(self, devices: DeviceRegistry) -> None:
        self._devices = devices

    def observe(self, metric: catalogue.Metric) -> Iterator[tuple[float, Attributes]]:
        if metric is not catalogue.GPU_MEMORY and metric.name not in _NVML_READERS:
            return
        if (accelerator := self._devices.get_started_accelerator()) is None:
            return
        for index in accelerator.get_indexes_in_use():
            uuid = accelerator.get_uuid(index)
            attributes = {catalogue.DEVICE: f"{accelerator.kind}:{index}", catalogue.GPU_UUID: uuid}
            if metric is catalogue.GPU_MEMORY:
                for state, size in accelerator.get_memory_bytes(index).items():
                    yield size, {**attributes, catalogue.MEMORY_STATE: state}
            elif (nvml := _load_nvml()) is not None:
                with contextlib.suppress(nvml.NVMLError):  # not every GPU has every value
                    # By UUID, because NVML's indexes ignore CUDA_VISIBLE_DEVICES.
                    gpu = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
                    yield _NVML_READERS[metric.name](nvml, gpu), attributes
