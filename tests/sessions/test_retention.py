import asyncio

import pytest

from harness import Agent, spawn, wait_for_signal, workflow
from harness.runs.encryption import new_key
from harness.testing import ScriptedModel
from tests.support.agents import echo, said, texts
from tests.support.spies import intercept, record_calls
from tests.support.waiting import logged, reaches, until
from world import Conflict, Corrupt, Invalid, NotFound, Unavailable

DAY = 86400
talker = Agent("talker", model=ScriptedModel(then=echo))


@workflow
async def done():
    return 1


@workflow
async def owner():
    await (await spawn(done, id="owned")).result()
    await wait_for_signal("never")


async def test_prune_spares_what_is_open_recent_owned_or_forked_from(runtime, world, clock):
    async with runtime(talker, done, owner) as running:
        await (await running.start(done, id="finished")).result(30)
        await logged(waiting := await running.start(owner, id="waiting"), "replied")
        await reaches(waiting, "waiting")
        await said(parent := await running.session(talker, id="parent"), "hello")
        await (await running.session(talker, id="delayed")).send("later", delay=9 * DAY)
        await reaches(await running.get("delayed"), "waiting")
    async with runtime(worker=False) as client:
        await (await client.session("talker", id="unread")).send("hello")
        clock.skip(2 * DAY)
        fork = await parent.fork(id="fork")
        uid = (await world.runs.get("parent")).uid
        for dry_run in (True, False):
            assert [run.id for run in await client.prune(older_than=DAY, dry_run=dry_run)] == [
                "finished",
                "parent",
            ]
        assert {run.id for run in await client.list()} == {
            "waiting",
            "owned",
            "delayed",
            "unread",
            "fork",
        }
        assert await texts(fork) == ["hello", "re: hello"]
        await fork.delete()
        with pytest.raises(NotFound):
            await world.events.read(uid)


async def test_a_message_that_races_a_prune_keeps_its_session(runtime, world, clock):
    async with runtime(talker) as running:
        await said(session := await running.session(talker), "hello")
    clock.skip(2 * DAY)
    turns = []

    async def sending_first(append, batch):
        if not turns:
            turns.append(await session.send("just in time"))
        await append(batch)

    intercept(world.events, "append", sending_first)
    async with runtime(worker=False) as client:
        assert await client.prune(older_than=DAY) == []
    async with runtime(talker):
        assert (await turns[0].result(30)).text == "re: just in time"


async def test_everything_stored_is_encrypted_and_keys_rotate(runtime, durable_world):
    old, new, world = new_key("old"), new_key("new"), durable_world
    stored = [
        record_calls(*each)
        for each in (
            (world.runs, "create"),
            (world.events, "append"),
            (world.streams, "append"),
            (world.queue, "send"),
        )
    ]
    for keys, text in ((old, "secret one"), (f"{new},{old}", "secret two")):
        async with runtime(talker, world=world, encryption_keys=keys) as running:
            session = await running.session(talker, id="s", context="secret tenant")
            turn = await session.send(text, key=text)
            assert "".join([chunk.text async for chunk in turn.stream()]) == f"re: {text}"
            assert await said(session, "secret one", key="secret one") == "re: secret one"
            assert len(await session.messages()) == 2 * len(keys.split(","))
    assert (all(stored), "secret" in repr(stored)) == (True, False)


@pytest.mark.parametrize(
    "wrong", ["", new_key("other"), new_key("right")], ids=["none", "other", "namesake"]
)
async def test_a_wrong_key_is_a_clear_error_and_spoils_nothing(
    runtime, world, clock, caplog, wrong
):
    right = new_key("right")
    async with runtime(talker, encryption_keys=right, worker=False) as client:
        turn = await (await client.session(talker, id="s")).send("hello")
    async with runtime(talker, encryption_keys=wrong) as running:
        with pytest.raises(Corrupt, match="key 'right'"):
            await running.session(talker, id="s")
        await until(lambda: "key 'right'" in caplog.text)
    clock.skip(600)
    assert (await world.runs.get("s")).last_seq == 0
    async with runtime(talker, encryption_keys=right):
        assert (await turn.result(30)).text == "re: hello"


