"""Runs a plan in a child process, and in a fresh one after each case that fails.

Running out of memory gets a process killed, engines abort, and a GPU error spoils all that
follows it. None of them may cost the other cases, or what was measured.
"""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import signal
from collections.abc import Generator, Iterator
from typing import Any

from otel_llmstats.tools.benchmark.plan import Event, Failed, Plan, Refused, Started
from otel_llmstats.tools.errors import UsageError

EXIT_PATIENCE_S = 30
STOP_PATIENCE_S = 3


def run(plan: Plan) -> Generator[Event, None, None]:
    if plan.loads:  # apart, since repeated loads leave a varying amount of memory behind
        failure = yield from _attempt(dataclasses.replace(plan, cases=()))
        if failure:
            return
    remaining = plan.cases
    while remaining:
        failure = yield from _attempt(dataclasses.replace(plan, cases=remaining, loads=0))
        if failure is None or failure.case is None:
            return
        remaining = remaining[remaining.index(failure.case) + 1 :]


def _attempt(plan: Plan) -> Generator[Event, None, Failed | None]:
    case = failure = None
    with contextlib.closing(_child(plan)) as events:
        for event in events:
            if isinstance(event, Refused):
                raise UsageError(event.message)
            if isinstance(event, Started):
                case = event.case
            if isinstance(event, Failed):
                event = failure = event._replace(case=case)
            yield event
    return failure


def _child(plan: Plan) -> Generator[Event, None, None]:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_main, args=(plan, sender))
    process.start()
    sender.close()
    try:
        for event in _received(receiver, process):
            if event is None:
                process.join(EXIT_PATIENCE_S)
                return
            yield event
        process.join(EXIT_PATIENCE_S)
        yield _death(process.exitcode)
    finally:
        try:
            process.terminate()
            process.join(STOP_PATIENCE_S)
        finally:
            process.kill()
            receiver.close()


def _received(receiver: Any, process: Any) -> Iterator[Any]:
    """Until the child is gone. Its own children may hold the pipe open after that."""
    with contextlib.suppress(EOFError, BrokenPipeError):  # the second is how Windows says it
        while process.is_alive() or receiver.poll():
            if receiver.poll(1):
                yield receiver.recv()


def _death(status: int | None) -> Failed:
    if status and status < 0 and -status in set(signal.Signals):
        name = signal.Signals(-status).name
        hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
        return Failed(name, f"the process was ended by this signal{hint}")
    return Failed("ProcessExit", f"the process exited with status {status}")


def _main(plan: Plan, sender: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes Ctrl-C, and ends this process
    from otel_llmstats.tools.benchmark import session

    with contextlib.suppress(BrokenPipeError):  # the parent is gone
        for event in session.run(plan):
            sender.send(event)
        sender.send(None)  # tells an ending from a death
