"""Writing, reading, following, closing and dropping streams."""

from contextlib import aclosing

from conformance import expect
from conformance.concurrency import background, outcome
from conformance.context import UNKNOWN_UID, Context, check
from world import MAX_BATCH, Chunk, Conflict, LeaseLost, NotFound

POLL = 0.01
"""Short, as no check may count on hints."""


async def _page(
    ctx: Context, uid: str, name: str, after: int = 0, limit: int = MAX_BATCH
) -> tuple[list[bytes], bool]:
    page = await ctx.streams.read(uid, name, after, limit)
    return [chunk.payload for chunk in page.chunks], page.ended


async def _follow(
    ctx: Context, uid: str, seen: list[bytes], after: int = 0, poll: float = POLL
) -> None:
    async with aclosing(ctx.streams.follow(uid, "out", after, poll)) as chunks:
        async for chunk in chunks:
            expect.equal("the position of the next chunk", chunk.position, after + len(seen) + 1)
            seen.append(chunk.payload)


@check
async def positions_have_no_gaps(ctx: Context) -> None:
    """Positions start at 1 and go on without a gap across appends and leases.

    Each chunk has its writer's token.
    """
    first = await ctx.leased()
    await ctx.streams.append(first, "out", 0, [b"a", b"b"])
    second = await ctx.take_over(first)
    await ctx.streams.append(second, "out", 2, [b"c"])
    page = await ctx.streams.read(first.uid, "out")
    stored = [
        Chunk(1, first.token, b"a"),
        Chunk(2, first.token, b"b"),
        Chunk(3, second.token, b"c"),
    ]
    expect.equal("the stream", (list(page.chunks), page.ended), (stored, False))


@check
async def streams_are_separate(ctx: Context) -> None:
    """A stream belongs to one name of one run, and is no part of the log."""
    lease, other = await ctx.leased(), await ctx.leased()
    await ctx.streams.append(other, "a", 0, [b"other"])
    await ctx.streams.append(other, "b", 0, [b"other"])
    async with ctx.unchanged(other.uid, "writes to another run's streams"):
        for name in ("a", "b", "b2"):
            await ctx.streams.append(lease, name, 0, [name.encode()])
        await ctx.streams.close(lease, "a")
        await ctx.streams.drop(lease, "b")
    expect.equal("the closed stream", await _page(ctx, lease.uid, "a"), ([b"a"], True))
    expect.equal("the open stream", await _page(ctx, lease.uid, "b2"), ([b"b2"], False))
    expect.fields("the run", await ctx.get(lease.uid), last_seq=0)


@check
async def run_shows_lengths(ctx: Context) -> None:
    """A run shows the length of each stream that was written or closed, and not dropped."""
    lease = await ctx.leased()
    for name in ("open", "closed", "dropped"):
        await ctx.streams.append(lease, name, 0, [b"1", b"2"])
    await ctx.streams.append(lease, "open", 2, [b"3"])
    for name in ("closed", "empty"):
        await ctx.streams.close(lease, name)
    for name in ("dropped", "never written"):
        await ctx.streams.drop(lease, name)
    await ctx.streams.read(lease.uid, "only read")
    expect.fields("the run", await ctx.get(lease.uid), streams={"open": 3, "closed": 2, "empty": 0})


@check
async def read_any_window(ctx: Context) -> None:
    """A read gives the next `limit` chunks.

    It says `ended` just when the stream is closed and nothing follows.
    """
    lease = await ctx.leased()
    chunks = [b"%d" % position for position in range(1, 12)]
    for start, end in ((0, 3), (3, 4), (4, 11)):
        await ctx.streams.append(lease, "out", start, chunks[start:end])
    for closed in (False, True):
        for after in range(13):
            for limit in (1, 3, 20):
                expect.equal(
                    f"{limit} chunks after {after}, and `ended`, of 11 (closed={closed})",
                    await _page(ctx, lease.uid, "out", after, limit),
                    (chunks[after : after + limit], closed and after + limit >= 11),
                )
        await ctx.streams.close(lease, "out")


@check
async def unwritten_is_empty_and_open(ctx: Context) -> None:
    """A stream that was not written yet is empty and open.

    A stream of a missing run raises NotFound.
    """
    run = await ctx.create("a")
    for after in (0, 5):
        expect.equal("the page", await _page(ctx, run.uid, "out", after), ([], False))
    for uid in (UNKNOWN_UID, "a"):
        with expect.raises(NotFound, f"reading a stream of {uid!r}"):
            await ctx.streams.read(uid, "out")


@check
async def wrong_position_conflicts(ctx: Context) -> None:
    """An append whose `after` is not the stream's length raises Conflict.

    It neither changes nor creates the stream.
    """
    lease = await ctx.leased()
    await ctx.streams.append(lease, "out", 0, [b"1", b"2"])
    async with ctx.unchanged(lease.uid, "appends at wrong positions"):
        for name, after in (("out", 0), ("out", 1), ("out", 3), ("unwritten", 1)):
            with expect.raises(Conflict, f"an append to {name!r} after {after}"):
                await ctx.streams.append(lease, name, after, [b"x", b"y"])


