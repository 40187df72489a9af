"""The Devices dashboard: GPU timers, cards, compiles, and what could not be recorded."""

from __future__ import annotations

from grafana_foundation_sdk.models.dashboard import Dashboard

from collector.generator import panels, promql
from collector.generator.panels import Line, Panel, gauge, graph, percentiles, summed
from collector.generator.promql import POOL, rate, series, total
from otel_llmstats import catalogue
from otel_llmstats.catalogue import RECOMPILE, Metric

_CARD = (*POOL, catalogue.GPU_UUID)
_TIMER = (catalogue.TIMER_NAME, catalogue.DEVICE)
_TABLE = (catalogue.TBE_EVENT, catalogue.TBE_TABLE)


def _timed() -> Panel:
    line = summed(rate(series(catalogue.GPU_DURATION, "_sum")), *_TIMER)
    about = "Seconds inside each timer, a second, over all processes. This is not utilisation."
    return graph("Time in timed regions", about, "s", line)


def _tokens_per_joule() -> Panel:
    energy = rate(series(catalogue.GPU_ENERGY))
    # Every process on a card reports the whole card; one without NVML reports none.
    joules = total(promql.greatest(energy, _CARD), POOL)
    tokens = total(f"{promql.OUTPUT_TOKEN_RATE} and on (job, instance) {energy}", POOL)
    about = "Output tokens for all the energy of the cards that made them, idle time included."
    line = Line(f"{tokens} / ({joules} > 0)", panels.legend(*POOL))
    return graph("Tokens per joule", about, "suffix: tok/J", line)


def _so_far(metric: Metric, part: str, *by: str) -> str:
    """A running total, since a rate would miss a warm-up that came before the first sample."""
    return total(promql.current(series(metric, part)), by)


def _compiles(title: str, about: str, unit: str, part: str) -> Panel:
    expression = _so_far(catalogue.COMPILE_DURATION, part, RECOMPILE)
    return graph(title, about, unit, Line(expression, f"recompile: {panels.legend(RECOMPILE)}"))


def _running_total(title: str, metric: Metric, by: str) -> Panel:
    about = f"{metric.description.removesuffix('.')}, since each running process started."
    return graph(title, about, "short", Line(_so_far(metric, "", by), panels.legend(by)))


def build() -> Dashboard:
    compiles = "Compilations since each running process started; after warm-up it should be flat."
    compiling = "Time spent compiling, since each running process started."
    return panels.assemble(
        "devices",
        "LLM devices",
        "GPU timers, memory, power, compiles, and what could not be recorded.",
        {
            "GPU timers": [
                [percentiles("Timed regions", catalogue.GPU_DURATION, *_TIMER), _timed()]
            ],
            "Cards": [
                [
                    gauge("Memory", catalogue.GPU_MEMORY, *_CARD, catalogue.MEMORY_STATE),
                    gauge("Utilisation", catalogue.GPU_UTILIZATION, *_CARD),
                ],
                [gauge("Power", catalogue.GPU_POWER, *_CARD), _tokens_per_joule()],
            ],
            "torch.compile": [
                [
                    _compiles("Compiles and recompiles", compiles, "short", "_count"),
                    _compiles("Compile time", compiling, "s", "_sum"),
                    _running_total("Fusions", catalogue.COMPILE_FUSIONS, catalogue.FUSION_PASS),
                ]
            ],
            "Telemetry": [[_running_total("Dropped", catalogue.DROPPED, catalogue.DROP_REASON)]],
            "FBGEMM embedding tables": [
                [
                    percentiles("Table durations", catalogue.TBE_DURATION, *_TABLE),
                    gauge("Table sizes", catalogue.TBE_SIZE, *_TABLE),
                    gauge("Table counts", catalogue.TBE_ITEMS, *_TABLE),
                    gauge("Table rates", catalogue.TBE_RATE, *_TABLE),
                ]
            ],
        },
    )
