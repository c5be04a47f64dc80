"""Races between separate connections. Each check accepts every serial order, and nothing else."""

from collections.abc import Awaitable

from conformance import expect
from conformance.checks.deletion import expect_purged
from conformance.concurrency import background, outcome, race, spin, together
from conformance.context import HOUR, Context, check, message, new_run
from world import Batch, Conflict, LeaseLost, NewMessage, NotFound, Parent, Release

LAPS = 16


async def _connections(ctx: Context) -> list[Context]:
    return [ctx, await ctx.connect(), await ctx.connect()]


@check
async def one_create_wins(ctx: Context) -> None:
    """Of creates that race for an id, one is new and has the lease, and all return its run."""
    rivals = await _connections(ctx) * 2
    for lap in range(LAPS):
        replies = await together(
            *(
                rival.runs.create(new_run(str(lap), message=message(str(n)), lease_ms=HOUR))
                for n, rival in enumerate(rivals)
            )
        )
        winners = [n for n, reply in enumerate(replies) if reply.new]
        expect.equal("the number of new runs", len(winners), 1)
        expect.equal(
            "who has a lease", [n for n, reply in enumerate(replies) if reply.lease], winners
        )
        uid = (await ctx.runs.get(str(lap))).uid
        expect.equal("the uids in the replies", {reply.run.uid for reply in replies}, {uid})
        expect.equal("the inbox", await ctx.inbox(uid), [b"%d" % winners[0]])


@check
async def crossed_groups_do_not_deadlock(ctx: Context) -> None:
    """Connections that write to the same runs at once all get their answers.

    They do so even if they write in opposite orders.
    """
    other = await ctx.connect()
    for lap in range(4):
        requests = [new_run(f"{lap} {n}", lease_ms=HOUR) for n in range(12)]
        replies = await together(
            *map(ctx.runs.create, requests), *map(other.runs.create, requests[::-1])
        )
        leases = [reply.lease for reply in replies if reply.lease]
        expect.equal("the number of leases", len(leases), 12)
        batches = [Batch(lease, 0, [b"1"]) for lease in leases]
        await together(
            *map(ctx.events.append, batches),
            *map(other.events.append, batches[::-1]),
            *(ctx.streams.append(lease, "out", 0, [b"1"]) for lease in leases[::-1]),
            ctx.queue.renew(leases[::-1], HOUR),
            other.queue.renew(leases, HOUR),
        )
        for lease in leases:
            expect.fields("the run", await ctx.get(lease.uid), last_seq=1, streams={"out": 1})


@check
async def each_due_run_is_claimed_once(ctx: Context) -> None:
    """Workers that claim at the same time never get the same run, and together get them all."""
    workers = await _connections(ctx) * 2
    runs = await together(*(ctx.due() for _ in range(60)))

    async def drain(worker: Context) -> list[str]:
        uids: list[str] = []
        while len(uids) <= len(runs):
            claims = await worker.claim(3)
            if not claims:
                break
            uids += (claim.run.uid for claim in claims)
        return uids

    claimed = [uid for uids in await together(*map(drain, workers)) for uid in uids]
    expect.equal("the claimed runs", sorted(claimed), sorted(run.uid for run in runs))


@check
async def one_claim_wins(ctx: Context) -> None:
    """Of claims that race for one run, by id or from the queue, exactly one gets it."""
    first, second, third = await _connections(ctx)
    for lap in range(LAPS):
        run = await ctx.due()
        by_id, claims = await race(
            lap,
            together(first.queue.claim_run(run.id, HOUR), second.queue.claim_run(run.id, HOUR)),
            third.claim(),
        )
        tokens = [claim.lease.token for claim in (*by_id, *claims) if claim]
        expect.equal(
            "the tokens of the claims that succeeded", tokens, [(await ctx.get(run.uid)).token]
        )


