"""Delivers what was measured when SIGTERM would otherwise end the process at once.

`faulthandler` installs a C handler that writes to a socket, from any thread and without the GIL. A
thread of ours reads the socket, flushes, and raises the signal again with its default action.
Python still reports `SIG_DFL`, and any handler that the application installs replaces ours.

With glibc the handler is also one-shot, and the thread checks regularly whether the kernel has
reset it. Where the dump that `faulthandler` writes is unsafe, that check alone is used.
"""

import _socket
import contextlib
import ctypes
import faulthandler
import functools
import os
import signal
import struct
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from itertools import chain, compress
from operator import call, not_
from signal import SIGTERM
from typing import Any

from otel_llmstats.utils import errors, threads
from otel_llmstats.utils.patching import Function, Patches

TERMINATION_TIMEOUT_S = 2.5
# Before 3.14, `faulthandler` can crash if it interrupts the interpreter while that enters a frame.
_IS_DUMP_SAFE = sys.version_info >= (3, 14)
_CHECK_INTERVAL_S = 0.4 if _IS_DUMP_SAFE else 0.1
_CREDENTIALS = struct.Struct("iII")  # Linux's `struct ucred`: process, user and group id

# glibc's `struct sigaction`, on these machines: the handler, the signal mask and the flags.
_SIGACTION = struct.Struct("P128xI12x")
_SIGACTION_MACHINES = ("x86_64", "aarch64", "ppc64le")
_SA_RESETHAND = 0x80000000

_kill, _os_exit = os.kill, os._exit
_patches = Patches()
_fork_state = threading.local()
_listeners: list["_Listener"] = []  # at most one
_retained: list["_Listener"] = []  # those whose socket `faulthandler` may still write to


@functools.cache
def _load_libc() -> Any:
    return ctypes.PyDLL(None)


@functools.cache
def _load_c_function(library: str, name: str) -> Any:
    """Takes a signal number and optionally a handler, and keeps the GIL. None if it is missing."""
    handler_types = () if name == "PyOS_getsig" else (ctypes.c_void_p,)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, *handler_types)
    with contextlib.suppress(AttributeError):
        return prototype((name, ctypes.pythonapi if library == "python" else _load_libc()))
    return None


def _get_disposition() -> int | None:
    """The handler's address, or None for the default. `signal.getsignal` misses native ones."""
    return _load_c_function("python", "PyOS_getsig")(SIGTERM)  # type: ignore[no-any-return]


def _set_disposition(handler: int | None) -> None:
    _load_c_function("python", "PyOS_setsig")(SIGTERM, handler)


def _was_delivered() -> bool:
    """Delivery resets a one-shot handler but not its flags. `signal.signal` resets both."""
    action = ctypes.create_string_buffer(_SIGACTION.size)
    _load_libc().sigaction(SIGTERM, None, action)
    handler, flags = _SIGACTION.unpack(action.raw)
    return not handler and bool(flags & _SA_RESETHAND)


def _run_if(is_expected: Callable[[Any], bool], *steps: Callable[[], object]) -> list[Any]:
    """Runs the steps if SIGTERM's disposition passes `is_expected`, and returns their results.

    All of them are C functions that keep the GIL, so that no other thread can install a handler
    between the test and the last step.
    """
    dispositions = map(_load_c_function("python", "PyOS_getsig"), [SIGTERM])
    return list(map(call, chain.from_iterable(compress([steps], map(is_expected, dispositions)))))


