"""The commands that only read, such as `list`, `show`, `approvals`, `check` and `doctor`."""

import json
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated

import orjson
from typer import Argument, Option

from harness import ApprovalRequest, DamageReport, RunInfo, Status, TreeNode, Wait
from harness.cli.options import (
    App,
    AppOption,
    Id,
    Json,
    Labels,
    Name,
    client,
    inspect_run,
    open_run,
    parse_labels,
)
from harness.cli.terminal import command_line, counted, one_line, print_json, say, say_aside, table
from harness.cli.timeline import print_timeline
from harness.transfer import place
from world import Corrupt, Invalid, RunQuery, World

_DOCTOR_SECONDS = 5.0
"""How long `doctor` looks for damage unless it is asked to read everything."""
_STYLES = {Status.BLOCKED: "bold red", Status.FAILED: "red", Status.RUNNING: "cyan"}
# The lines of a tree, by whether a branch is the last of its level.
_BRANCH = {True: "└─ ", False: "├─ "}
_BELOW_BRANCH = {True: "   ", False: "│  "}


async def list_runs(
    status: Annotated[list[str] | None, Option(help="Only this status. Can be repeated.")] = None,
    name: Name = None,
    label: Labels = None,
    subtasks: Annotated[bool, Option(help="Whether to list sub-tasks and child runs.")] = True,
    limit: Annotated[int, Option(min=1)] = 50,
    cursor: Annotated[str | None, Option(help="Go on where an earlier listing ended.")] = None,
    as_json: Json = False,
    app: AppOption = None,
) -> None:
    """List sessions and runs, newest first."""
    async with client(app) as runtime:
        runs = await runtime.list(
            status=status or None,
            name=name,
            labels=parse_labels(label),
            subtasks=subtasks,
            limit=limit,
            cursor=cursor,
        )
    if as_json:
        print_json([asdict(run) for run in runs])
    elif not runs:
        say_aside(f"No runs found in {place(runtime.world)}.")
    else:
        header = ("ID", "KIND", "NAME", "STATUS", "UPDATED", "LABELS"), "bold"
        table([header, *((_run_cells(run), _STYLES.get(run.status, "")) for run in runs)])
    if runs.cursor is not None:
        more = f"--limit shows more, and --cursor {command_line(runs.cursor)} the next."
        say_aside(one_line(f"These are the newest {limit}; {more}"), "dim")


def _run_cells(run: RunInfo) -> list[str]:
    status = str(run.status)
    if run.is_asking:
        status += " (asking)"
    if run.failing_projections:
        status += f" (failing: {run.failing_projections})"
    labels = _labels(run.labels)
    return [run.id, run.kind, run.name, status, f"{run.updated_at.astimezone():%F %T}", labels]


async def show(id: Id, as_json: Json = False, app: AppOption = None) -> None:
    """Show the timeline of a session or run: intents, results and takeovers."""
    async with inspect_run(app, id) as run:
        ancestors = await run.ancestry()
        events = await run.events(stored=as_json)
        waits = await run.waits()
    info = run.info
    if as_json:
        rows = [
            {"seq": each.seq, "token": each.token, "type": each.type, **each.data, "at": each.at}
            for each in events
        ]
        print_json({**asdict(info), "events": rows, "waits": list(map(asdict, waits))})
        return
    created = f"{info.created_at.astimezone():%F %T %Z}"
    say(f"{info.id}: {info.kind} {info.name}, {info.status}, created {created}", "bold")
    if ancestors:
        say(one_line(f"Forked from {ancestors[0].id} at seq {ancestors[0].seq}."), "dim")
    print_timeline(events)
    if run.unread:
        say(f"Messages that no worker has taken in yet: {run.unread}", "dim")
    for wait in waits:
        say(one_line(_wait_line(wait)), "yellow")


def _wait_line(wait: Wait) -> str:
    who = "It"
    if wait.call is not None:
        who = f"The call {wait.call}"
    what = "a worker's slot"
    if wait.limit is not None:
        what = f"the limit {wait.limit}"
    since = f"{wait.since.astimezone():%F %T}"
    return f"{who} has waited since {since} for {what}, with {wait.ahead} ahead of it."


async def queues(as_json: Json = False, app: AppOption = None) -> None:
    """List what waits for a limit or for its turn, the oldest wait first."""
    async with client(app) as runtime:
        found = await runtime.queues()
    if as_json:
        print_json(list(map(asdict, found)))
    elif not found:
        say_aside("Nothing waits for a limit.")
    else:
        rows = [(("KIND", "NAME", "LABELS", "DEPTH", "OLDEST", "WAITS FOR"), "bold")]
        for each in found:
            numbers = str(each.depth), f"{each.oldest_wait:.0f} s"
            cause = each.limit or "a worker's slot"
            rows.append(((each.kind, each.name, _labels(each.labels), *numbers, cause), ""))
        table(rows)


