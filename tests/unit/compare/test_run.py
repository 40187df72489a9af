"""`compare --run`, with shell commands that copy prepared records."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from otel_llmstats.tools.compare import paired_runs
from tests.utils.processes import LLMSTATS, wait_until
from tests.utils.results import create_failure, create_runs, save_records

BASE = "cp 100.json {output}"


@pytest.fixture
def run_commands(compare, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for value in (70, 100, 110, 140):
        save_records(tmp_path / f"{value}.json", create_runs([value]))
    save_records(tmp_path / "failure.json", [create_failure(error_type="MemoryError")])
    return lambda base, new, *options: compare(options=["--run", base, new, *options])


def list_files(directory):
    return sorted(path.name for path in Path(directory).iterdir())


@pytest.mark.parametrize(
    ("value", "status", "verdict"),
    [(100, 0, "unchanged"), (110, 1, "regression"), (70, 0, "improvement")],
)
def test_it_stops_at_the_first_clear_verdict_and_keeps_the_records(
    run_commands, compare, value, status, verdict
):
    outcome = run_commands(BASE, f"echo a message; cp {value}.json {{output}}")
    assert outcome.verdicts == (status, [verdict, verdict])
    assert outcome.rows[0]["new"]["runs"] == 5
    [directory] = Path("llmstats-runs").iterdir()
    assert f"5 pairs of runs: the verdict is clear. The records are in {directory}" in outcome.notes
    assert list_files(directory / "new") == [
        f"00{n}.{it}" for n in range(1, 6) for it in ("json", "log")
    ]
    assert (directory / "new/001.log").read_text() == "a message\n"
    assert compare(directory / "base", directory / "new").rows[0]["new"]["samples"] == 60


NOISY = "if rm flag; then cp 70.json {output}; else touch flag; cp 140.json {output}; fi"


def test_pairs_are_shuffled_and_end_with_the_time_budget(run_commands):
    commands = f"echo base >>order; {BASE}", f"echo new >>order; sleep 0.02; {NOISY}"
    started = time.monotonic()
    outcome = run_commands(*commands, "--time-budget", "2s", "--threshold", "0")
    assert time.monotonic() - started < 10
    assert "the time budget ended" in outcome.notes
    assert outcome.status != 1
    order = Path("order").read_text().split()
    assert set(zip(order[::2], order[1::2], strict=True)) == {("base", "new"), ("new", "base")}


@pytest.mark.parametrize("argument", ["{output}", "'{output}'", '"{output}"'])
def test_any_quoting_works_with_any_directory(run_commands, argument):
    directory = "a b'c\"$(touch injected); {output}"
    command = f"awk '{{print}}' 100.json >{argument}"
    assert run_commands(command, command, "-o", directory).status == 0
    assert "005.json" in list_files(Path(directory, "base"))
    assert not Path("injected").exists()


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("cp failure.json {output}; exit 1", "MemoryError"),
        ("cp 100.json {output}; echo the cause; exit 7", "exit status 7"),
        ("echo the cause; exit 7 # {output}", "exit status 7"),
    ],
)
def test_a_failure_of_the_new_command_exits_1_at_once(run_commands, compare, command, error):
    outcome = run_commands(BASE, command, "-o", "runs")
    [row] = (row for row in outcome.rows if row["verdict"] == "now fails")
    assert (outcome.status, row["new"]["errors"]) == (1, [error])
    assert "after 1 pair of runs: a case failed" in outcome.notes
    assert ("  the cause" in outcome.stderr) == ("the cause" in command)
    assert compare(Path("runs/base"), Path("runs/new")).status == 1


def test_a_new_command_that_hangs_later_is_a_failure(run_commands, monkeypatch):
    monkeypatch.setattr(paired_runs, "MIN_OVERRUN_S", 0)
    command = "[ -e started ] && sleep 60; touch started; cp 100.json {output}"
    outcome = run_commands(BASE, command, "--time-budget", "1")
    assert (outcome.status, outcome.rows[-1]["new"]["errors"]) == (1, ["timeout"])


def test_commands_with_different_cases_stop_after_one_pair(run_commands, tmp_path):
    save_records(tmp_path / "other.json", create_runs([100], model="other"))
    outcome = run_commands(BASE, "cp other.json {output}")
    assert outcome.status == 3
    assert "differ in model" in outcome.notes
    assert "after 1 pair" in outcome.notes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((BASE, "true"), "NEW_COMMAND must contain {output}"),
        ((BASE, "true {output}"), "NEW_COMMAND did not write"),
        ((BASE, "echo text >{output}"), "001.json is not valid JSON"),
        (("exit 4 # {output}", BASE), "BASE_COMMAND failed (exit status 4)"),
        ((BASE, BASE, "--ignore", "TFTT"), "unknown metric 'TFTT'"),
        ((BASE, "sleep 60 # {output}", "--time-budget", "0.2"), "within --time-budget (0.2 s)"),
        ((BASE, BASE, "-o", "100.json"), "cannot create 100.json"),
    ],
)
def test_errors_name_their_cause(run_commands, arguments, message):
    outcome = run_commands(*arguments)
    assert outcome.status == 2
    assert message in outcome.text


def test_earlier_records_are_never_overwritten(run_commands):
    assert run_commands(BASE, BASE, "-o", "runs").status == 0
    assert "is not empty" in run_commands(BASE, BASE, "-o", "runs").text


@pytest.mark.usefixtures("run_commands")
def test_sigterm_ends_the_command_and_reports_the_completed_pairs(programs):
    command = "if [ -e started ]; then echo $$ >pid; exec sleep 60; fi; touch started; " + BASE
    process = programs.start(LLMSTATS, "compare", "--run", BASE, command, "--format", "json")
    pid = int(wait_until(lambda: Path("pid").read_text()))
    process.send_signal(signal.SIGTERM)
    assert json.loads(process.wait_for_exit(130).out)["rows"][0]["new"]["runs"] == 1
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.usefixtures("run_commands")
def test_a_terminal_gets_a_progress_bar(programs):
    output = programs.run_with_terminal(LLMSTATS, "compare", "--run", BASE, BASE)
    assert b"pair 5" in output
    assert b"of at most 0:10:00" in output
