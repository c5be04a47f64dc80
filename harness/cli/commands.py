"""The verbs of the command, and the one place where errors become a message and an exit status."""

import io
import logging
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from harness.cli import chat, coding, demo, doctor, drill, moving, operator_verbs, reports, serving  # noqa: F401
from harness.cli.loading import load_app, other_world
from harness.cli.options import (
    App,
    AppOption,
    EnvFile,
    Id,
    Json,
    Labels,
    Name,
    cli,
    client,
    execute,
)
from harness.cli.terminal import say, show_logs
from harness.errors import RunFailed
from world import WorldError

Ids = Annotated[
    list[str] | None, typer.Argument(metavar="[ID]...", help="Only these runs. All by default.")
]


def _print_version(asked: bool) -> None:
    if asked:
        say(f"durable-world {metadata.version('durable-world')}")
        raise typer.Exit


Version = Annotated[
    bool,
    typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version."),
]


@cli.callback()
def root(context: typer.Context, env_file: EnvFile = None, version: Version = False) -> None:
    """Durable agents and workflows.

    WORKFLOW_* variables choose the storage; the default is local files.
    """
    if context.invoked_subcommand in ("worker", "serve"):
        show_logs(logging.INFO, "%(asctime)s %(levelname)s %(message)s")


@cli.command()
def run(
    app: App,
    prompt: Annotated[
        str | None, typer.Argument(help="Leave it out to resume the session.")
    ] = None,
    session: Annotated[
        str | None, typer.Option(help="The session's id. A new one by default.")
    ] = None,
    agent: Annotated[str | None, typer.Option(help="Which agent, if APP has several.")] = None,
    env_file: EnvFile = None,
) -> None:
    """Send a prompt to an agent and stream its reply."""
    execute(lambda: chat.chat(load_app(app), app, prompt, session, agent))


@cli.command()
def worker(
    app: App,
    health: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Serve GET /health here.")
    ] = None,
    env_file: EnvFile = None,
) -> None:
    """Execute APP's runs until SIGTERM or Ctrl-C."""
    execute(lambda: serving.work(load_app(app), health))


@cli.command("list")
def list_runs(
    status: Annotated[
        list[str] | None, typer.Option(help="Only this status. Can be repeated.")
    ] = None,
    name: Name = None,
    label: Labels = None,
    limit: Annotated[int, typer.Option(min=1)] = 50,
    as_json: Json = False,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """List sessions and runs, newest first."""
    execute(
        lambda: reports.print_runs(client(app), status or None, name, label or [], limit, as_json)
    )


@cli.command()
def show(
    id: Id,
    as_json: Json = False,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """Show the timeline of a session or run: intents, results and takeovers."""
    execute(lambda: reports.print_run(client(app), id, as_json))


@cli.command()
def copy(
    ids: Ids = None,
    to: Annotated[
        str | None, typer.Option(help="The target's backend, set up by its usual variables.")
    ] = None,
    to_env_file: Annotated[
        Path | None, typer.Option(help="A file with the target's variables.")
    ] = None,
    to_namespace: Annotated[str | None, typer.Option(help="The target's namespace.")] = None,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """Move runs to another World, and retire them in this one. Run it again to resume."""
    execute(
        lambda: moving.copy(
            client(app).world, other_world(to, to_env_file, to_namespace), ids or []
        )
    )


@cli.command()
def export(
    file: Path,
    ids: Ids = None,
    keep: Annotated[
        bool, typer.Option("--keep", help="Make a backup: the runs stay live here.")
    ] = False,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """Move runs into a JSON Lines archive, and retire them in this World.

    Run it again to resume.
    """
    execute(lambda: moving.export(client(app).world, file, ids or [], keep))


@cli.command("import")
def import_archive(file: Path, app: AppOption = None, env_file: EnvFile = None) -> None:
    """Make an archive's runs live in this World. Run it again to resume."""
    execute(lambda: moving.import_(file, client(app).world))


@cli.command()
def revive(
    ids: Annotated[list[str], typer.Argument(metavar="ID...")],
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """Make retired runs live again, when their archive or copy is lost for good."""
    execute(lambda: moving.revive_runs(client(app).world, ids))


@cli.command("doctor")
def run_doctor(app: AppOption = None, env_file: EnvFile = None) -> None:
    """Say which World is selected, whether it answers, and what weakens its durability."""
    execute(lambda: doctor.doctor(client(app).world))


@cli.command("demo")
def run_demo(
    model: Annotated[
        str | None, typer.Option(help="Such as anthropic/NAME. Scripted by default.")
    ] = None,
    env_file: EnvFile = None,
) -> None:
    """Kill an agent's worker inside a rollback, and watch another finish the turn."""
    execute(lambda: demo.demo(model))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    show_logs(logging.WARNING, "warning: %(message)s")
    try:
        cli(prog_name="durable-world")
    except (WorldError, RunFailed) as error:
        say(f"error: {error}", "red", aside=True)
        sys.exit(1)
