"""Another try for a run that is blocked or has failed."""

from functools import partial

from harness.host import Host
from harness.log.encoding import encode
from harness.log.events import (
    Abandoned,
    Claimed,
    Failure,
    Finished,
    Intent,
    Record,
    Replied,
    Retried,
    Uncertain,
)
from harness.log.holding import claim, holding, wake
from harness.log.patience import patiently
from harness.log.reader import Entry, read_log
from harness.replay.history import standing
from harness.status import Status
from world import Batch, Conflict, Release, Run


async def retry(host: Host, run: Run, *, force: bool) -> None:
    world = host.world
    if run.status == Status.BLOCKED:
        await wake(world, run.id)
        return
    claimed = await claim(world, run.id, outwait=True) if run.status == Status.FAILED else None
    if claimed is None:
        raise Conflict(
            f"The run {run.id!r} is {run.status}. Only one that is blocked or has failed can be "
            "retried."
        )
    async with holding(world, claimed.lease, Release(claimed.run.acknowledged)):
        if (claimed.run.uid, claimed.run.status) != (run.uid, Status.FAILED):
            await world.queue.release(claimed.lease, Release(0, 0))
            raise Conflict(f"The run {run.id!r} was retried or replaced meanwhile.")
        retried = _plan(
            standing(await read_log(world, claimed.run, until=claimed.run.last_seq), {}), force
        )
        retried.at = host.now()
        batch = Batch(
            claimed.lease,
            claimed.run.last_seq,
            [encode(retried)],
            None,
            Status.PENDING.value,
            release=Release(0, 0),
        )
        await patiently(partial(world.events.append, batch))


def _plan(entries: list[Entry], force: bool) -> Retried:
    end, finished = next(
        (n, each.record) for n, each in enumerate(entries) if isinstance(each.record, Finished)
    )
    failures = [
        each
        for each in entries[:end]
        if finished.call is not None and _call_of(each.record) == finished.call
    ]
    if not failures:
        # The code itself raised. It is replayed to that point, and may have been mended since.
        while end and isinstance(entries[end - 1].record, Abandoned | Claimed):
            end -= 1
        return Retried(None, entries[end].seq - 1)
    intents = [(each.seq, each.record) for each in entries if isinstance(each.record, Intent)]
    failed_at = failures[0 if isinstance(failures[0].record, Replied) else -1].seq
    for seq, intent in [] if force else intents:
        if intent.call == finished.call and intent.replay == "never":
            raise Conflict(
                f"The step {intent.name!r} starts at most once, and possibly had its effect. "
                "Force a retry if not."
            )
        if seq > failed_at and intent.attempt == 1:
            raise Conflict(
                f"The run called {intent.name!r} after the failure, which may have undone steps. "
                "Force a retry if not."
            )
    return Retried(finished.call, failed_at - 1)


def _call_of(record: Record) -> str | None:
    return (
        record.token
        if isinstance(record, Replied)
        else record.call
        if isinstance(record, Failure | Uncertain)
        else None
    )
