"""The verbs of the command, and the one place where errors become a message and an exit status."""

import asyncio
import io
import logging
import signal
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

from backends import open_world
from harness.cli import chat, demo, doctor, moving, reports
from harness.cli.loading import load_app, load_env_file, other_world
from harness.cli.terminal import say, show_logs
from harness.errors import RunFailed
from world import World, WorldError

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _load(path: Path | None) -> None:
    if path is not None:
        load_env_file(path)


App = Annotated[str, typer.Argument(metavar="APP", help="A Python file or module, optionally with :name.")]
AppOption = Annotated[str | None, typer.Option("--app", help="Use the World of this APP's Runtime.")]
EnvFile = Annotated[Path | None, typer.Option(callback=_load, help="Read variables from this file, ahead of ./.env.")]
Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Only these runs. All by default.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@cli.callback()
def root(env_file: EnvFile = None) -> None:
    """Durable agents and workflows. WORKFLOW_TARGET_WORLD chooses the storage; the default is local files."""


@cli.command()
def run(
    app: App,
    prompt: Annotated[str | None, typer.Argument(help="Leave it out to resume the session.")] = None,
    session: Annotated[str | None, typer.Option(help="The session's id. A new one by default.")] = None,
    agent: Annotated[str | None, typer.Option(help="Which agent, if APP has several.")] = None,
    env_file: EnvFile = None,
) -> None:
    """Send a prompt to an agent and stream its reply."""
    _run(lambda: chat.chat(load_app(app), app, prompt, session, agent))


@cli.command()
def worker(app: App, env_file: EnvFile = None) -> None:
    """Execute APP's runs until SIGTERM or Ctrl-C."""
    show_logs(logging.INFO, "%(asctime)s %(levelname)s %(message)s")
    _run(lambda: load_app(app).serve())


@cli.command("list")
def list_runs(
    status: Annotated[list[str] | None, typer.Option(help="Only this status. Can be repeated.")] = None,
    name: Annotated[str | None, typer.Option(help="Only this agent or workflow.")] = None,
    label: Annotated[list[str] | None, typer.Option(help="Only with this NAME=VALUE. Can be repeated.")] = None,
    limit: Annotated[int, typer.Option(min=1)] = 50,
    as_json: Json = False,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """List sessions and runs, newest first."""
    _run(lambda: reports.print_runs(_world(app), status or None, name, label or [], limit, as_json))


@cli.command()
def show(
    id: Annotated[str, typer.Argument(metavar="ID")],
    as_json: Json = False,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """Show the timeline of a session or run: intents, results and takeovers."""
    _run(lambda: reports.print_run(_world(app), id, as_json))


@cli.command()
def copy(
    ids: Ids = None,
    to: Annotated[str | None, typer.Option(help="The target's backend, set up by its usual variables.")] = None,
    to_env_file: Annotated[Path | None, typer.Option(help="A file with the target's variables.")] = None,
    to_namespace: Annotated[str | None, typer.Option(help="The target's namespace.")] = None,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """Move runs to another World, and retire them in this one. Run it again to resume."""
    _run(lambda: moving.copy(_world(app), other_world(to, to_env_file, to_namespace), ids or []))


@cli.command()
def export(
    file: Path,
    ids: Ids = None,
    keep: Annotated[bool, typer.Option("--keep", help="Make a backup: the runs stay live here.")] = False,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """Move runs into a JSON Lines archive, and retire them in this World. Run it again to resume."""
    _run(lambda: moving.export(_world(app), file, ids or [], keep))


@cli.command("import")
def import_archive(file: Path, app: AppOption = None, env_file: EnvFile = None) -> None:
    """Make an archive's runs live in this World. Run it again to resume."""
    _run(lambda: moving.import_(file, _world(app)))


@cli.command("doctor")
def run_doctor(app: AppOption = None, env_file: EnvFile = None) -> None:
    """Say which World is selected, whether it answers, and what weakens its durability."""
    _run(lambda: doctor.doctor(_world(app)))


@cli.command("demo")
def run_demo(
    model: Annotated[str | None, typer.Option(help="Such as anthropic/NAME. Scripted by default.")] = None,
    env_file: EnvFile = None,
) -> None:
    """Kill an agent's worker inside a rollback, and watch another finish the turn."""
    _run(lambda: demo.demo(model))


def _world(app: str | None) -> World:
    return open_world() if app is None else load_app(app).world


def _run(make: Callable[[], Coroutine[Any, Any, None]]) -> None:
    if Path(".env").is_file():
        load_env_file(Path(".env"))
    command = make()

    async def until_terminated() -> None:
        task = asyncio.current_task()
        assert task is not None
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        await command

    try:
        asyncio.run(until_terminated())
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGTERM)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    show_logs(logging.WARNING, "warning: %(message)s")
    try:
        cli(prog_name="durable-world")
    except (WorldError, RunFailed) as error:
        say(f"error: {error}", "red", aside=True)
        sys.exit(1)
