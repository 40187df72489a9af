"""However a process ends, and whatever the collector does, the host is not the one to pay."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.utils.processes import LLMSTATS, find_free_port, require_program, wait_until

RUNNING = """
import os, signal, sys, threading, time
import otel_llmstats as llmstats
{before}
model = llmstats.Model("m")
list(model.stream(range(3)))
unfinished = model.stream(range(9), input_tokens=4)
next(unfinished), next(unfinished)
{after}
print("up", time.time())
{end}
"""
WAIT = "time.sleep(200)"


def running(programs, env, before="", after="", end=WAIT, prefix=(), **options):
    script = programs.write_script(RUNNING.format(before=before, after=after, end=end))
    return programs.start(*prefix, sys.executable, script, env=env, **options).wait_for_output("up")


def assert_delivered(collector):
    assert len(collector.spans("text_completion")) == 2
    assert [collector.count(where={"llmstats.outcome": it}) for it in ("ok", "cancelled")] == [1, 1]
    [output] = collector.points("llmstats.tokens", {"gen_ai.token.type": "output"})
    assert output.as_int == 5


@pytest.mark.parametrize(
    ("end", "sent", "status"),
    [
        ("", None, 0),
        ("sys.exit(3)", None, 3),
        ("os._exit(4)", None, 4),
        ("raise ValueError", None, 1),
        (WAIT, signal.SIGINT, -signal.SIGINT),
        (WAIT, signal.SIGTERM, -signal.SIGTERM),
    ],
)
def test_every_ending_delivers_and_keeps_its_status(programs, collector, end, sent, status):
    program = running(programs, collector.env, end=end)
    if sent:
        program.send_signal(sent)
    assert program.wait_for_exit(status).get_lines("warning") == []
    assert_delivered(collector)


def test_sigterm_does_not_wait_for_a_native_call_that_lets_go_of_the_gil(programs, collector):
    program = running(programs, collector.env, end="os.system('exec sleep 500')")
    wait_until(lambda: Path(f"/proc/{program.pid}/task/{program.pid}/children").read_text())
    program.terminate()
    program.wait_for_exit(-signal.SIGTERM)
    assert_delivered(collector)


def test_sigterm_at_any_moment_of_an_exit_ends_the_process(programs):
    code = """
    import multiprocessing, otel_llmstats as llmstats
    model = llmstats.Model("m")
    def serve(_):
        list(model.stream(range(3)))
    for _ in range(40):  # a pool's end sends SIGTERM to workers that are starting or leaving
        with multiprocessing.get_context("fork").Pool(3) as pool:
            pool.map(serve, range(3))
    """
    assert len(programs.run_python(code).get_lines("request")) == 120


ASYNCIO = """
import asyncio
assert signal.set_wakeup_fd(-1) == -1
async def serve():
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, sys.exit, 9)
    print("up")
    await asyncio.sleep(200)
asyncio.run(serve())
"""
OWN_HANDLER = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))"
CHAINING = """
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
def handler(*args):
    if callable(previous):
        previous(*args)
    sys.exit(9)
previous = signal.signal(signal.SIGTERM, handler)
"""
IMPORTED_EARLY = "from signal import signal as set_handler"
SLOW_HANDLER = "set_handler(signal.SIGTERM, lambda *_: (time.sleep(1), sys.exit(9)))"
KILLING_ITSELF = """
def handler(*_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)
    os._exit(5)
signal.signal(signal.SIGTERM, handler)
"""
GRACEFUL = """
def handler(*_):
    signal.signal(signal.SIGTERM, previous)
    signal.raise_signal(signal.SIGTERM)
previous = signal.signal(signal.SIGTERM, handler)
"""


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        pytest.param(OWN_HANDLER, "", 9, id="set first"),
        pytest.param("", CHAINING, 9, id="set later, chaining to the one before"),
        pytest.param("", ASYNCIO, 9, id="asyncio's"),
        pytest.param(IMPORTED_EARLY, SLOW_HANDLER, 9, id="from signal import signal"),
        pytest.param(GRACEFUL, "", -signal.SIGTERM, id="raising it again"),
        pytest.param("", GRACEFUL, -signal.SIGTERM, id="set later, raising it again"),
        pytest.param("", KILLING_ITSELF, -signal.SIGTERM, id="sending it again"),
    ],
)
def test_the_applications_handler_is_unchanged(programs, collector, before, after, status):
    program = running(programs, collector.env, before, after)
    program.terminate()
    program.wait_for_exit(status)
    assert_delivered(collector)


@pytest.mark.parametrize(
    "before",
    [
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)",
        "import faulthandler; faulthandler.register(signal.SIGTERM)",
    ],
    ids=["ignored", "handled in native code"],
)
def test_a_sigterm_that_would_not_end_the_process_still_does_not(programs, before):
    running(programs, {}, before, end="signal.raise_signal(signal.SIGTERM)").wait_for_exit(0)


def test_the_signal_modules_handler_functions_and_wakeup_fd_are_untouched(programs):
    before = "originals = signal.signal, signal.getsignal, signal.set_wakeup_fd"
    after = """
