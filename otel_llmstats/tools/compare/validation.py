"""Type checks for the values in a record. Each error names the path of the value."""

from __future__ import annotations

import json
import math
from typing import Any

from otel_llmstats.tools.errors import UsageError

_TYPE_NAMES: dict[type, str] = {dict: "an object", list: "a list"}


def create_type_error(path: str, value: object, expected: str) -> UsageError:
    if value is None:
        return UsageError(f"{path} is missing or null; expected {expected}")
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # the decoder reads every number as a float
    actual = _TYPE_NAMES.get(type(value)) or json.dumps(value)[:40]
    return UsageError(f"{path} is {actual}, not {expected}")


def check_object(value: Any, path: str, *, optional: bool = False) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if value is None and optional:
        return {}
    raise create_type_error(path, value, "an object")


def get_string(owner: dict[str, Any], path: str, key: str, *, required: bool = False) -> str:
    value = owner.get(key)
    if isinstance(value, str) and (value or not required):
        return value
    if value is None and not required:
        return ""
    raise create_type_error(f"{path}.{key}", value, "a name" if required else "a string")


def check_samples(values: Any, path: str) -> list[float]:
    if not isinstance(values, list):
        raise create_type_error(path, values, "a list of numbers")
    if set(map(type, values)) != {float} or not math.isfinite(sum(values)):
        for index, value in enumerate(values):
            if type(value) is not float or not math.isfinite(value):
                raise create_type_error(f"{path}[{index}]", value, "a finite number")
    return values
