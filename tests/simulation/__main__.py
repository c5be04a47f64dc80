"""Run many seeds, or show one."""

import argparse
import sys
import time
from collections import Counter

from tests.simulation.simulation import CORE, simulate
from tests.simulation.stories import STORIES


def show(seed, story):
    report = simulate(seed, story)
    print(*report.trace.lines(), sep="\n")
    print(f"seed {seed}, digest {report.trace.digest()}: {report.violation or 'passed'}")
    return report.violation is not None


def sweep(seeds, story, with_digests):
    began, counts, failed = time.process_time(), Counter(), 0
    for seed in seeds:
        try:
            report = simulate(seed, story)
        except Exception as error:
            error.add_note(f"In seed {seed} of the story {story}.")
            raise
        counts += report.counts
        failed += report.violation is not None
        if with_digests:
            print(f"seed {seed}, digest {report.trace.digest()}")
        if report.violation:
            print(f"seed {seed} of {story} broke {report.violation}", flush=True)
    print(", ".join(f"{name} {count:,}" for name, count in sorted(counts.items())))
    each = (time.process_time() - began) / len(seeds) * 1000
    print(f"{story}: {len(seeds):,} seeds, {failed} failed, {each:.0f} ms of CPU each")
    return failed > 0


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--seeds", type=int, metavar="N", help="run this many seeds")
    which.add_argument("--seed", type=int, metavar="N", help="run this seed, and print its trace")
    parser.add_argument(
        "--from", type=int, default=0, dest="first", metavar="N", help="the first of --seeds"
    )
    parser.add_argument(
        "--digests", action="store_true", help="print the digest of each seed's trace"
    )
    parser.add_argument(
        "--story",
        choices=[CORE, *STORIES],
        help=f"the default is {CORE} for --seed, and each story in turn for --seeds",
    )
    given = parser.parse_args()
    if given.seed is not None:
        return show(given.seed, given.story or CORE)
    if given.seeds < 1:
        parser.error("--seeds takes a number from 1 up")
    stories = [CORE, *STORIES]
    if given.story is not None:
        stories = [given.story]
    seeds = range(given.first, given.first + given.seeds)
    have_failed = [sweep(seeds, story, given.digests) for story in stories]
    return any(have_failed)


if __name__ == "__main__":
    sys.exit(int(main()))
