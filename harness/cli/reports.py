"""`durable-world list` and `show`."""

from dataclasses import asdict

from harness.cli.terminal import one_line, print_json, say, table
from harness.cli.timeline import print_timeline
from harness.client.family_tree import family_tree
from harness.durations import moment
from harness.runs.labels import ORIGINAL_ID
from harness.runs.lifecycle import Status
from harness.runs.reading import ancestors, read_log
from harness.runs.views import RunInfo
from harness.runtime import Runtime
from harness.transfer.into_world import place
from world import Invalid, NotFound, Run, World

_STYLES = {Status.BLOCKED: "bold red", Status.FAILED: "red", Status.RUNNING: "cyan"}


async def print_runs(
    runtime: Runtime,
    statuses: list[str] | None,
    name: str | None,
    labels: list[str],
    limit: int,
    as_json: bool,
) -> None:
    async with runtime:
        runs = await runtime.list(
            status=statuses, name=name, labels=parse_labels(labels), limit=limit + 1
        )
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
            {
                "seq": seq,
                "token": token,
                "type": record.type,
                **vars(record),
                "at": moment(record.at),
            }
            for seq, token, record in entries
        ]
        print_json({**asdict(info), "events": events})
        return
    say(
        f"{info.id}: {info.kind} {info.name}, {info.status}, created "
        f"{info.created_at.astimezone():%F %T %Z}",
        "bold",
    )
    for parent, seq in parents[:1]:
        say(
            one_line(f"Forked from {parent.labels.get(ORIGINAL_ID, parent.id)} at seq {seq}."),
            "dim",
        )
    print_timeline(entries)
    if unread := run.inbox_length - run.acknowledged:
        say(f"Messages that no worker has taken in yet: {unread}", "dim")


async def print_tree(runtime: Runtime, id: str) -> None:
    async with runtime:
        asked = await find_run(runtime.world, id)
        async for run, ends in family_tree(runtime.world, asked):
            info, how = RunInfo.of(run), [f"forked at {run.parent.seq}"] if run.parent else []
            notes = [
                info.name,
                "deleted" if run.deleted else info.status,
                *(["sub-task"] if info.owner else []),
                *how,
            ]
            branch = "".join(
                ["   " if end else "│  " for end in ends[:-1]]
                + ["└─ " if end else "├─ " for end in ends[-1:]]
            )
            line = f"{branch}{run.labels.get(ORIGINAL_ID, run.id)}  ({', '.join(notes)})"
            say(one_line(line), "bold" * (run.uid == asked.uid))


def parse_labels(labels: list[str]) -> dict[str, str]:
    if malformed := [label for label in labels if "=" not in label]:
        raise Invalid(f"--label takes NAME=VALUE, not {malformed[0]!r}.")
    return dict(label.split("=", 1) for label in labels)


async def find_run(world: World, id: str) -> Run:
    try:
        return await world.runs.get(id)
    except NotFound:
        raise NotFound(
            f"There is no run {id!r} in {place(world)}. `durable-world list` shows the ids."
        ) from None


def _remark(run: RunInfo) -> str:
    return " (asking)" * run.is_asking + (
        f" (failing: {run.failing_projections})" if run.failing_projections else ""
    )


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
