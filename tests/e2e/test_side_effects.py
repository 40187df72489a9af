"""A program behaves the same with us as without us."""

import json
import sys
import textwrap

import pytest

# `generate` is the program's work. With an argument, it is also measured.
HARNESS = """
import atexit, contextlib, json, os, random, resource, signal, sys, threading, time

def generate(token_count=20):
    tokens = (random.randrange(1000) for _ in range(token_count))
    if not sys.argv[1:]:
        return sum(tokens)
    import otel_llmstats as llmstats
    llmstats.instrument()
    with llmstats.gpu_timer("region"):
        return sum(llmstats.Model("m").stream(tokens, input_tokens=2))

def get_peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

@atexit.register
def print_state():
    handlers = [str(signal.getsignal(it)).split(" at ")[0] for it in range(1, 32)]
    print(handlers, signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1))
    print([thread.name for thread in threading.enumerate()], random.random())
    print(sorted(os.environ), os.getcwd(), sys.getswitchinterval(), sys.excepthook, sys.gettrace())
    with open(f"growth{len(sys.argv)}.json", "w") as file:
        json.dump(get_peak_mb() - warm_peak_mb, file)

random.seed(1)
print(generate())
warm_peak_mb = get_peak_mb()
"""
PROGRAMS = {
    "many requests": "print(sum(generate() for _ in range(5000)))",
    "a long request": "print(generate(1_000_000))",
    "an exit status": "sys.exit(3)",
    "an uncaught exception": "generate(); raise KeyError('key')",
    "Ctrl-C": "import _thread; _thread.interrupt_main()",
    "SIGTERM to itself": "os.kill(os.getpid(), signal.SIGTERM); print('unreachable')",
    "a SIGTERM handler": """
        from signal import signal as set_handler
        print(set_handler(15, lambda *_: print("handled", generate())))
        os.kill(os.getpid(), 15)
        time.sleep(0.5)
    """,
    "forks": """
        for _ in range(3):
            if not os.fork():
                random.seed(2)
                print(generate())
                os._exit(7)
            print(os.wait()[1], generate())
    """,
    "a subprocess": """
        import subprocess
        subprocess.run("grep -E 'Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd", shell=True)
    """,
    "threads and tasks": """
        import asyncio, concurrent.futures
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            print(list(pool.map(generate, range(5))))
        print(asyncio.run(asyncio.to_thread(generate)))
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_output_status_handlers_threads_and_memory_are_the_same(programs, collector, name):
    script = programs.write_script(HARNESS + textwrap.dedent(PROGRAMS[name]))
    env = {**collector.env, "OTEL_LLMSTATS_EXPORT": "otlp,prometheus"}
    env |= {"OTEL_LLMSTATS_PROMETHEUS_SERVER": "false", "PYTHONWARNINGS": "default"}
    runs = [programs.start(sys.executable, script, *flag, env=env) for flag in ((), ("on",))]
    expected, actual = ((run.wait(100), run.out, run.err) for run in runs)
    assert actual == expected
    assert collector.count() >= 1
    if growths := [json.loads(it.read_text()) for it in sorted(programs.directory.glob("growth*"))]:
        assert growths[1] - growths[0] < 20  # MB


FIND_TRACES = """
import atexit, concurrent.futures, ctypes, gc, os, random, signal, sys, threading
def get_state():
    owners = os, signal, random, threading.Thread, concurrent.futures.ThreadPoolExecutor
    return {
        "patches": [dict(vars(owner)) for owner in owners],
        "gc": list(gc.callbacks),
        "sigterm": ctypes.pythonapi.PyOS_getsig(15),
        "threads": os.listdir("/proc/self/task"),
        "import hooks": list(sys.meta_path),
        "atexit": atexit._ncallbacks(),
    }
import otel_llmstats as llmstats
llmstats.Model  # imports the package
before = get_state()
def print_changes():
    print(*(name for name, value in get_state().items() if value != before[name]), sep=",")
def generate():
    with llmstats.gpu_timer("region", callback=print), llmstats.Model("m").load():
        list(llmstats.Model("m").stream(range(3)))
"""


def test_a_disabled_sdk_leaves_no_thread_hook_or_patch(programs):
    code = """
llmstats.configure(export="otlp,prometheus,stderr")
llmstats.instrument()
generate()
assert llmstats.flush()
assert "opentelemetry.sdk" not in sys.modules
print_changes()
"""
    done = programs.run_python(FIND_TRACES + code, env={"OTEL_SDK_DISABLED": "true"})
    assert (done.out, done.err) == ("\n", "")


def test_uninstrument_undoes_every_patch_and_the_next_use_installs_what_it_needs(programs):
    code = """
from otel_llmstats.hooks import context_propagation
llmstats.instrument()
context_propagation.install()  # as an engine's import does
list(llmstats.Model("m").stream(range(3)))
print_changes()
llmstats.uninstrument()
print_changes()
list(llmstats.Model("m").stream(range(3)))
print_changes()
print(get_state()["patches"][3:] == before["patches"][3:])
"""
    done = programs.run_python(FIND_TRACES + code)
    *changes, are_threads_unpatched = done.out.splitlines()
    for line, are_installed in zip(changes, (True, False, True), strict=True):
        assert {name in line for name in ("patches", "gc", "sigterm")} == {are_installed}
    assert (are_threads_unpatched, len(done.get_lines("request"))) == ("True", 2)


def test_patched_functions_of_the_standard_library_still_pickle(programs):
    code = """
    import cloudpickle, os, pickle, signal, otel_llmstats as llmstats
    llmstats.Model("m")
    for function in (os._exit, os.kill, signal.raise_signal):
        assert hasattr(function, "__wrapped__")
        for module in (pickle, cloudpickle):
            assert pickle.loads(serialized := module.dumps(function)) is function
            assert b"llmstats" not in serialized
    """
    programs.run_python(code)


def test_one_bad_value_affects_only_itself(programs, collector):
    code = r"""
    import enum, numpy, otel_llmstats as llmstats
    Provider = enum.Enum("Provider", {"MINE": "mine"})
    Name = enum.Enum("Name", {"QUEUE": "queue", "READ": "read"}, type=str)
    class Unprintable:
        __str__ = None

    for name, provider in ("m", Provider.MINE), ("x" * 2**20, "\udce9"), ("m", None), ("m", ["a"]):
        model = llmstats.Model(name, provider=provider)
        with model.load(Name.READ) as load:
            load.parameters, load.dtype, load.device = 2**70, "\udce9" * 2**20, "cuda:0,1"
        for reason in ("\udce9", "y" * 2**20, Unprintable()):
            with model.request(input_tokens=2**64, operation=provider) as request:
                request.cached_tokens = -1.5
                with request.phase(Name.QUEUE):
                    llmstats.prometheus_page()
                request.token(numpy.array([5, 6]))
                request.token()
                request.finish_reason = reason
        with llmstats.gpu_timer(name):
            pass
    print(len(llmstats.prometheus_page()[0]), llmstats.flush())
    """
    env = {**collector.env, "OTEL_LLMSTATS_EXPORT": "otlp,prometheus,stderr"}
    env |= {"OTEL_LLMSTATS_PROMETHEUS_SERVER": "false", "OTEL_SERVICE_NAME": "s\udce9"}
    done = programs.run_python(code, env=env)
    size, is_flushed = done.out.split()
    assert (int(size) < 1_000_000, is_flushed) == (True, "True")
    assert collector.count() == collector.count("gen_ai.server.time_to_first_token") == 12
    assert collector.count(where={"gen_ai.provider.name": "mine"}) == 3
    assert collector.count("llmstats.model_load.duration") == len(collector.spans("load")) == 4
    assert len(collector.spans()) == 4 + 12 * 4
    assert len(done.get_lines("warning")) == 3  # one for each wrong type of count
