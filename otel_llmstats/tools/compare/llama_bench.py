"""Converts a test in the output of `llama-bench -o json` or `-o jsonl` to a v3 record."""

from __future__ import annotations

from pathlib import PureWindowsPath
from typing import Any

from otel_llmstats.tools import results
from otel_llmstats.tools.compare.validation import check_samples, create_type_error, get_string

_RESULT_KEYS = ("avg_ns", "stddev_ns", "avg_ts", "stddev_ts", "samples_ns", "samples_ts")
_CONVERTED_KEYS = ("model_filename", "model_type", "n_prompt", "n_gen", "n_threads")


def is_test(value: dict[str, Any]) -> bool:
    return "model_filename" in value and "avg_ts" in value


def convert_test(test: dict[str, Any]) -> results.Result:
    prompt_tokens, new_tokens = (_get_count(test, key) for key in ("n_prompt", "n_gen"))
    if prompt_tokens and new_tokens:  # `-pg` reports one rate for both phases
        metric = results.TOTAL_RATE
    else:
        metric = results.PREFILL_RATE if prompt_tokens else results.DECODE_RATE
    parameters = {
        key: float(value) if isinstance(value, bool) else value  # flash_attn became an integer
        for key, value in test.items()
        if key not in (*_RESULT_KEYS, *_CONVERTED_KEYS)
    }
    parameters["case"] = results.case_name(prompt_tokens or None, new_tokens or None, None)
    parameters["threads"] = test.get("n_threads")
    # PureWindowsPath splits at both kinds of separator.
    model = PureWindowsPath(get_string(test, "test", "model_filename", required=True)).name
    samples = check_samples(test.get("samples_ts", [test["avg_ts"]]), "samples_ts")
    return {
        "benchmark": {"dtype": get_string(test, "test", "model_type"), "extra_info": parameters},
        "model": {"name": model, "backend": "llama.cpp"},
        "metric": {"name": metric, "benchmark_values": samples},
        "runners": [{"name": test.get("gpu_info") or test.get("cpu_info")}],
    }


def _get_count(test: dict[str, Any], key: str) -> int:
    value = test.get(key)
    if not isinstance(value, float) or not value.is_integer() or value < 0:
        raise create_type_error(key, value, "a token count")
    return int(value)
