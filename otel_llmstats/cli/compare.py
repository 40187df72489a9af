"""`compare`: tests whether a change made a model slower."""

from __future__ import annotations

import argparse
import gc
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otel_llmstats.cli import options, outputs
from otel_llmstats.tools.errors import UsageError

if TYPE_CHECKING:
    from otel_llmstats.tools.compare.record_reader import Selection
    from otel_llmstats.tools.compare.verdicts import Comparison

DEFAULT_TIME_BUDGET_S = 600

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600}


def _parse_percentage(text: str) -> float:
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < 100:  # a rate cannot decrease by more
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage under 100, such as 5")
    return value / 100


def _parse_duration(text: str) -> float:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?)([smh]?)", text.strip())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration, such as 90s, 10m or 1h")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def _split_names(text: str) -> list[str]:
    return text.split(",")


def add_to(commands: options.Commands) -> None:
    summary = "compare two sets of benchmark results, two commands, or the values of a field"
    parser = commands.add_parser(
        "compare",
        help=summary,
        description=summary,
        usage="%(prog)s BASE NEW [options]\n"
        "       %(prog)s --run BASE_COMMAND NEW_COMMAND [options]\n"
        "       %(prog)s PATH... --by FIELD [options]",
        epilog="Exits 1 for a regression or a case that now fails, 3 if it finds none but could "
        "not decide all of BASE, and 2 for bad input.",
    )
    add = parser.add_argument
    add(
        "paths",
        metavar="BASE NEW",
        type=Path,
        nargs="*",
        help="files or directories of v3 records or of llama-bench's JSON",
    )
    field_list: dict[str, Any] = {
        "metavar": "FIELD",
        "type": _split_names,
        "action": "extend",
        "default": [],
    }
    add("--by", **field_list, help="compare the values of a field, such as model or batch_size")
    add(
        "--threshold",
        metavar="PERCENT",
        type=_parse_percentage,
        default=0.05,
        help="the smallest worsening that is a regression (default: 5)",
    )
    add(
        "--ignore",
        metavar="METRIC",
        action="append",
        default=[],
        help="omit a metric, by its name in the records or the table; may be repeated",
    )
    add("--ignore-field", **field_list, help="match and pool records that differ in this field")
    add("--format", choices=["table", "markdown", "json"], default="table", help="default: table")
    add("--plot", metavar="FILE", type=outputs.plot_file, help="draw it, as .png, .svg or .pdf")

    add = parser.add_argument_group("running commands").add_argument
    add(
        "--run",
        nargs=2,
        metavar=("BASE_COMMAND", "NEW_COMMAND"),
        help="run two shell commands in shuffled pairs until the verdict is clear; each writes "
        "its records to the path that replaces {output}",
    )
    add(
        "--time-budget",
        metavar="DURATION",
        type=_parse_duration,
        help=f"such as 90s, 10m or 1h (default: {DEFAULT_TIME_BUDGET_S // 60}m)",
    )
    add(
        "-o",
        "--output-directory",
        metavar="DIRECTORY",
        type=Path,
        help="where to keep the records and logs (default: a new one under llmstats-runs)",
    )
    parser.set_defaults(main=main)


def _validate_arguments(args: argparse.Namespace) -> None:
    if args.run:
        if args.paths or args.by:
            raise UsageError("--run takes two quoted commands, and neither result files nor --by")
    elif args.time_budget or args.output_directory:
        raise UsageError("--time-budget and --output-directory require --run")
    elif not args.paths if args.by else len(args.paths) != 2:
        raise UsageError(
            "compare takes BASE and NEW, or --run BASE_COMMAND NEW_COMMAND, or results and --by "
            "FIELD; pass the runs of one side as a directory"
        )


def main(args: argparse.Namespace) -> int:
    _validate_arguments(args)
    options.require("bench", "scipy", *(["matplotlib"] if args.plot else []))
    from otel_llmstats.tools import files
    from otel_llmstats.tools.compare import fields, matching
    from otel_llmstats.tools.compare.record_reader import Selection

    files.check_writable(args.plot)
    selection = Selection(
        args.ignore,
        matching.expand_pool_field([*map(fields.normalize_name, args.ignore_field)]),
        matching.expand_pool_field([*map(fields.normalize_name, args.by)]),
    )
    if args.run:
        return _run_commands(args, selection)
    gc.disable()  # the records have no cycles, and searching them for cycles is slow
    try:
        return _report_comparison(_compare_files(args, selection), args)
    finally:
        gc.enable()


def _compare_files(args: argparse.Namespace, selection: Selection) -> Comparison:
    from otel_llmstats.tools.compare import matching
    from otel_llmstats.tools.compare.record_reader import RecordReader

    readers = []
    for paths in [args.paths] if args.by else [[path] for path in args.paths]:
        readers.append(RecordReader(selection))
        readers[-1].read_paths(paths)
    selection.validate(*readers)
    if args.by:
        pairs = matching.match_groups(readers[0].result_set, selection.group_fields)
    else:
        pairs = matching.match_sides(*(reader.result_set for reader in readers))
    if not pairs:
        raise UsageError("the records have no metric to compare that --ignore does not omit")

    # Importing scipy is slow, so it follows the checks of the input.
    from otel_llmstats.tools.compare import analysis, verdicts

    criteria = analysis.Criteria(args.threshold, selection, is_symmetric=bool(args.by))
    rows = analysis.analyze_pairs(pairs, criteria)
    return verdicts.Comparison(rows, args.threshold, selection.group_fields)


@options.sigterm_as_ctrl_c()
def _run_commands(args: argparse.Namespace, selection: Selection) -> int:
    from otel_llmstats.tools.compare import analysis, paired_runs

    comparison = paired_runs.PairedRuns(
        args.run,
        analysis.Criteria(args.threshold, selection),
        args.time_budget or DEFAULT_TIME_BUDGET_S,
        args.output_directory,
    ).compare()
    status = _report_comparison(comparison, args)
    summary = comparison.run_summary
    return 130 if summary and summary.stop_reason == paired_runs.INTERRUPTED else status


def _report_comparison(comparison: Comparison, args: argparse.Namespace) -> int:
    from otel_llmstats.tools.compare import plot, reports

    outputs.show(reports.FORMATS[args.format](comparison))
    if args.plot:
        plot.draw_comparison(comparison, args.plot)
    return comparison.exit_status
