"""The error rates of `compare`, in seeded simulations of 40 metrics.

Usage: gate_simulation.py [TRIALS]
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
from harness import finish, report

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.utils.simulation import compare_samples, compare_sequentially, draw_samples

TRIALS = int(sys.argv[1]) if sys.argv[1:] else 1000


def measure_rates(get_status, run_count, run_deviation, slowdown=0, **options):
    """The share of each exit status. `slowdown` applies to one metric."""
    rng = np.random.default_rng([run_count, round(run_deviation * 100)])
    statuses = Counter()
    for trial in range(TRIALS):
        samples = draw_samples(rng, run_count, run_deviation, **options)
        samples[1, trial % 2] *= 1 + slowdown  # a latency and a rate in turn
        statuses[get_status(samples)] += 1
    rates = {status: statuses[status] / TRIALS for status in (0, 1, 3)}
    return rates[1], ", ".join(f"exit {status} {rate:.1%}" for status, rate in rates.items())


def get_file_status(samples):
    return compare_samples(samples).exit_status


def get_run_status(samples):
    return compare_sequentially(samples)[0]


def main():
    for run_count in (3, 6, 10):
        for deviation in (0, 0.02, 0.05, 0.1):
            rate, text = measure_rates(get_file_status, run_count, deviation)
            name = f"equal code, {run_count} runs that differ by {deviation:.0%}"
            report(name, text, rate < 0.02, "exit 1 under 2%")
    for name, options in (
        ("one offset a run", {"is_shared": True}),
        ("100 samples", {"sample_count": 100}),
    ):
        rate, text = measure_rates(get_file_status, 6, 0.05, **options)
        report(f"equal code, 6 runs, 5%, {name}", text, rate < 0.02, "exit 1 under 2%")
    rate, text = measure_rates(get_file_status, 6, 0.02, slowdown=0.1)
    report("one metric 10% slower, 6 runs, 2%", text, rate >= 0.9, "exit 1 at least 90%")
    for slowdown in (0, 0.1, 0.5, 1):
        _, text = measure_rates(get_file_status, 1, 0.02, slowdown)
        report(f"one metric {slowdown:.0%} slower, 1 run, 2%", text)
    rate, text = measure_rates(get_run_status, 30, 0.1)
    report("--run, equal code, up to 30 pairs, 10%", text, rate < 0.02, "exit 1 under 2%")
    _, text = measure_rates(get_run_status, 30, 0.05, slowdown=0.1)
    report("--run, one metric 10% slower, up to 30 pairs, 5%", text)


if __name__ == "__main__":
    main()
    finish()
