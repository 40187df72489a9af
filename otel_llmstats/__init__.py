"""Where the time goes in a language model: load, prefill, decode and GPU work, as OpenTelemetry.

Names are imported on first use, so importing the package costs next to nothing.
"""

from otel_llmstats.version import __version__ as __version__

TYPE_CHECKING = False  # importing `typing` would cost ten times the rest of this module
if TYPE_CHECKING:
    from otel_llmstats.api import (
        Model,
        Request,
        SettingsError,
        configure,
        flush,
        gpu_timer,
        instrument,
        prometheus_page,
        uninstrument,
    )

__all__ = [
    "Model",
    "Request",
    "SettingsError",
    "configure",
    "flush",
    "gpu_timer",
    "instrument",
    "prometheus_page",
    "uninstrument",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from otel_llmstats import api

        globals().update({public: getattr(api, public) for public in __all__})
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
