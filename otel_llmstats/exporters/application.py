"""Flushes an application's provider from a thread, because `force_flush` ignores its timeout."""

from typing import override

from otel_llmstats.exporters.base import Exporter


class ProviderFlusher(Exporter):
    """It never shuts the provider down."""

    def __init__(self, provider: object) -> None:
        super().__init__("the application's provider")
        self._provider = provider

    @override
    def collect(self, *, is_flush: bool) -> None:
        force_flush = getattr(self._provider, "force_flush", None)
        if force_flush is not None and force_flush() is False:
            self.has_lost_data = True