@check
async def close_is_final(ctx: Context) -> None:
    """A closed stream, even an empty one, keeps its chunks and refuses more under any lease.

    Closing again is quiet.
    """
    lease = await ctx.leased()
    await ctx.streams.append(lease, "out", 0, [b"1"])
    for name, chunks in (("out", [b"1"]), ("empty", [])):
        await ctx.streams.close(lease, name)
        lease = await ctx.take_over(lease)
        await ctx.streams.close(lease, name)
        with expect.raises(Conflict, f"an append to the closed stream {name!r}"):
            await ctx.streams.append(lease, name, len(chunks), [b"x"])
        expect.equal(f"the stream {name!r}", await _page(ctx, lease.uid, name), (chunks, True))


@check
async def drop_retires_the_name(ctx: Context) -> None:
    """A dropped stream, written or not, is NotFound to read, append and close for good.

    Dropping again is quiet.
    """
    lease = await ctx.leased()
    await ctx.streams.append(lease, "open", 0, [b"1"])
    await ctx.streams.append(lease, "closed", 0, [b"1"])
    await ctx.streams.close(lease, "closed")
    for name in ("open", "closed", "unwritten"):
        await ctx.streams.drop(lease, name)
        lease = await ctx.take_over(lease)
        for after in (0, 1, 7):
            with expect.raises(NotFound, f"an append after {after} to the dropped stream {name!r}"):
                await ctx.streams.append(lease, name, after, [b"1"])
        with expect.raises(NotFound, f"closing the dropped stream {name!r}"):
            await ctx.streams.close(lease, name)
        with expect.raises(NotFound, f"reading the dropped stream {name!r}"):
            await ctx.streams.read(lease.uid, name)
        await ctx.streams.drop(lease, name)
    expect.fields("the run", await ctx.get(lease.uid), streams={})


@check
async def lease_lost_comes_first(ctx: Context) -> None:
    """A write under a lost lease raises LeaseLost, even to a stream that is dropped or closed."""
    lease = await ctx.leased()
    await ctx.streams.close(lease, "closed")
    await ctx.streams.drop(lease, "dropped")
    await ctx.take_over(lease)
    for name in ("closed", "dropped", "unwritten"):
        with expect.raises(LeaseLost, f"an append to the {name} stream, at a wrong position"):
            await ctx.streams.append(lease, name, 5, [b"x"])
        with expect.raises(LeaseLost, f"closing the {name} stream"):
            await ctx.streams.close(lease, name)
        with expect.raises(LeaseLost, f"dropping the {name} stream"):
            await ctx.streams.drop(lease, name)


@check
async def follow_yields_chunks_as_they_come(ctx: Context) -> None:
    """A follower on any connection gets each chunk once, in order.

    It gets them before the stream is closed, and ends when the stream does.
    """
    lease = await ctx.leased()
    seen: list[bytes] = []

    async def count() -> int:
        return len(seen)

    async with background(_follow(await ctx.connect(), lease.uid, seen)) as follower:
        await ctx.streams.append(lease, "out", 0, [b"1"])
        await expect.eventually(
            "that the follower gets the first chunk", count, lambda length: length >= 1
        )
        await ctx.streams.append(lease, "out", 1, [b"2", b"3"])
        await expect.eventually(
            "that the follower gets three chunks", count, lambda length: length >= 3
        )
        await ctx.streams.append(lease, "out", 3, [b"4"])
        await ctx.streams.close(lease, "out")
        await follower
    expect.equal("what the follower got", seen, [b"1", b"2", b"3", b"4"])


@check
async def follow_resumes_from_any_position(ctx: Context) -> None:
    """Following a closed stream yields all that is past `after`.

    It takes as many reads as it needs, and never waits for a poll.
    """
    lease = await ctx.leased()
    chunks = [b"%d" % position for position in range(MAX_BATCH + 2)]
    await ctx.streams.append(lease, "out", 0, chunks[:2])
    await ctx.streams.append(lease, "out", 2, chunks[2:])
    await ctx.streams.close(lease, "out")
    for after in (0, 2, MAX_BATCH + 1, MAX_BATCH + 2, MAX_BATCH + 9):
        seen: list[bytes] = []
        await _follow(ctx, lease.uid, seen, after, poll=3600)
        expect.equal(f"the chunks after {after}", seen, chunks[after:])


@check
async def follow_raises_as_read_does(ctx: Context) -> None:
    """A follower gets NotFound when its run is missing or purged, or its stream is dropped."""
    with expect.raises(NotFound, "following a missing run"):
        await _follow(ctx, UNKNOWN_UID, [])
    other = await ctx.connect()
    for ending in ("drop", "delete"):
        lease = await ctx.leased()
        await ctx.streams.append(lease, "out", 0, [b"1"])
        async with aclosing(other.streams.follow(lease.uid, "out", poll=POLL)) as chunks:
            await anext(chunks)
            async with background(outcome(anext(chunks, None), NotFound)) as waiting:
                if ending == "drop":
                    await ctx.streams.drop(lease, "out")
                else:
                    await ctx.runs.delete(lease.uid)
                expect.equal(
                    f"what a waiting follower gets after a {ending}", await waiting, NotFound
                )
