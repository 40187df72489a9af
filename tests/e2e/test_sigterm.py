"""Without a handler, SIGTERM ends the process as it would without us, after a flush."""

import os
import signal
import sys
import time

import pytest

from tests.utils import otlp
from tests.utils.processes import wait_until

PROGRAM = """
{before}
import ctypes, faulthandler, os, signal, sys, threading, time
import otel_llmstats as llmstats
libc = ctypes.CDLL(None)

def generate():
    model = llmstats.Model("m")
    for _ in range(50):
        list(model.stream(range(3)))

def deadlock():
    libc.pthread_mutex_lock(mutex := ctypes.create_string_buffer(64))
    print("up")
    libc.pthread_mutex_lock(mutex)

def sleep():
    print("up")
    time.sleep(200)

{body}
"""
IN_LOOP = """
generate()
async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
    deadlock()
{}.run(main())
"""
GEVENT = "import gevent.monkey; gevent.monkey.patch_all()"
EVENTLET = (
    "import warnings; warnings.simplefilter('ignore'); import eventlet; eventlet.monkey_patch()"
)
SITUATIONS = {
    "first use on another thread": (
        "",
        "(t := threading.Thread(target=generate)).start(); t.join(); sleep()",
    ),
    "gevent": (GEVENT, "generate(); sleep()"),
    "gevent, in a native call": (GEVENT, "generate(); deadlock()"),
    "eventlet": (EVENTLET, "generate(); sleep()"),
    "asyncio, in a native call": ("import asyncio", IN_LOOP.format("asyncio")),
    "uvloop, in a native call": ("import asyncio, uvloop", IN_LOOP.format("uvloop")),
    "in a busy loop": ("", "generate(); print('up')\nwhile True: pass"),
    "after the default was restored": (
        "",
        "generate(); signal.signal(15, signal.signal(15, print)); time.sleep(1.5); sleep()",
    ),
    "received by a thread that Python does not know": (
        "",
        "generate()\n"
        "libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [15]); sleep()",
    ),
    "in a forked child": (
        "",
        "llmstats.Model('m')\nif not os.fork(): generate(); print(os.getpid()); sleep()\n"
        "os.kill(os.getpid(), os.WTERMSIG(os.wait()[1]))",
    ),
}


def start(programs, body, before="", env=None):
    script = programs.write_script(PROGRAM.format(before=before, body=body))
    return programs.start(sys.executable, script, env=env)


def terminate(program, pid=None):
    """Returns the seconds until the program has ended by the signal."""
    started = time.monotonic()
    os.kill(pid or program.pid, signal.SIGTERM)
    program.wait_for_exit(-signal.SIGTERM)
    return time.monotonic() - started


@pytest.mark.parametrize("situation", SITUATIONS)
def test_it_ends_the_process_in_3_s_having_delivered(programs, collector, situation):
    before, body = SITUATIONS[situation]
    program = start(programs, body, before, collector.env).wait_for_output("up")
    assert terminate(program, int(program.out.split()[0]) if "fork" in situation else None) < 3
    assert len(collector.spans("text_completion")) == collector.count() == 50
    assert "llmstats" not in program.err


def test_a_collector_that_hangs_does_not_delay_it_past_3_s(programs, collector):
    collector.status = "hang"
    assert (
        terminate(start(programs, "generate(); sleep()", env=collector.env).wait_for_output("up"))
        < 3
    )


def test_a_program_that_reaches_its_end_during_the_flush_still_ends_by_the_signal(
    programs, collector
):
    collector.delay_s = 1
    body = "generate(); libc.kill(os.getpid(), 15); time.sleep(0.3)"
    start(programs, body, env=collector.env).wait_for_exit(-signal.SIGTERM)
    assert collector.count() == 50


def test_a_repeated_signal_does_not_cut_the_flush_short(programs, collector):
    collector.delay_s = 1
    program = start(programs, "generate(); sleep()", env=collector.env).wait_for_output("up")
    program.terminate()
    wait_until(lambda: collector.attempts)
    terminate(program)
    assert collector.count() == 50


def test_a_second_signal_ends_a_native_call_that_never_releases_the_gil(programs):
    program = start(programs, "generate(); libc = ctypes.PyDLL(None); deadlock()").wait_for_output(
        "up"
    )
    wait_until(lambda: program.terminate() or program.poll() is not None, 10)
    program.wait_for_exit(-signal.SIGTERM)


