"""The manual: its examples run, its links lead somewhere, and its reference is the catalogue's."""

import re
import sys

import pytest

from tests.utils.processes import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("collector/*.md")])
EXAMPLES = [
    pytest.param(code, id=f"{page.name} {number}")
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"(?s)<!-- test -->\n```python\n(.*?)```", page.read_text())
    )
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_without_a_warning(programs, code):
    assert programs.run_python(code).get_lines("warning") == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"docs/[\w-]+\.md", (ROOT / "README.md").read_text()))
    assert listed == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}


def test_the_reference_is_up_to_date(programs):
    generated = programs.run(sys.executable, ROOT / "scripts/reference.py").out
    assert generated == (ROOT / "docs/telemetry.md").read_text()
