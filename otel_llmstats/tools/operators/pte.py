"""Counts the instructions of an ExecuTorch .pte file, without reading its weights.

ExecuTorch's own reader imports torch and copies the whole file, which may be gigabytes.
"""

from __future__ import annotations

import importlib
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from otel_llmstats.tools.operators.counts import DELEGATE_CALL, OperatorsError, Tally, qualified

# From ExecuTorch's program.fbs. Its fields keep their places for as long as the identifier stays.
_IDENTIFIER = b"ET12"
_PROGRAM_PLANS = 1
_PLAN_NAME, _PLAN_CHAINS, _PLAN_OPERATORS = 0, 5, 6
_OPERATOR_NAME, _OPERATOR_OVERLOAD = 0, 1
_CHAIN_INSTRUCTIONS = 2
_INSTRUCTION_KIND, _INSTRUCTION_CALL = 0, 1
_CALL_OPERATOR = 0
_KERNEL, _DELEGATE = 1, 2

_VIEW = "executorch_prim::et_view"  # only points at another tensor's memory


def count(path: Path) -> dict[str, Tally]:
    """A tally for each method, but for those that only return a constant."""
    try:
        flatbuffers = importlib.import_module("flatbuffers")
    except ImportError:
        raise OperatorsError("reading a .pte file needs the flatbuffers package") from None

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[4:8] != _IDENTIFIER:
            raise OperatorsError(f"{path} is in a .pte format other than {_IDENTIFIER.decode()}")
        try:
            program = _Table(flatbuffers.Table(data, 0)).at(0)
            methods = {it.text(_PLAN_NAME): _tally(it) for it in program.tables(_PROGRAM_PLANS)}
        except (struct.error, LookupError, TypeError, ValueError):
            raise OperatorsError(f"{path} is not a whole .pte file") from None
    return {name: tally for name, tally in methods.items() if tally.own} or {"forward": Tally()}


def _tally(plan: _Table) -> Tally:
    names = [
        qualified(operator.text(_OPERATOR_NAME), operator.text(_OPERATOR_OVERLOAD))
        for operator in plan.tables(_PLAN_OPERATORS)
    ]
    tally = Tally()
    for chain in plan.tables(_PLAN_CHAINS):
        for instruction in chain.tables(_CHAIN_INSTRUCTIONS):
            kind = instruction.number(_INSTRUCTION_KIND, "<B")
            if kind == _DELEGATE:
                tally.own[DELEGATE_CALL] += 1
            elif kind == _KERNEL:
                call = instruction.table(_INSTRUCTION_CALL)
                tally.own[names[call.number(_CALL_OPERATOR, "<I")]] += 1
    del tally.own[_VIEW]
    return tally


class _Table:
    """A FlatBuffers table, whose fields are asked for by their places in the schema."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def at(self, pointer: int) -> _Table:
        return _Table(type(self._table)(self._table.Bytes, self._table.Indirect(pointer)))

    def table(self, field: int) -> _Table:
        return self.at(self._table.Pos + self._offset(field))

    def tables(self, field: int) -> Iterator[_Table]:
        if offset := self._offset(field):
            first = self._table.Vector(offset)
            yield from map(self.at, range(first, first + 4 * self._table.VectorLen(offset), 4))

    def text(self, field: int) -> str:
        offset = self._offset(field)
        return str(self._table.String(self._table.Pos + offset), "utf-8") if offset else ""

    def number(self, field: int, form: str) -> int:
        if offset := self._offset(field):
            return int(struct.unpack_from(form, self._table.Bytes, self._table.Pos + offset)[0])
        return 0

    def _offset(self, field: int) -> int:
        """0 for a field that was left at its default."""
        return int(self._table.Offset(4 + 2 * field))
