"""The local log, archives and Hrana replies, damaged: the right answer, or a contract's error."""

import asyncio
import base64
import random
from contextlib import suppress

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends import open_world
from backends.turso.hrana import parse_reply
from backends.turso.transport import Errors, Statement
from harness.transfer import IntoWorld, Report, import_runs, move_runs, writing
from tests.properties.damage import all_changes, damaged_bytes, damaged_tree, seeded
from world import Batch, Corrupt, NewMessage, NewRun, Parent, Release, RunQuery, WorldError


async def fill(world, id, parent=None, size=20):
    """A run whose last commit adds the message `last`, and nothing else."""
    new = NewRun(
        id, "job", "waiting", {"a": "b"}, NewMessage("first", "d1", b"read"), parent, 60_000
    )
    lease = (await world.runs.create(new)).lease
    await world.streams.append(lease, "out", 0, [b"\0chunk", b""])
    for after in range(3):
        await world.events.append(Batch(lease, after, [random.Random(after).randbytes(size)]))
    await world.events.append(Batch(lease, 3, [id.encode()], 1, release=Release(1, 0)))
    await world.queue.send(lease.uid, NewMessage("last", "d2", b"unread"))
    return lease.uid


async def contents(world, id):
    run = await world.runs.get(id)
    return {
        "record": (
            run.definition,
            run.status,
            run.labels,
            run.created_at,
            run.parent and run.parent.seq,
        ),
        "events": [event.payload for event in await world.events.read(run.uid, 0, 4)],
        "chunks": [chunk.payload for chunk in (await world.streams.read(run.uid, "out")).chunks],
        "inbox": [
            (each.key, each.digest, each.payload) for each in await world.queue.inbox(run.uid)
        ],
    }


