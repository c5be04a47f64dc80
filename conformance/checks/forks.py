"""Forks, and how long they keep a deleted ancestor readable."""

from itertools import permutations

from conformance import expect
from conformance.checks.deletion import expect_deleted, expect_purged
from conformance.checks.fencing import expect_lost
from conformance.concurrency import outcome, together
from conformance.context import UNKNOWN_UID, Context, check, message, new_run
from world import Batch, Invalid, NotFound, Parent


async def _fork(ctx: Context, uid: str, id: str | None = None) -> str:
    return (await ctx.create(id, parent=Parent(uid, 0))).uid


@check
async def fork_points_and_copies_nothing(ctx: Context) -> None:
    """A fork records its parent, starts with nothing of it, and changes nothing in it.

    The fork has its own log from seq 1.
    """
    parent = await ctx.leased(events=3, message=message("first"), labels={"team": "ops"})
    await ctx.streams.append(parent, "out", 0, [b"1"])
    async with ctx.unchanged(parent.uid, "forking it, and writing to the fork and deleting it"):
        fork = await ctx.leased(parent=Parent(parent.uid, 2))
        run = await ctx.get(fork.uid)
        expect.fields(
            "the fork",
            run,
            parent=Parent(parent.uid, 2),
            last_seq=0,
            streams={},
            inbox_length=0,
            labels={},
        )
        await ctx.events.append(Batch(fork, 0, [b"own"]))
        await ctx.streams.append(fork, "out", 0, [b"own"])
        events = await ctx.events.read(fork.uid)
        expect.equal(
            "the fork's log", [(event.seq, event.payload) for event in events], [(1, b"own")]
        )
        await ctx.runs.delete(fork.uid)


@check
async def fork_needs_its_seq(ctx: Context) -> None:
    """A fork can start at any seq from 0 to its parent's last.

    Past that it raises Invalid, and is not created.
    """
    parent = await ctx.leased("parent", events=2)
    with expect.raises(Invalid, "a fork at seq 3 of 2"):
        await ctx.create("3", parent=Parent(parent.uid, 3))
    for seq in range(3):
        expect.fields(
            "the fork",
            await ctx.create(str(seq), parent=Parent(parent.uid, seq)),
            parent=Parent(parent.uid, seq),
        )
    expect.equal("the listing", await ctx.listed(), ["parent", "0", "1", "2"])


@check
async def fork_needs_a_live_parent(ctx: Context) -> None:
    """Forking a run that is missing or deleted raises NotFound.

    That holds even if the run is kept for other forks.
    """
    purged, kept = await ctx.create(), await ctx.create()
    await _fork(ctx, kept.uid, "fork")
    for run in (purged, kept):
        await ctx.runs.delete(run.uid)
    for what, uid in {
        "missing": UNKNOWN_UID,
        "malformed": "fork",
        "purged": purged.uid,
        "kept": kept.uid,
    }.items():
        for seq in (0, 9):
            with expect.raises(NotFound, f"forking a {what} parent at seq {seq}"):
                await ctx.due("late", parent=Parent(uid, seq))
    expect.equal("the listing", await ctx.listed(), ["fork"])
    expect.equal("the due runs", await ctx.claim_uids(), [])


@check
async def taken_id_comes_before_the_parent(ctx: Context) -> None:
    """Creating a fork under an id that is taken returns the run that has the id.

    It does so even if the parent is deleted since, missing or too short.
    """
    parent, live = await ctx.create(), await ctx.create()
    fork = await _fork(ctx, parent.uid, "fork")
    await ctx.runs.delete(parent.uid)
    for point in (
        Parent(parent.uid, 0),
        Parent(UNKNOWN_UID, 0),
        Parent("no uid", 0),
        Parent(live.uid, 9),
    ):
        again = await ctx.runs.create(new_run("fork", parent=point))
        expect.equal(
            f"(new, uid) of a repeat with {point}", (again.new, again.run.uid), (False, fork)
        )


@check
async def deleted_parent_stays_readable(ctx: Context) -> None:
    """A deleted run stays readable by uid while a fork descends from it.

    That covers its record, its whole log and its streams.
    """
    parent = await ctx.leased("parent", events=3, labels={"team": "ops"})
    await ctx.streams.append(parent, "out", 0, [b"a", b"b"])
    await ctx.streams.close(parent, "out")
    fork = await ctx.create(parent=Parent(parent.uid, 1))
    async with ctx.unchanged(fork.uid, "deleting its parent"):
        await ctx.runs.delete(parent.uid)
    run = await ctx.get(parent.uid)
    expect.fields("the parent", run, deleted=True, held=False, due_at=None)
    expect.fields(
        "the parent", run, id="parent", labels={"team": "ops"}, last_seq=3, streams={"out": 2}
    )
    expect.equal("its log", await ctx.log(parent.uid), [b"1", b"2", b"3"])
    expect.equal("its stream", await ctx.chunks(parent.uid, "out"), [b"a", b"b"])
    expect.fields("its stream", await ctx.streams.read(parent.uid, "out"), ended=True)


