"""Which processes make up one service: all the workers under one root process."""

import contextlib
import functools
import os
import sys
import threading
import traceback
from pathlib import Path

ROOT_PID = "OTEL_LLMSTATS_ROOT_PID"  # set by `run`, for every process below it

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC, in the flags of /proc/PID/stat
_RANK_VARIABLE = "TORCHELASTIC_RUN_ID"
# How `multiprocessing`, and libraries derived from it, start an interpreter for a worker.
_WORKER_ARGUMENTS = (b".spawn import spawn_main", b".forkserver import main")
# Without /proc, the functions that a worker's main thread runs under.
_WORKER_FUNCTIONS = {
    ("multiprocessing.forkserver", "main"),
    ("multiprocessing.spawn", "_main"),
    ("multiprocessing.process", "_bootstrap"),
    ("gunicorn.arbiter", "spawn_worker"),
}


@functools.cache  # a forked child inherits the result
def get_root_pid() -> int:
    given = os.environ.get(ROOT_PID, "")
    return int(given) if given.isdecimal() else find_nearest_root_pid()


def find_nearest_root_pid() -> int:
    """This process, or its nearest ancestor that is not a worker."""
    if sys.platform != "linux":
        return _find_root_from_stack()
    pid = os.getpid()
    is_worker = _is_spawned_worker(pid) or _is_rank(pid)
    with contextlib.suppress(OSError):  # an ancestor may belong to another user
        while parent_pid := _read_stat(pid)[0]:
            if not (is_worker or _is_fork_of(pid, parent_pid)):
                break
            pid = parent_pid
            is_worker = _is_spawned_worker(pid) or _is_rank(pid)
    return pid


def _read_stat(pid: int) -> tuple[int, int]:
    """Returns the parent's process id and the flags."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return int(fields[1]), int(fields[6])


def _is_fork_of(pid: int, parent_pid: int) -> bool:
    """False for a daemon, whose parent is another program that has adopted it."""
    if not _read_stat(pid)[1] & _FORKED_WITHOUT_EXEC:
        return False
    with contextlib.suppress(PermissionError):
        return os.readlink(f"/proc/{pid}/exe") == os.readlink(f"/proc/{parent_pid}/exe")
    # A worker that has dropped its privileges cannot inspect its master, but shares its session.
    return os.getsid(pid) == os.getsid(parent_pid)


def _is_spawned_worker(pid: int) -> bool:
    if pid == os.getpid():  # a process title may have overwritten the command line
        command = " ".join(sys.orig_argv).encode(errors="replace")
    else:
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
    return any(argument in command for argument in _WORKER_ARGUMENTS)


def _is_rank(pid: int) -> bool:
    if _RANK_VARIABLE not in os.environ:
        return False
    return (
        pid == os.getpid() or _RANK_VARIABLE.encode() in Path(f"/proc/{pid}/environ").read_bytes()
    )


def _find_root_from_stack() -> int:
    main_frame = sys._current_frames().get(threading.main_thread().ident or 0)
    callers = {
        (frame.f_globals.get("__name__"), frame.f_code.co_name)
        for frame, _ in (traceback.walk_stack(main_frame) if main_frame else ())
    }
    if callers.isdisjoint(_WORKER_FUNCTIONS) and _RANK_VARIABLE not in os.environ:
        return os.getpid()
    import multiprocessing

    parent = multiprocessing.parent_process()  # not the fork server, if there is one
    return (parent and parent.pid) or os.getppid()
