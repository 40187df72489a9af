"""One adapter per engine. An adapter only collects facts: clock readings, counts and context.

This table is all that `run` and `doctor` read, so it imports nothing.
"""

from typing import NamedTuple


class Engine(NamedTuple):
    distribution: str
    oldest: str  # the oldest version that the adapter is tested with
    # For each module of the engine, our `module:function` that patches it once it is imported.
    hooks: dict[str, str]


ENGINES = (
    Engine(
        "transformers",
        "4.57",
        {
            "transformers.generation.utils": "transformers.generate:patch",
            "transformers.modeling_utils": "transformers.loading:patch",
            "transformers.tokenization_utils_base": "transformers.tokenization:patch",
            "transformers.processing_utils": "transformers.tokenization:patch_processors",
            "transformers.generation.continuous_batching.continuous_api": (
                "transformers.batching:patch"
            ),
            "transformers.cli.serving.model_manager": "transformers.serving:patch",
            "transformers.models.whisper.generation_whisper": "transformers.whisper:patch",
        },
    ),
    Engine(
        "vllm",
        "0.36",
        {
            "vllm.v1.engine.async_llm": "vllm.hooks:patch_async",
            "vllm.v1.engine.llm_engine": "vllm.hooks:patch_offline",
            "vllm.entrypoints.launchers.frontend_selection": "vllm.hooks:patch_selection",
            "vllm.renderers.base": "vllm.chats:patch",
        },
    ),
    Engine("executorch", "1.5", {"executorch.extension.llm.runner": "executorch:patch"}),
    Engine(
        "llama-cpp-python",
        "0.3.16",
        {"llama_cpp.llama": "llama_cpp:patch", "llama_cpp.server.app": "llama_cpp:patch_server"},
    ),
    Engine("torch", "2.7", {"torch._dynamo": "compiler.hooks:patch"}),
)