@check
async def kept_parent_is_still_deleted(ctx: Context) -> None:
    """A run that is kept for its forks is still deleted.

    It has no id, lease or inbox, and no place in listings or the queue.
    """
    parent = await ctx.leased("parent", events=1, message=message("first"))
    await ctx.expire(parent)
    fork = await _fork(ctx, parent.uid)
    await ctx.runs.delete(parent.uid)
    await expect_deleted(ctx, await ctx.get(parent.uid))
    await expect_lost(ctx, parent, after=1)
    expect.equal("the due runs", await ctx.claim_uids(), [])
    heir = await ctx.create("parent")
    await ctx.runs.delete(parent.uid)
    expect.equal("the kept log", await ctx.log(parent.uid), [b"1"])
    await ctx.runs.delete(fork)
    await expect_purged(ctx, parent.uid, "the parent, after its last fork")
    expect.same_run("the run that reuses its id", await ctx.runs.get("parent"), heir)


@check
async def purge_in_any_order(ctx: Context) -> None:
    """A deleted run is readable just as long as an undeleted fork descends from it.

    The fork may descend from it directly or not.
    """
    parents = {"root": None, "child": "root", "grandchild": "child", "sibling": "root"}
    family = {
        "root": set(parents),
        "child": {"child", "grandchild"},
        "grandchild": {"grandchild"},
        "sibling": {"sibling"},
    }
    for order in permutations(parents):
        uids: dict[str, str] = {}
        for name, parent in parents.items():
            if parent:
                uids[name] = await _fork(ctx, uids[parent])
            else:
                uids[name] = (await ctx.create()).uid
        for done, name in enumerate(order, 1):
            await ctx.runs.delete(uids[name])
            readable = [
                other
                for other in parents
                if await outcome(ctx.get(uids[other]), NotFound) is not NotFound
            ]
            needed = [other for other in parents if family[other].intersection(order[done:])]
            expect.equal(
                f"the readable runs after deleting {', '.join(order[:done])}", readable, needed
            )


@check
async def purge_climbs_a_long_chain(ctx: Context) -> None:
    """Deleting the last fork of a chain purges every deleted ancestor.

    The purge stops at the first ancestor that is not deleted.
    """
    chain = [(await ctx.leased(events=1)).uid]
    for _ in range(20):
        chain.append((await ctx.leased(parent=Parent(chain[-1], 1), events=1)).uid)
    for uid in chain[1:-1]:
        await ctx.runs.delete(uid)
    for depth, uid in enumerate(chain[1:], 1):
        expect.fields(
            f"the run at depth {depth}", await ctx.get(uid), parent=Parent(chain[depth - 1], 1)
        )
    async with ctx.unchanged(chain[0], "purging its descendants"):
        await ctx.runs.delete(chain[-1])
    for depth, uid in enumerate(chain[1:], 1):
        await expect_purged(ctx, uid, f"the run at depth {depth}")


@check
async def only_real_forks_keep_a_parent(ctx: Context) -> None:
    """A fork that was refused, or a create that found its id taken, keeps no parent readable."""
    parent = await ctx.create()
    await ctx.create("unrelated")
    fork = await _fork(ctx, parent.uid, "fork")
    for id in ("fork", "unrelated"):
        await ctx.runs.create(new_run(id, parent=Parent(parent.uid, 0)))
    with expect.raises(Invalid, "a fork past the end of the log"):
        await ctx.create(parent=Parent(parent.uid, 1))
    await ctx.runs.delete(parent.uid)
    await ctx.runs.delete(fork)
    await expect_purged(ctx, parent.uid, "the parent, after its only fork")


@check
async def every_fork_keeps_its_parent(ctx: Context) -> None:
    """Each of the forks that were created at once keeps the parent.

    It does so however often the others are deleted.
    """
    parent = await ctx.leased(events=1)
    forks = await together(*(_fork(ctx, parent.uid) for _ in range(4)))
    # A grandchild keeps the first fork's record, so that deleting it again finds something to
    # delete.
    forks.insert(1, await _fork(ctx, forks[0]))
    await ctx.runs.delete(parent.uid)
    for index, fork in enumerate(forks):
        log = await outcome(ctx.log(parent.uid), NotFound)
        expect.equal(f"the parent's log with {len(forks) - index} descendants left", log, [b"1"])
        await ctx.runs.delete(fork)
        await ctx.runs.delete(fork)
    await expect_purged(ctx, parent.uid, "the parent, after its last fork")