@check
async def one_append_wins(ctx: Context) -> None:
    """Of appends that race for a seq or a position, one is stored whole.

    The others raise Conflict.
    """
    writers, lease = await _connections(ctx), await ctx.leased()
    log: list[bytes] = []
    chunks: list[bytes] = []
    for lap in range(LAPS):
        batches = [[b"%d %d" % (lap, n)] * (n + 1) for n in range(len(writers))]
        pairs = list(zip(writers, batches, strict=True))
        for stored, appends in (
            (log, (writer.events.append(Batch(lease, len(log), batch)) for writer, batch in pairs)),
            (
                chunks,
                (
                    writer.streams.append(lease, "out", len(chunks), batch)
                    for writer, batch in pairs
                ),
            ),
        ):
            got = await together(*(outcome(append, Conflict) for append in appends))
            expect.equal("the number of appends that succeeded", got.count(None), 1)
            stored.extend(batches[got.index(None)])
    expect.equal("the log", await ctx.log(lease.uid), log)
    expect.equal("the stream", await ctx.chunks(lease.uid, "out"), chunks)


@check
async def takeover_fences_writes_in_flight(ctx: Context) -> None:
    """A write that races a takeover is either refused, or stored before it.

    If it is stored, the new claim shows it.
    """
    other = await ctx.connect()
    for lap in range(LAPS):
        lease = await ctx.leased(str(lap))
        await ctx.expire(lease)
        writes = together(
            outcome(ctx.events.append(Batch(lease, 0, [b"1"])), LeaseLost),
            outcome(ctx.streams.append(lease, "out", 0, [b"1"]), LeaseLost),
        )
        refused, claim = await race(lap, writes, other.queue.claim_run(str(lap), HOUR))
        event_refused, chunk_refused = refused
        stored: dict[str, object] = {"last_seq": 1, "streams": {"out": 1}}
        if event_refused:
            stored["last_seq"] = 0
        if chunk_refused:
            stored["streams"] = {}
        expect.fields("the run in the claim", expect.present("the claim", claim).run, **stored)
        expect.fields("the run", await ctx.get(lease.uid), **stored)


@check
async def renewal_or_takeover(ctx: Context) -> None:
    """When the renewal of an expired lease races a claim, exactly one of them succeeds."""
    other = await ctx.connect()
    for lap in range(LAPS):
        lease = await ctx.leased()
        await ctx.expire(lease)
        lengths, claims = await race(lap, ctx.queue.renew([lease], HOUR), other.claim())
        holders = [claim.lease.token for claim in claims]
        if lengths[0] is not None:
            holders.append(lease.token)
        expect.equal(
            "the tokens that were told they hold the run",
            holders,
            [(await ctx.get(lease.uid)).token],
        )


@check
async def no_wake_up_is_lost(ctx: Context) -> None:
    """A message that races a release, or a releasing append, leaves the run due.

    It does not matter which lands first.
    """
    other = await ctx.connect()
    for lap in range(2 * LAPS):
        lease = await ctx.leased()
        if lap < LAPS:
            release = ctx.queue.release(lease, Release(0))
        else:
            release = ctx.events.append(Batch(lease, 0, [b"1"], release=Release(0, HOUR)))
        await race(lap, release, other.queue.send(lease.uid, message("m")))
        expect.equal("the due runs", await ctx.claim_uids(), [lease.uid])


@check
async def sends_commit_in_order(ctx: Context) -> None:
    """Racing messages get positions with no gaps.

    A reader never sees one before all that precede it.
    """
    senders, run = await _connections(ctx), await ctx.create()
    positions: dict[str, int] = {}

    async def send(n: int) -> None:
        for key in (f"{n} {index}" for index in range(8)):
            positions[key] = (await senders[n % 3].queue.send(run.uid, message(key))).position

    async def watch() -> None:
        while True:
            length = (await ctx.get(run.uid)).inbox_length
            seen = [entry.position for entry in await ctx.queue.inbox(run.uid)]
            expect.equal(
                "the positions that a reader sees", seen, list(range(1, max(length, len(seen)) + 1))
            )
            await spin(1)

    async with background(watch()):
        await together(*map(send, range(6)))
    expect.equal("the positions in the receipts", sorted(positions.values()), list(range(1, 49)))
    expect.equal(
        "the inbox",
        {entry.key: entry.position for entry in await ctx.queue.inbox(run.uid)},
        positions,
    )


