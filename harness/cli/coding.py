"""`durable-world code` and `files`."""

import asyncio
import importlib
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from harness.agents.agent import Agent
from harness.agents.tools import subtask
from harness.cli import chat
from harness.cli.operating import session_of
from harness.cli.options import AppOption, EnvFile, Id, cli, client, execute
from harness.cli.terminal import inert, one_line, say, table
from harness.client.session import Session
from harness.log.codec import digest, unpack
from harness.log.events import Applied
from harness.runs.reading import last_of, read_current, started_of
from harness.runs.storage import random_id
from harness.runtime import Runtime
from harness.workspace import applying
from harness.workspace.definition import sandbox, virtual
from harness.workspace.files import Files, seeded_at
from world import Invalid, NotFound

HARNESSES = ("claude-code", "codex", "opencode", "pi", "pi-durable")
INSTRUCTIONS = (
    "You are a careful software engineer, working on a copy of the user's project in /workspace. "
    "Read before you change, keep changes to what the task needs, and run the tests if you can. "
    "Do not commit: the user reviews your changes as a diff. End with a short account of what "
    "you did and what you could not check."
)


@cli.command()
def code(
    task: Annotated[str | None, typer.Argument(help="Leave it out to resume the session.")] = None,
    folder: Annotated[
        Path | None, typer.Option("--dir", help="The project. The current folder by default.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Such as anthropic/NAME.")] = None,
    session: Annotated[
        str | None,
        typer.Option(help="Go on with this session, with the options that it began with."),
    ] = None,
    harness: Annotated[
        str | None, typer.Option(help=f"Another harness's loop: {', '.join(HARNESSES)}.")
    ] = None,
    is_virtual: Annotated[
        bool, typer.Option("--virtual", help="A shell with no real programs.")
    ] = False,
    network: Annotated[
        bool,
        typer.Option("--network", help="Let commands reach other machines."),
    ] = False,
    host_network: Annotated[
        bool,
        typer.Option(
            "--host-network", help="Let them reach loopback and link-local addresses too."
        ),
    ] = False,
    expose: Annotated[
        list[Path] | None, typer.Option(help="A path that commands may read. Can be repeated.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Apply the diff without asking.")] = False,
    env_file: EnvFile = None,
) -> None:
    """Have an agent work on a copy of a folder, and review its diff before the folder changes."""
    given = {
        "dir": folder and str(folder.resolve()),
        "model": model,
        "harness": harness,
        "virtual": is_virtual,
        "network": network,
        "expose": [str(path.resolve()) for path in expose or ()],
    }
    if host_network:
        given["network"] = "host"
    execute(
        lambda: _code(task, session, {name: value for name, value in given.items() if value}, yes)
    )


@cli.command()
def files(
    id: Id,
    path: Annotated[str | None, typer.Argument(help="Print this file.")] = None,
    at: Annotated[int | None, typer.Option(min=0, help="As of this seq.")] = None,
    diff: Annotated[
        bool, typer.Option("--diff", help="Show what changed since the seed or the fork.")
    ] = False,
    since: Annotated[
        int | None, typer.Option(min=0, help="Show what changed since this seq.")
    ] = None,
    export: Annotated[
        Path | None, typer.Option(help="Write the files into this new folder.")
    ] = None,
    git: Annotated[
        bool, typer.Option("--git", help="Export .git too. Its hooks are the model's.")
    ] = False,
    app: AppOption = None,
    env_file: EnvFile = None,
) -> None:
    """List, print, diff or export a session's files."""

    async def show() -> None:
        async with session_of(client(app), id) as session:
            found = await session.files(at=at)
            if path is not None:
                data = await found.read(path)
                sys.stdout.buffer.write(
                    inert(data.decode(errors="replace")).encode() if sys.stdout.isatty() else data
                )
            elif export is not None:
                await _export(found, export, git)
            elif diff or since is not None:
                _print_diff(
                    await found.diff(
                        await session.files(
                            at=await seeded_at(session._host.world, session._run)
                            if since is None
                            else since
                        )
                    )
                )
            else:
                table([((str(found.size(each)), each), "") for each in found])

    execute(show)


