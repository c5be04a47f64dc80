"""Races between processes, which no lock inside one can settle, and writers that are killed."""

import asyncio
from contextlib import suppress

from conformance import expect
from conformance.concurrency import Killed, Peer, background, peers, race, together
from conformance.context import HOUR, Context, check, message
from world import Batch, Lease, LeaseLost, Release


@check
async def processes_share_the_queue(ctx: Context) -> None:
    """Across processes, each due run is claimed once.

    A send that races a release always leaves the run due.
    """
    async with peers(ctx.namespace, 2) as (first, second):
        await together(first.call(_create, "warm 1"), second.call(_create, "warm 2"))
        runs = await together(*(ctx.due() for _ in range(60)))
        claimed = [
            uid for uids in await together(first.call(_drain), second.call(_drain)) for uid in uids
        ]
        expect.equal("the claimed runs", sorted(claimed), sorted(run.uid for run in runs))
        leases = await together(*(ctx.leased() for _ in range(24)))
        for lap, lease in enumerate(leases):
            await race(lap, first.call(_send, lease.uid), second.call(_release, lease))
        expect.equal("the due runs", await ctx.claim_uids(), sorted(lease.uid for lease in leases))


@check
async def processes_fence_each_other(ctx: Context) -> None:
    """Processes that keep taking a run from each other leave exactly the acknowledged events.

    The tokens of those events rise.
    """
    run = await ctx.create()
    async with peers(ctx.namespace, 2) as rivals:
        await together(*(rival.call(_create, f"warm {n}") for n, rival in enumerate(rivals)))
        written = await together(
            *(rival.call(_contend, run.id, b"%d" % n) for n, rival in enumerate(rivals))
        )
    log = [(event.seq, event.token, event.payload) for event in await ctx.events.read(run.uid)]
    expect.equal("the log", log, sorted(event for events in written for event in events))
    tokens = [token for _, token, _ in log]
    expect.equal("the tokens in the log", tokens, sorted(tokens))


@check
async def processes_open_a_new_namespace_at_once(ctx: Context) -> None:
    """Processes that create the schema at the same time succeed.

    They do so even if one of them is killed meanwhile.
    """
    namespace = ctx.spare_namespace()
    async with peers(namespace, 3) as (first, second, victim):

        async def die() -> None:
            with suppress(Killed):
                await together(victim.call(_create, "victim"), _kill(victim, 0.01))

        await together(die(), first.call(_create, "a"), second.call(_create, "b"))
    async with namespace.open() as after:
        expect.equal("the runs", set(await after.listed()) - {"victim"}, {"a", "b"})


@check
async def acknowledged_writes_survive_sigkill(ctx: Context) -> None:
    """After SIGKILL of a writer, every write that was acknowledged to it is stored.

    No batch is partial, and another writer goes on.
    """
    for pause in (0, 0.002):
        lease, done = await ctx.leased(), 3
        async with peers(ctx.namespace, 1) as [writer]:
            for lap in range(done):
                await writer.call(_write, lease, lap)
            async with background(_keep_writing(writer, lease, done)) as writing:
                await _kill(writer, pause)
                done = await writing
        successor = await ctx.take_over(lease)
        log, chunks = await ctx.log(lease.uid), await ctx.chunks(lease.uid, "out")
        for what, stored in (("the log", log), ("the stream", chunks)):
            laps = done + (len(stored) > 3 * done)
            expect.equal(
                what, stored, [payload for lap in range(laps) for payload in _payloads(lap)]
            )
        expect.between("the number of messages", len(await ctx.inbox(lease.uid)), done, done + 1)
        await ctx.events.append(Batch(successor, len(log), [b"next"]))
        await ctx.streams.append(successor, "out", len(chunks), [b"next"])
        expect.equal("the log after the next append", await ctx.log(lease.uid), [*log, b"next"])


async def _kill(peer: Peer, pause: float) -> None:
    await asyncio.sleep(pause)
    await peer.kill()


async def _keep_writing(writer: Peer, lease: Lease, lap: int) -> int:
    """How many laps were acknowledged."""
    with suppress(Killed):
        for _ in range(50):
            await writer.call(_write, lease, lap)
            lap += 1
    return lap


def _payloads(lap: int) -> list[bytes]:
    return [b"%d.%d " % (lap, index) * 20 for index in range(3)]


async def _write(ctx: Context, lease: Lease, lap: int) -> None:
    await ctx.queue.send(lease.uid, message(str(lap)))
    await ctx.streams.append(lease, "out", 3 * lap, _payloads(lap))
    await ctx.events.append(Batch(lease, 3 * lap, _payloads(lap)))


async def _create(ctx: Context, id: str) -> None:
    await ctx.create(id)


async def _send(ctx: Context, uid: str) -> None:
    await ctx.queue.send(uid, message("late"))


async def _release(ctx: Context, lease: Lease) -> None:
    await ctx.queue.release(lease, Release(0, HOUR))


async def _drain(ctx: Context) -> list[str]:
    uids: list[str] = []
    while len(uids) < 200:
        claims = await ctx.claim(2)
        if not claims:
            break
        uids += (claim.run.uid for claim in claims)
    return uids


async def _contend(ctx: Context, id: str, name: bytes) -> list[tuple[int, int, bytes]]:
    written: list[tuple[int, int, bytes]] = []
    for attempt in range(200):
        if len(written) >= 15:
            break
        claim = await ctx.queue.claim_run(id, 1)
        if claim is None:
            await asyncio.sleep(0.001)
            continue
        with suppress(LeaseLost):
            for after in range(claim.run.last_seq, claim.run.last_seq + 3):
                payload = b"%s %d" % (name, attempt)
                await ctx.events.append(Batch(claim.lease, after, [payload]))
                written.append((after + 1, claim.lease.token, payload))
    return written
