"""The commands that move runs between Worlds: `copy`, `export`, `import` and `revive`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli.loading import other_world
from harness.cli.options import AppOption, client
from harness.cli.terminal import counted, one_line, progress_bars, say, warn
from harness.transfer import IntoWorld, Report, import_runs, move_runs, place, revive, writing
from world import Invalid, World

Ids = Annotated[
    list[str] | None, Argument(metavar="[ID]...", help="Only these runs. All by default.")
]


async def copy(
    ids: Ids = None,
    to: Annotated[
        str | None, Option(help="The target's backend, set up by its usual variables.")
    ] = None,
    to_env_file: Annotated[Path | None, Option(help="A file with the target's variables.")] = None,
    to_namespace: Annotated[str | None, Option(help="The target's namespace.")] = None,
    app: AppOption = None,
) -> None:
    """Move runs to another World, and retire them in this one. Run it again to resume."""
    source = client(app).world
    target = other_world(to, to_env_file, to_namespace)
    async with source, target:
        if place(source) == place(target):
            raise Invalid(
                f"Both sides are {place(source)}. Name another with --to, --to-env-file or "
                "--to-namespace."
            )
        _check_persistent(target)
        with _reporting("Moved", place(source), place(target)) as report:
            await move_runs(source, IntoWorld(target), ids or [], report)


async def export(
    file: Path,
    ids: Ids = None,
    keep: Annotated[bool, Option("--keep", help="Make a backup: the runs stay live here.")] = False,
    app: AppOption = None,
) -> None:
    """Move runs into a JSON Lines archive, and retire them in this World.

    Run it again to resume.
    """
    verb = "Moved"
    if keep:
        verb = "Copied"
    async with client(app).world as source:
        with _reporting(verb, place(source), str(file)) as report:
            async with writing(file, resume=not keep) as archive:
                await move_runs(source, archive, ids or [], report, keep=keep)


async def import_archive(file: Path, app: AppOption = None) -> None:
    """Make an archive's runs live in this World. Run it again to resume."""
    async with client(app).world as target:
        _check_persistent(target)
        with _reporting("Moved", str(file), place(target)) as report:
            await import_runs(file, IntoWorld(target), report)


async def revive_runs(
    ids: Annotated[list[str], Argument(metavar="ID...")], app: AppOption = None
) -> None:
    """Make retired runs live again, when their archive or copy is lost for good."""
    async with client(app).world as world:
        for id in ids:
            await revive(world, id)
            say(one_line(f"{id} is live here again."))


def _check_persistent(target: World) -> None:
    if not target.persistent:
        raise Invalid(
            f"{place(target)} ends with this command, so the runs would be lost. Name another "
            "World."
        )


@contextmanager
def _reporting(verb: str, source: str, target: str) -> Iterator[Report]:
    """Show the progress of a move, and then its outcome. Raises `Invalid` if a run was refused."""
    with progress_bars() as progress:
        report = Report(progress)
        try:
            yield report
        except OSError as error:
            name = error.filename or "the archive"
            raise Invalid(f"Cannot use {name}: {error.strerror}.") from None
    summary = f"{verb} and verified {counted(report.delivered, 'run')} from {source} to {target}."
    if report.earlier:
        summary += f" {report.earlier} had been moved before."
    say(summary)
    for where, count in report.elsewhere.items():
        warn(
            f"{counted(count, 'retired run')} went to {where}, not to {target}. If that move was "
            "cut off, run it again. If the copy is lost, `durable-world revive` them."
        )
    for id, reason in report.refused.items():
        warn(f"Refused {id!r}: {reason}")
    if report.refused:
        refused = counted(len(report.refused), "run")
        raise Invalid(f"Refused {refused}. Mend the causes, and run this command again.")
