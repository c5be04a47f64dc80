"""Damaged data in one run is an error for that run, and stops no other."""

import pytest

from backends import open_world
from harness import Entity, Image, RunFailed, Runtime, spawn, wait_for_signal, workflow
from harness.log.envelope import seal
from harness.runs.encryption import new_key
from tests.properties.histories import clerk
from tests.support.agents import pending
from tests.support.waiting import reaches, until
from world import Batch, Corrupt, Invalid, NewMessage, Release

DAMAGE = {
    "no envelope": b"\xff\xfe",
    "no JSON": b"\1\0{",
    "unknown kind": seal(["unheard_of", {}]),
    "wrong type": seal(["note", {"text": "", "at": "noon"}]),
    "no value": seal(["input", {"turn": "t", "text": ["$str", 5], "when_busy": "steer"}]),
    "no sense": seal(["turn_started", {"turn": "never sent"}]),
}


@workflow
async def waiter() -> str:
    return await wait_for_signal("go")


@workflow
async def owner() -> str:
    return await (await spawn(waiter, id="hurt")).result()


async def append(world, id, payload):
    claim = await until(lambda: world.queue.claim_run(id, 10_000))
    await world.events.append(
        Batch(claim.lease, claim.run.last_seq, [payload], release=Release(0, 0))
    )


async def asking(runtime, id):
    turn = await (session := await runtime.session(clerk, id=id)).send("pay")
    await pending(session, 2)
    await reaches(session, "waiting")
    return session, turn


async def finish(session, turn):
    for request in await session.approvals():
        await session.deny(request.call_id)
    assert "denied" in (await turn.result(30)).text


@pytest.mark.parametrize("damage", [name for name in DAMAGE if name != "no value"])
async def test_a_damaged_event(runtime, world, damage, caplog):
    async with runtime(clerk) as first:
        (hurt, _), well = await asking(first, "hurt"), await asking(first, "well")
        await append(world, "hurt", DAMAGE[damage])
        await reaches(hurt, "blocked")
        for read in (hurt.messages, hurt.approvals, hurt.usage):
            with pytest.raises(Corrupt, match="'hurt'"):
                await read()
        assert {run.id: run.status for run in await first.list()} == {
            "hurt": "blocked",
            "well": "waiting",
        }
        assert {request.session_id for request in await first.approvals()} == {"well"}
        assert "Not listed" in caplog.text
        assert [run.id for run, _ in (await first.check()).blocked] == ["hurt"]
        await finish(*well)
        await hurt.delete(force=True)
        assert [run.id for run in await first.list()] == ["well"]


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_message(runtime, world, damage):
    async with runtime(clerk, concurrency=1) as first:
        hurt = await first.session(clerk, id="hurt")
        await world.queue.send(
            (await world.runs.get("hurt")).uid, NewMessage("k", "d", DAMAGE[damage])
        )
        await reaches(hurt, "blocked")
        await finish(*await asking(first, "well"))


async def test_a_damaged_child_can_be_deleted_and_its_owner_is_told(runtime, world):
    async with runtime(owner, waiter) as first:
        run = await first.start(owner)
        await until(run.children)
        await reaches(hurt := await first.run("hurt"), "waiting")
        await append(world, "hurt", DAMAGE["no JSON"])
        await reaches(hurt, "blocked")
        await hurt.delete(force=True)
        with pytest.raises(RunFailed, match="was deleted"):
            await run.result(30)


async def test_input_that_would_be_stored_as_a_damaged_message_is_refused():
    with pytest.raises(Invalid, match="media type"):
        Image(b"", 5)
    with pytest.raises(Invalid, match="expected seq"):
        entity = Entity("e", initial=0, events=[], evolve=max, decide=max)
        await entity.execute("id", None, expected_seq=0.0)


async def test_a_key_that_opens_no_session_is_an_error_and_not_an_empty_list(runtime):
    async with runtime(clerk, encryption_keys=new_key("right")) as first:
        await asking(first, "locked")
    async with runtime(worker=False, encryption_keys="") as client:
        with pytest.raises(Corrupt, match="key 'right'"):
            await client.approvals()


@pytest.mark.parametrize("damage", ["garbled", "emptied", "missing"])
async def test_a_damaged_local_file(tmp_path, damage):
    def runtime(**options):
        return Runtime(waiter, world=open_world("local", data_dir=tmp_path), poll=0.02, **options)

    async with runtime(worker=False) as client:
        for id in ("hurt", "well"):
            await (await client.start(waiter, id=id)).signal("go", id)
        path = next(tmp_path.rglob(f"{(await client.world.runs.get('hurt')).uid}/log"))
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(
            path.read_bytes().replace(b"waiter", b"walter") if damage == "garbled" else b""
        )
    async with runtime(concurrency=1) as worker:
        assert await (await worker.run("well")).result(30) == "well"
        assert [run.id for run in await worker.list()] == ["well"]
        with pytest.raises(Corrupt):
            await worker.run("hurt")
        with pytest.raises(Corrupt):
            await worker.start(waiter, id="hurt")
