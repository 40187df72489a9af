"""Finds result files and decodes their JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from otel_llmstats.tools.errors import UsageError, trying_to

SUFFIXES = (".json", ".jsonl", ".ndjson")

_DECODER = json.JSONDecoder(parse_int=float)
_NEXT_VALUE = re.compile(r"\S")
_LIST_START = re.compile(r"\[\s*(?=\{)")
_SEPARATOR = re.compile(r"\s*([,\]])\s*")


def find_files(paths: Iterable[Path]) -> list[Path]:
    """Expands directories. A file that is reached twice, as through a symlink, is listed once."""
    files: dict[Path, Path] = {}
    for path in paths:
        with trying_to("read", path):
            for file in _list_directory(path) if path.is_dir() else [path]:
                files.setdefault(file.resolve(), file)
    return list(files.values())


def _list_directory(directory: Path) -> Iterator[Path]:
    for file in sorted(directory.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(directory).parts)
        if file.suffix.lower() not in SUFFIXES or is_hidden or file.is_dir():
            continue
        # `vllm bench` writes its raw results to NAME.json and its records to NAME.pytorch.json.
        if not file.with_suffix(".pytorch.json").exists():
            yield file


def decode_records(file: Path) -> Iterator[Any]:
    """Reads a JSON list, or concatenated records or lists, as in JSON Lines."""
    end = 0
    with trying_to("read", file):
        data = file.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
        while start := _NEXT_VALUE.search(text, end):
            if list_start := _LIST_START.match(text, start.start()):
                end = yield from _decode_elements(text, list_start.end())
            else:
                value, end = _DECODER.raw_decode(text, start.start())
                yield from value if isinstance(value, list) else (value,)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{file} is not valid JSON: {error}. Expected v3 benchmark records or the standard "
            "output of `llama-bench -o json`; convert a log with `import -o`"
        ) from None


def _decode_elements(text: str, index: int) -> Generator[Any, None, int]:
    """Returns the index after the list. Decoding it whole takes several times the memory."""
    while True:
        element, index = _DECODER.raw_decode(text, index)
        if not (separator := _SEPARATOR.match(text, index)):
            raise json.JSONDecodeError("Expecting ',' or ']'", text, index)
        yield element
        index = separator.end()
        if separator[1] == "]":
            return index