@pytest.mark.parametrize(
    ("fork", "count"), [("os.fork", 200), ("ctypes.PyDLL(None).fork", 20)], ids=["Python", "C"]
)
def test_terminating_a_child_ends_it_and_never_its_parent(programs, fork, count):
    body = f"""
generate(); llmstats.flush()
for _ in range({count}):
    if not (pid := {fork}()):
        while True:
            ctypes.PyDLL(None).sleep(200)
    os.kill(pid, signal.SIGTERM)
    if {"ctypes" in fork and sys.version_info < (3, 14)}:  # there, it takes a second signal
        time.sleep(0.05)
        os.kill(pid, signal.SIGTERM)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
time.sleep(0.3)
"""
    assert (
        start(programs, body, env={"OTEL_LLMSTATS_EXPORT": "none"}).wait_for_exit().out.split()
        == ["-15"] * count
    )


def test_a_child_forked_from_c_delivers_its_own_requests(programs, collector):
    body = """
generate(); llmstats.flush(); time.sleep(0.1)
if not (pid := ctypes.PyDLL(None).fork()):
    generate(); print(os.getpid()); sleep()
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    program = start(programs, body, env=collector.env).wait_for_output("up")
    os.kill(int(program.out.split()[0]), signal.SIGTERM)
    assert program.wait_for_exit().out.split()[-1] == "-15"
    assert len(collector.spans("text_completion")) == collector.count() == 100


@pytest.mark.parametrize(
    "removal",
    ["llmstats.uninstrument()", "if os.fork(): sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))"],
)
def test_removing_our_handler_leaves_one_that_was_installed_after_it(programs, removal):
    handler = "generate(); signal.signal(15, lambda *_: sys.exit(9))"
    body = f"{handler}\n{removal}\nlibc.kill(os.getpid(), 15); sleep()"
    start(programs, body).wait_for_exit(9)


@pytest.mark.parametrize("order", ["{}; generate()", "generate(); {}"], ids=["before", "after"])
def test_the_applications_own_faulthandler_keeps_dumping(programs, order):
    body = order.format("faulthandler.register(signal.SIGTERM)") + "; sleep()"
    program = start(programs, body, env={"OTEL_LLMSTATS_EXPORT": "none"}).wait_for_output("up")
    for count in (1, 2, 3):
        program.terminate()
        wait_until(lambda count=count: program.err.count("Current thread") == count)
        time.sleep(0.3)
    assert program.poll() is None


def test_the_applications_own_faulthandler_can_still_chain_to_the_default_action(programs):
    program = start(
        programs, "generate(); faulthandler.register(15, chain=True); sleep()"
    ).wait_for_output("up")
    terminate(program)
    assert "Current thread" in program.err


def test_the_handler_does_not_crash_among_threads_that_start_recurse_and_end(programs, collector):
    body = """
def recurse(depth):
    return depth and sum(recurse(depth - 1) for _ in range(1))
def churn():
    while True:
        (thread := threading.Thread(target=recurse, args=(60,))).start()
        thread.join()
llmstats.Model("m")
import random
for _ in range(25):
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        generate()
        for _ in range(4):
            threading.Thread(target=churn, daemon=True).start()
        os.write(writer, b"x")
        while True:
            recurse(300)
    os.read(reader, 1)
    time.sleep(random.random() / 50)
    os.kill(pid, signal.SIGTERM)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""
    assert start(programs, body, env=collector.env).wait_for_exit().out.split() == ["-15"] * 25
    assert collector.count() == 25 * 50


def test_a_grpc_collector_that_hangs_stalls_no_greenlet(programs):
    body = """
generate()
slowest_s = 0
for _ in range(100):
    started = time.monotonic()
    generate()
    time.sleep(0.01)
    slowest_s = max(slowest_s, time.monotonic() - started)
print(slowest_s, "up")
time.sleep(200)
"""
    with otlp.GrpcCollector() as collector:
        collector.on_request = lambda _: collector.closing.wait(60)
        env = {**collector.env, "OTEL_BSP_SCHEDULE_DELAY": 10}
        program = start(programs, body, GEVENT, env).wait_for_output("up")
        assert collector.attempts
    assert float(program.out.split()[0]) < 3  # the export's timeout is 10 s