import _signal
assert originals == (signal.signal, signal.getsignal, signal.set_wakeup_fd)
assert (_signal.getsignal(signal.SIGTERM), signal.set_wakeup_fd(-1)) == (_signal.SIG_DFL, -1)
"""
    running(programs, {}, before, after, end="").wait_for_exit()


def test_the_handler_can_be_turned_off_and_is_absent_without_use(programs):
    off = running(programs, {"OTEL_LLMSTATS_HANDLE_SIGTERM": "false"})
    off.terminate()
    assert off.wait_for_exit(-signal.SIGTERM).get_lines("summary") == []
    code = (
        "import otel_llmstats; otel_llmstats.instrument(); print(open('/proc/self/status').read())"
    )
    status = programs.run(LLMSTATS, "run", "--", sys.executable, "-c", code).out
    caught_signals = int(status.partition("SigCgt:")[2].split()[0], 16)
    assert not caught_signals & 1 << signal.SIGTERM - 1


def test_a_request_in_an_exit_hook_that_runs_after_ours_is_delivered(programs, collector):
    before = "import atexit; atexit.register(lambda: list(model.stream(range(3))))"
    running(programs, collector.env, before, end="").wait_for_exit()
    assert len(collector.spans("text_completion")) == collector.count() == 3


@pytest.mark.parametrize(
    "code",
    ["atexit.register(generate)", "threading.Timer(0.2, generate).start()"],
    ids=["exit hook", "thread that outlives the main one"],
)
def test_a_first_use_during_exit_is_delivered(programs, collector, code):
    setup = """
import atexit, threading
def generate():
    import otel_llmstats as llmstats
    list(llmstats.Model("m").stream(range(3)))
"""
    env = {**collector.env, "OTEL_LLMSTATS_EXPORT": "otlp,stderr"}
    done = programs.run_python(setup + code, env=env)
    assert len(collector.spans("text_completion")) == collector.count() == 1, done.err
    assert len(done.get_lines("request")) == len(done.get_lines("summary")) == 1


def test_as_a_containers_first_process(programs, collector):
    container = require_program("unshare"), "--user", "--map-root-user", "--pid", "--fork"
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("this machine makes no process namespaces")
    prefix = (*container, LLMSTATS, "run", "--")
    program = running(programs, collector.env, after="assert os.getpid() == 1", prefix=prefix)
    with open(f"/proc/{program.pid}/task/{program.pid}/children") as children:
        os.kill(int(children.read()), signal.SIGTERM)
    program.wait_for_exit(128 + signal.SIGTERM)
    assert_delivered(collector)


def test_a_backlog_is_delivered_whole_at_exit(programs, collector):
    running(
        programs, collector.env, end="for _ in range(3000): list(model.stream('ab'))"
    ).wait_for_exit()
    assert len(collector.spans("text_completion")) == collector.count() == 3002


@pytest.mark.parametrize("trouble", ["refuses", "refuses gRPC", "hang", 503])
def test_a_collector_in_trouble_delays_exit_little_and_is_a_few_lines(programs, collector, trouble):
    collector.status, env = trouble, {**collector.env, "OTEL_METRIC_EXPORT_INTERVAL": "100"}
    if "refuses" in str(trouble):
        env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{find_free_port()}"
        env["OTEL_EXPORTER_OTLP_PROTOCOL"] = "grpc" if "gRPC" in trouble else ""
    # Registered first, so that it runs last.
    before = "import atexit; atexit.register(lambda: print('down', time.time()))"
    program = running(
        programs, env, before, "for _ in range(100): list(model.stream('ab'))", end=""
    )
    up, down = (float(line.split()[1]) for line in program.wait_for_exit().out.splitlines())
    assert down - up < (0.3 if "refuses" in str(trouble) else 3)
    assert 1 <= len(program.get_lines("warning")) == len(program.err.splitlines()) <= 3


def test_after_an_outage_metrics_are_complete_and_dropped_spans_are_counted(programs, collector):
    collector.status = 503
    code = """
    import sys, otel_llmstats as llmstats
    model = llmstats.Model("m")
    for _ in range(400):
        list(model.stream(range(2)))
    assert not llmstats.flush(0.5)
    print("outage")
    sys.stdin.readline()
    assert llmstats.flush(30)
    """
    env = {**collector.env, "OTEL_BSP_MAX_QUEUE_SIZE": "256"}
    program = programs.start(
        sys.executable, programs.write_script(code), env=env, stdin=subprocess.PIPE
    )
    program.wait_for_output("outage")
    collector.status = 200
    program.stdin.close()
    program.wait_for_exit()
    assert collector.count() == 400
    assert (len(collector.spans()), collector.count_dropped("span_export")) == (255, 1200 - 255)
    assert (len(program.get_lines("warning")), len(program.get_lines("notice"))) == (3, 2)
    assert len(program.err.splitlines()) == 5
    assert "cannot export traces to 127.0.0.1" in program.err


@pytest.mark.parametrize("stderr", ["closed", "full", "blocked", "broken pipe", "none"])
def test_a_stderr_in_trouble_neither_fails_nor_stalls_a_request(programs, stderr):
    reader, writer = os.pipe()
    before = {
        "closed": "os.close(2); sys.stderr.close()",
        "full": "os.dup2(os.open('/dev/full', os.O_WRONLY), 2)",
        "broken pipe": "signal.signal(signal.SIGPIPE, signal.SIG_DFL)",
        "none": "sys.stderr = None",
    }
    if stderr == "broken pipe":
        os.close(reader)
    after = "for _ in range(1500): list(model.stream('ab'))\nllmstats.flush(0.5)"
    running(programs, {}, before.get(stderr, ""), after, end="", stderr=writer).wait_for_exit(0)
    os.close(writer)
    if stderr != "broken pipe":
        os.close(reader)
