"""Namespaces keep applications apart in one database."""

from backends import open_world
from conformance import expect
from conformance.checks.deletion import expect_deleted, expect_purged
from conformance.checks.fencing import expect_lost
from conformance.context import Context, check, message, namespace_name
from world import Invalid, NotFound, Parent


@check
async def namespaces_share_nothing(ctx: Context) -> None:
    """No id, uid, lease or wake-up of one namespace means anything in another."""
    other = await ctx.neighbour()
    lease = await ctx.leased("a", events=1, message=message("first"))
    await ctx.streams.append(lease, "out", 0, [b"1"])
    await ctx.expire(lease)
    async with ctx.unchanged(lease.uid, "operations in another namespace"):
        await expect_deleted(other, await ctx.get(lease.uid))
        await expect_purged(other, lease.uid, "a run of another namespace")
        await expect_lost(other, lease, after=1)
        with expect.raises(NotFound, "forking a run of another namespace"):
            await other.create(parent=Parent(lease.uid, 0))
        await other.runs.delete(lease.uid)
        twin = await other.due("a")
        expect.equal("the due runs of the other namespace", await other.claim_uids(), [twin.uid])
        await other.runs.delete(twin.uid)
    expect.fields("the run that has the id", await ctx.runs.get("a"), uid=lease.uid)


@check
async def similar_names_stay_apart(ctx: Context) -> None:
    """Any valid name is a namespace of its own.

    Destroying it spares those whose names extend or resemble it.
    """
    stem = f"0_{namespace_name()}"
    victim = ctx.spare_namespace(stem)
    names = [
        f"{stem}_runs",
        stem.replace("_", "x", 1),
        stem.ljust(39, "x") + "a",
        stem.ljust(39, "x") + "b",
    ]
    neighbours = {name: await ctx.neighbour(name) for name in names}
    leases = {
        name: await neighbour.leased(name, events=1) for name, neighbour in neighbours.items()
    }
    async with victim.open() as connection:
        await connection.create()
        await connection.world.destroy()
    for name, neighbour in neighbours.items():
        expect.fields("the World", neighbour.world, namespace=name)
        expect.equal(f"the runs of {name}", await neighbour.listed(), [name])
        expect.equal(f"the log in {name}", await neighbour.log(leases[name].uid), [b"1"])


@check
async def destroy_removes_everything(ctx: Context) -> None:
    """A namespace that was destroyed opens empty.

    Nothing is left of its runs, not even of those that were kept for forks.
    """
    namespace = ctx.spare_namespace()
    async with namespace.open() as before:
        parent = await before.leased(events=1)
        await before.streams.append(parent, "out", 0, [b"1"])
        fork = await before.due("fork", parent=Parent(parent.uid, 1))
        await before.runs.delete(parent.uid)
        await before.world.destroy()
    async with namespace.open() as after:
        expect.equal("the listing", await after.listed(), [])
        expect.equal("the due runs", await after.claim_uids(), [])
        for uid in (parent.uid, fork.uid):
            await expect_purged(after, uid, "a run of a destroyed namespace")
        uid = (await after.create("fork")).uid
        expect.that(
            "the uid of a new run",
            uid not in (parent.uid, fork.uid),
            "one that was never used",
            uid,
        )


@check
async def bad_namespace_is_invalid(ctx: Context) -> None:
    """A namespace is 1 to 40 lower-case letters, digits or underscores.

    Building a World on another is Invalid.
    """
    for name in ("", "x" * 41, "Upper", "a-b", "a.b", "a b", "a\n", "\u00e9"):
        with expect.raises(Invalid, f"the namespace {name!r}"):
            open_world(ctx.namespace.target, **{**ctx.namespace.settings, "namespace": name})
