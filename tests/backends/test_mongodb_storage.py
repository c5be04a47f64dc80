"""What is stored, what is freed, and what each operation costs."""

import asyncio
import random

import bson
import pytest

from backends.mongodb import documents, logs
from backends.mongodb.namespace import PIECES, RUNS
from conformance.checks import CHECKS
from harness import Runtime, step, workflow
from tests.backends.mongodb_support import (  # noqa: F401
    LARGE,
    SMALL,
    SPILLING_CHECKS,
    leased,
    log,
    message,
    spill_at_almost_every_write,
    stored,
    watched,
    world,
)
from world import Batch, Conflict, Corrupt, LeaseLost, NewRun, NotFound, Receipt, Release

# ruff: noqa: F811


async def test_forty_megabytes_of_history_and_then_a_result_of_twenty(world):
    @step(replay="safe")
    async def fetch(n: int) -> bytes:
        return random.Random(n).randbytes(2 * 2**20)

    @workflow
    async def gather() -> bytes:
        return b"".join([await fetch(n) for n in range(20)][::2])

    async with Runtime(gather, world=world) as runtime:
        result = await (await runtime.start(gather)).result()
    expected = b"".join(random.Random(n).randbytes(2 * 2**20) for n in range(0, 20, 2))
    assert (len(result), hash(result)) == (20 * 2**20, hash(expected))


async def test_any_window_of_a_log_or_stream_is_read_across_pages_blobs_and_the_document(
    world, stored
):
    lease, chance = await leased(world), random.Random(0)
    written = []
    for _ in range(40):
        sizes = chance.choice([[0], [4000, 3000], [10, 0, 7000], [9000, 0], [2**20 - 5, 10, 2**20]])
        batch = [chance.randbytes(size) for size in sizes]
        await world.events.append(Batch(lease, len(written), batch))
        await world.streams.append(lease, "out", len(written), batch)
        written += batch
    assert all(
        [len(await stored.pieces(part)) > 2 for part in ("/log/page/", "/log/blob/", "/stream/")]
    )
    for after in range(len(written) + 1):
        limit = chance.choice([1, 2, 9])
        page = await world.streams.read(lease.uid, "out", after, limit)
        assert await log(world, lease.uid, after, limit) == written[after : after + limit]
        assert [chunk.payload for chunk in page.chunks] == written[after : after + limit]


@pytest.mark.parametrize("check", SPILLING_CHECKS)
async def test_the_contract_holds_when_almost_every_write_spills_and_shelves(
    check, mongodb_url, monkeypatch
):
    spill_at_almost_every_write(monkeypatch)
    await CHECKS[check].run("mongodb", {"url": mongodb_url})


async def test_the_document_stays_small_however_many_streams_and_keys_the_run_has(world, stored):
    lease = await leased(world)
    names = [f"{n:03}".ljust(200, "\U00020000") for n in range(120)]
    for n, name in enumerate(names):
        await world.queue.send(lease.uid, message(name))
        await world.streams.append(lease, name, 0, [b"chunk"])
        if n % 2:
            await world.streams.drop(lease, name)
    [document] = await stored.runs()
    assert len(document["streams"]) < 40
    assert len(bson.encode(document)) < 2 * documents.ROOM

    assert (await world.runs.get("run")).streams == dict.fromkeys(names[::2], 1)
    assert await world.queue.send(lease.uid, message(names[0])) == Receipt(1, "digest")
    with pytest.raises(NotFound):
        await world.streams.append(lease, names[1], 0, [b"again"])
    with pytest.raises(Conflict):
        await world.streams.append(lease, names[0], 0, [b"again"])
    await world.streams.append(lease, names[0], 1, [b"more"])
    assert [chunk.payload for chunk in (await world.streams.read(lease.uid, names[0])).chunks] == [
        b"chunk",
        b"more",
    ]


async def test_acknowledging_dropping_and_deleting_free_the_payloads(world, stored):
    async def holds(payload):
        return any(
            payload in bson.encode(document)
            for document in await stored.runs() + await stored.pieces()
        )

    lease = await leased(world, message=message("first", LARGE))
    for n in range(12):
        await world.queue.send(lease.uid, message(str(n), SMALL))
    assert await holds(LARGE) and await holds(SMALL)
    await world.events.append(Batch(lease, 0, [b"event"], acknowledge=13))
    assert not await holds(LARGE) and not await holds(SMALL)

    for n, payload in enumerate([LARGE, *[SMALL] * 12]):
        await world.streams.append(lease, "out", n, [payload])
    assert await holds(LARGE) and await holds(SMALL)
    await world.streams.drop(lease, "out")
    assert not await holds(LARGE) and not await holds(SMALL)

    await world.runs.delete(lease.uid)
    assert await stored.pieces() == []
    assert not await holds(b"event")


