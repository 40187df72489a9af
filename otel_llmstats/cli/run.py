"""`run`: any Python program or server, instrumented."""

from __future__ import annotations

import argparse

from otel_llmstats.cli import options
from otel_llmstats.resources.identity import variable_for
from otel_llmstats.tools.errors import UsageError


def add_to(commands: options.Commands) -> None:
    summary = "run any Python program or server, instrumented"
    parser = commands.add_parser(
        "run", help=summary, description=summary, usage="%(prog)s [options] -- COMMAND..."
    )
    options.add_telemetry_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    parser.set_defaults(main=main)


def main(args: argparse.Namespace) -> int:
    from otel_llmstats.auto_instrumentation.launcher import launch

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise UsageError("run needs a command, as in: otel-llmstats run -- python app.py")
    options.read_settings(args).checked()
    given = options.telemetry_arguments(args)
    try:
        return launch(command, {variable_for(name): value for name, value in given.items()})
    except OSError as error:
        hint = f"; try: run -- python {command[0]}" if command[0].endswith(".py") else ""
        raise UsageError(f"cannot run {command[0]!r}: {error.strerror}{hint}") from None
