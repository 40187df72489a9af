"""How long `compare` takes on 100,000 records, and whether that grows in step with their number."""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import finish, report
from release import ROOT, extract_release

from otel_llmstats.tools import results

METRICS = list(results.REQUEST_METRICS)


def side(directory, name, count, slowdown=1):
    """Every record is a metric of its own, with 12 samples: the maximum number of rows.

    `slowdown` multiplies the samples of the first job.
    """
    noise = random.Random(name)

    def record(index):
        job = f"arn:aws:devicefarm:us-west-2:111122223333:job:project/{name}/{index // 100}"
        tags = {"job_arn": job, "device_pool": f"pool-{index // 100 % 4}", "device_name": "phone"}
        case = results.case_name(index % 100 // len(METRICS) + 1, 32)
        subject = results.Subject(f"model-{index // 400}", "xnnpack", case)
        values = [noise.gauss(100, 3) * (slowdown if index < 100 else 1) for _ in range(12)]
        origin = results.Origin(tags, run_id=f"{name}-{index // 100}")
        return results.measurement(subject, METRICS[index % 5], values, origin)

    results.write(directory / name, map(record, range(count)))
    return directory / name


def measure_compare(files, output_format="table", source=ROOT):
    """Returns the CPU time in seconds, which another process disturbs less than the wall time."""
    command = [sys.executable, "-m", "otel_llmstats", "compare", *files, "--format", output_format]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=source)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1, 3)
    return usage.ru_utime + usage.ru_stime


def write_sides(directory, count, slowdown=1):
    return side(directory, "base.json", count // 2), side(
        directory, "new.json", count // 2, slowdown
    )


def main(directory):
    release = extract_release(directory)
    for name, slowdown in ("no regression", 1), ("one job slower", 3):
        files = write_sides(directory, 100_000, slowdown)
        for output_format in ("table", "json"):
            rounds = [
                [measure_compare(files, output_format, source) for source in (release, ROOT)]
                for _ in range(3)
            ]
            release_s, current_s = map(min, zip(*rounds, strict=True))
            text = f"{current_s:.2f} s; 0.1.0 takes {release_s:.2f} s"
            what = f"100,000 records, {name}, as {output_format}"
            report(what, text, current_s <= release_s, "no longer than 0.1.0")
    startup_s, small_s, large_s = (
        measure_compare(write_sides(directory, count)) for count in (10, 50_000, 200_000)
    )
    report("10 records, which is the start-up", f"{startup_s:.1f} s")
    growth = (large_s - startup_s) / (small_s - startup_s)
    report("4 times the records, less the start-up", f"{growth:.1f}×", growth < 5, "under 5×")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
    finish()
