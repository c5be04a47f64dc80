"""Crash the same workflow on each system, and count its repeated and lost effects.

The exit status is 1 if a trial could not be carried out, if a run went wrong without a crash, or if
durable-world broke one of its guarantees. What a crash does to a peer is only reported.
"""

import argparse
import importlib.metadata
import itertools
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.crashes import report, trial
from benchmarks.crashes.cases import CASES, Case
from benchmarks.crashes.record import Record
from benchmarks.crashes.servers import Temporal, new_database, postgres_version
from benchmarks.crashes.setups import PACKAGES, SETUPS, Setup
from benchmarks.crashes.worker import Job
from conformance.servers import Postgres


class Comparison:
    """The servers that the chosen systems need, and a folder for the records of their trials."""

    def __init__(self, stack: ExitStack, systems: list[str], folder: Path) -> None:
        self._folder = folder
        self.versions = []
        for system in systems:
            for package in PACKAGES[system]:
                self.versions.append(f"{package} {importlib.metadata.version(package)}")
        if "temporal" in systems:
            self._temporal = stack.enter_context(Temporal())
            self.versions.append(f"Temporal Server {self._temporal.version()}")
        if systems != ["temporal"]:
            self._postgres = stack.enter_context(Postgres())
            self.versions.append(f"PostgreSQL {postgres_version(self._postgres)}")

    def run(self, setup: Setup, case: Case, round_number: int) -> report.Result:
        name = "-".join([setup.system, *setup.options, case.name, str(round_number)])
        if setup.system == "temporal":
            address = self._temporal.url
        else:
            address = new_database(self._postgres, name)
        job = Job(
            setup,
            address,
            run_id=name,
            record=Record(self._folder / f"{name}.jsonl"),
            log=self._folder / f"{name}.log",
        )
        job.record.path.write_text("")
        job.log.write_text("")
        try:
            counts = trial.run(job, case)
        except trial.BrokenTrial as error:
            error.add_note(f"The trial was {name}.")
            raise
        sys.stderr.write(f"{name}: {report.describe(counts)}\n")
        return report.Result(setup, case, counts)


def main() -> None:
    arguments = _parse_arguments()
    systems = list(dict.fromkeys(arguments.system or PACKAGES))
    setups = [setup for setup in SETUPS if setup.system in systems]
    cases = [case for case in CASES if not arguments.case or case.name in arguments.case]
    trial.PROCESSES.set_forkserver_preload([setup.module for setup in setups])

    with ExitStack() as stack:
        folder = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        comparison = Comparison(stack, systems, folder)
        threads = ThreadPoolExecutor(arguments.jobs)
        stack.callback(threads.shutdown, cancel_futures=True)
        plan = itertools.product(range(1, arguments.rounds + 1), cases, setups)
        trials = [threads.submit(comparison.run, setup, case, n) for n, case, setup in plan]
        results = [future.result() for future in trials]

    print(report.by_case(results, setups, cases), end="\n\n")
    print(report.totals(results, setups), end="\n\n")
    print(f"Rounds: {arguments.rounds}. Versions: {', '.join(comparison.versions)}.")
    wrong = [f"{r.setup.title} in {r.case.name}" for r in results if report.is_wrong(r)]
    if wrong:
        sys.exit(f"These outcomes must not happen: {'; '.join(wrong)}. Use --keep to see why.")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.crashes", description=__doc__)
    add = parser.add_argument
    names = [case.name for case in CASES]
    add("--system", action="append", choices=list(PACKAGES), help="repeatable; default: all")
    add("--case", action="append", choices=names, help="repeatable; default: all")
    add("--rounds", type=_positive, default=1, help="trials of each case on each set-up")
    add("--jobs", type=_positive, default=12, help="trials that run at once")
    add("--keep", type=Path, metavar="FOLDER", help="keep each trial's record and output there")
    return parser.parse_args()


def _positive(text: str) -> int:
    number = int(text)
    if number < 1:
        raise argparse.ArgumentTypeError("It must be 1 or more.")
    return number


if __name__ == "__main__":
    main()