@check
async def one_message_a_key(ctx: Context) -> None:
    """Of messages that race with one key, one is stored, and all get its receipt."""
    senders, run = await _connections(ctx) * 2, await ctx.create()
    for lap in range(LAPS):
        receipts = await together(
            *(
                sender.queue.send(run.uid, NewMessage(str(lap), str(n), b"%d" % n))
                for n, sender in enumerate(senders)
            )
        )
        stored = [
            (entry.position, entry.digest, entry.payload)
            for entry in await ctx.queue.inbox(run.uid, lap)
        ]
        for receipt in receipts:
            expect.equal(
                "the new messages",
                stored,
                [(receipt.position, receipt.digest, receipt.digest.encode())],
            )


@check
async def concurrent_writes_lose_no_update(ctx: Context) -> None:
    """Events, chunks, messages and renewals that reach one run at once all count in its record."""
    (first, second, third), lease = await _connections(ctx), await ctx.leased()
    for lap in range(LAPS):
        writes: list[Awaitable[object]] = [
            first.events.append(Batch(lease, lap, [b"x"], acknowledge=lap)),
            second.streams.append(lease, "a", lap, [b"x"]),
            third.streams.append(lease, "b", lap, [b"x"]),
            third.queue.send(lease.uid, message(str(lap))),
            second.queue.renew([lease], HOUR),
        ]
        await together(*writes)
        run, count = await ctx.get(lease.uid), lap + 1
        expect.fields(
            "the run", run, last_seq=count, streams={"a": count, "b": count}, inbox_length=count
        )
        expect.equal("the inbox", await ctx.inbox(lease.uid), [*[None] * lap, b"%d" % lap])


@check
async def readers_see_whole_batches(ctx: Context) -> None:
    """A reader on another connection sees all of a batch or none of it.

    A record never runs ahead of the log.
    """
    reader, lease = await ctx.connect(), await ctx.leased(status="0")

    async def watch() -> None:
        while True:
            run = await reader.get(lease.uid)
            expect.fields("the run", run, status=str(run.last_seq))
            seqs = [event.seq for event in await reader.events.read(lease.uid)]
            whole = (
                seqs == list(range(1, len(seqs) + 1))
                and len(seqs) % 5 == 0
                and len(seqs) >= run.last_seq
            )
            expect.that(
                "the seqs", whole, f"whole batches of 5, from 1 to {run.last_seq} or more", seqs
            )
            await spin(1)

    async with background(watch()):
        for after in range(0, 5 * 2 * LAPS, 5):
            await ctx.events.append(Batch(lease, after, [b"x"] * 5, status=str(after + 5)))
            expect.fields(
                "the run, once the append has returned",
                await reader.get(lease.uid),
                last_seq=after + 5,
            )


@check
async def ended_means_nothing_follows(ctx: Context) -> None:
    """A reader never sees the end of a stream without its last chunk.

    That holds even if it races the last append and the close.
    """
    reader, lease = await ctx.connect(), await ctx.leased()

    async def write(name: str) -> None:
        await ctx.streams.append(lease, name, 0, [b"last"])
        await ctx.streams.close(lease, name)

    async def read(name: str) -> None:
        page = await reader.streams.read(lease.uid, name)
        while not page.ended:
            await spin(1)
            page = await reader.streams.read(lease.uid, name)
        expect.equal(
            "the chunks of the page that ended", [chunk.payload for chunk in page.chunks], [b"last"]
        )

    for lap in range(LAPS):
        async with background(read(str(lap))) as reading:
            await write(str(lap))
            await reading


@check
async def close_fences_chunks_in_flight(ctx: Context) -> None:
    """An append that races a close or a drop lands before it or is refused.

    It never revives the stream.
    """
    other, lease = await ctx.connect(), await ctx.leased()
    for lap in range(LAPS):
        name = f"closed {lap}"
        append = outcome(ctx.streams.append(lease, name, 0, [b"x"]), Conflict)
        refusal, _ = await race(lap, append, other.streams.close(lease, name))
        page = await ctx.streams.read(lease.uid, name)
        expect.equal(
            "(length, ended) of the closed stream",
            (len(page.chunks), page.ended),
            (0 if refusal else 1, True),
        )
        name = f"dropped {lap}"
        await race(
            lap,
            outcome(ctx.streams.append(lease, name, 0, [b"x"]), NotFound),
            other.streams.drop(lease, name),
        )
        with expect.raises(NotFound, "reading the dropped stream"):
            await ctx.streams.read(lease.uid, name)


