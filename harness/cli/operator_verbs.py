"""The arguments of the verbs that act on runs."""

import getpass
from contextlib import suppress
from typing import Annotated

import typer

from harness.cli import operating, reports
from harness.cli.loading import load_app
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
from harness.cli.terminal import say
from harness.client.session import Session
from harness.runs.encryption import new_key

Call = Annotated[str, typer.Argument(metavar="CALL", help="From `durable-world approvals`.")]
By = Annotated[str | None, typer.Option(help="Who answers. Your login name by default.")]
Key = Annotated[str | None, typer.Option(help="A repeat with the same key sends nothing.")]


@cli.command()
def tree(id: Id, app: AppOption = None, env_file: EnvFile = None) -> None:
    """Show a run among its ancestors, forks and sub-tasks."""
    execute(lambda: reports.print_tree(client(app), id))


@cli.command()
def approvals(
    id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Only this session and its sub-tasks.")
    ] = None,
    labels: Labels = None,
    as_json: Json = False,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """List the calls and questions that wait for a person."""
    execute(lambda: operating.approvals(client(app), id, labels or [], as_json))


@cli.command()
def approve(
    id: Id, call: Call, by: By = None, app: AppOption = None, env_file: EnvFile = None
) -> None:
    """Let a call run."""
    execute(
        lambda: operating.settle(
            client(app), id, lambda session: session.approve(call, by=_who(by)), "Approved."
        )
    )


@cli.command()
def deny(
    id: Id,
    call: Call,
    reason: Annotated[str, typer.Argument(help="For the model.")] = "",
    by: By = None,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """Refuse a call."""
    execute(
        lambda: operating.settle(
            client(app), id, lambda session: session.deny(call, reason, by=_who(by)), "Denied."
        )
    )


@cli.command()
def answer(
    id: Id, call: Call, text: str, by: By = None, app: AppOption = None, env_file: EnvFile = None
) -> None:
    """Answer an agent's question."""
    execute(
        lambda: operating.settle(
            client(app), id, lambda session: session.answer(call, text, by=_who(by)), "Sent."
        )
    )


@cli.command()
def send(
    id: Id,
    text: str,
    key: Key = None,
    when_busy: Annotated[str, typer.Option(help="queue, steer or reject.")] = "queue",
    delay: Annotated[str | None, typer.Option(help="Such as 90s, 15m or 2d.")] = None,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """Send a session a message, for a worker to take, and print the turn's id."""
    execute(lambda: operating.send(client(app), id, text, key, when_busy, delay))


@cli.command()
def withdraw(id: Id, turn: str, app: AppOption = None, env_file: EnvFile = None) -> None:
    """Take back a message whose turn has not started."""

    async def action(session: Session) -> None:
        await (await session.turn(turn)).withdraw()

    execute(
        lambda: operating.act(client(app), id, action, "It is withdrawn, unless it has started.")
    )


@cli.command()
def signal(
    id: Id,
    name: str,
    value: Annotated[str, typer.Argument(help="JSON.")] = "null",
    key: Key = None,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """Send a workflow a signal."""
    execute(lambda: operating.signal(client(app), id, name, value, key))


@cli.command()
def cancel(
    id: Id,
    turn: Annotated[str | None, typer.Option(help="This turn, instead of the running one.")] = None,
    queued: Annotated[bool, typer.Option("--queued", help="Also the turns that wait.")] = False,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """Cancel a workflow or a session's turn, with its children."""
    execute(lambda: operating.cancel(client(app), id, turn, queued))


@cli.command()
def compact(id: Id, app: AppOption = None, env_file: EnvFile = None) -> None:
    """Have a worker summarise a session's conversation."""
    execute(
        lambda: operating.act(
            client(app), id, lambda session: session.compact(wait=False), "It is queued."
        )
    )


@cli.command()
def fork(
    id: Id,
    at: Annotated[
        str | None,
        typer.Option(help="A seq, or the name of a workflow's step. The end by default."),
    ] = None,
    new_id: Annotated[str | None, typer.Option("--id", help="The fork's id.")] = None,
    agent: Annotated[str | None, typer.Option(help="Another agent for the fork.")] = None,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """Fork a session or a workflow's run, and print the fork's id."""
    execute(lambda: operating.fork(client(app), id, at, new_id, agent))


@cli.command()
def check(app: App, env_file: EnvFile = None) -> None:
    """Replay the open runs against APP, and list those that would block.

    Runs no step and writes nothing.
    """
    execute(lambda: operating.check(client(app)))


@cli.command()
def rebuild(
    app: App, name: Annotated[str, typer.Argument(help="The projection.")], env_file: EnvFile = None
) -> None:
    """Replay all runs into a projection. This process is a worker of APP meanwhile."""
    execute(lambda: operating.rebuild(load_app(app), name))


@cli.command()
def retry(
    id: Id,
    force: Annotated[
        bool, typer.Option("--force", help="Also a step that starts at most once.")
    ] = False,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """Wake a blocked run, or give a failed one a new attempt at the call that failed."""
    execute(lambda: operating.retry(client(app), id, force))


@cli.command()
def delete(
    id: Id,
    force: Annotated[bool, typer.Option("--force", help="Even if it is open.")] = False,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """Delete a run, and a session's sub-tasks. Its forks keep working."""
    execute(lambda: operating.delete(client(app), id, force))


@cli.command()
def prune(
    older_than: Annotated[str, typer.Option(help="Such as 30d or 12h.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
    name: Name = None,
    labels: Labels = None,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """Delete finished runs and idle sessions that have been quiet for this long."""
    execute(lambda: operating.prune(client(app), older_than, name, labels or [], dry_run))


@cli.command()
def keygen(
    name: Annotated[str, typer.Argument(help="Stored with what the key encrypts.")] = "key1",
) -> None:
    """Print a new key for WORKFLOW_ENCRYPTION_KEYS."""
    say(new_key(name))


def _who(given: str | None) -> str | None:
    with suppress(KeyError, OSError):
        return given or getpass.getuser()
    return None