class _Listener:
    def __init__(self, on_terminate: Callable[[], object]) -> None:
        self.on_terminate = on_terminate
        self.pid = os.getpid()
        self.is_terminating = False
        self._is_enabled = True
        self._handler: int | None = None  # the address of the installed one
        self._dump_handler: int | None = None  # the address of faulthandler's
        self._file_reference: object = None
        # Not from `socket`, whose classes gevent replaces.
        self._reader, self._writer = _socket.socketpair()
        self._reader.settimeout(_CHECK_INTERVAL_S)
        self._writer.setblocking(False)
        if hasattr(_socket, "SO_PASSCRED"):
            self._reader.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
        is_known_machine = os.uname().machine in _SIGACTION_MACHINES
        self._set_one_shot = _load_c_function("libc", "sysv_signal") if is_known_machine else None
        if threads.start_thread(self._run):
            self._arm()

    def has_default_action(self) -> bool:
        """Whether SIGTERM would end the process at once without us."""
        is_ours = self._file_reference is not None and _get_disposition() == self._handler
        return is_ours or _get_disposition() is None

    def has_received_signal(self) -> bool:
        is_armed = self._file_reference is not None and self._set_one_shot is not None
        return self.pid == os.getpid() and (self.is_terminating or (is_armed and _was_delivered()))

    def stop(self) -> None:
        self._is_enabled = False
        is_registered, self._file_reference = self._file_reference is not None, None
        is_replaceable = {None, self._handler}.__contains__
        if is_registered and not _run_if(is_replaceable, partial(faulthandler.unregister, SIGTERM)):
            _retained.append(self)  # unregistering would remove the application's handler
        else:
            self._writer.close()
        if self.pid != os.getpid():
            self._reader.close()

    def _arm(self) -> None:
        """Installs the handler if the default action has returned, unless a signal caused that."""
        if not self._is_enabled or _get_disposition() is not None:
            return
        if not self.is_terminating and self.has_received_signal():
            self._terminate()
        self._file_reference = None
        file = open(self._writer.fileno(), "wb", buffering=0, closefd=False)  # noqa: SIM115
        get_handler = _load_c_function("python", "PyOS_getsig")
        steps: list[Any] = [
            partial(faulthandler.unregister, SIGTERM),
            # Dumping other threads' frames can crash. Without that, a signal that a non-Python
            # thread receives writes nothing, and only `_was_delivered` shows it.
            partial(faulthandler.register, SIGTERM, file, all_threads=self._set_one_shot is None),
        ]
        steps.append(partial(get_handler, SIGTERM))
        if self._set_one_shot is not None:
            # Delivery restores the default action, so a second SIGTERM ends a process in which no
            # thread of ours can run: a child forked from C, or one whose GIL is never released.
            no_op = ctypes.cast(_load_libc().getpid, ctypes.c_void_p).value
            handlers = map(get_handler, [SIGTERM]) if _IS_DUMP_SAFE else [no_op]
            steps.append(partial(next, map(self._set_one_shot, [SIGTERM], handlers)))
            steps.append(partial(signal.siginterrupt, SIGTERM, False))
        if results := _run_if(not_, *steps, partial(get_handler, SIGTERM)):
            self._dump_handler = results[2]
            self._handler = results[-1] or self._handler
            self._file_reference = weakref.ref(file, self._on_file_replaced)

    def _on_file_replaced(self, _: object) -> None:
        """The application has called `faulthandler.register` or `unregister` for SIGTERM itself."""
        self._is_enabled, self._file_reference = False, None
        if self._handler is not None and _get_disposition() == self._handler:
            _set_disposition(self._dump_handler)  # and no longer for one delivery only
            signal.siginterrupt(SIGTERM, False)

    @errors.capture_internal_exceptions
    def _run(self) -> None:
        try:
            while (sender_pid := self._receive()) is not None:
                if sender_pid == self.pid and self.has_default_action():
                    self._terminate()
                elif sender_pid not in (0, self.pid):  # a child that inherited the handler
                    with contextlib.suppress(OSError):
                        _kill(sender_pid, SIGTERM if self._set_one_shot else signal.SIGKILL)
                self._arm()
        finally:
            if self._is_enabled:  # a handler without a listener would ignore SIGTERM
                self.stop()
            with contextlib.suppress(OSError):
                self._reader.close()

    def _receive(self) -> int | None:
        """The id of a process that got SIGTERM, 0 at a timeout, or None once we have stopped."""
        try:
            data, ancillary, *_ = self._reader.recvmsg(
                65_536, _socket.CMSG_SPACE(_CREDENTIALS.size)
            )
        except TimeoutError:
            return 0 if self._is_enabled else None
        except OSError:  # the application has closed all file descriptors
            return None
        if not data:
            return None
        return int(_CREDENTIALS.unpack(ancillary[0][2])[0]) if ancillary else self.pid

    def _terminate(self) -> None:
        self.is_terminating = True
        try:
            self._arm()  # a supervisor often forwards a signal that the whole group has received
            flushed = threads.Latch()

            def flush() -> None:
                self.on_terminate()
                flushed.set()

            if threads.start_thread(flush):
                flushed.wait(TERMINATION_TIMEOUT_S)
        finally:
            self._is_enabled = False
            _set_disposition(None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])
            _kill(self.pid, SIGTERM)
            _os_exit(128 + SIGTERM)  # a container's first process ignores default actions


def install(on_terminate: Callable[[], object]) -> None:
    if os.name != "posix" or _listeners:
        return
    _listeners.append(_Listener(on_terminate))
    _register_fork_hooks()
    _patches.apply(signal, "raise_signal", _wrap_send_signal)
    _patches.apply(os, "kill", _wrap_send_signal)


def uninstall() -> None:
    for listener in list(_listeners):
        if not listener.has_received_signal():
            _listeners.remove(listener)
            listener.stop()
    _patches.undo()


def wait_if_terminating() -> None:
    """Keeps a program that reaches its end during our flush from exiting with another status."""
    if any(listener.has_received_signal() for listener in _listeners):
        threads.sleep(TERMINATION_TIMEOUT_S + 1)


def _wrap_send_signal(send_signal: Function) -> Function:
    """uvicorn and others restore the default action, and then send SIGTERM to themselves."""

    def wrapper(*args: Any) -> Any:
        _flush_before_signal(args)
        return send_signal(*args)

    return wrapper


@errors.capture_internal_exceptions
def _flush_before_signal(args: tuple[Any, ...]) -> None:
    pid = os.getpid()
    if args in ((SIGTERM,), (pid, SIGTERM)):
        for listener in list(_listeners):
            if listener.pid == pid and listener.has_default_action():
                listener.on_terminate()
                uninstall()


@functools.cache
def _register_fork_hooks() -> None:
    """SIGTERM is blocked across a fork, until the child has dropped its parent's handler."""

    def block_sigterm() -> None:
        if _listeners:
            _fork_state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])

    def restore_mask() -> None:
        if (mask := vars(_fork_state).pop("mask", None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def reset_child() -> None:
        errors.call_safely(uninstall)
        restore_mask()

    threads.register_at_fork(
        before=block_sigterm, after_in_parent=restore_mask, after_in_child=reset_child
    )
