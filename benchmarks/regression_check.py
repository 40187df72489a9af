"""`compare --run` on a real model beside a neighbour: equal code, and a 10% slowdown."""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from gate_workload import create_bench_command, run_neighbours
from harness import finish, report

from otel_llmstats.tools import results

# A sitecustomize module. After each evaluation it busy-waits for SLOWDOWN times the time since the
# previous one, so that every phase of a request takes that much longer.
DELAY = """
import os, time
import wrapt

SLOWDOWN, last = float(os.environ["SLOWDOWN"]), 0

def restart_clock(wrapped, instance, args, kwargs):
    global last
    last = time.perf_counter()
    return wrapped(*args, **kwargs)

def add_delay(wrapped, instance, args, kwargs):
    global last
    wrapped(*args, **kwargs)
    now = time.perf_counter()
    deadline = now + SLOWDOWN * (now - last)
    while (last := time.perf_counter()) < deadline:
        pass

@wrapt.when_imported("llama_cpp.llama")
def install_delay(module):
    wrapt.wrap_function_wrapper(module, "Llama.reset", restart_clock)
    wrapt.wrap_function_wrapper(module, "Llama.eval", add_delay)
"""


def run_comparisons(directory, bench, slowdown, args):
    """Returns the count of each exit status, and a summary."""
    commands = [
        f"SLOWDOWN={it} PYTHONPATH={shlex.quote(str(directory))} {shlex.join(bench)} -o {{output}}"
        for it in (0, slowdown)
    ]
    compare = [sys.executable, "-m", "otel_llmstats", "compare", "--run", *commands]
    compare += ["--format", "json", *(["--time-budget", args.time_budget] * bool(args.time_budget))]
    statuses, changes, durations_s = Counter(), [], []
    for _ in range(args.tries):
        started = time.monotonic()
        process = subprocess.run(compare, cwd=directory, capture_output=True, text=True)
        assert process.returncode in (0, 1, 3), process.stderr
        durations_s.append(time.monotonic() - started)
        statuses[process.returncode] += 1
        rows = json.loads(process.stdout)["rows"]
        changes += [row["change"] for row in rows if row["metric"] == results.GENERATE_TIME]
        pair_count = rows[0]["new"]["runs"]
        print(f"  exit {process.returncode}, {pair_count} pairs, {changes[-1]:+.1%}", flush=True)
    counts = ", ".join(f"exit {status}: {statuses[status]}" for status in (0, 1, 3))
    change, duration_s = statistics.median(changes), statistics.median(durations_s)
    return statuses, f"{counts}; medians: request time {change:+.1%}, {duration_s:.0f} s a try"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=20)
    parser.add_argument("--neighbours", type=int, default=1)
    parser.add_argument("--time-budget", help="default: that of `compare`")
    parser.add_argument("--only", choices=["equal", "slower"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, run_neighbours(args.neighbours):
        directory = Path(temporary)
        (directory / "sitecustomize.py").write_text(DELAY)
        bench = create_bench_command(directory)
        if args.only != "equal":
            statuses, summary = run_comparisons(directory, bench, 0.1, args)
            report("10% slower", summary, statuses[1] >= 0.9 * args.tries, "exit 1 in 90%")
        if args.only != "slower":
            statuses, summary = run_comparisons(directory, bench, 0, args)
            report("equal code", summary, not statuses[1], "never exit 1")


if __name__ == "__main__":
    main()
    finish()
