"""Steps a second, beside the peers and a bare synced write.

All take turns on one server, each in its own process.
"""

import asyncio
import copy
import importlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager
from statistics import median
from typing import NamedTuple

from benchmarks import work
from benchmarks.child import Child
from benchmarks.report import at_least, table
from benchmarks.storage import storage

SHAPES = {"chain": (1, 500), "fleet": (100, 20)}
"""How many runs at once, and how many steps in each."""


class Entrant(NamedTuple):
    name: str
    module: str
    backend: str
    width: int | None = None
    """How many threads or connections a peer's runs share. These were the fastest on two cores."""


class Contest(NamedTuple):
    title: str
    entrants: list[Entrant]
    targets: dict[str, float]
    """Our rate over the best peer's or, where there is no peer, over the bare write's."""


def _peers(backend: str, width: int) -> list[Entrant]:
    return [
        Entrant("DBOS", "with_dbos", backend, width),
        Entrant("LangGraph", "with_langgraph", backend, width),
    ]


CONTESTS = {
    "postgres": Contest(
        "Postgres",
        [
            Entrant("durable-world", "ours", "postgres"),
            *_peers("postgres", 8),
            Entrant("Absurd", "with_absurd", "postgres", 8),
            Entrant("Bare INSERT", "bare", "postgres"),
        ],
        {"chain": 3, "fleet": 12},
    ),
    "local": Contest(
        "Files, with the peers on SQLite",
        [
            Entrant("durable-world, local", "ours", "local"),
            Entrant("durable-world, Turso file", "ours", "turso"),
            *_peers("sqlite", 4),
            Entrant("Bare INSERT", "bare", "sqlite"),
        ],
        {"chain": 3, "fleet": 10},
    ),
    "redis": Contest(
        "Redis",
        [Entrant("durable-world", "ours", "redis"), Entrant("Bare XADD", "bare", "redis")],
        {"chain": 0.5, "fleet": 2},
    ),
    "mongodb": Contest(
        "MongoDB",
        [Entrant("durable-world", "ours", "mongodb"), Entrant("Bare insert", "bare", "mongodb")],
        {"chain": 0.5, "fleet": 2},
    ),
}

Rates = dict[Entrant, dict[str, list[float]]]
"""Steps a second in each round, by shape."""
Rate = Callable[[int, int], Awaitable[tuple[float, float]]]
"""Times runs of steps.

Gives steps a second, and the share of that time for which the process was on a core.
"""


@asynccontextmanager
async def timed(module: str, backend: str, url: str, *width: int) -> AsyncIterator[Rate]:
    async with importlib.import_module(f"benchmarks.contenders.{module}").contender(
        backend, url, *width
    ) as run:

        async def rate(runs: int, count: int) -> tuple[float, float]:
            work.effects, began, cpu = 0, time.perf_counter(), time.process_time()
            results = await asyncio.gather(*(run(count) for _ in range(runs)))
            seconds = time.perf_counter() - began
            if results != [count * len(work.PAYLOAD)] * runs or work.effects != runs * count:
                raise RuntimeError(
                    f"{module} ran {work.effects} of {runs * count} steps, or gave a wrong result."
                )
            return runs * count / seconds, (time.process_time() - cpu) / seconds

        yield rate


def measure(backend: str, rounds: int, width: int | None) -> Rates:
    contest = CONTESTS[backend]
    entrants = [
        each._replace(width=width) if each.width and width else each for each in contest.entrants
    ]
    rates: Rates = {entrant: {shape: [] for shape in SHAPES} for entrant in entrants}
    shares = copy.deepcopy(rates)
    with storage(backend) as new_url, ExitStack() as stack:
        children = {}
        for entrant in entrants:
            arguments = [
                entrant.module,
                entrant.backend,
                new_url(),
                *([entrant.width] if entrant.width else []),
            ]
            child = Child("benchmarks.steps:timed", *arguments)
            children[entrant] = stack.enter_context(child)
            for size in SHAPES.values():
                child.ask(*size)
            child.pause()
        for _ in range(rounds):
            for shape, size in SHAPES.items():
                for entrant, child in children.items():
                    # What came due during its pause is not held against it.
                    child.ask(1, 20)
                    rate, share = child.ask(*size)
                    rates[entrant][shape].append(rate)
                    shares[entrant][shape].append(share)
                    child.pause()
    head = [
        "Steps a second",
        "Chain",
        "Fleet",
        "Chain ratio",
        "Fleet ratio",
        "CPU, chain",
        "CPU, fleet",
    ]
    table(contest.title, head, _rows(contest, rates, shares))
    return rates


def _rows(contest: Contest, rates: Rates, shares: Rates) -> Iterator[list[str]]:
    others = [each for each in rates if each.module != "ours"]
    rivals = [each for each in others if each.module != "bare"] or others
    for entrant, own in rates.items():
        cells = [
            f"{median(each):,.0f} ({min(each):,.0f} to {max(each):,.0f})" for each in own.values()
        ]
        for shape, target in contest.targets.items():
            best = max((rates[rival][shape] for rival in rivals), key=median)
            ratio = median(ours / theirs for ours, theirs in zip(own[shape], best, strict=True))
            cells.append(at_least(ratio, target) if entrant.module == "ours" else "")
        name = f"{entrant.name}, {entrant.width} wide" if entrant.width else entrant.name
        yield [name, *cells, *(f"{median(each):.0%}" for each in shares[entrant].values())]
