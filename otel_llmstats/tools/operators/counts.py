"""Operator counts, side by side for several stages or parts of a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, override

from otel_llmstats.tools import tables
from otel_llmstats.tools.errors import UsageError

DELEGATE_CALL = "executorch_call_delegate"

Columns = Mapping[str, Counter[str]]


class OperatorsError(UsageError, ValueError):
    """The operators cannot be counted or profiled; the message is one line."""


def qualified(name: str, overload: str) -> str:
    """As torch spells it: `aten::add.Tensor`, and `aten::relu` for the default overload."""
    return name if overload in ("", "default") else f"{name}.{overload}"


def without_overload(name: str) -> str:
    return name.partition(".")[0] if "::" in name else name


@dataclass
class Tally:
    """One graph's operators, and apart from them those in its subgraphs, such as branches."""

    own: Counter[str] = field(default_factory=Counter)
    nested: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: Tally) -> Tally:
        return Tally(self.own + other.own, self.nested + other.nested)

    def nest(self, subgraph: Tally) -> None:
        self.nested += subgraph.own + subgraph.nested


class OperatorCounts:
    """Prints as a table.

    `counts` has a `Counter` for each column, most frequent first, and `nested` the same for
    subgraphs. `removed` names the operators of which the last stage has no overload left.
    """

    def __init__(self, columns: Mapping[str, Tally], *, staged: bool) -> None:
        self.counts = {name: _ordered(tally.own) for name, tally in columns.items()}
        self.nested = {name: _ordered(tally.nested) for name, tally in columns.items()}
        self.removed: list[str] = []
        self._staged = staged
        if staged:
            *earlier, last = (_merged(tally.own + tally.nested) for tally in columns.values())
            self.removed = [name for name in _ordered(sum(earlier, Counter())) if name not in last]

    def as_dict(self) -> dict[str, Any]:
        return {"counts": self.counts, "nested": self.nested, "removed": self.removed}

    @override
    def __repr__(self) -> str:
        own, nested = self._shown(self.counts), self._shown(self.nested)
        rows = [["operator", *own], *self._rows(own, self._kept(own))]
        rows.append(["total", *(f"{column.total():,}" for column in own.values())])
        if inside := self._kept(nested):
            rows += [[], ["in subgraphs"], *self._rows(nested, inside)]
        if self.removed:
            both = {name: own[name] + nested[name] for name in own}
            rows += [[], ["removed"], *self._rows(both, self.removed)]
        header, *body = ([tables.plain(cell) for cell in row] for row in rows)
        text = tables.terminal_table(header, body)
        if self.removed and DELEGATE_CALL in [*own.values()][-1]:
            text += "\n\nOperators that were handed to a delegate count as removed."
        return text

    def _shown(self, columns: Columns) -> Columns:
        """Between stages `addmm` becomes `addmm.out`, and the two belong on one row."""
        return {name: _merged(it) for name, it in columns.items()} if self._staged else columns

    def _kept(self, columns: Columns) -> list[str]:
        names = _ordered(sum(columns.values(), Counter()))
        kept = [name for name in names if name not in self.removed]
        if self._staged:
            last = [*columns.values()][-1]
            kept.sort(key=lambda name: -last[name])
        return kept

    @staticmethod
    def _rows(columns: Columns, names: Iterable[str]) -> list[list[str]]:
        return [[name, *(f"{column[name]:,}" for column in columns.values())] for name in names]


def _ordered(counts: Counter[str]) -> Counter[str]:
    return Counter(dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))))


def _merged(counts: Counter[str]) -> Counter[str]:
    merged: Counter[str] = Counter()
    for name, count in counts.items():
        merged[without_overload(name)] += count
    return merged
