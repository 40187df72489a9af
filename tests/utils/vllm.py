"""The environment that has vLLM, and the options that make it run without a device."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".envs" / "vllm" / "bin" / "python"

OPTIONS = {
    "distributed_executor_backend": "tests.utils.vllm_stub.StubExecutor",
    "enforce_eager": True,
    "async_scheduling": False,
    "block_size": 16,
    "max_model_len": 256,
}


def python():
    import pytest

    from tests.utils.processes import require_program

    if sys.platform != "linux":
        pytest.skip("vLLM needs Linux")
    return require_program(str(PYTHON))


def environment(directory):
    """Variables for a process that imports vLLM. The first two keep it off the network."""
    plugin = directory / "plugins" / "no_kernels-0.dist-info"
    plugin.mkdir(parents=True, exist_ok=True)
    (plugin / "METADATA").write_text("Name: no-kernels\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nno_kernels = tests.utils.vllm_platform:register\n"
    )
    return {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_CACHE_ROOT": str(ROOT / ".envs" / "vllm" / "cache"),
        "PYTHONPATH": f"{plugin.parent}:{ROOT}",
    }
