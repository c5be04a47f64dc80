"""Each write of the contract, set up to change as much as it can, and how to see what it changed.

What is seen leaves out ids, uids and exact times, so that two trials of one write can be compared.
"""

import secrets
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from conformance.concurrency import outcome
from conformance.context import HOUR, Context, message, new_run
from world import Batch, Conflict, Lease, LeaseLost, NotFound, Parent, Release, Run, RunQuery

Seen = dict[str, object]


@dataclass(frozen=True)
class Subject:
    """The run that one trial writes to."""

    name: str
    """The run's id, its definition and its label's name, so that no other run shares an index."""
    lease: Lease | None = None
    parent: Parent | None = None

    @property
    def held(self) -> Lease:
        assert self.lease is not None
        return self.lease


@dataclass(frozen=True)
class Write:
    """One kind of write: its description, how to prepare a run for it, and how to perform it."""

    what: str
    prepare: Callable[[Context, str], Awaitable[Subject]]
    perform: Callable[[Subject, Context], Coroutine[Any, Any, None]]
    lease_expires: bool = False
    """Whether it takes a lease of 1 ms, to show that the queue knows of that lease's end."""

    async def new_subject(self, ctx: Context) -> Subject:
        return await self.prepare(ctx, secrets.token_hex(8))


async def look(ctx: Context, subject: Subject) -> Seen:
    """Read all that the contract shows of the run, in the order of the result. Changes nothing."""
    run = await outcome(ctx.runs.get(subject.name), NotFound)
    seen: Seen = {"record": _describe(run, subject)}
    if subject.lease is not None:
        seen |= await _contents(ctx, subject.lease.uid)
    elif isinstance(run, Run):
        seen |= await _contents(ctx, run.uid)
    else:
        seen |= dict.fromkeys(("log", "inbox", "stream"), NotFound)
    for age in ("old", "new"):
        page = await ctx.runs.list(RunQuery(labels={subject.name: age}, statuses=[age]))
        seen[f"runs listed as {age}"] = len(page.runs)
    return seen


async def examine(ctx: Context, write: Write, subject: Subject) -> Seen:
    """Look at the run, and then use it, which shows the indexes and keys that no read does.

    The run is then removed, so that a backend that scans does the same work in every trial.
    """
    if write.lease_expires:
        await ctx.tick(1)
    seen = await look(ctx, subject)
    claims = await ctx.queue.claim([subject.name, _renamed(subject)], 2, HOUR)
    seen["runs that a claim takes"] = len(claims)
    if subject.lease is not None:
        seen["renewal"] = list(await ctx.queue.renew([subject.lease], HOUR))
    seen["refusal of a repeat"] = await outcome(write.perform(subject, ctx), LeaseLost, Conflict)
    for part, value in (await look(ctx, subject)).items():
        seen[f"{part} after a repeat"] = value
    if subject.parent is not None:
        await ctx.runs.delete(subject.parent.uid)
        seen["the deleted parent's log"] = await outcome(ctx.log(subject.parent.uid), NotFound)
    await _remove(ctx, subject)
    return seen


async def _remove(ctx: Context, subject: Subject) -> None:
    with suppress(NotFound):
        await ctx.runs.delete((await ctx.runs.get(subject.name)).uid)


async def _contents(ctx: Context, uid: str) -> Seen:
    async def stream() -> object:
        page = await ctx.streams.read(uid, "out")
        return [chunk.payload for chunk in page.chunks], page.ended

    return {
        "log": await outcome(ctx.log(uid), NotFound),
        "inbox": await outcome(ctx.inbox(uid), NotFound),
        "stream": await outcome(stream(), NotFound),
    }


def _describe(run: object, subject: Subject) -> object:
    if not isinstance(run, Run):
        return run
    due_in_hours = None
    if run.due_at is not None:
        due_in_hours = round((run.due_at - run.created_at) / HOUR)
    return {
        "status": run.status,
        "label": run.labels.get(subject.name),
        "renamed": run.definition != subject.name,
        "is_fork": run.parent is not None,
        "last_seq": run.last_seq,
        "streams": dict(run.streams),
        "inbox_length": run.inbox_length,
        "acknowledged": run.acknowledged,
        # Tokens need only rise, so the numbers of two runs cannot be compared.
        "has_new_token": run.token > _first_token(subject),
        "held": run.held,
        "due_in_hours": due_in_hours,
    }