@pytest.fixture(scope="module", params=[20, 12_000], ids=["short", "with a checkpoint"])
def local(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")

    async def make():
        async with open_world("local", namespace="n", data_dir=folder) as world:
            uid = await fill(world, "hurt", size=request.param)
            await fill(world, "well")
            return uid, await contents(world, "hurt"), await contents(world, "well")

    uid, *expected = asyncio.run(make())
    files = {
        path.name: path
        for path in sorted(next(folder.rglob(f"runs/*/*/{uid}")).iterdir())
        # The notes of the index are empty, so they have no byte to damage.
        if path.is_file() and path.stat().st_size
    }
    assert ("checkpoint" in files) == (request.param > 20)
    return folder, files, *expected


@seeded(120)
@given(data=st.data())
def test_damage_to_a_local_runs_files_is_an_error_for_that_run_alone(local, data):
    folder, files, hurt, well = local
    path = files[data.draw(st.sampled_from(["log", *files]))]
    whole = path.read_bytes()
    path.write_bytes(damaged := data.draw(damaged_bytes(whole)))

    async def read():
        async with open_world("local", namespace="n", data_dir=folder) as world:
            assert await contents(world, "well") == well
            assert "well" in [run.id for run in (await world.runs.list(RunQuery())).runs]
            with suppress(Corrupt):
                return await contents(world, "hurt")

    try:
        found = asyncio.run(read())
    finally:
        path.write_bytes(whole)
    if found not in (None, hurt):
        # Only what a crash could have left passes for a shorter log: a cut, or a last commit that
        # is not whole.
        assert (path.name, found["record"]) == ("log", hurt["record"])
        if whole.startswith(damaged):
            assert all(
                found[part] == hurt[part][: len(found[part])] for part in ("events", "chunks")
            )
        else:
            last = whole.rindex(whole[:8])
            assert damaged[: last - 8] == whole[: last - 8]
            assert found["events"] == hurt["events"][: len(found["events"])]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("archive") / "runs.jsonl"

    async def make():
        async with open_world("memory") as world:
            await fill(world, "fork", Parent(await fill(world, "root"), 2))
            expected = {id: await contents(world, id) for id in ("root", "fork")}
            async with writing(path, resume=True) as into:
                await move_runs(world, into, (), Report())
            return expected

    expected = asyncio.run(make())
    return path.with_name("damaged.jsonl"), path.read_bytes(), expected


async def imported(path):
    """The runs that came alive, and the report. An error must come before any does."""
    async with open_world("memory") as world:
        report = Report()
        try:
            await import_runs(path, IntoWorld(world), report)
        except Corrupt:
            report = None
        runs = (await world.runs.list(RunQuery(definitions=["job"]))).runs
        assert report is not None or not runs
        return {run.id: await contents(world, run.id) for run in runs}, report


def check_import(archive, damaged):
    path, whole, expected = archive
    path.write_bytes(damaged)
    found, report = asyncio.run(imported(path))
    assert found == {id: expected[id] for id in found}
    if report is not None and found.keys() | report.refused.keys() != expected.keys():
        # An archive grows by appending, so one that ends between two runs is a whole, earlier one.
        assert whole.startswith(damaged)
    return found


def test_an_archive_that_is_whole_is_imported(archive):
    assert check_import(archive, archive[1]) == archive[2]


@seeded(200)
@given(data=st.data())
def test_a_damaged_archive_never_brings_a_wrong_run(archive, data):
    lines = archive[1].splitlines(keepends=True)
    index = data.draw(st.integers(0, len(lines) - 1))
    changed = damaged_tree(orjson.loads(lines[index])).map(lambda tree: orjson.dumps(tree) + b"\n")
    line = changed | st.sampled_from([b"", lines[index] * 2, b"[]\n", b"7\n", *lines])
    with_line = line.map(lambda text: b"".join([*lines[:index], text, *lines[index + 1 :]]))
    check_import(archive, data.draw(damaged_bytes(archive[1]) | with_line))


def test_a_header_of_the_wrong_types_is_refused(archive):
    """Its id and `is_backup` are what keep the runs of a move from coming alive twice."""
    header, rest = archive[1].split(b"\n", 1)
    fields = orjson.loads(header)
    for changed in all_changes(fields):
        if not (isinstance(changed.get("is_backup"), bool) and isinstance(changed.get("id"), str)):
            assert check_import(archive, orjson.dumps(changed) + b"\n" + rest) == {}


def wire(value):
    if isinstance(value, bytes):
        return {"type": "blob", "base64": base64.b64encode(value).decode().rstrip("=")}
    return (
        {"type": {int: "integer", str: "text"}[type(value)], "value": str(value)}
        if value is not None
        else NULL
    )


NULL = {"type": "null"}
STATEMENT = Statement("SELECT", (), (int, str, bytes, int | None))
integers = st.integers(-(2**63), 2**63 - 1)
tables = st.lists(
    st.tuples(integers, st.text(max_size=5), st.binary(max_size=5), st.none() | integers),
    max_size=3,
)


def reply_with(rows, committed=True):
    results = [{"rows": []}, {"rows": [list(map(wire, row)) for row in rows]}, {"rows": []}, None]
    errors = [None] * 4
    if not committed:
        results[2:], errors[2] = (
            [None, {"rows": []}],
            {"message": "database is locked", "code": "SQLITE_BUSY"},
        )
    batch = {"step_results": results, "step_errors": errors}
    return {
        "baton": None,
        "results": [{"type": "ok", "response": {"type": "batch", "result": batch}}],
    }


def parse(body, status=200):
    return parse_reply(status, body, [STATEMENT], write=True, errors=Errors("here"))


@seeded(200)
@given(tables, st.data())
def test_a_damaged_hrana_reply_gives_rows_of_the_declared_types_or_an_error(rows, data):
    body = orjson.dumps(reply := reply_with(rows))
    assert parse(body) == [rows]
    damaged = data.draw(damaged_bytes(body) | damaged_tree(reply).map(orjson.dumps))
    with suppress(WorldError):
        [found] = parse(damaged)
        for row in found:
            assert all(
                isinstance(value, kind)
                for value, kind in zip(row, (int, str, bytes, int | None), strict=True)
            )
    with pytest.raises(WorldError):
        parse(damaged, data.draw(st.integers(201, 599)))


def test_no_one_change_makes_a_failed_commit_pass_for_a_good_one():
    for reply in all_changes(reply_with([(1, "a", b"b", None)], committed=False)):
        with pytest.raises(WorldError):
            parse(orjson.dumps(reply))
