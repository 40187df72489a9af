"""The source of version 0.1.0, for benchmarks that compare against it."""

import io
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASE_COMMIT = "6635c12"


def extract_release(directory):
    """Returns a directory for PYTHONPATH."""
    command = ["git", "-C", ROOT, "archive", RELEASE_COMMIT, "otel_llmstats"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        archive.extractall(directory / "release", filter="data")
    return directory / "release"
