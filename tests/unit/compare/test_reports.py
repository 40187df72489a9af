"""The table, Markdown, JSON and plot of a comparison."""

import html

import pytest
from markdown_it import MarkdownIt

from otel_llmstats.tools.compare import reports
from tests.utils.processes import LLMSTATS
from tests.utils.results import create_failure, create_record, create_runs, save_records

NAMES = ["[red]a|b\\|c", "<b>`x`</b>", "$\\frac$ *a*", "@all #1 :tada:", "\x1b[2Ja\nb", "www.a.io"]


def escape_controls(name):
    return name.replace("\x1b", "\\x1b").replace("\n", "\\n")


def get_code_spans(tokens):
    return [
        it.content for token in tokens for it in token.children or () if it.type == "code_inline"
    ]


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_plain_text(compare, tmp_path, name):
    info = {"model": name, "device": name, "case": name, "job_arn": name}
    base = [create_record([1], name, **info)]
    new = [create_failure(error_type=name, **info), *base]
    expected = escape_controls(name)

    assert compare(base, new).rows[1]["metric"] == name
    table = compare(base, new, output_format="table", options=["--plot", tmp_path / "plot.svg"])
    assert table.text.count(expected) == 7
    # Matplotlib draws text as shapes, each after a comment that contains the text.
    assert html.unescape((tmp_path / "plot.svg").read_text()).count(expected) == 7

    tokens = MarkdownIt().enable("table").parse(compare(base, new, output_format="markdown").text)
    assert get_code_spans(tokens).count(expected) == 7
    assert sum(token.type == "td_open" for token in tokens) == 18


@pytest.mark.parametrize("name", NAMES)
def test_values_in_notes_stay_plain_text(compare, name):
    text = compare(create_runs(1), create_runs(1, device=name), output_format="markdown").text
    assert escape_controls(name) in get_code_spans(MarkdownIt().parse(text.split("####")[0]))


def test_a_long_table_keeps_the_most_severe_rows(compare):
    base = [create_record([100], case=f"case {index}") for index in range(reports.MAX_ROWS + 50)]
    new = [*base[:-1], create_record([500], case=f"case {len(base) - 1}")]
    status, text, _ = compare(base, new, output_format="table")
    assert (status, text.count("TTFT"), text.count("+400.0%")) == (1, reports.MAX_ROWS, 1)
    assert "50 less severe rows are omitted" in text
    assert len(compare(base, new).rows) == len(base)


def test_the_exit_status_is_independent_of_the_encoding_of_stdout(programs, tmp_path):
    paths = [save_records(tmp_path / f"{it}.json", create_runs(it, model="模型")) for it in (1, 2)]
    process = programs.run(LLMSTATS, "compare", *paths, env={"PYTHONIOENCODING": "ascii"}, status=1)
    assert process.out.startswith("\\u6a21\\u578b")
    assert process.out.endswith("Regression: 1 regression (threshold 5%)\n")
