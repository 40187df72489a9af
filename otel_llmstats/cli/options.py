"""What the subcommands share: one-line errors, and the options for exporters, job and pool."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn, override

from otel_llmstats import config
from otel_llmstats.resources import identity
from otel_llmstats.tools.errors import UsageError

if TYPE_CHECKING:
    Commands = argparse._SubParsersAction["Parser"]

_IDENTITY_HELP = {
    "job_arn": ("ARN", "the job that this runs in"),
    "device_pool": ("NAME", "the pool that the device belongs to"),
    "device_pool_id": ("ID", "tells apart pools of the same name"),
    "device_name": ("NAME", "the accelerator or phone model"),
}


class Parser(argparse.ArgumentParser):
    @override
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def add_telemetry_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("telemetry")
    group.add_argument(
        "--export", metavar="LIST", help="any of stderr, otlp and prometheus, with commas"
    )
    for attribute, (metavar, meaning) in _IDENTITY_HELP.items():
        group.add_argument(f"--{attribute.replace('_', '-')}", metavar=metavar, help=meaning)


def telemetry_arguments(args: argparse.Namespace) -> dict[str, str]:
    """The options that were given, as keyword arguments for `configure`."""
    given = {name: getattr(args, name) for name in ("export", *identity.SETTABLE)}
    return {name: value for name, value in given.items() if value and value.strip()}


def require(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if not importlib.util.find_spec(module)]:
        raise UsageError(f"this needs {' and '.join(missing)}: install the '{extra}' extra")


@contextlib.contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    """That is how CI cancels a job, and what was measured by then must be kept."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def read_settings(args: argparse.Namespace) -> config.Settings:
    return config.read_settings(**telemetry_arguments(args))
