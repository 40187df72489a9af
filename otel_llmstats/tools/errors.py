"""The one error that a command reports to its user."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


class UsageError(Exception):
    """A wrong call or unreadable input. Its message is printed on one line, and we exit 2."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def trying_to(verb: str, path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot {verb} {path}: {error.strerror or first_line(error)}") from None
