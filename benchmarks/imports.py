"""How long an import takes in a new process, with its bytecode cached."""

import subprocess
import sys
import tempfile
from statistics import median

from benchmarks.child import ROOT
from benchmarks.report import at_most, ms


def measure(rounds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as cache:
        samples = [
            (_seconds("harness", cache), _seconds("dbos", cache)) for _ in range(rounds + 1)
        ][1:]
    ours, theirs = map(median, zip(*samples, strict=True))
    return [ms(ours), ms(theirs), at_most(ours / theirs, 0.5)]


def _seconds(module: str, cache: str) -> float:
    code = (
        f"import time; began = time.perf_counter(); import {module}; print(time.perf_counter() - "
        "began)"
    )
    return float(
        subprocess.check_output(
            [sys.executable, "-E", "-X", f"pycache_prefix={cache}", "-c", code], cwd=ROOT
        )
    )
