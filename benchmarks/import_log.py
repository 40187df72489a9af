"""`import` on a 1 GB phone log, beside a Python loop that only reads its lines."""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.utils.logs import Run

MEGABYTES = int(sys.argv[1]) if sys.argv[1:] else 1000
WORDS = "the service started process state=1 timeout waiting window focus changed model (null)"
LOOP = "import sys\nfor line in open(sys.argv[1], encoding='utf-8', errors='replace'): pass"


def other_apps_lines(size):
    choose, lines = random.Random(0), []
    while size > 0:
        words = " ".join(choose.choices(WORDS.split(), k=choose.randrange(3, 13)))
        lines.append(f"05-01 10:00:00.{choose.randrange(999):03}   300   301 I Manager: {words}\n")
        size -= len(lines[-1])
    return "".join(lines)


def write_log(path, megabytes):
    """With a run, as JSON and as a report, in every 2 MB."""
    noise = other_apps_lines(2_000_000)
    with path.open("w") as file:
        for at in range(megabytes // 2):
            run = Run(decode=2000 + at, after=10_000 * at)
            file.write(noise + run.json() + run.report())


def measure(*arguments):
    """Seconds and peak megabytes of a Python process."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stderr=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - began, used.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main():
    with tempfile.TemporaryDirectory() as directory:
        small, large = Path(directory, "small.log"), Path(directory, "large.log")
        write_log(small, MEGABYTES // 10)
        write_log(large, MEGABYTES)
        importing = "-m", "otel_llmstats", "import", "--export", "stderr"
        rounds = [(measure("-c", LOOP, large), measure(*importing, large)) for _ in range(3)]
        (loop_s, _), (import_s, large_mb) = map(min, zip(*rounds, strict=True))
        _, small_mb = measure(*importing, small)

    ratio = import_s / loop_s
    harness.report(f"reading the lines of {MEGABYTES:,} MB", f"{loop_s:.2f} s")
    harness.report("importing it", f"{import_s:.2f} s, {ratio:.2f}×", ratio <= 3, "at most 3×")
    memory = f"{large_mb:.0f} MB; {small_mb:.0f} MB for a tenth of it"
    harness.report("peak memory", memory, large_mb < small_mb + 10, "flat")
    harness.finish()


if __name__ == "__main__":
    main()
