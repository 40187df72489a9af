"""The fields that describe a record, and the role that each has in matching."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

from otel_llmstats.catalogue import DEVICE_POOL, DEVICE_POOL_ID

SUBJECT = ("model", "backend")
DEVICE = ("device", DEVICE_POOL, DEVICE_POOL_ID)
HARDWARE = ("cpu_info", "gpu_info", "gpu_count", "device_type")
# These may differ between the sides if each side has one value, since that may be the change.
SETUP = ("system", "dtype", "threads", "weights")
# Every other field describes the workload.
NON_WORKLOAD = frozenset((*SUBJECT, *DEVICE, *HARDWARE, *SETUP))

# The sizes in a case name such as "prompt=128 new=32 batch=1", by their key in that name.
CASE_SIZES = {"prompt": "prompt_tokens", "new": "new_tokens", "batch": "batch_size"}
CASE = ("case", *CASE_SIZES.values())
LENGTHS = ("prompt_tokens", "new_tokens")

_ALIASES = {**CASE_SIZES, "pool": DEVICE_POOL, "device_name": "device"}
_CASE_NAME = re.compile(r"(?:(?:prompt|new|batch)=\d+(?: |$))+")
_METADATA = re.compile(
    r"""
    # Provenance
    (.+_)?(version|commit|sha|branch|timestamp|date|uuid|url) | build_number | test_time
    | (job|run|workflow)_(id|arn|attempt|name|number|conclusion|report) | rank | hostname
    # otel-llmstats
    | llmstats_format | source | device_name | warmup | background_load | compile_time_s | fusions
    | error_type
    # ExecuTorch's CI
    | benchmark | benchmark_config | app_type | failure_level
    # Arguments of `vllm bench` that name the model again, the server or the output
    | tokenizer | served_model_name | host | port | header | label | metadata | seed
    | request_id_prefix | output_json | result_(dir|filename) | (save|append)_(result|detailed)
    | disable_tqdm | dispatch_function | (.+_)?cache_dir | (.+\.)?(instance|engine)_id
    # llama-bench: properties of the model file
    | model_size | model_n_params
    """,
    re.VERBOSE,
)


def is_metadata(name: str) -> bool:
    """True for a field that varies between runs of the same workload."""
    return bool(_METADATA.fullmatch(name))


def normalize_name(name: str) -> str:
    """Converts a field name from the command line, such as "batch size", to that in records."""
    name = re.sub("[ -]", "_", name.strip())
    return _ALIASES.get(name, name)


@functools.lru_cache(maxsize=4096)
def parse_case(case: str) -> Mapping[str, str]:
    if not _CASE_NAME.fullmatch(case):
        return {"case": case} if case else {}
    sizes = (part.split("=") for part in case.split())
    return {CASE_SIZES[key]: size for key, size in sizes}


def format_case(fields: Mapping[str, str]) -> str:
    sizes = (f"{key}={fields[name]}" for key, name in CASE_SIZES.items() if name in fields)
    return " ".join(filter(None, (fields.get("case"), *sizes)))


def find_differences(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    return [name for name in {**first, **second} if first.get(name, "") != second.get(name, "")]
