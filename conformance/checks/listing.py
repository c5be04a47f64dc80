"""Listing runs: order, filters and paging."""

from conformance import expect
from conformance.context import UNKNOWN_UID, Context, check, message
from world import Batch, Invalid, Parent, RunQuery


@check
async def empty_namespace(ctx: Context) -> None:
    """With no runs, the only page is empty and has no cursor."""
    page = await ctx.runs.list(RunQuery())
    expect.equal("the page", (list(page.runs), page.cursor), ([], None))


@check
async def pages_follow_creation_order(ctx: Context) -> None:
    """Runs list in the order of their creation or its reverse.

    That holds at any page size, whatever has happened to them since.
    """
    ids = list("mzaqbylcxdwe")
    runs = [await ctx.create(id) for id in ids]
    await ctx.queue.send(runs[3].uid, message("m"))
    await ctx.events.append(Batch(await ctx.hold(runs[0].uid), 0, [b"1"], status="done"))
    for limit in (1, 4, 5, 12, 13):
        expect.equal(f"pages of {limit}", await ctx.listed(limit=limit), ids)
        expect.equal(
            f"pages of {limit}, newest first",
            await ctx.listed(limit=limit, newest_first=True),
            ids[::-1],
        )


@check
async def pages_hold_whole_records(ctx: Context) -> None:
    """A listed run is the same record that get returns."""
    parent = await ctx.leased(events=1)
    lease = await ctx.leased(
        labels={"a": "1", "b": "2"}, parent=Parent(parent.uid, 1), message=message("m")
    )
    await ctx.events.append(Batch(lease, 0, [b"1"], acknowledge=1))
    await ctx.streams.append(lease, "out", 0, [b"1", b"2"])
    page = await ctx.runs.list(RunQuery(labels={"a": "1"}))
    expect.equal("the page", list(page.runs), [await ctx.get(lease.uid)])


@check
async def filter_by_definition_and_status(ctx: Context) -> None:
    """A run passes a list of definitions or statuses if it has any of them.

    No run passes an empty list.
    """
    for id in ("a1", "b2", "c1", "a2", "b3"):
        await ctx.create(id, definition=id[0], status=id[1])
    expect.equal("definition a", await ctx.listed(definitions=["a"]), ["a1", "a2"])
    expect.equal(
        "definitions c, a, a",
        await ctx.listed(definitions=["c", "a", "a"], limit=2),
        ["a1", "c1", "a2"],
    )
    expect.equal(
        "statuses 3, 2, 2", await ctx.listed(statuses=["3", "2", "2"], limit=2), ["b2", "a2", "b3"]
    )
    expect.equal(
        "both",
        await ctx.listed(definitions=["a", "b"], statuses=["2"], newest_first=True),
        ["a2", "b2"],
    )
    expect.equal("no definitions", await ctx.listed(definitions=[]), [])
    expect.equal("no statuses", await ctx.listed(statuses=[]), [])


@check
async def filter_by_labels(ctx: Context) -> None:
    """A run passes a filter of labels if it has all of them, each with that very value."""
    labelled = {
        "both": {"a": "1", "b": "2"},
        "one": {"a": "1"},
        "swapped": {"a": "2", "b": "1"},
        "longer": {"a": "11"},
        "none": {},
        "more": {"a": "1", "b": "2", "c": "3"},
    }
    for id, labels in labelled.items():
        await ctx.create(id, labels=labels)
    expect.equal("a=1", await ctx.listed(labels={"a": "1"}, limit=2), ["both", "one", "more"])
    expect.equal("a=1 and b=2", await ctx.listed(labels={"a": "1", "b": "2"}), ["both", "more"])
    expect.equal("a=1 and d=4", await ctx.listed(labels={"a": "1", "d": "4"}), [])


@check
async def filter_by_parent(ctx: Context) -> None:
    """A filter by parent passes that run's direct forks only."""
    root = await ctx.leased("root", events=1)
    first = await ctx.create("first", parent=Parent(root.uid, 0))
    await ctx.create("grandchild", parent=Parent(first.uid, 0))
    await ctx.create("second", parent=Parent(root.uid, 1))
    expect.equal(
        "the forks of root", await ctx.listed(parent_uid=root.uid, limit=1), ["first", "second"]
    )
    for uid in (UNKNOWN_UID, "root"):
        expect.equal(
            f"the forks of {uid!r}, which is no run's uid", await ctx.listed(parent_uid=uid), []
        )
    await ctx.runs.delete(root.uid)
    expect.equal(
        "the forks of root, once it is deleted",
        await ctx.listed(parent_uid=root.uid),
        ["first", "second"],
    )


@check
async def filter_by_time(ctx: Context) -> None:
    """created_before and updated_before are exclusive, and each looks at its own timestamp."""
    old = await ctx.create("old")
    await ctx.tick()
    new = await ctx.create("new")
    await ctx.tick()
    await ctx.queue.send(old.uid, message("m"))
    updated_at = (await ctx.get(old.uid)).updated_at
    await ctx.create("moved", created_at=5, definition="moved")
    expect.equal("created before 0", await ctx.listed(created_before=0), [])
    expect.equal(
        "created before new", await ctx.listed(created_before=new.created_at), ["old", "moved"]
    )
    expect.equal(
        "created up to new",
        await ctx.listed(created_before=new.created_at + 1),
        ["old", "new", "moved"],
    )
    await ctx.runs.delete((await ctx.runs.get("moved")).uid)
    expect.equal("updated before 0", await ctx.listed(updated_before=0), [])
    expect.equal("updated before the message", await ctx.listed(updated_before=updated_at), ["new"])
    expect.equal(
        "updated up to the message", await ctx.listed(updated_before=updated_at + 1), ["old", "new"]
    )


