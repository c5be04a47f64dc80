"""`durable-world list` and `show`."""

from dataclasses import asdict

from harness.cli.terminal import print_json, say, table
from harness.cli.timeline import print_timeline
from harness.client.listing import list_runs
from harness.client.views import RunInfo, moment
from harness.log.reader import read_log
from harness.status import Status
from harness.transfer.into_world import place
from world import Invalid, NotFound, Run, World

_STYLES = {Status.BLOCKED: "bold red", Status.FAILED: "red", Status.RUNNING: "cyan"}


async def print_runs(
    world: World, statuses: list[str] | None, name: str | None, labels: list[str], limit: int, as_json: bool
) -> None:
    if malformed := [label for label in labels if "=" not in label]:
        raise Invalid(f"--label takes NAME=VALUE, not {malformed[0]!r}.")
    async with world:
        runs = await list_runs(world, statuses, name, dict(label.split("=", 1) for label in labels), limit + 1)
    if as_json:
        print_json([asdict(run) for run in runs[:limit]])
    elif not runs:
        say(f"No runs found in {place(world)}.", aside=True)
    else:
        header = ("ID", "KIND", "NAME", "STATUS", "UPDATED", "LABELS"), "bold"
        table([header, *((_row(run), _STYLES.get(run.status, "")) for run in runs[:limit])])
    if len(runs) > limit:
        say(f"These are the newest {limit}; --limit shows more.", "dim", aside=True)


async def print_run(world: World, id: str, as_json: bool) -> None:
    async with world:
        run = await find_run(world, id)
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
    print_timeline(entries)
    if unread := run.inbox_length - run.acknowledged:
        say(f"Messages that no worker has taken in yet: {unread}", "dim")


async def find_run(world: World, id: str) -> Run:
    try:
        return await world.runs.get(id)
    except NotFound:
        raise NotFound(f"There is no run {id!r} in {place(world)}. `durable-world list` shows the ids.") from None


def _row(run: RunInfo) -> list[str]:
    labels = " ".join(f"{name}={value}" for name, value in run.labels.items())
    return [run.id, run.kind, run.name, run.status, f"{run.updated_at.astimezone():%F %T}", labels]
