"""Several processes: every request exported once, and one Prometheus port for them all."""

import json
import os
import signal
import stat
import sys
import textwrap

import pytest

from otel_llmstats.exporters.prometheus import directory_locks
from otel_llmstats.exporters.prometheus.multiprocess import MultiProcessStore
from tests.utils import otlp
from tests.utils.application import APPLICATION
from tests.utils.processes import BIN, find_free_port, wait_until
from tests.utils.prometheus import REQUESTS, exporting_on, scrape

LOADS = "llmstats.model_load.duration"
MODEL = """
import os, sys, time
import otel_llmstats as llmstats
model = llmstats.Model("m")
with model.load():
    pass

def serve(*_):
    list(model.stream(range(3), input_tokens=2))
    return str(os.getpid())
"""


@pytest.fixture
def port():
    return find_free_port()


@pytest.fixture
def env(collector, port):
    return {**collector.env, **exporting_on(port), "OTEL_LLMSTATS_EXPORT": "otlp,prometheus"}


def directories(programs):
    return list(programs.tmp.glob("otel-llmstats-*"))


def assert_exported_once(collector, requests):
    spans = collector.spans("text_completion")
    assert len({span.span_id for _, span in spans}) == len(spans) == collector.count() == requests
    assert collector.count("llmstats.inter_token_latency") == 2 * requests
    assert collector.count(LOADS) == len(collector.spans("load"))


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_multiprocessing_with_recycled_workers(programs, collector, env, method):
    code = f"""
if __name__ == "__main__":
    import multiprocessing
    serve()
    with model.request():  # running across the fork, and the parent's alone
        with multiprocessing.get_context({method!r}).Pool(2, maxtasksperchild=2) as pool:
            pool.map(serve, range(6), chunksize=1)
            pool.close()
            pool.join()
    llmstats.flush()
    print(llmstats.prometheus_page()[0].decode())
"""
    done = programs.run_python(MODEL + code, env=env)
    assert len(collector.spans("text_completion")) == collector.count() == 8
    # A fork server imports the script too, and exits just after its parent.
    wait_until(
        lambda: not directories(programs) and collector.count(LOADS) == len(collector.spans("load"))
    )
    assert [line[-4:] for line in done.out.splitlines() if line.startswith(REQUESTS)] == [" 8.0"]
    assert done.get_lines("warning") == []


def test_greenlets_that_all_make_a_workers_first_request(programs, collector):
    code = """
if not (pid := os.fork()):
    import gevent.monkey
    gevent.monkey.patch_all()
    gevent.joinall([gevent.spawn(serve) for _ in range(8)], raise_error=True)
    sys.exit()
assert os.waitpid(pid, 0)[1] == 0
"""
    programs.run_python(MODEL + code, env=collector.env)
    assert_exported_once(collector, 8)


def test_a_pool_that_terminates_its_workers_loses_nothing(programs, collector):
    code = """
import multiprocessing
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(serve, range(6))
"""
    programs.run_python(MODEL + code, env=collector.env)
    assert_exported_once(collector, 6)


def test_forking_in_the_midst_of_exports(programs, collector):
    code = """
for _ in range(15):
    for _ in range(20):
        serve()
    time.sleep(0.02)
    if not (pid := os.fork()):
        serve()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
assert llmstats.flush(60)
"""
    env = {**collector.env, "OTEL_METRIC_EXPORT_INTERVAL": "10", "OTEL_BSP_SCHEDULE_DELAY": "5"}
    programs.run_python(
        MODEL + code, env={**env, "OTEL_RESOURCE_ATTRIBUTES": "service.instance.id=pod"}
    )
    assert_exported_once(collector, 15 * 21)


def test_a_forked_child_exports_over_grpc_after_its_parent_has(programs):
    code = """
for _ in range(3):
    serve()
    assert llmstats.flush(30)
    if not (pid := os.fork()):
        serve()
        sys.exit(not llmstats.flush(30))
    assert os.waitpid(pid, 0)[1] == 0
"""
    with otlp.GrpcCollector() as collector:
        done = programs.run_python(MODEL + code, env=collector.env)
    assert_exported_once(collector, 6)
    assert done.get_lines("warning") == []


@pytest.mark.engine
def test_torchrun(programs, collector, env, port):
    script = programs.write_script(MODEL + "serve(); time.sleep(200)")
    rendezvous = "--master-addr", "127.0.0.1", "--master-port", find_free_port()
    job = programs.start(BIN / "torchrun", "--nproc-per-node", 2, *rendezvous, script, env=env)
    wait_until(lambda: [scrape(port).total(rank=rank) for rank in "01"] == [1, 1], 200)
    job.terminate()
    job.wait(60)
    assert_exported_once(collector, 2)
    assert sorted(resource["rank"] for resource, _ in collector.spans("load")) == ["0", "1"]


