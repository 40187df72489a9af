"""`ops`: operators and their frequency, or their time."""

from __future__ import annotations

import argparse
import json
import os
from typing import Any

from otel_llmstats.cli import options, outputs
from otel_llmstats.tools.errors import UsageError


def add_to(commands: options.Commands) -> None:
    summary = "count a model's operators, or profile them"
    parser = commands.add_parser("ops", help=summary, description=summary)
    parser.add_argument(
        "subjects",
        nargs="+",
        metavar="MODEL_OR_FILE",
        help="a transformers model's name or directory, or a .pt2 or .pte file; "
        "several files are stages of one model, earliest first",
    )
    parser.add_argument(
        "--profile",
        action="store_true",
        help="run a transformers model, and give each operator's calls and self time",
    )
    parser.add_argument(
        "--prompt-tokens",
        type=int,
        metavar="N",
        help="the length of a transformers model's prompt (default: 128)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.set_defaults(main=main)


def main(args: argparse.Namespace) -> int:
    from otel_llmstats import ops

    several = len(args.subjects) > 1
    if args.profile and several:
        raise UsageError("--profile takes one model")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    subject: Any = _stages(args.subjects) if several else args.subjects[0]
    examine = ops.profile_operators if args.profile else ops.count_operators
    result = examine(subject, prompt_tokens=args.prompt_tokens)
    outputs.show(json.dumps(result.as_dict(), indent=2) if args.json else str(result))
    return 0


def _stages(paths: list[str]) -> dict[str, str]:
    """Each under its file's name, or its whole path where the names do not tell them apart."""
    for names in (map(os.path.basename, paths), paths):
        stages = dict(zip(names, paths, strict=True))
        if len(stages) == len(paths):
            return stages
    raise UsageError("a stage is given twice")
