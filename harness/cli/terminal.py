"""Printing.

Text from users, models and tools stays text: it can neither style nor steer the terminal.
"""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import orjson
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """The text with control characters spelled out, but for line feeds and tabs."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, most: int | None = None) -> str:
    cut = text if most is None or len(text) <= most else text[: most - 1] + "…"
    return inert(cut).replace("\n", "\\n").replace("\t", "\\t")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def say(text: str = "", style: str = "", *, aside: bool = False) -> None:
    """Print a line, to standard error if it is an aside."""
    Console(stderr=aside, soft_wrap=True).print(Text(inert(text), style))


def table(rows: Sequence[tuple[Sequence[str], str]]) -> None:
    """Print rows of cells, each row with its style, in columns.

    Nothing is wrapped, so ids can be copied and piped.
    """
    cells = [[one_line(cell) for cell in row] for row, _ in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    console = Console(soft_wrap=True)
    for row, (_, style) in zip(cells, rows, strict=True):
        line = "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        )
        console.print(Text(line.rstrip(), style))


def print_json(data: object) -> None:
    text = orjson.dumps(data, option=orjson.OPT_APPEND_NEWLINE).decode()
    sys.stdout.write(_UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text))


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of a phase, a count and a total.

    Without a terminal, a line is printed every few seconds.
    """
    from rich.progress import MofNCompleteColumn, Progress, TaskID

    console, shown_at = Console(stderr=True), time.monotonic()
    phases: dict[str, TaskID] = {}
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bars:

        def show(phase: str, done: int, total: int) -> None:
            nonlocal shown_at
            if phase not in phases:
                phases[phase] = bars.add_task(phase)
            bars.update(phases[phase], completed=done, total=total)
            if not console.is_terminal and (done == total or time.monotonic() > shown_at + 2):
                shown_at = time.monotonic()
                say(f"{phase}: {done} of {total}", aside=True)

        yield show


class _InertFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return inert(super().format(record))


def show_logs(level: int, format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_InertFormatter(format))
    logger = logging.getLogger("durable_world")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level)
