"""ExecuTorch's LLM runners. `stats` also serves the import of their logs."""

from otel_llmstats.integrations.executorch.runners import patch

__all__ = ["patch"]
