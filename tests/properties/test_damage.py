"""A payload that changes in storage is `Corrupt` for its run alone, and `doctor` finds it."""

import asyncio
import os
import sqlite3
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

from backends import open_world
from harness import Agent, Runtime, step, virtual, wait_for_signal, workflow
from harness.drivers import SharedLogs
from harness.log import envelope
from harness.log.encoding import decode, encode
from harness.log.events import Result
from harness.runs.encryption import new_key
from harness.testing import ScriptedModel, call
from harness.transfer import IntoWorld, Report, move_runs
from tests.properties.tampering import replace_stored
from tests.support.agents import echo, said
from tests.support.spies import intercept, record_calls
from tests.support.waiting import reaches
from tests.support.worlds import DURABLE, variables_for
from world import Corrupt

paid = []


@step
async def quote(prefix: str) -> str:
    return f"{prefix}-100"


@step
async def pay(amount: str) -> None:
    paid.append(amount)


@workflow
async def order(prefix: str) -> None:
    amount = await quote(prefix)
    await pay(amount + await wait_for_signal("go"))


def write_a_file(request):
    if request.messages[-1].text == "write":
        return call("bash", command="echo file-$((99 + 1)) > note")
    return echo(request)


writer = Agent("writer", model=ScriptedModel(then=write_a_file), workspace=virtual())


@pytest.fixture(params=DURABLE)
def variables(request, monkeypatch, tmp_path):
    variables = variables_for(request.param, request)
    variables["WORKFLOW_MONGODB_DATABASE_NAME"] = variables["WORKFLOW_NAMESPACE"]
    if request.param == "turso":
        variables["WORKFLOW_TURSO_DATABASE_URL"] = f"file:{tmp_path}/world.db"
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


async def name_of(client, id):
    """Return what a report will call the run. A local log holds the id too, so that is lost."""
    if os.environ["WORKFLOW_TARGET_WORLD"] == "local":
        return (await client.world.runs.get(id)).uid
    return id


def test_no_change_of_one_byte_and_no_cut_goes_unnoticed():
    sealed = [
        (encode(Result("call", {"amount": 100})), decode),
        (envelope.seal(12345), envelope.unseal),
        (envelope.seal_bytes(b"12345"), envelope.unseal_bytes),
    ]
    for payload, read in sealed:
        read(payload)
        for index, original in enumerate(payload):
            changes = [
                payload[:index] + bytes([byte]) + payload[index + 1 :]
                for byte in range(256)
                if byte != original
            ]
            for changed in (*changes, payload[:index]):
                for reader in (read, envelope.check):
                    with pytest.raises(Corrupt):
                        reader(changed)


@pytest.mark.parametrize("snapshot_every", [2, 200])
async def test_the_log_of_a_session_with_files_is_read_once(snapshot_every, monkeypatch):
    monkeypatch.setattr("harness.engine.folding.SNAPSHOT_EVERY", snapshot_every)
    monkeypatch.setattr("harness.agents.fold.SessionFold.weigh", lambda fold, state: 1)
    world = open_world("memory")
    async with Runtime(writer, world=world) as runtime:
        session = await runtime.session(writer, id="writer")
        for text in ("write", "and so on"):
            await said(session, text)
        await runtime.drain()
        log = await world.events.read((await world.runs.get("writer")).uid)
        has_snapshot = any(decode(event.payload).type == "snapshot" for event in log)
        assert has_snapshot == (snapshot_every == 2)

        async def changing(read, *args):
            page = await read(*args)
            chunks = [
                replace(chunk, payload=chunk.payload.replace(b"file-100", b"file-900"))
                for chunk in page.chunks
            ]
            return replace(page, chunks=chunks)

        intercept(world.streams, "read", changing)
        reads = record_calls(world.events, "read")
        assert "does not match its hash" in (await runtime.find_damage()).damaged["writer"]
        assert sum(len(events) for _, events in reads) == len(log)


async def test_a_changed_result_or_signal_is_never_acted_on(variables, cli):
    paid.clear()
    async with Runtime(order, poll=0.02) as runtime:
        for id in ("result", "signal", "well"):
            await reaches(await runtime.start(order, id, id=id), "waiting")
    async with Runtime(worker=False) as client:
        for id in ("result", "signal", "well"):
            await (await client.run(id)).signal("go", f" plus {id}-5")
        names = {await name_of(client, id) for id in ("result", "signal")}
    doctor = partial(asyncio.to_thread, cli, "doctor", **variables)
    assert "none in 3 runs" in (await doctor())[0]

    assert await replace_stored(variables, b"result-100", b"result-900")
    assert await replace_stored(variables, b"signal-5", b"signal-9")

    out, err = await doctor(status=1)
    found = {line.split(": ")[1].strip() for line in out.splitlines() if line.startswith("Damaged")}
    assert (found, "2 of 3 runs" in err) == (names, True)
    async with Runtime(order, poll=0.02) as runtime:
        await (await runtime.run("well")).result(30)
        assert await runtime.drain(deadline=30)
        with pytest.raises(Corrupt):
            await (await runtime.run("result")).events()
    assert paid == ["well-100 plus well-5"]