@check
async def filters_combine(ctx: Context) -> None:
    """A run must pass every filter that is set."""
    parent = Parent((await ctx.create()).uid, 0)
    match = {
        "definition": "d",
        "status": "s",
        "labels": {"a": "1"},
        "parent": parent,
        "created_at": 5,
    }
    misses = {
        "definition": "x",
        "status": "x",
        "labels": {"a": "x"},
        "parent": None,
        "created_at": 6,
    }
    for field, value in misses.items():
        await ctx.create(f"other {field}", **{**match, field: value})
    await ctx.create("match", **match)
    ids = await ctx.listed(
        definitions=["d"],
        statuses=["s"],
        labels={"a": "1"},
        parent_uid=parent.uid,
        created_before=6,
        limit=1,
    )
    expect.equal("the listing", ids, ["match"])


@check
async def filters_follow_appends(ctx: Context) -> None:
    """Filters see the status, labels and definition name that the last append set.

    They do not see the earlier ones.
    """
    lease = await ctx.leased(
        "a", definition="old", status="old", labels={"age": "old", "old": "old"}
    )
    await ctx.events.append(
        Batch(lease, 0, [b"1"], status="new", labels={"age": "new"}, definition="new")
    )
    for age, ids in (("old", []), ("new", ["a"])):
        expect.equal(f"the {age} definition", await ctx.listed(definitions=[age]), ids)
        expect.equal(f"the {age} status", await ctx.listed(statuses=[age]), ids)
        expect.equal(f"the {age} label", await ctx.listed(labels={"age": age}), ids)
    expect.equal("the label that was removed", await ctx.listed(labels={"old": "old"}), [])


@check
async def sparse_matches_fill_pages(ctx: Context) -> None:
    """Only the last page can be short.

    That holds however many runs between the matches are filtered out or deleted.
    """
    for index in range(40):
        run = await ctx.create(str(index), labels={"wanted": str(index % 6 == 0)})
        if index == 12:
            await ctx.runs.delete(run.uid)
    ids = ["0", "6", "18", "24", "30", "36"]
    expect.equal("oldest first", await ctx.listed(labels={"wanted": "True"}, limit=2), ids)
    expect.equal(
        "newest first",
        await ctx.listed(labels={"wanted": "True"}, limit=4, newest_first=True),
        ids[::-1],
    )


@check
async def cursor_outlives_deletion(ctx: Context) -> None:
    """A cursor still works after every run up to it, and the one past it, are deleted.

    It skips nothing.
    """
    for newest_first in (False, True):
        status = str(newest_first)
        runs = [await ctx.create(status=status) for _ in range(6)]
        if newest_first:
            runs.reverse()
        page = await ctx.runs.list(RunQuery(statuses=[status], newest_first=newest_first, limit=2))
        for run in runs[:3]:
            await ctx.runs.delete(run.uid)
        rest = await ctx.listed(
            statuses=[status], newest_first=newest_first, limit=2, cursor=page.cursor
        )
        expect.equal(
            f"the later pages (newest_first={newest_first})", rest, [run.id for run in runs[3:]]
        )


@check
async def cursor_outlives_changes(ctx: Context) -> None:
    """Paging skips no run that matched throughout, and yields none twice.

    That holds while other runs start and stop matching.
    """
    for newest_first in (False, True):
        status = str(newest_first)
        ids = [f"{status} {index}" for index in range(6)]
        leases = {id: await ctx.leased(id, status=status) for id in ids}
        if newest_first:
            ids.reverse()
        page = await ctx.runs.list(RunQuery(statuses=[status], newest_first=newest_first, limit=3))
        await ctx.events.append(Batch(leases[ids[0]], 0, [b"1"]))
        await ctx.events.append(Batch(leases[ids[1]], 0, [b"1"], status="done"))
        await ctx.events.append(Batch(leases[ids[2]], 0, [b"1"], status="done"))
        await ctx.events.append(Batch(leases[ids[4]], 0, [b"1"]))
        late = await ctx.create(status=status)
        rest = await ctx.listed(
            statuses=[status], newest_first=newest_first, limit=3, cursor=page.cursor
        )
        expect.equal(
            f"the later pages (newest_first={newest_first})",
            [id for id in rest if id != late.id],
            ids[3:],
        )


@check
async def cursor_works_on_any_connection(ctx: Context) -> None:
    """A cursor belongs to the World, not to a connection, and can be used more than once."""
    for id in "abc":
        await ctx.create(id)
    cursor = (await ctx.runs.list(RunQuery(limit=1))).cursor
    for connection in (ctx, await ctx.connect()):
        expect.equal("the later pages", await connection.listed(limit=1, cursor=cursor), ["b", "c"])


@check
async def foreign_cursor_is_invalid(ctx: Context) -> None:
    """A cursor that this World cannot have made raises Invalid."""
    await ctx.create()
    for cursor in ("not a cursor!", "'", "\N{SNOWMAN}"):
        with expect.raises(Invalid, f"listing from {cursor!r}"):
            await ctx.runs.list(RunQuery(cursor=cursor))
