"""`doctor`: what would be instrumented, where data would go and why, and what is wrong."""

from __future__ import annotations

import argparse

from otel_llmstats.cli import options, outputs
from otel_llmstats.utils.text import escape_control_characters


def add_to(commands: options.Commands) -> None:
    summary = "say what would be instrumented, where data would go, and what is wrong"
    parser = commands.add_parser("doctor", help=summary, description=summary)
    options.add_telemetry_options(parser)
    parser.set_defaults(main=main)


def main(args: argparse.Namespace) -> int:
    from otel_llmstats.tools.diagnostics import examine

    sections, problems = examine(options.read_settings(args))
    for title, lines in {**sections, "Problems": problems or ["none"]}.items():
        outputs.show("\n  ".join([title, *map(escape_control_characters, lines)]))
    return 1 if problems else 0
