"""Parses all of a v3 record but its metric: its fields, its job and its run."""

from __future__ import annotations

import contextlib
import json
from typing import Any, NamedTuple

from otel_llmstats.catalogue import DEVICE_POOL, DEVICE_POOL_ID, JOB_ARN, JOB_ID
from otel_llmstats.tools import results
from otel_llmstats.tools.compare import fields as field_names
from otel_llmstats.tools.compare.validation import check_object, create_type_error, get_string
from otel_llmstats.tools.errors import UsageError

# `metric.extra_info` mostly holds results, so only these keys of it are fields.
_METRIC_FIELDS = (
    "batch_size",
    "input_len",
    "max_concurrency",
    "num_prompts",
    "output_len",
    "quantization",
    "request_rate",
)
_INFO = "benchmark.extra_info"
_PRIVATE_SUFFIX = " (private)"  # the only indication of a pool in ExecuTorch's CI
_STRUCTURAL_KEYS = frozenset(("name", "type", "backend", "origins", "dtype", "mode", "extra_info"))
_LOG_BACKENDS = ("executorch", "llama.cpp")


class Header(NamedTuple):
    fields: dict[str, str]  # metadata included
    job: str
    run: str  # empty if the record has neither a run id nor a job
    is_from_log: bool
    background_load: float


def get_header_source(record: dict[str, Any], metric: dict[str, Any]) -> tuple[Any, ...]:
    """The values that `parse_header` reads, for detecting a repeated header."""
    get = record.get
    return (
        get("benchmark"),
        get("model"),
        get("runners"),
        get(JOB_ID),
        metric.get("extra_info"),
    )


def parse_header(record: dict[str, Any], metric: dict[str, Any]) -> Header:
    benchmark = check_object(record.get("benchmark"), "benchmark")
    model = check_object(record.get("model"), "model")
    info = check_object(benchmark.get("extra_info"), _INFO, optional=True)
    version = get_string(info, _INFO, results.FORMAT_KEY)
    if version not in ("", str(results.FORMAT_VERSION)):
        raise UsageError(
            f"{_INFO}.{results.FORMAT_KEY} is {version[:20]!r}, which needs a later otel-llmstats"
        )

    parameters = _collect_parameters(benchmark, model, metric)
    fields = {
        "model": get_string(model, "model", "name", required=True),
        "backend": get_string(model, "model", "backend") or parameters.get("backend", ""),
        "dtype": get_string(benchmark, "benchmark", "dtype") or parameters.get("dtype", ""),
        "benchmark": _format_value(benchmark.get("name")),
        **_parse_device(record, info, parameters),
        **field_names.parse_case(get_string(info, _INFO, "case")),
    }
    job = _parse_job(record, info)
    # Files of version 0.1 have no `source`. There, `bench` writes `warmup` and `import` does not.
    is_from_log = info.get(results.SOURCE_KEY) == results.LOG_SOURCE or (
        bool(version) and fields["backend"] in _LOG_BACKENDS and "warmup" not in info
    )
    run = parameters.get(results.RUN_ID_KEY) or job
    parameters |= fields
    return Header(parameters, job, run, is_from_log, _parse_background_load(parameters))


def _collect_parameters(
    benchmark: dict[str, Any], model: dict[str, Any], metric: dict[str, Any]
) -> dict[str, str]:
    parameters: dict[str, str] = {}
    if isinstance(metric_info := metric.get("extra_info"), dict) and metric_info:
        _flatten({it: metric_info[it] for it in _METRIC_FIELDS if it in metric_info}, parameters)
    for owner in (model, benchmark):
        if not owner.keys() <= _STRUCTURAL_KEYS:
            _flatten({key: owner[key] for key in owner if key not in _STRUCTURAL_KEYS}, parameters)
        if isinstance(info := owner.get("extra_info"), dict):
            _flatten(info, parameters)
    parameters.pop("case", None)
    if (mode := benchmark.get("mode")) not in (None, "inference"):  # the default
        parameters["mode"] = _format_value(mode)
    return parameters


def _flatten(values: dict[str, Any], output: dict[str, str], prefix: str = "") -> None:
    """Joins nested keys with dots. The keys under vLLM's `args` get no prefix."""
    for key, value in values.items():
        if type(value) is str:
            output[prefix + key] = value
        elif isinstance(value, dict):
            _flatten(value, output, "" if key == "args" else f"{prefix}{key}.")
        else:
            output[prefix + key] = _format_value(value)


def _format_value(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, float):
        return str(int(value) if value.is_integer() else value)
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    return json.dumps(value, sort_keys=True)


def _parse_device(
    record: dict[str, Any], info: dict[str, Any], parameters: dict[str, str]
) -> dict[str, str]:
    runners = record.get("runners")
    if runners is not None and not isinstance(runners, list):
        raise create_type_error("runners", runners, "a list")
    runner = check_object(runners[0], "runners[0]") if runners else {}
    # torchao names its GPU in `arch`. The runner that its CI adds is a host.
    device = parameters.pop("arch", "") or get_string(runner, "runners[0]", "name")
    pool = get_string(info, _INFO, DEVICE_POOL)
    if not pool and device.endswith(_PRIVATE_SUFFIX):
        device, pool = device.removesuffix(_PRIVATE_SUFFIX), "private"
    fields = {
        "device": device,
        DEVICE_POOL: pool,
        DEVICE_POOL_ID: get_string(info, _INFO, DEVICE_POOL_ID),
        "system": get_string(runner, "runners[0]", "type"),
    }
    if "device" in parameters:
        fields["device_type"] = parameters["device"].partition(":")[0]  # without the index
    for name in field_names.HARDWARE:
        if name in runner:
            fields[name] = _format_value(runner[name])
    return fields


def _parse_job(record: dict[str, Any], info: dict[str, Any]) -> str:
    job = get_string(info, _INFO, JOB_ARN)
    if not job and "job_report" in info:  # ExecuTorch's CI stores a failed job's ARN there
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            job = str(json.loads(info["job_report"])["arn"])
    return job or _format_value(info.get(JOB_ID) or record.get(JOB_ID))


def _parse_background_load(parameters: dict[str, str]) -> float:
    text = parameters.get(results.BACKGROUND_LOAD_KEY) or "0"
    try:
        return float(text)
    except ValueError:
        raise create_type_error(
            f"{_INFO}.{results.BACKGROUND_LOAD_KEY}", text, "a number"
        ) from None
