"""The entry point that `opentelemetry-instrument` loads."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, override

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

import otel_llmstats
from otel_llmstats.utils import errors


class LLMStatsInstrumentor(BaseInstrumentor):
    @override
    def instrumentation_dependencies(self) -> Collection[str]:
        return ()  # each engine is patched if and when it is imported

    @errors.capture_internal_exceptions  # an exception would skip the later instrumentors
    @override
    def _instrument(self, **kwargs: Any) -> None:
        otel_llmstats.instrument(
            tracer_provider=kwargs.get("tracer_provider"),
            meter_provider=kwargs.get("meter_provider"),
        )

    @override
    def _uninstrument(self, **kwargs: Any) -> None:
        otel_llmstats.uninstrument()
