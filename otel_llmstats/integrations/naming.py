"""What a model is called in telemetry: never a whole path, which may name a user or a customer."""

from __future__ import annotations

import os
import re

from otel_llmstats.utils.text import sanitize_text

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_CACHE = re.compile(r"models--([^/\\]+)[/\\]snapshots[/\\]")


def model_name(name_or_path: object) -> str:
    """A hub name as it is; a model in a hub's cache by its hub name; else the directory or file."""
    text = os.path.expanduser(str(name_or_path))
    if cached := _HUB_CACHE.search(text):
        return sanitize_text(cached[1].replace("--", "/"))
    if _HUB_NAME.fullmatch(text) and not os.path.exists(text):
        return sanitize_text(text)
    return sanitize_text(os.path.basename(os.path.abspath(text)))
