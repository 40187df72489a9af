"""The `otel-llmstats` command. A subcommand imports what it needs only once it runs."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from otel_llmstats.cli import bench, compare, demo, doctor, import_logs, ops, run
from otel_llmstats.cli.options import Parser
from otel_llmstats.config import SettingsError
from otel_llmstats.tools.errors import UsageError
from otel_llmstats.utils.stderr import flush_stderr
from otel_llmstats.utils.text import escape_control_characters
from otel_llmstats.version import __version__

_COMMANDS = (run, demo, doctor, bench, import_logs, compare, ops)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="otel-llmstats",
        description="Where the time goes in a language model: load, prefill, decode and GPU work.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_to(commands)
    try:
        args = parser.parse_args(argv)
        status: int = args.main(args)
    except (UsageError, SettingsError) as error:
        flush_stderr(timeout_s=1)  # so that the writer thread does not split this line
        print(f"otel-llmstats: {escape_control_characters(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
