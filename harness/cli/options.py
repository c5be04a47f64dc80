"""What the verbs share: their common options, and how one is run."""

import asyncio
import signal
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

from harness.cli.loading import load_app, load_env_file
from harness.runtime import Runtime

cli = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _load(path: Path | None) -> None:
    if path is not None:
        load_env_file(path)


App = Annotated[
    str, typer.Argument(metavar="APP", help="A Python file or module, optionally with :name.")
]
AppOption = Annotated[
    str | None, typer.Option("--app", help="Use the World of this APP's Runtime.")
]
EnvFile = Annotated[
    Path | None,
    typer.Option(callback=_load, help="Read variables from this file, ahead of ./.env."),
]
Id = Annotated[str, typer.Argument(metavar="ID")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Labels = Annotated[
    list[str] | None, typer.Option("--label", help="Only with this NAME=VALUE. Can be repeated.")
]
Name = Annotated[str | None, typer.Option(help="Only this agent or workflow.")]


def client(app: str | None) -> Runtime:
    """A runtime that executes nothing."""
    return Runtime(worker=False) if app is None else load_app(app).as_client()


def execute(make: Callable[[], Coroutine[Any, Any, None]]) -> None:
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
