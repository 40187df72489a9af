import gc
import os
import signal

for _name in [name for name in os.environ if name.startswith("OTEL_")]:
    del os.environ[_name]
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side

import hypothesis
import pytest

import otel_llmstats
from otel_llmstats import config, testing
from otel_llmstats.client import Options, get_client
from otel_llmstats.utils import errors
from tests.utils import otlp, processes, prometheus
from tests.utils.gpu import SimulatedGpu

# A background job ignores Ctrl-C, and so would every program that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# Between captures, this process exports nowhere and leaves SIGTERM alone.
_settings = config.read_settings("none")
_settings.handle_sigterm = False
get_client().options = Options(_settings)


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """A full collection of torch's objects would outlast the delays that tests inject."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def internal_errors():
    """Fails a test in which an error of ours was swallowed. One that means to, clears this."""
    errors.internal_errors.clear()
    errors._warnings.clear()
    errors._drop_counts.clear()
    yield errors.internal_errors
    assert otel_llmstats.flush(30)
    assert not list(errors.internal_errors)


@pytest.fixture
def telemetry():
    with testing.capture() as captured:
        yield captured


@pytest.fixture
def instrumented():
    otel_llmstats.instrument()
    yield
    otel_llmstats.uninstrument()


@pytest.fixture
def programs(tmp_path):
    """Runs real processes, ends those still running, and fails if one swallowed an error."""
    with processes.Programs(tmp_path) as runner:
        yield runner


@pytest.fixture
def collector():
    with otlp.Collector() as recording:
        yield recording


@pytest.fixture
def prometheus_server(programs):
    return prometheus.Server(programs)


@pytest.fixture
def read_warnings(capfd):
    """Call it for our warning lines so far."""

    def read():
        otel_llmstats.flush()
        return [line for line in capfd.readouterr().err.splitlines() if "llmstats warning" in line]

    return read


@pytest.fixture
def gpu(monkeypatch, telemetry):
    simulated = SimulatedGpu()
    for name, value in {"accelerator": simulated, "_has_seen_torch": True, "_devices": {}}.items():
        monkeypatch.setattr(get_client().devices, name, value)
    yield simulated
    simulated.stuck.clear()
    assert otel_llmstats.flush(30)
    assert simulated.harm == []
