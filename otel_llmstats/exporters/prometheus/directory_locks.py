"""The lock file of a service's shared directory, and removal of unused directories. POSIX only.

It is separate from `multiprocess`, so that a process can clean up without importing the SDK.
"""

import fcntl
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path


def get_prefix() -> str:
    return f"otel-llmstats-{os.getuid()}-"


def open_lock_file(directory: Path) -> int:
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{directory} is not private to this user")
    return os.open(directory / "locks", os.O_RDWR | os.O_CREAT, 0o600)


def try_lock(locks: int, start: int, length: int = 1) -> bool:
    try:
        fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _has_exited(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    with suppress(OSError):  # a process that its parent has not yet waited for
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    return False


def remove_stale_directories(exiting_pid: int | None = None) -> None:
    """Removes the directories of services that have no member left, and whose root has ended."""
    for directory in Path(tempfile.gettempdir()).glob(f"{get_prefix()}*-*"):
        with suppress(OSError, ValueError):
            root_pid = int(directory.name.split("-")[3])
            if root_pid == exiting_pid or _has_exited(root_pid):
                locks = open_lock_file(directory)
                try:
                    if try_lock(locks, 0, length=0):  # every byte: nobody else is here
                        shutil.rmtree(directory)
                finally:
                    os.close(locks)