async def test_an_encrypted_write_whose_reply_is_lost_is_stored_once(runtime, world):
    seen = []

    async def losing(append, *args):
        await append(*args)
        if args not in seen:
            seen.append(args)
            raise Unavailable("lost")

    intercept(world.events, "append", losing)
    intercept(world.streams, "append", losing)
    async with runtime(talker, encryption_keys=new_key("k")) as running:
        assert await said(session := await running.session(talker), "hello") == "re: hello"
        assert len(await logged(session, "intent")) == 1


async def test_a_malformed_key_is_not_shown(runtime):
    with pytest.raises(Invalid, match="32 bytes") as raised:
        await runtime(encryption_keys="name:hunter2").__aenter__()
    assert "hunter2" not in str(raised.value)


async def test_a_sender_that_finds_its_session_being_deleted_learns_that_it_was_kept(
    runtime, world
):
    async with runtime(talker) as running:
        await said(session := await running.session(talker), "hello")
    sending, sent = [], record_calls(world.queue, "send")

    async def sending_after(append, batch):
        await append(batch)
        if not sending:
            sending.append(asyncio.create_task(session.send("late")))
            await until(lambda: sent)

    intercept(world.events, "append", sending_after)
    with pytest.raises(Conflict, match="just been sent"):
        await session.delete()
    async with runtime(talker):
        assert (await (await sending[0]).result(30)).text == "re: late"


async def test_a_session_from_before_encryption_refuses_a_wrong_key_too(runtime):
    for keys in ("", new_key("right")):
        async with runtime(talker, encryption_keys=keys) as running:
            await said(await running.session(talker, id="s"), "hello")
    async with runtime(encryption_keys=new_key("wrong")) as client:
        with pytest.raises(Corrupt, match="'right'"):
            await client.session("talker", id="s")


async def ids_of(running):
    return {run.id for run in await running.list(limit=None)}


async def test_a_worker_deletes_what_is_past_its_retention_and_nothing_else(runtime, clock):
    @workflow
    async def foreign():
        return 1

    async with runtime(talker, done, owner, foreign) as running:
        for number in range(20):
            await (await running.start(done, id=f"old {number}")).result(30)
        await (await running.start(foreign, id="of another app")).result(30)
        await logged(waiting := await running.start(owner, id="waiting"), "replied")
        await reaches(waiting, "waiting")
        for id in ("quiet", "in use"):
            await said(await running.session(talker, id=id), "hello")
        clock.skip(2 * DAY)
        await said(await running.get("in use"), "still here")
        await (await running.start(done, id="young")).result(30)
    async with runtime(talker, done, owner, retention=DAY) as running:
        assert await running.drain(deadline=30)
        assert await ids_of(running) == {"of another app", "waiting", "owned", "in use", "young"}


async def test_a_running_worker_deletes_runs_as_they_come_of_age(runtime):
    async with runtime(done, retention=0.2) as running, runtime(done, retention=0.2):
        for _ in range(2):
            await running.start(done)

            async def is_empty():
                return not await ids_of(running)

            await until(is_empty)


async def test_retention_reads_one_page_however_many_runs_are_young(runtime, world):
    async with runtime(done) as running:
        for _ in range(350):
            await (await running.start(done)).result(30)
    listings = record_calls(world.runs, "list")
    async with runtime(done, retention=DAY) as running:
        assert await running.drain(deadline=30)
    assert sum(len(page.runs) for _, page in listings) == 100


async def test_retention_lists_all_its_definitions_at_once(runtime, world):
    listings = record_calls(world.runs, "list")
    async with runtime(talker, done, owner, retention=DAY) as running:
        assert await running.drain(deadline=30)
    asked = [query.definitions or [] for (query,), _ in listings]
    [names] = [each for each in asked if "deleting:workflow:done" in each]
    assert {"agent:talker", "workflow:done", "workflow:owner"} <= set(names)


@pytest.mark.parametrize("options", [{"retention": 0}, {"retention": DAY, "worker": False}])
def test_a_retention_that_cannot_be_meant_is_refused(runtime, options):
    with pytest.raises(Invalid, match="retention="):
        runtime(done, **options)
