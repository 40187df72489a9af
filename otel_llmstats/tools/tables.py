"""Tables for a terminal or Markdown. Names from users stay plain text in each."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Collection, Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from otel_llmstats.utils.text import escape_control_characters

MAX_NAME = 300  # an ARN has some 150 characters


def plain(name: str, longest: int = MAX_NAME) -> str:
    text = escape_control_characters(name[: longest + 1])
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def _indent_cell(cell: str | Text) -> Text:
    """Rendering takes twice as long with the table's own padding."""
    return Text.assemble("  ", cell)


def terminal_table(
    headers: Sequence[str], rows: Iterable[Sequence[str | Text]], left: Collection[int] = (0,)
) -> str:
    """Never wrapped or cut, so that a log holds every figure whole. Coloured on a terminal."""
    columns = (
        Column(_indent_cell(header), justify="left" if index in left else "right", no_wrap=True)
        for index, header in enumerate(headers)
    )
    table = Table(*columns, box=None, padding=0)
    for row in rows:
        table.add_row(*map(_indent_cell, row))
    page = io.StringIO()
    Console(file=page, width=10_000, force_terminal=sys.stdout.isatty()).print(table, crop=False)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def markdown_text(name: str, *, in_table: bool = False) -> str:
    """A code span, the one place where GitHub makes no link, mention, emoji or markup."""
    text = plain(name)
    if re.fullmatch(r"([A-Za-z][A-Za-z0-9 =,]*)?", text):
        return text
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    text = f" {text} " if "`" in text else text
    return fence + (text.replace("|", r"\|") if in_table else text) + fence


def markdown_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], left: Collection[int] = (0,)
) -> str:
    rule = ["---" if index in left else "--:" for index in range(len(headers))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, rule, *rows))
