"""Operator counts, against ExecuTorch's own table and across the forms of one model."""

import json
import logging
import pickle
import re
import sys
import zipfile
from collections import Counter

import pytest
import torch
from executorch import exir
from executorch.backends.cadence.aot.utils import print_ops_info
from hypothesis import given, settings, strategies

from otel_llmstats import cli
from otel_llmstats.ops import OperatorsError, count_operators
from otel_llmstats.tools.operators import pt2
from otel_llmstats.tools.operators.counts import OperatorCounts, Tally
from tests.utils.processes import LLMSTATS

pytestmark = pytest.mark.engine


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))
        self.norm = torch.nn.LayerNorm(4)

    def forward(self, x):
        for layer in self.layers:
            x = x + torch.relu(layer(x))
        left, right = self.norm(x).view(4, 2).split(1, dim=1)
        return left * right


class Branches(torch.nn.Module):
    def forward(self, x):
        rows = x.shape[0] * 2
        return torch.cond(x.sum() > 0, lambda x: x.sin().sin(), lambda x: x.cos(), (x,)) + rows


EXAMPLE = (torch.ones(2, 4),)


@pytest.fixture(scope="module")
def stages():
    exported = torch.export.export(Net().eval(), EXAMPLE)
    return {
        "exported": exported,
        "decomposed": exported.run_decompositions(),
        "edge": exir.to_edge(exported),
        "final": exir.to_edge(exported).to_executorch(),  # it changes the edge program in place
    }


