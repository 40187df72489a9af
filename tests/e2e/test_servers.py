"""Every worker model, with its real server: exact counts over OTLP, and their sum on one port."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.utils.processes import BIN, LLMSTATS, find_free_port, require_program, wait_until
from tests.utils.prometheus import exporting_on, get, scrape

LOADS = "llmstats.model_load.duration"
APP = """
import os, time
import otel_llmstats as llmstats
if os.environ.get("CALLS_INSTRUMENT"):
    llmstats.instrument()

model = llmstats.Model("m")
with model.load():
    pass

def serve():
    time.sleep(0.02)  # so that concurrent requests reach every worker
    list(model.stream(range(3), input_tokens=2))
    return str(os.getpid())

def wsgi(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [serve().encode()]

async def asgi(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": serve().encode()})
"""
SANIC_APP = """
import asyncio, pathlib, sanic, app
server = sanic.Sanic("server")

@server.get("/")
async def index(request):
    return sanic.text(app.serve())

@server.before_server_stop
async def save_checkpoint(_):
    await asyncio.sleep(0.5)
    pathlib.Path("checkpoint").touch()
"""
# The web server is only a way to submit tasks; it imports neither us nor the model.
CELERY_APP = """
import pathlib, celery
for name in ("queue", "results"):
    pathlib.Path(name).mkdir(exist_ok=True)
queue = celery.Celery(broker="filesystem://", backend=f"file://{pathlib.Path.cwd()}/results")
queue.conf.broker_transport_options = {
    "data_folder_in": "queue", "data_folder_out": "queue", "polling_interval": 0.02
}

@queue.task(name="serve")
def serve():
    import app
    return app.serve()

def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [serve.delay().get(60, interval=0.02).encode()]
"""
GUNICORN = "gunicorn app:wsgi --workers 2 --bind 127.0.0.1:{port}"
UWSGI = (
    "uwsgi --http-socket 127.0.0.1:{port} --module app:wsgi -H {prefix} --master --processes 2 "
    "--enable-threads --die-on-term"
)
SERVERS = {
    "uvicorn": "uvicorn app:asgi --lifespan off --workers 2 --port {port}",
    "gunicorn": f"{GUNICORN} --max-requests 4",
    "gunicorn gthread": f"{GUNICORN} --threads 2",
    "gunicorn gevent": f"{GUNICORN} -k gevent",
    "gunicorn preload": f"{GUNICORN} --preload --max-requests 4",
    "gunicorn preload gevent": f"{GUNICORN} --preload -k gevent",
    "uwsgi": UWSGI,
    "uwsgi lazy apps": f"{UWSGI} --lazy-apps",
    "granian": "granian app:wsgi --interface wsgi --workers 2 --host 127.0.0.1 --port {port}",
    "hypercorn": "hypercorn app:asgi --workers 2 --bind 127.0.0.1:{port}",
    "sanic": "sanic sanic_app:server --workers 2 --host 127.0.0.1 --port {port}",
    "celery": "celery -A celery_app:queue worker --pool prefork --concurrency 2 "
    "--prefetch-multiplier 8 --without-mingle --without-gossip --without-heartbeat",
}
ENTRY_POINTS = {
    "instrument()": (),
    "run": (LLMSTATS, "run", "--"),
    "opentelemetry-instrument": (BIN / "opentelemetry-instrument",),
}


def list_cases():
    for server in SERVERS:
        for entry_point in ENTRY_POINTS:
            is_default = (
                server.startswith(("uvicorn", "gunicorn")) and entry_point == "instrument()"
            )
            yield pytest.param(
                server, entry_point, marks=() if is_default else pytest.mark.external
            )


def has_processes(session_id):
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, session, *_ = path.read_text().rpartition(")")[2].split()
            if int(session) == session_id and state != "Z":
                return True
    return False


@pytest.mark.parametrize(("server", "entry_point"), list(list_cases()))
def test_counts_are_exact_and_one_port_shows_the_sum(programs, collector, server, entry_point):
    for name, code in {"app": APP, "sanic_app": SANIC_APP, "celery_app": CELERY_APP}.items():
        programs.write_script(code, f"{name}.py")
    port, web_port = find_free_port(), find_free_port()
    env = {**collector.env, **exporting_on(port), "OTEL_LLMSTATS_EXPORT": "otlp,prometheus"}
    env |= {"HOME": programs.tmp, "PYTHONPATH": programs.directory}
    env |= {"CALLS_INSTRUMENT": "1" if entry_point == "instrument()" else ""}
    program, *arguments = SERVERS[server].format(port=web_port, prefix=sys.prefix).split()
    service = programs.start(
        *ENTRY_POINTS[entry_point], require_program(str(BIN / program)), *arguments, env=env
    )
    if server == "celery":
        command = GUNICORN.format(port=web_port).replace("app:", "celery_app:").split()
        programs.start(BIN / command[0], *command[1:], env={"HOME": programs.tmp})

    url, totals = f"http://127.0.0.1:{web_port}", []
    pids = [wait_until(lambda: get(url))]
    with ThreadPoolExecutor(4) as pool:
        while len(pids) < 20 or len(set(pids)) < 2:
            pids += pool.map(get, [url] * 4)
            totals.append(wait_until(lambda: scrape(port)).total())
    wait_until(lambda: scrape(port).total() == len(pids), 20)
    assert totals == sorted(totals)
    if server == "uwsgi":  # its master runs no exit hook
        wait_until(lambda: collector.count(LOADS) and collector.spans("load"), 20)

    service.terminate()
    service.wait(60)
    wait_until(lambda: not has_processes(service.pid), 20)  # no worker is left as an orphan
    spans = collector.spans("text_completion")
    assert len({span.span_id for _, span in spans}) == len(spans) == collector.count() == len(pids)
    assert collector.count("llmstats.inter_token_latency") == 2 * len(pids)
    assert len({resource["service.instance.id"] for resource, _ in spans}) == len(set(pids))
    assert collector.count(LOADS) == len(collector.spans("load"))
    assert service.get_lines("warning") == []
    if "preload" in server or server == "uwsgi":
        assert collector.count(LOADS) == 1
    if "preload" in server or (entry_point == "run" and "uwsgi" not in server):
        assert not list(programs.tmp.glob("otel-llmstats-*"))
    if server == "sanic":
        assert (programs.directory / "checkpoint").exists()
