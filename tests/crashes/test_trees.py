import json
import random
from collections import Counter

from tests.support.agents import failure, said
from tests.support.waiting import events_of, until


async def test_fifty_sub_tasks_on_three_workers_that_are_killed_at_random(client, workers):
    chance, running = random.Random(), [workers.start("tests.crashes.trees") for _ in range(3)]
    session = await client.session("lead")
    turn = await session.send("fan out")
    for progress in sorted([1, *chance.sample(range(2, 35), 5)]):
        await until(lambda: len(workers.effects("work")) >= progress)  # noqa: B023
        running.pop(chance.randrange(3)).kill()
        running.append(workers.start("tests.crashes.trees"))
    entries = json.loads((await turn.result(120)).text)

    assert [entry["task"] for entry in entries] == [str(number) for number in range(50)]
    effects = Counter(effect["item"] for effect in workers.effects("work"))
    for entry in entries:
        if entry["answer"] == entry["task"]:
            assert effects[entry["task"]] == 1
        else:
            assert ("possibly ran" in entry["answer"], effects[entry["task"]] <= 1) == (True, True)
    assert (len(await session.children()), len(await events_of(session, "replied"))) == (50, 50)


async def test_a_cancel_from_another_process_after_five_chunks(client, workers):
    workers.start("tests.crashes.trees")
    session = await client.session("endless")
    turn, seen = await session.send("count"), []
    async for chunk in turn.stream():
        seen.append(chunk.text)
        if len(seen) == 5:
            await session.cancel()
    assert (await failure(turn)).partial == "".join(seen)
    assert len(workers.effects("stopped")) == 1
    assert [(each.text, each.interrupted) for each in await session.messages()][1] == (
        "".join(seen),
        True,
    )
    assert await said(session, "and now?") == "Stopped."


async def test_the_turn_completes_when_its_reader_goes_away_and_its_worker_gets_sigterm(
    client, workers
):
    worker = workers.start(LEASE=3600)
    turn = await (await client.session("talker")).send("hi")
    async for _ in turn.stream():
        break
    worker.terminate()
    await until(lambda: "Stopping" in workers.log())
    workers.open_gate("lo")
    assert await workers.exit_code(worker) == 0
    assert (await turn.result(60)).text == "Hello"
