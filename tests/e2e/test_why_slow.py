"""The walk-through and the examples in the pages on compiles and operators, run as written."""

import re
import shlex
import sys

import pytest
import torch
from executorch import exir

from otel_llmstats import cli
from tests.utils.processes import LLMSTATS, ROOT

pytestmark = pytest.mark.engine


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text())


def without_figures(line):
    return re.sub(r"[\d.,]+ [mµ]?s\b|(?<=\.py:)\d+", "N", line)


@pytest.mark.parametrize("step", [0, 1], ids=["finds the recompile", "padding mends it"])
@pytest.mark.external
def test_the_walk_through(programs, step):
    [script] = blocks("why-slow.md", "python")
    programs.write_script(script, "serve.py")
    command, *shown = blocks("why-slow.md", "console")[step].splitlines()
    words = {"otel-llmstats": LLMSTATS, "python": sys.executable}
    program = programs.run(*(words.get(word, word) for word in shlex.split(command)[1:]))

    # A collection may fall anywhere, and the page shows none.
    said = re.sub(r"(, | (\())\S+ m?s in garbage collection(?(2)\))", "", program.err)
    lines = re.findall(r"(?m)^llmstats (?:request|compile|warning).*", said)
    assert len(lines) == len(shown), said
    for line, expected in zip(lines, shown, strict=True):
        pattern = ".*".join(map(re.escape, without_figures(expected).split("…")))
        assert re.fullmatch(pattern, without_figures(line))
    assert ("input_ids dimension 1 changed from 8 to 12" in said) == (step == 0)


def test_the_python_example_of_operators(capsys):
    [example] = blocks("operators.md", "python")
    exec(example, {})
    assert re.search(r"aten::linear +2", capsys.readouterr().out)


def test_the_table_of_stages(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    layers = torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 4), torch.nn.ReLU()
    program = torch.export.export(torch.nn.Sequential(*layers), (torch.ones(2, 4),))
    torch.export.save(program, "exported.pt2")
    edge = exir.to_edge(program)
    exir.save(edge.exported_program(), "edge.pt2")
    (tmp_path / "final.pte").write_bytes(edge.to_executorch().buffer)
    command, _, shown = blocks("operators.md", "console")[0].partition("\n")
    assert cli.main(command.split()[2:]) == 0
    assert capsys.readouterr().out == shown
