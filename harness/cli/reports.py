"""The commands that only read: `list`, `show`, `tree`, `approvals`, `check` and `doctor`."""

import json
import sys
import time
from dataclasses import asdict
from typing import Annotated

import orjson
from typer import Argument, Option

from harness import ApprovalRequest, RunInfo, Status, TreeNode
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
from harness.cli.terminal import counted, one_line, print_json, say, say_aside, table
from harness.cli.timeline import print_timeline
from harness.transfer import place
from world import Invalid, RunQuery

_STYLES = {Status.BLOCKED: "bold red", Status.FAILED: "red", Status.RUNNING: "cyan"}
# The lines of a tree, by whether a branch is the last of its level.
_BRANCH = {True: "└─ ", False: "├─ "}
_BELOW_BRANCH = {True: "   ", False: "│  "}


async def list_runs(
    status: Annotated[list[str] | None, Option(help="Only this status. Can be repeated.")] = None,
    name: Name = None,
    label: Labels = None,
    limit: Annotated[int, Option(min=1)] = 50,
    as_json: Json = False,
    app: AppOption = None,
) -> None:
    """List sessions and runs, newest first."""
    async with client(app) as runtime:
        runs = await runtime.list(
            status=status or None, name=name, labels=parse_labels(label), limit=limit + 1
        )
    if as_json:
        print_json([asdict(run) for run in runs[:limit]])
    elif not runs:
        say_aside(f"No runs found in {place(runtime.world)}.")
    else:
        header = ("ID", "KIND", "NAME", "STATUS", "UPDATED", "LABELS"), "bold"
        table([header, *((_run_cells(run), _STYLES.get(run.status, "")) for run in runs[:limit])])
    if len(runs) > limit:
        say_aside(f"These are the newest {limit}; --limit shows more.", "dim")


def _run_cells(run: RunInfo) -> list[str]:
    status = str(run.status)
    if run.is_asking:
        status += " (asking)"
    if run.failing_projections:
        status += f" (failing: {run.failing_projections})"
    labels = " ".join(f"{name}={value}" for name, value in run.labels.items())
    return [run.id, run.kind, run.name, status, f"{run.updated_at.astimezone():%F %T}", labels]


async def show(id: Id, as_json: Json = False, app: AppOption = None) -> None:
    """Show the timeline of a session or run: intents, results and takeovers."""
    async with inspect_run(app, id) as run:
        ancestors = await run.ancestry()
        events = await run.events(stored=as_json)
    info = run.info
    if as_json:
        rows = [
            {"seq": each.seq, "token": each.token, "type": each.type, **each.data, "at": each.at}
            for each in events
        ]
        print_json({**asdict(info), "events": rows})
        return
    created = f"{info.created_at.astimezone():%F %T %Z}"
    say(f"{info.id}: {info.kind} {info.name}, {info.status}, created {created}", "bold")
    if ancestors:
        say(one_line(f"Forked from {ancestors[0].id} at seq {ancestors[0].seq}."), "dim")
    print_timeline(events)
    if run.unread:
        say(f"Messages that no worker has taken in yet: {run.unread}", "dim")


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


async def doctor(app: AppOption = None) -> None:
    """Say which World is selected, whether it answers, and what weakens its durability."""
    world = client(app).world
    say(f"World:      {world.location}")
    say(f"Namespace:  {world.namespace}")
    async with world:
        began = time.perf_counter()
        await world.runs.list(RunQuery(limit=1))
        say(f"Answers:    yes, in {(time.perf_counter() - began) * 1000:.1f} ms")
        warnings = list(await world.warnings())
    if not world.persistent:
        warnings.append("This World keeps nothing once its process ends; use it for tests only.")
    for warning in warnings:
        say(f"Durability: {warning}", "yellow")
    if warnings:
        sys.exit(3)
    say("Durability: no setting found that weakens it", "green")
