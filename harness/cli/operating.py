"""The verbs with which an operator acts on one run, or on many."""

import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from typing import Any

from harness.cli.reports import find_run, parse_labels
from harness.cli.terminal import counted, one_line, print_json, progress_bars, say, table
from harness.client import erasure, retention, retrying
from harness.client.handle import Handle
from harness.client.session import Session
from harness.client.workflow_run import WorkflowRun
from harness.log.codec import pack
from harness.runs.lifecycle import FINISHED, check_live
from harness.runs.views import RunInfo
from harness.runtime import Runtime
from harness.worker.checking import check_runs, unknown_definitions
from world import Invalid

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def duration(text: str) -> timedelta:
    if not (found := re.fullmatch(r"\s*([0-9]{1,5}(?:\.[0-9]+)?)\s*([smhdw])\s*", text)):
        raise Invalid(
            f"{text!r} is not a duration. Give a number and one of s, m, h, d, w, such as 30d."
        )
    return timedelta(seconds=float(found[1]) * _UNITS[found[2]])


@asynccontextmanager
async def session_of(runtime: Runtime, id: str) -> AsyncIterator[Session]:
    async with handle_of(runtime, id) as handle:
        if not isinstance(handle, Session):
            raise Invalid(f"{id!r} is not a session.")
        yield handle


@asynccontextmanager
async def handle_of(runtime: Runtime, id: str) -> AsyncIterator[Session | WorkflowRun[object]]:
    async with runtime:
        await find_run(runtime.world, id)
        yield await runtime.get(id)


async def approvals(runtime: Runtime, id: str | None, labels: list[str], as_json: bool) -> None:
    if id is None:
        async with runtime:
            requests = await runtime.approvals(labels=parse_labels(labels))
    else:
        async with handle_of(runtime, id) as session:
            requests = await session.approvals()
    if as_json:
        print_json(
            [{**asdict(request), "arguments": pack(request.arguments)} for request in requests]
        )
    elif not requests:
        say("Nothing waits for a person.", aside=True)
    else:
        # The arguments are never cut: they are what is being approved.
        rows = [
            (each.session_id, each.call_id, each.tool, repr(each.arguments)) for each in requests
        ]
        table([(("SESSION", "CALL", "TOOL", "ARGUMENTS"), "bold"), *((row, "") for row in rows)])


async def act(
    runtime: Runtime, id: str, action: Callable[[Session], Awaitable[object]], done: str
) -> None:
    async with session_of(runtime, id) as session:
        await action(session)
    say(done)


async def settle(
    runtime: Runtime, id: str, action: Callable[[Handle], Awaitable[object]], done: str
) -> None:
    async with handle_of(runtime, id) as handle:
        await action(handle)
    say(done)


async def send(
    runtime: Runtime, id: str, text: str, key: str | None, when_busy: Any, delay: str | None
) -> None:
    async with session_of(runtime, id) as session:
        turn = await session.send(
            text, key=key, when_busy=when_busy, delay=None if delay is None else duration(delay)
        )
    say(one_line(turn.id))


async def signal(runtime: Runtime, id: str, name: str, value: str, key: str | None) -> None:
    try:
        parsed = json.loads(value)
    except ValueError:
        raise Invalid(
            f"The value must be JSON, such as true, 3 or '\"text\"', not {value!r}."
        ) from None
    async with runtime:
        run = await runtime.run(id)
        status = await run.status()
        await run.signal(name, parsed, key=key)
    say(f"Sent, but the run has already ended: it is {status}." if status in FINISHED else "Sent.")


async def cancel(runtime: Runtime, id: str, turn: str | None, queued: bool) -> None:
    async with handle_of(runtime, id) as handle:
        if not isinstance(handle, Session):
            await handle.cancel()
        elif turn is not None:
            await (await handle.turn(turn)).cancel()
        else:
            await handle.cancel(queued=queued)
    say("Cancellation is requested.")


async def fork(
    runtime: Runtime, id: str, at: str | None, new_id: str | None, agent: str | None
) -> None:
    seq = int(at) if at is not None and at.isascii() and at.isdigit() else None
    async with handle_of(runtime, id) as handle:
        if isinstance(handle, Session):
            if at is not None and seq is None:
                raise Invalid(
                    "A session is forked at a seq. `durable-world show` has them in its first "
                    "column."
                )
            made = (await handle.fork(at=seq, id=new_id, agent=agent)).id
        elif agent is not None:
            raise Invalid("--agent is for sessions.")
        else:
            made = (await handle.fork(at=at if seq is None else seq, id=new_id)).id
    say(one_line(made))


async def retry(runtime: Runtime, id: str, force: bool) -> None:
    async with runtime:
        await retrying.retry(
            runtime._host, check_live(await find_run(runtime.world, id)), force=force
        )
    say("It is due, and the next worker takes it.")


async def delete(runtime: Runtime, id: str, force: bool) -> None:
    async with runtime:
        # If this finishes a deletion that was cut off, any run with the id now is another one.
        if not await erasure.finish_erasures(runtime._host.world, id):
            await retention.delete(runtime._host, await find_run(runtime.world, id), force=force)
    say("Deleted.")


async def prune(
    runtime: Runtime, older_than: str, name: str | None, labels: list[str], dry_run: bool
) -> None:
    age = duration(older_than)
    async with runtime:
        pruned = await runtime.prune(
            older_than=age, name=name, labels=parse_labels(labels), dry_run=dry_run
        )
    table([((run.id, run.kind, run.name, run.status), "") for run in pruned])
    say(f"{'Would delete' if dry_run else 'Deleted'} {counted(len(pruned), 'run')}.", aside=True)


async def check(runtime: Runtime) -> None:
    checked = blocked = 0
    async with runtime:
        async for run, reason in check_runs(runtime._host):
            checked += 1
            if reason is not None:
                blocked += 1
                say(one_line(f"{run.id} ({RunInfo.of(run).name}): {reason}"), "red")
        for definition, count in (await unknown_definitions(runtime._host)).items():
            say(
                one_line(
                    f"APP has no {definition}, which leaves {counted(count, 'open run')} to other "
                    "workers."
                ),
                "yellow",
            )
    if blocked:
        raise Invalid(f"{blocked} of {counted(checked, 'open run')} would block.")
    say(f"Checked {counted(checked, 'open run')}: none would block.", "green")


async def rebuild(runtime: Runtime, name: str) -> None:
    async with runtime:
        with progress_bars() as progress:
            errors = await runtime.rebuild(name, partial(progress, "runs"))
    for id, error in errors.items():
        say(one_line(f"{id}: {error}"), "red")
    if errors:
        raise Invalid(
            f"The projection fails on {counted(len(errors), 'run')}. Workers go on trying them."
        )
    say("Rebuilt.")