@check
async def fork_or_delete(ctx: Context) -> None:
    """A fork that races its parent's deletion keeps the parent readable, or is not made.

    If it is not made, it raises NotFound.
    """
    other = await ctx.connect()
    for lap in range(2 * LAPS):
        parent = await ctx.leased(events=2)
        fork = outcome(ctx.runs.create(new_run("fork", parent=Parent(parent.uid, 2))), NotFound)
        created, _ = await race(lap, fork, other.runs.delete(parent.uid))
        if created is not NotFound:
            expect.equal(
                "the parent's log", await outcome(ctx.log(parent.uid), NotFound), [b"1", b"2"]
            )
            await ctx.runs.delete(created.run.uid)
        expect.equal("the runs that are left", await ctx.listed(), [])
        await expect_purged(ctx, parent.uid, "a parent with no fork left")


@check
async def racing_deletes_purge_the_family(ctx: Context) -> None:
    """When a run and all its descendants are deleted at once, each is purged.

    It does not matter which delete comes last.
    """
    connections = await _connections(ctx)
    for lap in range(LAPS):
        uids = [(await ctx.create()).uid]
        for parent in (0, 0, 1, 1):
            uids.append((await ctx.create(parent=Parent(uids[parent], 0))).uid)
        order = uids[lap % 5 :] + uids[: lap % 5]
        await together(*(connections[n % 3].runs.delete(uid) for n, uid in enumerate(order * 2)))
        for uid in uids:
            with expect.raises(NotFound, "getting a member of the deleted family by uid"):
                await ctx.get(uid)


@check
async def delete_is_final(ctx: Context) -> None:
    """Writes and claims that race a delete land before it or are refused.

    None brings the run back.
    """
    other = await ctx.connect()
    for lap in range(LAPS):
        lease = await ctx.leased("a")
        writes: list[Awaitable[object]] = [
            outcome(ctx.events.append(Batch(lease, 0, [b"1"], release=Release(0, 0))), LeaseLost),
            outcome(ctx.streams.append(lease, "out", 0, [b"1"]), LeaseLost),
            outcome(ctx.queue.send(lease.uid, message("m")), NotFound),
            outcome(ctx.queue.claim_run("a", 1), NotFound),
        ]
        await race(lap, together(*writes), other.runs.delete(lease.uid))
        await expect_purged(ctx, lease.uid, "the deleted run")
        expect.equal(
            "the listing and the due runs", (await ctx.listed(), await ctx.claim_uids()), ([], [])
        )


@check
async def create_or_delete(ctx: Context) -> None:
    """A create that races the deletion of its id's run returns the old run or a new one.

    If it makes a new one, that run stays.
    """
    other = await ctx.connect()
    for lap in range(2 * LAPS):
        old = await ctx.create(str(lap))
        created, _ = await race(lap, ctx.runs.create(new_run(old.id)), other.runs.delete(old.uid))
        expect.equal("whether the reply is new", created.new, created.run.uid != old.uid)
        run = await outcome(ctx.runs.get(old.id), NotFound)
        expect.equal("the run that has the id", run, created.run if created.new else NotFound)


@check
async def paging_under_churn(ctx: Context) -> None:
    """Paging yields each lasting run once, in order.

    That holds while other connections create and delete runs.
    """
    other = await ctx.connect()
    lasting, passing = [], []
    for index in range(15):
        lasting.append((await ctx.create(f"lasting {index}")).id)
        passing.append((await ctx.create()).uid)

    async def churn() -> None:
        for uid in passing:
            await other.runs.delete(uid)
            await other.create()

    async with background(churn()) as churning:
        while not churning.done():
            for step in (1, -1):
                ids = await ctx.listed(limit=2, newest_first=step < 0)
                expect.equal(
                    "the lasting runs", [id for id in ids if id in lasting], lasting[::step]
                )
            await spin(1)