async def test_a_refused_write_frees_what_it_staged(world, stored):
    old, neighbour = await leased(world), await leased(world, "neighbour")
    await world.queue.release(old, Release(0))
    outcomes = await asyncio.gather(
        world.events.append(Batch(old, 0, [LARGE])),
        world.events.append(Batch(neighbour, 0, [b"event"])),
        world.streams.append(old, "out", 0, [LARGE]),
        return_exceptions=True,
    )
    assert [type(outcome) for outcome in outcomes] == [LeaseLost, type(None), LeaseLost]
    assert await stored.pieces() == []
    await asyncio.gather(*(world.queue.send(old.uid, message("same", LARGE)) for _ in range(4)))
    assert len(await stored.pieces("/blob/")) == 1


async def test_a_write_that_landed_keeps_its_blob_when_a_later_one_hides_its_mark(
    world, monkeypatch
):
    lease, stale = await leased(world), await leased(world, "stale")
    unmarked = logs._unmarked

    async def after_a_message(namespace, changes):
        await world.queue.send(lease.uid, message())
        return await unmarked(namespace, changes)

    monkeypatch.setattr(logs, "_unmarked", after_a_message)
    landed, refused = await asyncio.gather(
        world.events.append(Batch(lease, 0, [LARGE])),
        world.events.append(Batch(stale, 7, [b"event"])),
        return_exceptions=True,
    )
    assert (landed, type(refused)) == (None, Conflict)
    assert await log(world, lease.uid) == [LARGE]


@pytest.mark.parametrize("part", ["/page/", "/blob/"])
async def test_a_missing_piece_is_an_error_and_never_a_short_read(world, stored, part):
    lease = await leased(world, message=message("first", LARGE))
    for n, payload in enumerate([LARGE, *[SMALL] * 8]):
        await world.events.append(Batch(lease, n, [payload]))
        await world.streams.append(lease, "out", n, [payload])
    lost = await stored.pieces(part) + await stored.pieces(
        "/inbox/message/" if part == "/page/" else part
    )
    await stored.database[PIECES].delete_many({"_id": {"$in": [piece["_id"] for piece in lost]}})
    for read in (world.events.read, world.queue.inbox, lambda uid: world.streams.read(uid, "out")):
        with pytest.raises(Corrupt, match="missing"):
            await read(lease.uid)


async def test_a_small_append_or_a_group_is_one_journalled_update_whatever_the_clients_concerns(
    mongodb_url,
):
    async with watched(mongodb_url, w=0, readPreference="secondary") as (world, _, commands):
        leases = await asyncio.gather(*(leased(world, str(n)) for n in range(100)))
        assert len(commands.take()) == 2
        await world.events.append(Batch(leases[0], 0, [b"result", b"intent"]))
        await asyncio.gather(
            *(world.events.append(Batch(lease, 0, [b"event"])) for lease in leases[1:])
        )
        sent = commands.take()
        assert [len(command["updates"]) for command in sent] == [1, 99]
        assert [command["writeConcern"] for command in sent] == [{"w": 1, "j": True}] * 2
        await world.runs.get("0")
        assert [command["readConcern"] for command in commands.take()] == [{"level": "majority"}]


async def test_runs_that_fill_up_together_are_spilled_together(mongodb_url):
    async with watched(mongodb_url) as (world, _, commands):
        leases = await asyncio.gather(*(leased(world, str(n)) for n in range(30)))
        commands.take()
        for after in range(10):
            await asyncio.gather(
                *(world.events.append(Batch(lease, after, [SMALL])) for lease in leases)
            )
        assert 10 < len(commands.take()) <= 15
        assert await log(world, leases[-1].uid) == [SMALL] * 10


async def test_a_claim_does_not_look_at_runs_that_are_not_due(mongodb_url):
    async with watched(mongodb_url) as (world, client, commands):
        await asyncio.gather(*(leased(world, f"held {n}") for n in range(200)))
        await asyncio.gather(
            *(world.runs.create(NewRun(f"idle {n}", "flow", "idle")) for n in range(200))
        )
        await world.runs.create(NewRun("due", "flow", "pending", message=message()))
        commands.take()
        assert [claim.run.id for claim in await world.queue.claim(["flow", "other"], 100, 1)] == [
            "due"
        ]
        search, _ = commands.take()
        query = {
            "find": RUNS,
            **{name: search[name] for name in ("filter", "sort", "limit", "hint")},
        }
        work = (await client.durable_world.command("explain", query, verbosity="executionStats"))[
            "executionStats"
        ]
        assert work["totalKeysExamined"] + work["totalDocsExamined"] < 10
