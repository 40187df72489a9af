"""Writes measurements as records of the PyTorch benchmark database, version 3.

    origin = Origin({"job_arn": arn, "device_pool": "private", "device_name": "Galaxy S22"})
    write(path, records_of(requests_and_loads, origin))

Every later release must read these files, so add keys freely but never change what one means.
"""

from __future__ import annotations

import json
import math
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from otel_llmstats.catalogue import DEVICE_NAME
from otel_llmstats.records import LoadRecord, RequestRecord
from otel_llmstats.tools import files
from otel_llmstats.version import __version__

FORMAT_KEY = "llmstats_format"
FORMAT_VERSION = 1
# Optional keys of `benchmark.extra_info`.
RUN_ID_KEY = "run_id"  # shared by the records of one invocation
BACKGROUND_LOAD_KEY = "background_load"  # the share of CPU time that other processes used
SOURCE_KEY = "source"
LOG_SOURCE = "log"  # the token counts in `case` were observed, not requested

# The names that ExecuTorch's CI uses, and then ours.
FAILURE = "FAILURE_REPORT"
LOAD_TIME = "llm_model_load_time(ms)"
GENERATE_TIME = "generate_time(ms)"
DECODE_RATE = "token_per_sec"
CALL_TIME = "avg_inference_latency(ms)"
PEAK_MEMORY = "peak_inference_mem_usage(mb)"
TTFT = "time_to_first_token(ms)"
TPOT = "time_per_output_token(ms)"
PREFILL_RATE = "prefill_token_per_sec"
TOTAL_RATE = "total_token_per_sec"  # prompt and output tokens together; only llama-bench has it

Result = dict[str, Any]


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else seconds * 1e3


REQUEST_METRICS: dict[str, Callable[[RequestRecord], float | None]] = {
    TTFT: lambda request: _ms(request.derived.time_to_first_token_s),
    PREFILL_RATE: lambda request: request.derived.prefill_rate,
    TPOT: lambda request: _ms(request.derived.time_per_output_token_s),
    DECODE_RATE: lambda request: request.derived.decode_rate,
    GENERATE_TIME: lambda request: _ms(request.duration_s),
}


@dataclass(frozen=True)
class Origin:
    """Where measurements were taken. For a log, that is not the machine that reads it."""

    tags: Mapping[str, str]  # job_arn, device_pool, device_name…, as `export.identity` names them
    system: str = ""  # such as "Android 13"
    details: Mapping[str, str] = field(default_factory=dict)  # versions and settings
    hardware: Mapping[str, str | int] = field(default_factory=dict)  # cpu_info, gpu_info…
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)


class Subject(NamedTuple):
    """What was measured. With the metric, the device and the pool, `compare` matches on it."""

    model: str
    backend: str
    case: str = ""  # none for a load
    dtype: str | None = None


def case_name(prompt: int | None, new: int | None, batch: int | None = 1) -> str:
    """Tokens in and out for each sequence, and the number of sequences."""
    sizes = {"prompt": prompt, "new": new, "batch": batch}
    return " ".join(f"{name}={size}" for name, size in sizes.items() if size is not None)


def case_of(request: RequestRecord) -> str:
    prompt = request.input_tokens and request.input_tokens // request.batch_size
    return case_name(prompt, max(request.sequence_tokens or (), default=None), request.batch_size)


def measurement(subject: Subject, metric: str, values: Iterable[float], origin: Origin) -> Result:
    info = {
        FORMAT_KEY: str(FORMAT_VERSION),
        RUN_ID_KEY: origin.run_id,
        "case": subject.case,
        **origin.tags,
    }
    return {
        "benchmark": {
            "name": "otel-llmstats",
            "mode": "inference",
            **({"dtype": subject.dtype} if subject.dtype else {}),
            "extra_info": {**info, "otel_llmstats_version": __version__, **origin.details},
        },
        "model": {"name": subject.model, "type": "OSS model", "backend": subject.backend},
        "metric": {
            "name": metric,
            "benchmark_values": list(values),
            "target_value": 0,
            "extra_info": {},
        },
        "runners": [
            {"name": origin.tags.get(DEVICE_NAME, ""), "type": origin.system, **origin.hardware}
        ],
    }


def failure(subject: Subject, error_type: str, origin: Origin) -> Result:
    """Holds the error's type alone: its message may quote a prompt or a path."""
    result = measurement(subject, FAILURE, (), origin)
    result["benchmark"]["extra_info"].update(job_conclusion="FAILED", error_type=error_type)
    return result


def request_samples(requests: Sequence[RequestRecord]) -> dict[str, list[float]]:
    """By metric; a figure that was not measured is left out."""
    samples = {
        metric: [value for value in map(read, requests) if value and math.isfinite(value)]
        for metric, read in REQUEST_METRICS.items()
    }
    return {metric: values for metric, values in samples.items() if values}


def load_samples(loads: Iterable[LoadRecord]) -> list[float]:
    """One time for each read, with the move to a device that follows it."""
    times_ms: list[float] = []
    for load in loads:
        if load.stage == "read" or not times_ms:
            times_ms.append(0)
        times_ms[-1] += load.duration_s * 1e3
    return [time_ms for time_ms in times_ms if time_ms]  # else under the clock's resolution


def records_of(
    measured: Iterable[RequestRecord | LoadRecord],
    origin: Origin,
    case: Callable[[RequestRecord], str] = case_of,
) -> list[Result]:
    """A record for each model, case and metric, and for each kind of failure in a case.

    A cancelled request is neither a sample nor a failure.
    """
    loads: defaultdict[Subject, list[LoadRecord]] = defaultdict(list)
    requests: defaultdict[Subject, list[RequestRecord]] = defaultdict(list)
    failures: dict[tuple[Subject, str], None] = {}
    for one in measured:
        if isinstance(one, LoadRecord):
            subject = Subject(one.model, one.provider)
            if not one.error_type:
                loads[subject].append(one)
        else:
            subject = Subject(one.labels.model, one.labels.provider, case(one))
            if one.outcome == "ok":
                requests[subject].append(one)
        if one.error_type:
            failures[subject, one.error_type] = None
    return [
        *(
            measurement(it, LOAD_TIME, values, origin)
            for it, each in loads.items()
            if (values := load_samples(each))
        ),
        *(
            measurement(it, metric, values, origin)
            for it, each in requests.items()
            for metric, values in request_samples(each).items()
        ),
        *(failure(it, error_type, origin) for it, error_type in failures),
    ]


def write(path: Path, records: Iterable[Result]) -> None:
    """A JSON list, with a record on each line."""
    lines = ",\n".join(json.dumps(record, allow_nan=False) for record in records)
    files.write(path, f"[\n{lines}\n]\n".encode())
