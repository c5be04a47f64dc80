"""`durable-world copy`, `export` and `import`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness.cli.terminal import counted, one_line, progress_bars, say
from harness.transfer.archive import import_runs, writing
from harness.transfer.into_world import IntoWorld, place
from harness.transfer.out_of_world import move_runs, revive
from harness.transfer.report import Report
from world import Invalid, World


async def copy(source: World, target: World, ids: Sequence[str]) -> None:
    async with source, target:
        if place(source) == place(target):
            raise Invalid(
                f"Both sides are {place(source)}. Name another with --to, --to-env-file or "
                "--to-namespace."
            )
        with _reporting(place(source), _lasting(target)) as report:
            await move_runs(source, IntoWorld(target), ids, report)


async def export(source: World, path: Path, ids: Sequence[str], keep: bool) -> None:
    async with source:
        with _reporting(place(source), str(path), "Copied" if keep else "Moved") as report:
            async with writing(path, resume=not keep) as archive:
                await move_runs(source, archive, ids, report, keep=keep)


async def import_(path: Path, target: World) -> None:
    async with target:
        with _reporting(str(path), _lasting(target)) as report:
            await import_runs(path, IntoWorld(target), report)


async def revive_runs(world: World, ids: Sequence[str]) -> None:
    async with world:
        for id in ids:
            await revive(world, id)
            say(one_line(f"{id} is live here again."))


def _lasting(target: World) -> str:
    if not target.persistent:
        raise Invalid(
            f"{place(target)} ends with this command, so the runs would be lost. Name another "
            "World."
        )
    return place(target)


@contextmanager
def _reporting(source: str, target: str, verb: str = "Moved") -> Iterator[Report]:
    with progress_bars() as progress:
        report = Report(progress)
        try:
            yield report
        except OSError as error:
            raise Invalid(
                f"Cannot use {error.filename or 'the archive'}: {error.strerror}."
            ) from None
    earlier = f" {report.earlier} had been moved before." if report.earlier else ""
    say(
        f"{verb} and verified {counted(report.delivered, 'run')} from {source} to "
        f"{target}.{earlier}"
    )
    for where, count in report.elsewhere.items():
        advice = (
            "If that move was cut off, run it again. If the copy is lost, `durable-world revive` "
            "them."
        )
        say(
            one_line(f"{counted(count, 'retired run')} went to {where}, not to {target}. {advice}"),
            "yellow",
            aside=True,
        )
    for id, reason in report.refused.items():
        say(one_line(f"Refused {id!r}: {reason}"), "yellow", aside=True)
    if report.refused:
        raise Invalid(
            f"Refused {counted(len(report.refused), 'run')}. Mend the causes, and run this "
            "command again."
        )