def _labels(labels: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in labels.items())


async def tree(id: Id, app: AppOption = None) -> None:
    """Show a run among its ancestors, forks and sub-tasks."""
    async with inspect_run(app, id) as run:
        async for node in run.tree():
            if node.is_inspected:
                say(_tree_line(node), "bold")
            else:
                say(_tree_line(node))


def _tree_line(node: TreeNode) -> str:
    notes = [node.info.name, node.info.status]
    if node.is_deleted:
        notes = [node.info.name, "deleted"]
    if node.info.owner:
        notes.append("sub-task")
    if node.forked_at is not None:
        notes.append(f"forked at {node.forked_at}")
    indent = "".join(_BELOW_BRANCH[is_last] for is_last in node.is_last[:-1])
    if node.is_last:
        indent += _BRANCH[node.is_last[-1]]
    return one_line(f"{indent}{node.info.id}  ({', '.join(notes)})")


async def approvals(
    id: Annotated[
        str | None, Argument(metavar="[ID]", help="Only this session and its sub-tasks.")
    ] = None,
    labels: Labels = None,
    as_json: Json = False,
    app: AppOption = None,
) -> None:
    """List the calls and questions that wait for a person."""
    requests: list[ApprovalRequest]
    if id is None:
        async with client(app) as runtime:
            requests = await runtime.approvals(labels=parse_labels(labels))
    else:
        async with open_run(app, id) as run:
            requests = await run.approvals()
    if as_json:
        print_json(list(map(_request_fields, requests)))
    elif not requests:
        say_aside("Nothing waits for a person.")
    else:
        # The arguments are never cut, because they are what is being approved.
        rows = [
            ((each.session_id, each.call_id, each.tool, repr(each.arguments)), "")
            for each in requests
        ]
        table([(("SESSION", "CALL", "TOOL", "ARGUMENTS"), "bold"), *rows])


def _request_fields(request: ApprovalRequest) -> dict[str, object]:
    # A model can write what orjson refuses: an integer past 64 bits, or a lone surrogate.
    text = json.dumps(request.arguments, ensure_ascii=False, separators=(",", ":"))
    return asdict(request) | {"arguments": orjson.Fragment(text.encode(errors="backslashreplace"))}


async def check(app: App) -> None:
    """Replay the open runs against APP, and list those that would block.

    Runs no step and writes nothing.
    """
    async with client(app) as runtime:
        report = await runtime.check()
    for run, reason in report.blocked:
        say(one_line(f"{run.id} ({run.name}): {reason}"), "red")
    for definition, count in report.unknown.items():
        left = counted(count, "open run")
        say(one_line(f"APP has no {definition}, which leaves {left} to other workers."), "yellow")
    checked = counted(report.checked, "open run")
    if report.blocked:
        raise Invalid(f"{len(report.blocked)} of {checked} would block.")
    say(f"Checked {checked}: none would block.", "green")


async def doctor(
    every_run: Annotated[
        bool, Option("--all", help="Look for damage in every run, however long that takes.")
    ] = False,
    app: AppOption = None,
) -> None:
    """Say which World is selected, what weakens its durability, and which runs are damaged."""
    runtime = client(app)
    world = runtime.world
    say(f"World:      {world.location}")
    say(f"Namespace:  {world.namespace}")
    async with runtime:
        began = time.perf_counter()
        await world.runs.list(RunQuery(limit=1))
        say(f"Answers:    yes, in {(time.perf_counter() - began) * 1000:.1f} ms")
        is_durable = await _report_durability(world)
        timeout: float | None = _DOCTOR_SECONDS
        if every_run:
            timeout = None
        _report_damage(await runtime.find_damage(timeout=timeout))
    if not is_durable:
        sys.exit(3)


async def _report_durability(world: World) -> bool:
    """Print what can lose acknowledged writes, and return whether there is no such thing."""
    warnings = list(await world.warnings())
    if not world.persistent:
        warnings.append("This World keeps nothing once its process ends; use it for tests only.")
    for warning in warnings:
        say(f"Durability: {warning}", "yellow")
    if not warnings:
        say("Durability: no setting found that weakens it", "green")
    return not warnings


def _report_damage(report: DamageReport) -> None:
    for id, reason in report.damaged.items():
        say(one_line(f"Damaged:    {id}: {reason}"), "red")
    if report.locked:
        locked, reason = counted(len(report.locked), "run"), next(iter(report.locked.values()))
        say(one_line(f"Unchecked:  {locked} that no key opens. For example: {reason}"), "yellow")
    checked = counted(report.checked - len(report.locked), "run")
    if not report.is_complete:
        checked = f"the newest {checked}. Give --all to check the older ones too"
    if report.damaged:
        raise Corrupt(
            f"Found damage in {len(report.damaged)} of {checked}. Restore each from a backup, or "
            "give its name as above to `durable-world delete --force`."
        )
    say(f"Damage:     none in {checked}", "green")