@pytest.fixture(scope="module")
def directory(stages, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stages")
    torch.export.save(stages["exported"], directory / "exported.pt2")
    torch.export.save(stages["decomposed"], directory / "decomposed.pt2")
    exir.save(stages["edge"].exported_program(), directory / "edge.pt2")
    (directory / "final.pte").write_bytes(stages["final"].buffer)
    return directory


def graph_module(stage):
    return (stage.exported_program() if hasattr(stage, "methods") else stage).graph_module


def only(counted):
    [counts] = counted.counts.values()
    return counts


@pytest.mark.parametrize("earlier", ["exported", "decomposed", "edge"])
def test_counts_equal_those_of_print_ops_info(stages, directory, caplog, earlier):
    graphs = {name: graph_module(stages[name]) for name in (earlier, "final")}
    with caplog.at_level(logging.INFO):
        print_ops_info(*graphs.values())
    rows = re.findall(r"\| (\S+) +\| +(\d+) \| +(\d+) \|", caplog.text)
    theirs = {
        earlier: {name: int(before) for name, _, before in rows if before != "0"},
        "final": {name: int(after) for name, after, _ in rows if after != "0"},
    }
    assert theirs["final"]["aten::addmm.out"] == 3
    files = {earlier: directory / f"{earlier}.pt2", "final": directory / "final.pte"}
    for subject in (graphs, {name: stages[name] for name in graphs}, files):
        counts = count_operators(subject).counts
        assert {name: dict(column) for name, column in counts.items()} == theirs


def test_an_overload_is_not_a_removal(stages):
    counted = count_operators(stages)
    assert {"aten::linear", "aten::layer_norm"} <= set(counted.removed)
    assert not {"aten::addmm", "aten::add", "aten::relu"} & set(counted.removed)
    kept, removed = (
        [line.split() for line in part.splitlines()] for part in str(counted).split("removed")
    )
    assert kept[0] == ["operator", *stages]
    assert ["aten::addmm", "0", "3", "3", "3"] in kept
    assert ["aten::linear", "3", "0", "0", "0"] in removed


def test_a_module_is_counted_as_exported_and_left_as_it_was(stages):
    assert only(count_operators(Net(), EXAMPLE)) == only(count_operators(stages["exported"]))
    norm = torch.nn.BatchNorm1d(4)
    assert "aten::batch_norm" in only(count_operators(norm, kwargs={"input": EXAMPLE[0]}))
    assert norm.num_batches_tracked == 0


def test_a_traced_fx_graph():
    traced = torch.fx.symbolic_trace(Net())
    expected = {"Linear": 3, "operator.add": 3, "torch.relu": 3}
    expected |= {"LayerNorm": 1, "Tensor.split": 1, "Tensor.view": 1, "operator.mul": 1}
    for subject in (traced, traced.graph):
        assert list(only(count_operators(subject)).items()) == list(expected.items())


def test_subgraphs_and_symbolic_sizes(tmp_path):
    rows = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(Branches(), EXAMPLE, dynamic_shapes=rows)
    torch.export.save(program, tmp_path / "branches.pt2")
    counted = count_operators(program)
    assert (only(counted)["cond"], only(counted)["operator.mul"]) == (1, 1)
    assert counted.nested == {"count": {"aten::sin": 2, "aten::cos": 1}}
    assert count_operators(tmp_path / "branches.pt2").as_dict() == counted.as_dict()
    assert re.search(r"in subgraphs\n +aten::sin +2", str(counted))


def test_methods_and_delegates(tmp_path):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    methods = {
        "encode": torch.export.export(torch.nn.Linear(4, 4), EXAMPLE),
        "finish": torch.export.export(torch.nn.Tanh(), EXAMPLE),
    }
    final = exir.to_edge_transform_and_lower(
        methods, partitioner={"encode": [XnnpackPartitioner()]}, constant_methods={"size": 4}
    ).to_executorch()
    (tmp_path / "two.pte").write_bytes(final.buffer)
    expected = {"encode": {"executorch_call_delegate": 1}, "finish": {"aten::tanh.out": 1}}
    for subject in (final, tmp_path / "two.pte"):
        counted = count_operators(subject)
        assert (counted.counts, counted.removed) == (expected, [])
    assert "to a delegate" in str(count_operators({"before": methods["encode"], "after": final}))


NAMES = strategies.sampled_from(["a::x", "a::x.out", "a::y", "a::y.Tensor", "a::z", "torch.f"])


@given(strategies.lists(strategies.lists(NAMES), min_size=2, max_size=4))
def test_the_table_accounts_for_every_operator_once(columns):
    tallies = {f"stage{n}": Tally(Counter(names)) for n, names in enumerate(columns)}
    counted = OperatorCounts(tallies, staged=True)
    rows = [line.split() for line in str(counted).splitlines() if "::" in line or ".f" in line]
    for index, names in enumerate(columns, 1):
        assert sum(int(row[index]) for row in rows) == len(names)
    last = [int(row[-1]) for row in rows]
    assert last == sorted(last, reverse=True)
    assert counted.removed == [row[0] for row in rows if row[-1] == "0"]


def test_the_command_with_stages(directory, capsys):
    names = ("exported.pt2", "edge.pt2", "final.pte")
    files = [str(directory / name) for name in names]
    assert cli.main(["ops", *files]) == 0
    assert capsys.readouterr().out.split()[:4] == ["operator", *names]
    assert cli.main(["ops", "--json", *files]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["counts"]["final.pte"]["aten::addmm.out"] == 3
    assert "aten::linear" in printed["removed"]


def test_opening_a_pt2_unpickles_nothing_and_needs_no_torch(directory, programs):
    class LeavesAMark:
        def __reduce__(self):
            return open, (str(programs.directory / "mark"), "w")

    with (
        zipfile.ZipFile(directory / "exported.pt2") as honest,
        zipfile.ZipFile(programs.directory / "trap.pt2", "w") as trap,
    ):
        for name in honest.namelist():
            is_data = "/data/" in name and not name.endswith(".json")
            trap.writestr(name, pickle.dumps(LeavesAMark()) if is_data else honest.read(name))
    program = programs.run(sys.executable, "-X", "importtime", LLMSTATS, "ops", "trap.pt2")
    assert re.search(r"aten::linear +3", program.out)
    assert not (programs.directory / "mark").exists()
    assert not re.search(r"\| +torch$", program.err, re.MULTILINE)


@pytest.fixture
def bad_files(directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.pte").touch()
    for name in ("exported.pt2", "final.pte"):
        (tmp_path / name).write_bytes((directory / name).read_bytes())
        (tmp_path / f"cut-{name}").write_bytes((directory / name).read_bytes()[:200])
    torch.save(Net().state_dict(), tmp_path / "weights.pt")
    for name, text in {"list.pt2": "[]", "deep.pt2": "[" * 100_000}.items():
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("archive/models/model.json", text)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.pt2", "cannot read missing.pt2: No such file"),
        ("empty.pte", "neither a .pt2 nor a .pte"),
        ("cut-exported.pt2", "not a whole .pt2"),
        ("cut-final.pte", "not a whole .pte"),
        ("weights.pt", "holds no exported graph"),
        ("list.pt2", "not as torch.export writes it"),
        ("deep.pt2", "not a whole .pt2"),
        ("exported.pt2 exported.pt2", "given twice"),
        ("exported.pt2 some/model", "several stages must be"),
        ("exported.pt2 --profile", "profiling runs the model"),
        ("exported.pt2 final.pte --profile", "takes one model"),
        ("exported.pt2 --prompt-tokens 4", "applies only to a transformers model"),
        (". --prompt-tokens 0", "at least one token"),
        (".", "cannot load the model"),
    ],
)
def test_bad_input_gets_one_line(bad_files, capsys, arguments, cause):
    assert cli.main(["ops", *arguments.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_graph_past_the_limit_is_refused(directory, monkeypatch):
    monkeypatch.setattr(pt2, "MAX_JSON_BYTES", 100)
    with pytest.raises(OperatorsError, match="take over"):
        count_operators(directory / "exported.pt2")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((Net(),), "give example inputs"),
        ((Net(), EXAMPLE[0]), "must be a tuple"),
        ((Net(), (torch.ones(2, 5),)), "cannot export Net"),
        ((3,), "cannot count the operators of this int"),
        (({},), "no stages"),
    ],
)
def test_a_wrong_call_says_why(arguments, cause):
    with pytest.raises(OperatorsError, match=cause):
        count_operators(*arguments)


@settings(max_examples=300)
@given(strategies.sampled_from(["exported.pt2", "final.pte"]), strategies.randoms())
def test_a_damaged_file_is_counted_or_refused(directory, name, random):
    data = bytearray((directory / name).read_bytes())
    for _ in range(8):
        data[random.randrange(len(data))] = random.randrange(256)
    (damaged := directory / f"damaged-{name}").write_bytes(data)
    try:
        said = str(count_operators(damaged))
    except OperatorsError as error:
        said = str(error)
    assert said.lstrip().startswith("operator") or damaged.name in said
