"""Which job and device pool this is, from environment variables and local files alone."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from otel_llmstats.catalogue import (
    DEVICE_NAME,
    DEVICE_POOL,
    DEVICE_POOL_ID,
    IDENTITY,
    JOB_ARN,
    JOB_ID,
    RANK,
)
from otel_llmstats.utils.text import sanitize_text

MAX_TAG_LENGTH = 2048  # the limit of an ARN
SETTABLE = (JOB_ARN, DEVICE_POOL, DEVICE_POOL_ID, DEVICE_NAME)

SAGEMAKER_PROCESSING_FILE = Path("/opt/ml/config/processingjobconfig.json")
NVIDIA_GPUS = Path("/proc/driver/nvidia/gpus")
FROM_DRIVER = "the NVIDIA driver"

# The first whose variables are all set wins, so a scheduler comes before what it runs on.
_PLATFORM_VARIABLES = (
    (JOB_ARN, "TRAINING_JOB_ARN"),
    (JOB_ARN, "TRANSFORM_JOB_ARN"),
    (JOB_ARN, "CODEBUILD_BUILD_ARN"),
    (JOB_ID, "DEVICEFARM_RUN_ARN", "DEVICEFARM_JOB_NUMBER"),
    (JOB_ID, "RAY_JOB_ID"),
    (JOB_ID, "SLURM_JOB_ID"),
    (JOB_ID, "AWS_BATCH_JOB_ID"),
    (JOB_ID, "GITHUB_RUN_ID", "GITHUB_RUN_ATTEMPT", "GITHUB_JOB"),
    (JOB_ID, "CODEBUILD_BUILD_ID"),
    (DEVICE_POOL, "RAY_NODE_TYPE_NAME"),
    (DEVICE_POOL, "SLURM_JOB_PARTITION"),
    (DEVICE_POOL, "AWS_BATCH_CE_NAME"),
    (DEVICE_NAME, "DEVICEFARM_DEVICE_NAME"),
    (RANK, "RANK"),
    (RANK, "OMPI_COMM_WORLD_RANK"),
    (RANK, "SLURM_PROCID"),
)


class Found(NamedTuple):
    value: str
    source: str


def variable_for(attribute: str) -> str:
    return f"OTEL_LLMSTATS_{attribute.upper()}"


def detect(given: Mapping[str, str | None] | None = None) -> dict[str, Found]:
    """An argument, else our variable, else OTEL_RESOURCE_ATTRIBUTES, else the platform."""
    found: dict[str, Found] = {}
    for attribute, value, source in _candidates(given or {}):
        if attribute in IDENTITY and value is not None and (text := str(value).strip()):
            found.setdefault(attribute, Found(sanitize_text(text, MAX_TAG_LENGTH), source))
    return {attribute: found[attribute] for attribute in IDENTITY if attribute in found}


def _candidates(given: Mapping[str, str | None]) -> Iterator[tuple[str, object, str]]:
    for attribute, value in given.items():
        yield attribute, value, "an argument"
    for attribute in SETTABLE:
        yield attribute, os.environ.get(variable_for(attribute)), variable_for(attribute)
    for pair in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "").split(","):
        attribute, _, value = pair.partition("=")
        yield attribute.strip(), unquote(value), "OTEL_RESOURCE_ATTRIBUTES"
    for attribute, *variables in _PLATFORM_VARIABLES:
        values = [os.environ.get(variable, "").strip() for variable in variables]
        if all(values):
            yield attribute, "/".join(values), ", ".join(variables)
    yield JOB_ARN, _json(SAGEMAKER_PROCESSING_FILE).get("ProcessingJobArn"), "SageMaker's job file"
    if path := os.environ.get("ECS_CONTAINER_METADATA_FILE"):
        task = _json(Path(path))
        yield JOB_ARN, task.get("TaskARN"), "ECS_CONTAINER_METADATA_FILE"
        yield DEVICE_POOL, task.get("Cluster"), "ECS_CONTAINER_METADATA_FILE"
    yield DEVICE_NAME, _nvidia_model(), FROM_DRIVER


def _json(path: Path) -> dict[str, object]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _nvidia_model() -> str | None:
    """The GPUs' model, if they are all alike and not hidden from this process."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1"):
        return None
    with contextlib.suppress(OSError, ValueError):
        [model] = {
            line.removeprefix("Model:").strip()
            for information_file in NVIDIA_GPUS.glob("*/information")
            for line in information_file.read_text().splitlines()
            if line.startswith("Model:")
        }
        return model
    return None
