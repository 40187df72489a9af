"""Calls `compare` in the test's process."""

import json
from typing import Any, NamedTuple

from otel_llmstats import cli
from tests.utils.results import save_records


class Outcome(NamedTuple):
    status: int
    text: str  # stdout or, for exit status 2, stderr
    stderr: str

    @property
    def rows(self) -> list[dict[str, Any]]:
        return json.loads(self.text)["rows"]

    @property
    def notes(self):
        return " ".join(json.loads(self.text)["notes"])

    @property
    def verdicts(self):
        return self.status, [row["verdict"] for row in self.rows]


class CompareCommand:
    """A side is a list of records or a path."""

    def __init__(self, directory, capture):
        self._directory, self._capture = directory, capture

    def __call__(self, *sides, options=(), output_format="json"):
        paths = [
            save_records(self._directory / f"{name}.json", side) if isinstance(side, list) else side
            for name, side in zip(("base", "new"), sides, strict=False)
        ]
        status = cli.main(["compare", *map(str, (*paths, "--format", output_format, *options))])
        stdout, stderr = self._capture.readouterr()
        if status == 2:
            assert stdout == ""
            assert stderr.splitlines()[-1].startswith("otel-llmstats: ")
        return Outcome(status, stderr if status == 2 else stdout, stderr)
