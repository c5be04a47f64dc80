"""Measure durable-world beside its peers, on throwaway servers, and print Markdown tables."""

import argparse
import asyncio
import os
import platform
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import (
    chart,
    codemode,
    growth,
    imports,
    latency,
    old_data,
    profile,
    replay,
    savers,
    scaling,
    space,
    steps,
    streaming,
    tenants,
    tenfold,
    workspaces,
)
from benchmarks.report import table
from benchmarks.storage import NAMES, storage

NewUrl = Callable[[], str]


class Bench:
    """Each public method is a measure."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._backends: list[str] = options.backend or list(NAMES)
        self._rounds: int = options.rounds
        self._scale: float = options.scale
        self._width: int | None = options.width
        self._chart: Path | None = options.chart

    def steps(self) -> None:
        wanted = dict.fromkeys("local" if each == "turso" else each for each in self._backends)
        rates = {backend: steps.measure(backend, self._rounds, self._width) for backend in wanted}
        if self._chart and "postgres" in rates:
            self._chart.write_text(chart.svg(rates["postgres"]))

    def profile(self) -> None:
        for shape in steps.SHAPES:
            head = [
                "µs a step",
                "In all",
                "Write in flight",
                "Event loop's CPU",
                "Other threads' CPU",
                "Steps a write",
            ]
            rows = self._each(
                lambda name, url, shape=shape: asyncio.run(
                    profile.measure(name, url(), shape, self._rounds)
                )
            )
            table(f"Profile of the {shape}", head, rows)
        with storage("postgres") as url:
            counts = asyncio.run(profile.calls(url()))
        table("Python calls for a step of the fleet, on Postgres", ["Package", "Calls"], counts)

    def replay(self) -> None:
        count = self._scaled(10_000)
        rows = self._each(
            lambda name, url: asyncio.run(replay.measure(name, url(), self._rounds, count))
        )
        table(
            f"Cold replay of {count:,} steps",
            ["Steps a second", "Replayed", "Live chain", "Ratio"],
            rows,
        )

    def growth(self) -> None:
        turns, events = self._scaled(5000), self._scaled(100_000)
        head = [
            "",
            "Turn 50",
            f"Turn {turns:,}",
            "Ratio",
            "Opening 1,000 events",
            f"Opening {events:,}",
            "Ratio",
        ]
        rows = self._each(
            lambda name, url: asyncio.run(growth.measure(name, url(), self._rounds, turns, events))
        )
        table("Long sessions", head, rows)

    def tenfold(self) -> None:
        for backend in self._backends:
            with storage(backend) as url:
                table(
                    f"CPU for ten times the work, on {NAMES[backend]}",
                    ["Work", "Size", "CPU", "Ten times the size", "Ratio"],
                    tenfold.measure(backend, url, max(self._rounds // 3, 1), self._scaled),
                )

    def space(self) -> None:
        turns = self._scaled(400)
        rows = self._each(lambda name, url: asyncio.run(space.measure(name, url(), turns)))
        table(
            f"{turns} turns of 2 KB",
            ["Bytes", "Text", "Events", "Stored", "Stored over text"],
            rows,
        )

    def old_data(self) -> None:
        rows = []
        for backend in self._backends:
            sizes = [self._scaled(10_000), self._scaled(1_000_000)]
            with storage(backend) as url:
                rows += asyncio.run(old_data.measure(backend, url(), self._rounds, sizes))
        head = ["", "Runs", *old_data.OPERATIONS, "Worker's start", "Worker's peak"]
        table("Parked and finished runs", head, rows)

    def churn(self) -> None:
        count, kept = self._scaled(300_000), self._scaled(10_000)
        with storage("postgres") as url:
            table(
                f"Churn on Postgres, keeping {kept:,} runs",
                ["Runs so far", "After", *old_data.OPERATIONS, "Indexes of runs"],
                asyncio.run(old_data.churn(url(), count, kept)),
            )

    def latency(self) -> None:
        with storage("postgres") as url:
            row = asyncio.run(latency.measure(url(), self._rounds))
        table("First token, on Postgres", ["Bare commit", "Send to first token", "Ratio"], [row])

    def streaming(self) -> None:
        count = self._scaled(1000)
        with storage("postgres") as url:
            row = asyncio.run(streaming.measure(url(), count, self._scaled(30)))
        head = ["Worker's peak memory", "Tokens a second", "Delay to the reader", "99th percentile"]
        table(
            f"{count:,} sessions streaming in one worker, on Postgres, with no lease lost",
            head,
            [row],
        )

    def scaling(self) -> None:
        runs = self._scaled(2000)
        with storage("postgres") as url:
            rows = scaling.measure(url(), max(self._rounds // 3, 1), runs)
            table(
                f"{runs:,} runs of 20 steps, on Postgres",
                ["Workers", "Steps a second", "Cores they use", "Samples", *scaling.STATES],
                rows,
            )
            table(
                "Microseconds a run, for the work that touches shared pages",
                ["Create", "Claim", "Renew", "Finish"],
                [asyncio.run(scaling.shared_work(url(), self._rounds, runs))],
            )

    def tenants(self) -> None:
        count, queued = self._scaled(1000), self._scaled(10_000)
        for backend in self._backends:
            with storage(backend) as url:
                table(
                    f"Runs a second for {count:,} tenants, on {NAMES[backend]}",
                    ["Limit for each tenant", "durable-world", "DBOS", "Ratio"],
                    tenants.measure(backend, url, max(self._rounds // 3, 1), count),
                )
        table(
            f"One run of 0.1 s, behind {queued:,} of another tenant",
            ["", "As the worker starts", "Later"],
            self._each(lambda name, url: asyncio.run(tenants.newcomer(name, url(), queued))),
        )

    def codemode(self) -> None:
        count = self._scaled(100)
        head = ["", "Model calls", "Input tokens", "Output tokens"]
        table(
            f"Refunding the late ones of {count} orders", head, asyncio.run(codemode.measure(count))
        )

    def savers(self) -> None:
        half = self._scaled(50)
        head = [
            "Saver",
            f"Stored, {half} turns",
            f"Stored, {2 * half} turns",
            "A turn",
            "First read",
        ]
        rows = savers.measure(self._backends, max(self._rounds // 3, 1), half)
        table("A LangGraph thread, with turns of 2 KB", head, rows)

    def workspaces(self) -> None:
        files, forks = self._scaled(10_000), self._scaled(50)
        head = ["", "Seeding", "First command", "A command that changes one file", "It stores"]
        head += [f"{forks} forks", "They store"]
        rows = self._each(
            lambda name, url: asyncio.run(workspaces.measure(name, url(), files, forks))
        )
        table(f"A repository of {files:,} files of 20 KB, in sandbox()", head, rows)

    def imports(self) -> None:
        table(
            "Importing",
            ["`import harness`", "`import dbos`", "Ratio"],
            [imports.measure(self._rounds)],
        )

    def _scaled(self, size: int) -> int:
        return max(round(size * self._scale), 1)

    def _each(self, measure: Callable[[str, NewUrl], list[str]]) -> Iterator[list[str]]:
        for backend in self._backends:
            with storage(backend) as url:
                yield [NAMES[backend], *measure(backend, url)]


def main() -> None:
    measures = [name for name in vars(Bench) if not name.startswith("_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("measure", nargs="*", help=f"any of {', '.join(measures)}; all by default")
    parser.add_argument(
        "--backend", action="append", choices=NAMES, help="may be repeated; all by default"
    )
    parser.add_argument("--rounds", type=int, default=9, help="how many turns each side takes")
    parser.add_argument(
        "--scale", type=float, default=1, help="shrinks long runs, sessions and backlogs"
    )
    parser.add_argument(
        "--width", type=int, help="how many threads or connections each peer's runs share"
    )
    parser.add_argument("--chart", type=Path, help="write the steps on Postgres to this SVG file")
    options = parser.parse_args()
    if unknown := [name for name in options.measure if name not in measures]:
        parser.error(f"there is no measure {unknown[0]!r}; choose from {', '.join(measures)}")
    if (
        options.rounds < 1
        or not options.scale > 0
        or (options.width is not None and options.width < 1)
    ):
        parser.error("--rounds, --scale and --width must be above 0")
    print(
        f"Python {platform.python_version()}, {platform.platform()}, {os.cpu_count()} cores, "
        f"{options.rounds} rounds"
    )
    for name in options.measure or measures:
        getattr(Bench(options), name)()


if __name__ == "__main__":
    main()
