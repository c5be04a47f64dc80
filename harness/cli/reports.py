"""`durable-world list` and `show`."""

from contextlib import suppress
from dataclasses import asdict

from harness.cli.terminal import one_line, print_json, say, table
from harness.cli.timeline import print_timeline
from harness.client.listing import children_of
from harness.client.views import RunInfo, moment
from harness.client.whereabouts import ORIGINAL_ID
from harness.kin.labels import OWNER, is_under
from harness.log.lineage import ancestors
from harness.log.reader import read_log
from harness.runtime import Runtime
from harness.status import Status
from harness.transfer.into_world import place
from world import Invalid, NotFound, Run, World

_STYLES = {Status.BLOCKED: "bold red", Status.FAILED: "red", Status.RUNNING: "cyan"}


async def print_runs(
    runtime: Runtime, statuses: list[str] | None, name: str | None, labels: list[str], limit: int, as_json: bool
) -> None:
    async with runtime:
        runs = await runtime.list(status=statuses, name=name, labels=parse_labels(labels), limit=limit + 1)
    if as_json:
        print_json([asdict(run) for run in runs[:limit]])
    elif not runs:
        say(f"No runs found in {place(runtime.world)}.", aside=True)
    else:
        header = ("ID", "KIND", "NAME", "STATUS", "UPDATED", "LABELS"), "bold"
        table([header, *((_row(run), _STYLES.get(run.status, "")) for run in runs[:limit])])
    if len(runs) > limit:
        say(f"These are the newest {limit}; --limit shows more.", "dim", aside=True)


async def print_run(runtime: Runtime, id: str, as_json: bool) -> None:
    async with runtime:
        run = await find_run(world := runtime._host.world, id)
        parents = [each async for each in ancestors(world, run)]
        entries = await read_log(world, run, until=run.last_seq)
    info = RunInfo.of(run)
    if as_json:
        events = [
            {"seq": seq, "token": token, "type": record.type, **vars(record), "at": moment(record.at)}
            for seq, token, record in entries
        ]
        print_json({**asdict(info), "events": events})
        return
    say(f"{info.id}: {info.kind} {info.name}, {info.status}, created {info.created_at.astimezone():%F %T %Z}", "bold")
    for parent, seq in parents[:1]:
        say(one_line(f"Forked from {parent.labels.get(ORIGINAL_ID, parent.id)} at seq {seq}."), "dim")
    print_timeline(entries)
    if unread := run.inbox_length - run.acknowledged:
        say(f"Messages that no worker has taken in yet: {unread}", "dim")


async def print_tree(runtime: Runtime, id: str) -> None:
    async with runtime:
        root = asked = await find_run(world := runtime.world, id)
        below: dict[str, Run] = {}
        while (above := await _above(world, root)) is not None:
            below[above.uid], root = root, above
        pending: list[tuple[Run, str, str]] = [(root, "", "")]
        seen = {root.uid}
        while pending:
            run, branch, trunk = pending.pop()
            info, how = RunInfo.of(run), [f"forked at {run.parent.seq}"] if run.parent else []
            notes = [info.name, "deleted" if run.deleted else info.status, *(["sub-task"] if info.owner else []), *how]
            say(
                one_line(f"{branch}{run.labels.get(ORIGINAL_ID, run.id)}  ({', '.join(notes)})"),
                "bold" * (run.uid == asked.uid),
            )
            found = [*await children_of(world, run), *filter(None, [below.get(run.uid)])]
            children = list({child.uid: child for child in found if child.uid not in seen}.values())
            seen.update(child.uid for child in children)
            for index, child in enumerate(reversed(children)):
                pending.append((child, trunk + ("├─ " if index else "└─ "), trunk + ("│  " if index else "   ")))


async def _above(world: World, run: Run) -> Run | None:
    if run.parent is not None:
        return await world.runs.get_by_uid(run.parent.uid)
    with suppress(NotFound):
        if OWNER in run.labels and is_under(run, owner := await world.runs.get(run.labels[OWNER])):
            return owner
    return None


def parse_labels(labels: list[str]) -> dict[str, str]:
    if malformed := [label for label in labels if "=" not in label]:
        raise Invalid(f"--label takes NAME=VALUE, not {malformed[0]!r}.")
    return dict(label.split("=", 1) for label in labels)


async def find_run(world: World, id: str) -> Run:
    try:
        return await world.runs.get(id)
    except NotFound:
        raise NotFound(f"There is no run {id!r} in {place(world)}. `durable-world list` shows the ids.") from None


def _remark(run: RunInfo) -> str:
    return " (asking)" * run.is_asking + (f" (failing: {run.failing_projections})" if run.failing_projections else "")


def _row(run: RunInfo) -> list[str]:
    labels = " ".join(f"{name}={value}" for name, value in run.labels.items())
    return [
        run.id,
        run.kind,
        run.name,
        run.status + _remark(run),
        f"{run.updated_at.astimezone():%F %T}",
        labels,
    ]
