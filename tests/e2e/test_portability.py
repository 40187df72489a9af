"""What can be tried of Windows from here: its missing names, and its narrow encoding."""

import json
import sys

import pytest

from tests.utils import logs, models
from tests.utils.processes import LLMSTATS, find_free_port

# Only our own modules see the difference, since the standard library here is built for POSIX.
AS_ON_WINDOWS = """
import builtins, re, types

MISSING = {
    "os": "fork|register_at_fork|get(e?[ug]id|pgid|sid|loadavg)|set(sid|pgid)|killpg|sched_.*|"
    "uname|sysconf|nice|wait[34]|W[A-Z]+|mkfifo|f?chown|fchmod|p(read|write)|[gs]et_blocking|"
    "O_(NONBLOCK|NOFOLLOW|CLOEXEC|DIRECTORY)",
    "signal": "SIG(?!(ABRT|FPE|ILL|INT|SEGV|TERM|_DFL|_IGN)$).*|pthread_.*|sig(?!nal$).*|alarm|"
    "[gs]etitimer|pause",
    "socket": "AF_UNIX|SO_REUSEPORT|MSG_DONTWAIT",
    "time": "clock_.*|CLOCK_.*|pthread_.*|tzset",
    "select": "e?poll",
    "sys": "abiflags",
}
DIFFERENT = {("os", "name"): "nt", ("sys", "platform"): "win32"}
real_import = builtins.__import__


def view_of(module):
    class View(types.ModuleType):
        def __getattr__(self, name):
            if re.fullmatch(MISSING[module.__name__], name):
                raise AttributeError(f"Windows has no {module.__name__}.{name}")
            return DIFFERENT.get((module.__name__, name), getattr(module, name))

        def __setattr__(self, name, value):
            setattr(module, name, value)

    return View(f"{module.__name__} on Windows")


def windows_import(name, globals=None, locals=None, fromlist=(), level=0):
    if (globals or {}).get("__name__", "").startswith("otel_llmstats"):
        if name in ("fcntl", "grp", "pty", "pwd", "resource", "termios"):
            raise ModuleNotFoundError(f"Windows has no {name}", name=name)
        if name in MISSING:
            return view_of(real_import(name))
    return real_import(name, globals, locals, fromlist, level)


builtins.__import__ = windows_import
"""


@pytest.fixture
def windows(programs):
    (directory := programs.directory / "windows").mkdir()
    programs.write_script(AS_ON_WINDOWS, "windows/sitecustomize.py")
    return {
        "PYTHONPATH": directory,
        "PYTHONIOENCODING": "cp1252",
    }  # as a redirected stream has there


def test_only_the_multiprocess_store_needs_posix_to_import(programs, windows):
    code = """
        import importlib, pkgutil, otel_llmstats

        for module in pkgutil.walk_packages(otel_llmstats.__path__, "otel_llmstats."):
            try:
                if not module.name.endswith("__main__"):
                    importlib.import_module(module.name)
            except ModuleNotFoundError as error:
                if "Windows" in str(error):
                    print(module.name.rpartition(".")[2])
    """
    assert programs.run_python(code, env=windows).out.split() == ["directory_locks", "multiprocess"]


def test_run_reaches_every_exporter(programs, windows, collector):
    port = find_free_port()
    code = f"""
        import sys, urllib.request, otel_llmstats as llmstats

        with llmstats.gpu_timer("region"):
            list(llmstats.Model("tiny").stream(range(3), input_tokens=2))
        assert llmstats.flush()
        assert "otel_llmstats.exporters.prometheus.multiprocess" not in sys.modules
        print(urllib.request.urlopen("http://127.0.0.1:{port}").read().decode())
        sys.exit(3)
    """
    env = {"OTEL_EXPORTER_PROMETHEUS_HOST": "127.0.0.1", "OTEL_EXPORTER_PROMETHEUS_PORT": port}
    command = "run", "--export", "stderr,otlp,prometheus", "--", sys.executable
    done = programs.run(
        LLMSTATS, *command, programs.write_script(code), env=windows | collector.env | env, status=3
    )
    assert (
        len(done.get_lines("request")) == len(done.get_lines("summary")) == collector.count() == 1
    )
    assert 'gen_ai_request_model="tiny"' in done.out
    assert done.get_lines("warning") == []
    assert "Traceback" not in done.err


def test_import_compare_and_doctor(programs, windows):
    runs = "".join(logs.Run(loaded_at=logs.EPOCH_MS + 9000 * it).json() for it in range(12))
    log = programs.write_script(runs, "run.log")
    imported = programs.run(LLMSTATS, "import", log, "--model", "m", "-o", "a.json", env=windows)
    assert len(imported.get_lines("request")) == 12
    assert "No regression" in programs.run(LLMSTATS, "compare", "a.json", "a.json", env=windows).out
    doctor = programs.run(LLMSTATS, "doctor", "--device-pool", "池", env=windows)
    assert "would be instrumented" in doctor.out
    assert ascii("池").strip("'") in doctor.out


@pytest.mark.engine
@pytest.mark.external
def test_the_commands_that_load_a_model(programs, windows):
    directory = models.save(programs.directory / "tiny")
    demo = programs.run(LLMSTATS, "demo", "--model", directory, env=windows)
    assert (len(demo.get_lines("load")), len(demo.get_lines("request"))) == (1, 3)
    programs.run(
        LLMSTATS, "bench", directory, "--repeat", "2", "--loads", "1", "-o", "out.json", env=windows
    )
    records = json.loads((programs.directory / "out.json").read_text())
    assert records
    assert "FAILURE_REPORT" not in {record["metric"]["name"] for record in records}
    assert "aten" in programs.run(LLMSTATS, "ops", directory, env=windows).out
