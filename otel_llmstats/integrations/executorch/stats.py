"""What a runner's `Stats` says, whether it comes from a callback or from a log."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from otel_llmstats import catalogue
from otel_llmstats.records import Labels, Phase, RequestRecord

PROVIDER = "executorch"

LONGEST_NS = 30 * 86_400 * 10**9  # a window longer than this began at a stamp never taken
_GPU_BYTES = {
    "gpu_total_bytes": (catalogue.GPU_TOTAL, 1),
    "gpu_free_before_load_bytes": (catalogue.GPU_FREE_BEFORE_LOAD, 1),
    "gpu_free_after_load_bytes": (catalogue.GPU_FREE_AFTER_LOAD, 1),
    "gpu_free_after_generate_bytes": (catalogue.GPU_FREE_AFTER_GENERATE, 1),
    "gpu_peak_usage_mb": (catalogue.GPU_PEAK, 2**20),
}


class Totals(NamedTuple):
    """Running totals, which a runner clears only in `reset()`."""

    sampling_ns: int = 0
    execution_ns: int = 0

    def since(self, earlier: Totals) -> Totals:
        return Totals(*(now - then for now, then in zip(self, earlier, strict=True)))


class Stats(NamedTuple):
    """Stamps are on the device's wall clock, and 0 where they were not taken."""

    prompt_tokens: int
    generated_tokens: int  # by a text runner, after the first
    load_started_ns: int
    load_ended_ns: int
    started_ns: int
    prefilled_ns: int
    first_token_ns: int
    ended_ns: int
    totals: Totals
    tokenized_ns: int = 0
    gpu_bytes: tuple[tuple[str, int], ...] = ()

    @property
    def load_ns(self) -> int | None:
        return _get_duration_ns(self.load_started_ns, self.load_ended_ns)

    @property
    def duration_ns(self) -> int | None:
        return _get_duration_ns(self.started_ns, self.ended_ns)


def labels(model: str) -> Labels:
    return Labels("text_completion", PROVIDER, model)


def parse(fields: Mapping[str, Any]) -> Stats:
    """From the runner's JSON, of any version. Raises ValueError if it has no token counts."""
    for key in ("prompt_tokens", "generated_tokens"):
        if type(fields.get(key)) is not int or not 0 <= fields[key] < 2**40:
            raise ValueError(f"{key} is not a count")
    unit_ns = 10**9 // (_scale_value(fields.get("SCALING_FACTOR_UNITS_PER_SECOND"), 1) or 1000)

    def ns(name: str) -> int:
        return _scale_value(fields.get(f"{name}_ms"), unit_ns) or 0

    gpu = ((name, _scale_value(fields.get(key), unit)) for key, (name, unit) in _GPU_BYTES.items())
    return Stats(
        fields["prompt_tokens"],
        fields["generated_tokens"],
        ns("model_load_start"),
        ns("model_load_end"),
        ns("inference_start"),
        ns("prompt_eval_end"),
        ns("first_token"),
        ns("inference_end"),
        Totals(ns("aggregate_sampling_time"), ns("aggregate_model_execution_time")),
        ns("token_encode_end"),
        tuple((name, size) for name, size in gpu if size is not None),
    )


def with_phases(record: RequestRecord, stats: Stats) -> RequestRecord:
    """Lays the stamps out from the record's start. A phase under their resolution is left out."""
    if not stats.duration_ns:
        return record

    def at(stamp_ns: int) -> int | None:
        inside = stats.started_ns <= stamp_ns <= stats.ended_ns
        return record.started_ns + stamp_ns - stats.started_ns if inside else None

    started_ns, ended_ns = record.started_ns, record.started_ns + stats.duration_ns
    prefilled_ns, first_token_ns = at(stats.prefilled_ns), at(stats.first_token_ns)
    if prefilled_ns is None:
        prefilled_ns = first_token_ns
    return record._replace(
        ended_ns=max(record.ended_ns, ended_ns),
        prefill_started_ns=None if prefilled_ns == started_ns else started_ns,
        prefill_ended_ns=prefilled_ns,
        first_token_ns=None if first_token_ns == started_ns else first_token_ns,
        last_token_ns=ended_ns if stats.generated_tokens and prefilled_ns != ended_ns else None,
    )


def with_details(record: RequestRecord, stats: Stats, own: Totals | None) -> RequestRecord:
    """`own` is this request's share of the running totals, if that is known."""
    # Before 1.1 a total can start from garbage. A zero was never taken, or is under a millisecond.
    sampling_s, execution_s = (
        total_ns / 1e9 if 0 < total_ns <= (stats.duration_ns or 0) else None
        for total_ns in own or Totals()
    )
    details: dict[str, int | float] = dict(stats.gpu_bytes)
    if execution_s:
        details[catalogue.EXECUTION_TIME] = execution_s
    if 0 < stats.started_ns < stats.tokenized_ns <= stats.prefilled_ns:
        tokenized_ns = record.started_ns + stats.tokenized_ns - stats.started_ns
        record = record._replace(phases=(Phase("tokenize", record.started_ns, tokenized_ns),))
    return record._replace(sampling_s=sampling_s, details=details)


def _get_duration_ns(started_ns: int, ended_ns: int) -> int | None:
    return ended_ns - started_ns if started_ns and 0 <= ended_ns - started_ns < LONGEST_NS else None


def _scale_value(value: Any, unit: int) -> int | None:
    """None for what is no number, and for the -1 that stands for "not available"."""
    return (
        round(value * unit) if type(value) in (int, float) and 0 <= value * unit < 2**62 else None
    )
