"""A vLLM platform with no kernels. `tests.utils.vllm.environment` registers it as a plug-in."""

from vllm.platforms.interface import Platform, PlatformEnum


def register():
    return "tests.utils.vllm_platform.NoKernels"


class NoKernels(Platform):
    _enum = PlatformEnum.CPU
    device_name = device_type = "cpu"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_name(cls, device_id=0):
        return "stub"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 1 << 30

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "vllm.v1.worker.worker_base.WorkerBase"
