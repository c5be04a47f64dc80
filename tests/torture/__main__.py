"""Torture one backend with real processes.

The seed fixes the order of the faults, not the timing of processes.
"""

import argparse
import asyncio
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.torture.features import jobs
from tests.torture.features.waves import torture_features
from tests.torture.storage import BACKENDS, SERVERS
from tests.torture.torture import torture


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.torture", description=__doc__)
    parser.add_argument(
        "backend", choices=BACKENDS, help="turso is a tursodb server; sqlite is the same on a file"
    )
    parser.add_argument("--sessions", type=int, default=1000)
    parser.add_argument(
        "--features",
        type=int,
        metavar="WAVES",
        help="in place of sessions, run this many waves of jobs that use the other features",
    )
    parser.add_argument(
        "--jobs",
        nargs="+",
        choices=jobs.ALL,
        metavar="KIND",
        help=f"with --features, run only these kinds of job: {', '.join(jobs.ALL)}",
    )
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.sessions < 4:
        parser.error("--sessions must be 4 or more, one for each kind of fault")
    if options.features is not None and options.features < 1:
        parser.error("--features takes a number from 1 up")
    if options.jobs and options.features is None:
        parser.error("--jobs goes with --features")
    unfit = set(options.jobs or ()) - jobs.load(options.jobs or (), options.backend).keys()
    if unfit:
        parser.error(f"{options.backend} cannot do the job {min(unfit)}")
    folder = Path(tempfile.mkdtemp(prefix="torture-"))
    print(
        f"{options.backend}, seed {options.seed}. A failure leaves effects and logs in {folder}.",
        flush=True,
    )
    if options.backend not in SERVERS:
        print("It has no server, so there is no database to kill and no connection to cut.")
    run, size = torture, options.sessions
    if options.features is not None:
        run = partial(torture_features, kinds=options.jobs or jobs.KINDS)
        size = options.features
    try:
        report = asyncio.run(run(options.backend, folder, size, options.seed))
    except TimeoutError:
        sys.exit("FAILED: it did not end in time.")
    for heading, counts in (("Faults injected", report.faults), ("Work", report.figures)):
        print(f"{heading}:", *(f"{count:7}  {name}" for name, count in counts.items()), sep="\n")
    print("Verdict:")
    for name, found in report.offenders.items():
        print(f"{len(found):7}  {name}", *found[:5])
    if report.violations:
        sys.exit("FAILED")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