async def _code(task: str | None, id: str | None, given: dict[str, Any], yes: bool) -> None:
    if task is None and id is None:
        raise Invalid("Give a task, or --session ID to resume. `durable-world list` shows the ids.")
    options = await _options(id, given, must_exist=task is None)
    id = id or f"code-{random_id()[:8]}"
    agent = _agent(id, options | given, root := Path(options["dir"]))
    async with Runtime(agent) as runtime:
        session = await runtime.session(agent, id=id, context=options)
        say(f"session {id}", "dim", aside=True)
        await chat.converse(session, task, ["durable-world", "code", "--session", id])
        seq, since = (
            (await session.info()).last_seq,
            await session.files(at=await _applied_at(session)),
        )
        plan = await applying.plan(await session.files(at=seq), since, root)
    _print_diff(plan.diff)
    if not plan.diff:
        say(f"There is nothing to change in {root}.", aside=True)
    elif yes or (sys.stdin.isatty() and typer.confirm(f"Apply this to {root}?", err=True)):
        await asyncio.to_thread(plan.apply)
        async with runtime:
            await (await runtime.session(agent, id=id))._send(random_id(), Applied(seq), None)
            await runtime.drain(deadline=10)
        say(f"Applied to {root}.", "green", aside=True)
    else:
        say(
            f"{root} is unchanged. To apply: durable-world code --session {shlex.quote(id)} --yes",
            aside=True,
        )
    for path, reason in plan.skipped.items():
        say(one_line(f"Left alone: {path}, as {reason}."), "yellow", aside=True)
    say(f"To follow up: durable-world code TASK --session {shlex.quote(id)}", "dim", aside=True)


async def _options(id: str | None, given: dict[str, Any], *, must_exist: bool) -> dict[str, Any]:
    async with Runtime(worker=False) as runtime:
        try:
            started = await started_of(
                runtime._host.world, await runtime.world.runs.get(id or random_id())
            )
        except NotFound:
            if must_exist:
                raise
            if "model" not in given:
                raise Invalid("Name the model, as with --model anthropic/NAME.") from None
            return {"dir": str(Path.cwd()), **given}
    if not isinstance(stored := unpack(started.context), dict) or "dir" not in stored:
        raise Invalid(f"{id!r} is not a session of `durable-world code`.")
    for name in ("dir", "virtual", "harness"):
        if given.get(name, stored.get(name)) != stored.get(name):
            raise Invalid(f"The session {id!r} began with another --{name}. Leave the option out.")
    return stored


def _agent(id: str, options: dict[str, Any], root: Path) -> Agent:
    if options.get("virtual"):
        workspace = virtual(seed=root, ignore=[".git"])
    else:
        network = options.get("network", False)
        workspace = sandbox(seed=root, network=network, expose=options.get("expose", ()))
        # What the agent builds is no part of its diff.
        workspace = replace(workspace, unstored=_ignore_patterns(root))
    # A name of its own keeps this command from taking up another's session, with other options.
    name, make = f"code-{digest(id)[:12]}", Agent
    if (harness := options.get("harness")) is not None:
        if harness not in HARNESSES:
            raise Invalid(f"There is no harness {harness!r}. Choose from {', '.join(HARNESSES)}.")
        module = harness.replace("-", "_")
        make = getattr(importlib.import_module(f"harness.adapters.{module}"), module)
    return make(
        name,
        model=options["model"],
        instructions=INSTRUCTIONS,
        tools=[subtask],
        workspace=workspace,
        max_model_calls=200,
    )


def _ignore_patterns(root: Path) -> tuple[str, ...]:
    patterns = root / ".gitignore"
    if not patterns.is_file():
        return ()
    return tuple(patterns.read_text("utf-8-sig", "replace").splitlines())


async def _applied_at(session: Session) -> int:
    """The seq whose files the folder was last brought level with."""
    world = session._host.world
    run, mail = await read_current(world, session._run)
    notes = [
        *filter(None, [await last_of(world, run, Applied)]),
        *(each for each in mail if isinstance(each, Applied)),
    ]
    return notes[-1].seq if notes else await seeded_at(world, run)


async def _export(found: Files, folder: Path, git: bool) -> None:
    try:
        for path in await found.export(folder, git=git):
            say(
                one_line(f"Left out: {path}, a link that leads outside the folder."),
                "yellow",
                aside=True,
            )
    except OSError as error:
        raise Invalid(f"Cannot export to {folder}: {error.strerror}.") from None


def _print_diff(diff: str) -> None:
    if not sys.stdout.isatty():
        sys.stdout.write(inert(diff))
        return
    for line in diff.removesuffix("\n").split("\n") if diff else ():
        say(line, {"+": "green", "-": "red", "@": "cyan", "d": "bold"}.get(line[:1], ""))