def test_idle_forks_do_not_repeat_the_counts_in_an_applications_provider(programs, collector):
    code = """
for _ in range(100):
    serve()
for _ in range(4):
    if not os.fork():
        metering.force_flush()
        sys.exit()
    os.wait()
"""
    programs.run_python(APPLICATION + MODEL + code, env={"COLLECTOR": collector.url})
    assert collector.count() == 100


def test_when_the_ports_holder_is_killed_counts_stay_and_its_gauges_go(programs, port):
    env = {**exporting_on(port), "OTEL_LLMSTATS_ROOT_PID": os.getpid()}
    # Each leaves behind a forked child, which must not keep the port.
    code = "serve()\nwith model.request():\n    if os.fork(): print('up')\n    time.sleep(200)"
    script = programs.write_script(MODEL + code)
    holder, _ = (
        programs.start(sys.executable, script, env=env).wait_for_output("up") for _ in range(2)
    )

    def figures():
        page = scrape(port)
        return page.total(), page.total("llmstats_requests_active")

    wait_until(lambda: figures() == (2, 2))
    [directory] = directories(programs)
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    holder.kill()
    holder.wait_for_exit(-signal.SIGKILL)
    assert wait_until(figures) == (2, 1)


def test_a_lone_process_writes_its_figures_down_again_once_it_has_a_fellow(programs, port):
    code = """
    time.sleep(1.5)  # past its first write, after which it has nobody to write for
    serve()
    if not os.fork():
        serve()
        while b'"output",service_name="s"} 6' not in llmstats.prometheus_page()[0]:
            time.sleep(0.1)
        print("both", flush=True)
        os._exit(0)
    os.wait()
    """
    env = {**exporting_on(port), "OTEL_SERVICE_NAME": "s"}
    assert programs.run_python(MODEL + textwrap.dedent(code), env=env).out == "both\n"


def test_two_services_do_not_mix_and_the_second_says_why_it_waits(programs, port):
    code = MODEL + "[serve() for _ in sys.argv[1]]; print('up'); time.sleep(200)"
    first, second = (
        programs.start(
            sys.executable, programs.write_script(code), work, env=exporting_on(port)
        ).wait_for_output("up")
        for work in ("x", "xxx")
    )
    wait_until(lambda: scrape(port).total() == 1 and second.get_lines("warning"))
    first.terminate()
    first.wait()
    wait_until(lambda: scrape(port).total() == 3)
    [warning] = second.get_lines("warning")
    assert f"127.0.0.1:{port} (Address already in use)" in warning


def test_services_that_one_supervisor_starts_do_not_mix(programs, port):
    service = programs.write_script(
        MODEL + "serve(); llmstats.flush(); print('up'); time.sleep(200)"
    )
    code = f"""
    import subprocess, sys, otel_llmstats
    otel_llmstats.instrument()
    for service in [subprocess.Popen([sys.executable, {str(service)!r}]) for _ in range(2)]:
        service.wait()
    """
    supervisor = programs.start(sys.executable, programs.write_script(code), env=exporting_on(port))
    wait_until(lambda: supervisor.out.count("up") == 2 and supervisor.get_lines("warning"))
    assert scrape(port).total() == 1


def test_without_a_directory_a_process_still_serves_itself(programs, port):
    code = "import tempfile; tempfile.tempdir = '/dev/null/x'" + MODEL + "serve(); time.sleep(200)"
    program = programs.start(sys.executable, programs.write_script(code), env=exporting_on(port))
    wait_until(lambda: scrape(port).total() == 1)
    assert "this process alone" in program.get_lines("warning")[0]


def test_a_thousand_restarts_leave_the_directory_the_same_size(programs):
    code = """
    import json, os
    from otel_llmstats.exporters.prometheus.multiprocess import MultiProcessStore
    holder, sizes = MultiProcessStore("service"), []
    from otel_llmstats.metrics.points import Point
    counter, gauge = ("llmstats.tokens", (("a", "b"),)), ("llmstats.requests.active", ())
    points = [Point(counter, 1), Point(gauge, 1)]
    for _ in range(1000):
        if not (pid := os.fork()):
            MultiProcessStore("service").publish("recorded", points)
            os._exit(0)
        os.waitpid(pid, 0)
        files = list(holder._path.iterdir())
        sizes.append((len(files), sum(file.stat().st_size for file in files)))
    totals = [point[:2] for group in holder.read_other_members() for point in group]
    print(json.dumps([max(sizes), totals]))
    """
    (files, size), series = json.loads(programs.run_python(code).out)
    assert (files, series) == (3, [[["llmstats.tokens", [["a", "b"]]], 1000]])
    assert size < 300


def test_a_directory_that_others_could_write_to_is_refused_and_stale_ones_are_swept(
    programs, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(programs.tmp))
    stale = programs.tmp / f"{directory_locks.get_prefix()}{programs.run('true').pid}-key"
    stale.mkdir(mode=0o700)
    member = MultiProcessStore("service")
    member.leave()
    assert not stale.exists()
    member._path.mkdir(exist_ok=True)
    member._path.chmod(0o777)
    with pytest.raises(PermissionError, match="not private"):
        MultiProcessStore("service")
