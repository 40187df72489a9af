"""How much equal runs of `bench` differ, and how `compare` exits for one run a side.

The deviations are the source of the defaults in `tools/compare/changes.py`. Runs of version 0.1.0,
taken from git, alternate with those of this checkout.
"""

import argparse
import contextlib
import io
import itertools
import os
import subprocess
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from gate_workload import create_bench_command, run_neighbours
from harness import finish, report
from release import ROOT, extract_release
from scipy import stats

from otel_llmstats import cli
from otel_llmstats.tools import metric_names
from otel_llmstats.tools.compare.record_reader import RecordReader
from otel_llmstats.tools.compare.run_statistics import TRIM

IDLE_LOAD = 0.1


def collect_runs(directory, args):
    """Returns the result files of 0.1.0 and those of this checkout."""
    bench = create_bench_command(directory, args.model)
    files = {extract_release(directory): [], ROOT: []}
    for index, (source, outputs) in enumerate([*files.items()] * args.runs):
        outputs.append(directory / f"{index}.json")
        options = {"cwd": directory, "env": {**os.environ, "PYTHONPATH": str(source)}}
        subprocess.run([*bench, "-o", outputs[-1]], capture_output=True, check=True, **options)
    return files.values()


def report_deviations(files):
    reader = RecordReader()
    reader.read_paths(files)
    values = defaultdict(list)
    for metrics in reader.result_set.values():
        for metric, series in metrics.items():
            values[metric] += [stats.trim_mean(np.log(it), TRIM) for it in series.runs.values()]
    for metric, runs in values.items():
        robust = stats.median_abs_deviation(runs, scale="normal")
        text = f"{robust:.1%} from the MAD; {np.std(runs, ddof=1):.1%} with outliers"
        report(f"between-run deviation of {metric_names.label(metric)}", text)


def get_background_load(file):
    reader = RecordReader()
    reader.read_paths([file])
    return max(it.background_load for case in reader.result_set.values() for it in case.values())


def report_statuses(name, pairs, is_busy):
    statuses = Counter()
    for pair in pairs:
        with contextlib.redirect_stdout(io.StringIO()):
            statuses[cli.main(["compare", *map(str, pair), "--format", "json"])] += 1
    total = statuses.total()
    text = ", ".join(f"exit {it} {statuses[it] / total:.1%}" for it in (0, 1, 3))
    if is_busy:
        report(name, f"{text} of {total}", not statuses[1], "never exit 1")
    else:
        report(name, f"{text} of {total}", statuses[0] >= 0.95 * total, "exit 0 in 95%")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a transformers model (default: a tiny GGUF)")
    parser.add_argument("--runs", type=int, default=40, help="of each version")
    parser.add_argument("--neighbours", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        with run_neighbours(args.neighbours):
            release, current = collect_runs(Path(temporary), args)
        if not args.neighbours:  # a run of 0.1.0 is judged by the runs before and after it
            is_idle = [get_background_load(file) < IDLE_LOAD for file in current]
            release = list(itertools.compress(release, map(min, [True, *is_idle], is_idle)))
            current = list(itertools.compress(current, is_idle))
            report("runs on an idle machine", f"{len(current)} of {args.runs}")
        report_deviations(current)
        for name, pairs in {
            "consecutive runs": itertools.pairwise(current),
            "any two runs": itertools.permutations(current, 2),
            "any run against a baseline of 0.1.0": itertools.product(release, current),
        }.items():
            report_statuses(name, pairs, is_busy=args.neighbours > 0)


if __name__ == "__main__":
    main()
    finish()
