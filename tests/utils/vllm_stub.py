"""Stands in for vLLM's device and forward pass. Its scheduler, cache and frontend stay real.

The model spells out the alphabet, and ends after "z" only if the prompt ends in "?". It is slow
for a prompt that starts with "z", which leaves a caller time to leave.
"""

import time
from concurrent.futures import Future

import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, ManagerConfig
from vllm.v1.outputs import ModelRunnerOutput

END, LETTERS, QUESTION = 0, 26, 28
CRASH = [3, 18, 1, 19, 8]  # a prompt of "crash" kills the engine


class StubExecutor(Executor):
    def _init_executor(self):
        self._prompts = {}

    def check_health(self):
        pass

    def compile_or_warm_up_model(self):
        return []

    def get_kv_cache_layer_configs(self):
        manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        size = self.cache_config.block_size
        spec = AttentionSpec(block_size=size, num_kv_heads=1, head_size=64, dtype=torch.float16)
        return [{"model.layers.0.attn": KVCacheLayerConfig(manager, spec)}]

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        answers = {
            "determine_available_memory": 1 << 28,
            "get_supported_tasks": ("generate",),
            "get_supported_kv_cache_layouts": ["LBHNC"],
        }
        return [answers.get(method)]

    def execute_model(self, step, non_block=False):
        has_more_steps = step.scheduled_cached_reqs
        computed = dict(
            zip(has_more_steps.req_ids, has_more_steps.num_computed_tokens, strict=True)
        )
        for request in step.scheduled_new_reqs:
            self._prompts.setdefault(request.req_id, list(request.prompt_token_ids))
            computed[request.req_id] = request.num_computed_tokens
        scheduled = step.num_scheduled_tokens
        tokens = [self._next(name, computed[name] + count) for name, count in scheduled.items()]
        if scheduled:
            time.sleep(0.05 if any(self._prompts[it][0] == LETTERS for it in scheduled) else 0.002)
        output = ModelRunnerOutput(req_ids=list(scheduled), sampled_token_ids=tokens)
        if not non_block:
            return output
        future = Future()
        future.set_result(output)
        return future

    def _next(self, name, length):
        prompt = self._prompts[name]
        if prompt == CRASH:
            raise RuntimeError("the device is gone")
        if (made := length - len(prompt)) < 0:
            return []
        return [END if made == LETTERS and prompt[-1] == QUESTION else 1 + made % LETTERS]
