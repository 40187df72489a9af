"""Running `bench`, and reading what it wrote."""

import json

from tests.utils.processes import LLMSTATS


def start(programs, *arguments, command=LLMSTATS, **options):
    return programs.start(command, "bench", *arguments, "-o", "out.json", **options)


def written(programs, backend=None):
    """Records by case, and then by metric."""
    cases = {}
    for record in json.loads((programs.directory / "out.json").read_text()):
        if backend in (None, record["model"]["backend"]):
            case = cases.setdefault(record["benchmark"]["extra_info"]["case"], {})
            case[record["metric"]["name"]] = record
    return cases


def samples(record):
    return record["metric"]["benchmark_values"]


def info(record):
    return record["benchmark"]["extra_info"]


def error_types(cases):
    failed = {case: it["FAILURE_REPORT"] for case, it in cases.items() if "FAILURE_REPORT" in it}
    return {case: info(record)["error_type"] for case, record in failed.items()}
