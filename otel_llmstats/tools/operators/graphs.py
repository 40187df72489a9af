"""Counts the operators of modules, graphs and programs that are in memory."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch

from otel_llmstats.tools.errors import first_line
from otel_llmstats.tools.operators.counts import OperatorsError, Tally


def count(subject: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Tally]:
    """A tally for each of the subject's methods."""
    if isinstance(subject, torch.fx.Graph):
        return {"forward": _tally(subject)}
    if isinstance(subject, (torch.fx.GraphModule, torch.export.ExportedProgram)):
        return {"forward": _tally(subject.graph)}
    if isinstance(subject, torch.nn.Module):
        return {"forward": _tally(_exported(subject, args, kwargs).graph)}
    if hasattr(subject, "exported_program"):  # what `to_edge` and `to_executorch` return
        methods = sorted(subject.methods)
        return {name: _tally(subject.exported_program(name).graph) for name in methods}
    raise OperatorsError(
        f"cannot count the operators of this {type(subject).__name__}: give a module, an FX graph, "
        "an exported program, a .pt2 or .pte file, or a model's name"
    )


def _exported(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    name = type(module).__name__
    try:
        return torch.export.export(module, args, dict(kwargs))
    except Exception as error:
        cause = first_line(error) if args or kwargs else "give example inputs as args= or kwargs="
        raise OperatorsError(f"cannot export {name} to count its operators: {cause}") from error


def _tally(graph: Any) -> Tally:
    tally = Tally()
    for node in graph.nodes:
        if node.op == "call_function" and not _is_bookkeeping(node.target):
            tally.own[_name(node.target)] += 1
        elif node.op == "call_method":
            tally.own[f"Tensor.{node.target}"] += 1
        elif node.op in ("call_module", "get_attr"):
            held = _held_at(graph, node.target)
            if isinstance(held, torch.fx.GraphModule):
                for _ in node.users if node.op == "get_attr" else [node]:
                    tally.nest(_tally(held.graph))
            elif node.op == "call_module":
                tally.own[node.target if held is None else type(held).__name__] += 1
    return tally


def _held_at(graph: Any, path: str) -> Any:
    """None for a graph that no module owns."""
    try:
        return operator.attrgetter(path)(graph.owning_module)
    except AttributeError:
        return None


def _is_bookkeeping(target: Any) -> bool:
    """Unpacking a result, and ExecuTorch's planning of memory, compute nothing."""
    planning = getattr(target, "__module__", None) == "executorch.exir.memory"
    return planning or target is operator.getitem


def _name(target: Any) -> str:
    if isinstance(name := getattr(target, "_name", None), str):
        return name
    if isinstance(target, torch._ops.OpOverloadPacket):
        return str(target._qualified_op_name)
    module = (getattr(target, "__module__", None) or "torch").lstrip("_")
    return f"{module}.{getattr(target, '__name__', type(target).__name__)}"
