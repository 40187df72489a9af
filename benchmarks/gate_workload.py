"""A real `bench` command that takes about a second, and processes that compete with it."""

import contextlib
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.utils import llama_cpp

NEIGHBOUR = """
import random, sys, time
rng = random.Random(sys.argv[1])
while True:  # busy and idle periods of 3 s on average
    deadline = time.monotonic() + rng.expovariate(1 / 3)
    while time.monotonic() < deadline:
        pass
    time.sleep(rng.expovariate(1 / 3))
"""


def create_bench_command(directory, model=None):
    """Without `model`, it measures a tiny GGUF, which needs `scripts/test --all`."""
    if model:
        python, sizes = sys.executable, ["--prompt-tokens", "16", "--new-tokens", "8"]
    else:
        python, sizes = llama_cpp.BIN / "python", ["--prompt-tokens", "256", "--new-tokens", "64"]
        model = llama_cpp.save(directory)
    options = [*sizes, "--threads", "1", "--export", "none"]
    return [str(python), "-m", "otel_llmstats", "bench", str(model), *options]


@contextlib.contextmanager
def run_neighbours(count):
    """Each neighbour takes a core at random times."""
    command = [sys.executable, "-c", NEIGHBOUR]
    processes = [subprocess.Popen([*command, str(seed)]) for seed in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()
