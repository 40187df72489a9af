"""What a benchmark ran on, and how much memory it took there."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from otel_llmstats.catalogue import DEVICE_NAME
from otel_llmstats.resources.identity import FROM_DRIVER, Found
from otel_llmstats.tools.benchmark.target import Target
from otel_llmstats.tools.errors import UsageError
from otel_llmstats.tools.pretrained import default_device
from otel_llmstats.tools.results import Origin


def set_up_torch(target: Target) -> None:
    import torch

    plan, usual = target.plan, default_device()
    try:
        device = torch.device(plan.device) if plan.device else usual
    except RuntimeError:
        raise UsageError(f"unknown device {plan.device!r}: use cpu, cuda or cuda:1") from None
    if device.type != "cpu":
        if device.type != usual.type or (device.index or 0) >= torch.accelerator.device_count():
            raise UsageError(f"torch finds no device {plan.device!r} on this machine")
        if device.index:
            torch.accelerator.set_device_index(device.index)
    if plan.threads:
        torch.set_num_threads(plan.threads)
    torch.set_grad_enabled(False)
    target.device, target.threads = device, torch.get_num_threads()


def origin(target: Target, identity: Mapping[str, Found]) -> Origin:
    tags = {name: found.value for name, found in identity.items()}
    hardware: dict[str, str | int] = {"cpu_info": _cpu_name()}
    details = {"device": str(target.device), "python_version": platform.python_version()}
    name = _cpu_name()
    if str(target.device) != "cpu":
        get_name = getattr(_device_module(target.device), "get_device_name", None)
        name = get_name(target.device) if get_name else tags.get(DEVICE_NAME, f"{name} GPU")
        hardware.update(gpu_info=name, gpu_count=1)
        if cuda := _device_module(target.device) and sys.modules["torch"].version.cuda:
            details["cuda_version"] = cuda
    # The machine's GPU is not the device of a benchmark on its processor.
    if DEVICE_NAME not in identity or identity[DEVICE_NAME].source == FROM_DRIVER:
        tags[DEVICE_NAME] = name
    for distribution in target.distributions:
        with contextlib.suppress(metadata.PackageNotFoundError):
            details[f"{distribution.replace('-', '_')}_version"] = metadata.version(distribution)
    if target.threads:
        details["threads"] = str(target.threads)
    if target.plan.random_weights:
        details["weights"] = "random"
    details["warmup"] = str(target.plan.warmup)
    return Origin(tags, f"{platform.system()} {platform.machine()}", details, hardware)


def _cpu_name() -> str:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return " ".join(found[1].split())
    return platform.processor() or platform.machine()


def _device_module(device: Any) -> Any:
    """Such as `torch.cuda`; None on the processor, and where torch does not run the model."""
    if isinstance(device, str) or device.type == "cpu":
        return None
    return sys.modules["torch"].get_device_module(device.type)


def release_memory(device: Any) -> None:
    """Hands back what earlier loads and cases left, which would count in the next one's peak."""
    gc.collect()
    if module := _device_module(device):
        module.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_out_of_collections(device: Any) -> None:
    """What is left now stays to the end. Walking torch's objects would slow each later release."""
    release_memory(device)
    gc.freeze()


def watch_memory(device: Any) -> Callable[[], int] | None:
    """A way to read the peak in bytes from now on; None where the peak cannot be reset."""
    if str(device) != "cpu":
        module = _device_module(device)
        if not hasattr(module, "reset_peak_memory_stats"):
            return None
        module.reset_peak_memory_stats(device)
        return lambda: int(module.max_memory_allocated(device))
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Linux's reset of the resident peak
    except OSError:
        return None
    return lambda: int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
