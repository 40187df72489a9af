"""llama-cpp-python and its server."""

from otel_llmstats.integrations.llama_cpp.llama import patch
from otel_llmstats.integrations.llama_cpp.server import patch as patch_server

__all__ = ["patch", "patch_server"]