@pytest.mark.parametrize("text", [b"file-100", b"re: chunk-100"])
async def test_changed_content_of_a_session_is_found_in_a_deleted_ancestor_too(variables, text):
    async with Runtime(writer, poll=0.02) as runtime:
        session = await runtime.session(writer, id="hurt")
        await said(session, "write")
        await said(session, "chunk-100")
        await said(await runtime.session(writer, id="well"), "hello")
        await reaches(session, "idle")
        await session.fork(id="fork")
        await session.delete()
        assert (await runtime.find_damage()).damaged == {}
    assert await replace_stored(variables, text, text.replace(b"100", b"900"))
    async with Runtime(worker=False) as client:
        report = await client.find_damage()
        assert ("fork" in report.damaged, "well" in report.damaged) == (True, False)
        assert report.is_complete
        with pytest.raises(Corrupt):
            await (await (await client.get("fork")).files()).read("note")


async def test_a_changed_entry_of_a_shared_log_is_found(variables):
    async with Runtime(worker=False) as client:
        log = await SharedLogs(client.world, "notes").create("notes", {}, {})
        assert await log.append(1, b"entry-100")
        name = await name_of(client, "notes")
    assert await replace_stored(variables, b"entry-100", b"entry-900")
    async with Runtime(worker=False) as client:
        assert list((await client.find_damage()).damaged) == [name]
        with pytest.raises(Corrupt):
            await (await SharedLogs(client.world, "notes").find("notes")).read(0, 1)


async def test_a_search_that_runs_out_of_time_says_so(runtime):
    async with runtime(worker=False) as client:
        for number in range(200):
            await client.start("order", "x", id=str(number))
        report = await client.find_damage(timeout=1e-4)
        assert (report.is_complete, report.checked < 200) == (False, True)
        assert (await client.find_damage()).checked == 200


async def test_a_run_whose_key_is_missing_is_not_called_damaged(runtime):
    async with runtime(worker=False, encryption_keys=new_key("right")) as client:
        await client.start("order", "x", id="secret")
    async with runtime(worker=False, encryption_keys="") as client:
        report = await client.find_damage()
    assert (report.damaged, list(report.locked)) == ({}, ["secret"])


@pytest.mark.parametrize("harm", ["garbled", "missing"])
async def test_a_run_with_no_readable_record_is_never_left_out_in_silence(tmp_path, world, harm):
    labels = {"tenant": "acme"}
    async with Runtime(world=open_world("local", data_dir=tmp_path), worker=False) as client:
        for id in ("hurt", "well"):
            await (await client.start("order", "x", id=id, labels=labels)).signal("go")
        uid = (await client.world.runs.get("hurt")).uid
    [log] = tmp_path.rglob(f"{uid}/log")
    if harm == "missing":
        log.unlink()
    else:
        log.write_bytes(log.read_bytes().replace(b"order", b"older"))
    async with Runtime(world=open_world("local", data_dir=tmp_path), worker=False) as client:
        assert list((await client.find_damage()).damaged) == [uid]
        await move_runs(client.world, IntoWorld(world), [], report := Report(), keep=True)
        assert (report.delivered, list(report.refused)) == (1, [uid])
        with pytest.raises(Corrupt, match=uid):
            await client.erase(labels=labels)
        assert await client.list() == []
        await client.delete(uid, force=True)
        assert (await client.find_damage()).checked == 0
        await client.start("order", "x", id="hurt")


@pytest.mark.parametrize(
    ("table", "condition", "damaged"),
    [("messages", "position = 2", "parent"), ("runs", "id = 'parent'", "fork")],
)
async def test_a_lost_row_is_found(tmp_path, table, condition, damaged):
    path = tmp_path / "world.db"
    async with Runtime(order, world=open_world("turso", url=path)) as runtime:
        await reaches(parent := await runtime.start(order, "x", id="parent"), "waiting")
        await reaches(await parent.fork(id="fork"), "waiting")
        await runtime.drain()
        await parent.signal("go")
    with closing(sqlite3.connect(path)) as connection, connection:
        [(name,)] = connection.execute(
            "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE ?", [f"%{table}"]
        )
        assert connection.execute(f"DELETE FROM {name} WHERE {condition}").rowcount == 1
    async with Runtime(world=open_world("turso", url=path), worker=False) as client:
        assert list((await client.find_damage()).damaged) == [damaged]