def _first_token(subject: Subject) -> int:
    if subject.lease is None:
        return 0
    return subject.lease.token


def _renamed(subject: Subject) -> str:
    return f"{subject.name} renamed"


def _fields(name: str) -> dict[str, Any]:
    labels = {name: "old"}
    return {"definition": name, "status": "old", "labels": labels, "message": message("first")}


async def _absent(ctx: Context, name: str) -> Subject:
    return Subject(name)


async def _with_parent(ctx: Context, name: str) -> Subject:
    return Subject(name, parent=Parent((await ctx.leased(events=1)).uid, 1))


async def _held(ctx: Context, name: str) -> Subject:
    return Subject(name, await ctx.leased(name, **_fields(name)))


async def _streaming(ctx: Context, name: str) -> Subject:
    subject = Subject(name, await ctx.leased(name, events=1, **_fields(name)))
    await ctx.streams.append(subject.held, "out", 0, [b"1"])
    return subject


async def _parked(ctx: Context, name: str) -> Subject:
    subject = await _held(ctx, name)
    await ctx.queue.release(subject.held, Release(1))
    return subject


async def _due(ctx: Context, name: str) -> Subject:
    subject = await _held(ctx, name)
    await ctx.queue.release(subject.held, Release(1, 0))
    return subject


async def _create(subject: Subject, ctx: Context) -> None:
    await ctx.runs.create(new_run(subject.name, **_fields(subject.name)))


async def _fork(subject: Subject, ctx: Context) -> None:
    new = new_run(subject.name, **_fields(subject.name))
    await ctx.runs.create(replace(new, parent=subject.parent, lease_ms=HOUR))


async def _delete(subject: Subject, ctx: Context) -> None:
    await ctx.runs.delete(subject.held.uid)


async def _append(subject: Subject, ctx: Context) -> None:
    await ctx.events.append(Batch(subject.held, 0, [b"1", b"2"]))


async def _append_and_release(subject: Subject, ctx: Context) -> None:
    batch = Batch(
        subject.held,
        0,
        [b"1", b"2"],
        acknowledge=1,
        status="new",
        labels={subject.name: "new"},
        definition=_renamed(subject),
        release=Release(1, 0),
    )
    await ctx.events.append(batch)


async def _append_chunks(subject: Subject, ctx: Context) -> None:
    await ctx.streams.append(subject.held, "out", 0, [b"1", b"2"])


async def _close(subject: Subject, ctx: Context) -> None:
    await ctx.streams.close(subject.held, "out")


async def _drop(subject: Subject, ctx: Context) -> None:
    await ctx.streams.drop(subject.held, "out")


async def _send(subject: Subject, ctx: Context) -> None:
    await ctx.queue.send(subject.held.uid, message("second"))


async def _claim(subject: Subject, ctx: Context) -> None:
    await ctx.queue.claim([subject.name], 1, HOUR)


async def _claim_briefly(subject: Subject, ctx: Context) -> None:
    await ctx.queue.claim([subject.name], 1, 1)


async def _claim_run_briefly(subject: Subject, ctx: Context) -> None:
    await ctx.queue.claim_run(subject.name, 1)


async def _renew_briefly(subject: Subject, ctx: Context) -> None:
    await ctx.queue.renew([subject.held], 1)


async def _release(subject: Subject, ctx: Context) -> None:
    await ctx.queue.release(subject.held, Release(1, 0))


RUNS = (
    Write("a create with a message", _absent, _create),
    Write("a create of a leased fork", _with_parent, _fork),
    Write("a delete", _streaming, _delete),
)
EVENTS = (
    Write("an append", _held, _append),
    Write("an append that also changes the record and releases", _held, _append_and_release),
)
STREAMS = (
    Write("an append of chunks", _held, _append_chunks),
    Write("a close of an unwritten stream", _held, _close),
    Write("a drop", _streaming, _drop),
)
QUEUE = (
    Write("a send to a parked run", _parked, _send),
    Write("a claim", _due, _claim),
    Write("a claim of a short lease", _due, _claim_briefly, lease_expires=True),
    Write("a claim_run", _parked, _claim_run_briefly, lease_expires=True),
    Write("a renew", _held, _renew_briefly, lease_expires=True),
    Write("a release", _held, _release),
)
