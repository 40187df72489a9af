"""Counts a .pt2 file from the graphs' JSON inside it. Its other members may be pickles."""

from __future__ import annotations

import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from otel_llmstats.tools.errors import first_line
from otel_llmstats.tools.operators.counts import OperatorsError, Tally, qualified

MAX_JSON_BYTES = 256_000_000

# The second is where torch kept it until 2.7, and where ExecuTorch's `save` does.
_GRAPH = re.compile(r"[^/]+/models/(?P<model>[^/]+)\.json|serialized_exported_program\.json")
_OPERATOR = re.compile(
    r"(?:torch\.ops|executorch\.exir\.dialects\.\w+\._?ops)\.(\w+)\.(\w+)(?:\.(\w+))?"
)
_BOOKKEEPING = ("_operator.getitem", "memory.alloc", "executorch.exir.memory.")


def count(path: Path) -> dict[str, Tally]:
    """A tally for each program in the archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {
                found["model"] or "model": member
                for member in archive.infolist()
                if (found := _GRAPH.fullmatch(member.filename))
            }
            too_large = sum(member.file_size for member in members.values()) > MAX_JSON_BYTES
            if members and not too_large:
                return {name: _program(archive, member) for name, member in members.items()}
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise OperatorsError(f"{path} is not a whole .pt2 file: {first_line(error)}") from None
    except (LookupError, TypeError, AttributeError):
        raise OperatorsError(f"the graph in {path} is not as torch.export writes it") from None
    if too_large:
        raise OperatorsError(f"the graphs in {path} take over {MAX_JSON_BYTES // 10**6} MB")
    raise OperatorsError(f"{path} holds no exported graph: write one with torch.export.save")


def _program(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Tally:
    with archive.open(member) as stream:
        return _tally(json.loads(stream.read(member.file_size))["graph_module"]["graph"])


def _tally(graph: Any) -> Tally:
    tally = Tally()
    for node in graph["nodes"]:
        if not node["target"].startswith(_BOOKKEEPING):
            tally.own[_name(node["target"])] += 1
        for argument in node["inputs"]:
            if subgraph := argument["arg"].get("as_graph"):
                tally.nest(_tally(subgraph["graph"]))
    return tally


def _name(target: str) -> str:
    if not (found := _OPERATOR.fullmatch(target)):
        return target.lstrip("_")
    namespace, name, overload = found.groups("")
    return name if namespace == "higher_order" else qualified(f"{namespace}::{name}", overload)
