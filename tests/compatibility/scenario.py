"""Leaving runs open in a World, and finishing them."""

import asyncio

from opentelemetry.sdk.trace import TracerProvider

from harness import Ancestor, Runtime
from harness.telemetry import Telemetry
from tests.compatibility import app
from tests.support.agents import failure, pending, said, texts
from tests.support.waiting import reaches, until


async def leave_open(world):
    app.hangs[:] = ["cut off"]
    traced = Telemetry(tracer_provider=TracerProvider())
    async with Runtime(
        *app.DEFINITIONS, world=world, poll=0.02, grace=0, telemetry=traced
    ) as runtime:
        await reaches(await runtime.start(app.parent, id="parent"), "waiting")
        await reaches(await runtime.run("child"), "waiting")
        root = await runtime.session(app.agent, id="root", labels={"team": "a"})
        await said(root, "sh echo kept > file")
        await root.compact(timeout=60)
        fork = await root.fork(id="fork")
        await root.delete()
        await fork.send("split", key="open")
        await pending(fork)
        one = await runtime.entity(app.counter, "counter")
        await asyncio.gather(*(one.execute(1, key=str(number)) for number in range(120)))
        await one.fork(id="counter-fork")
        await runtime.start(app.child, "cut off", id="cut-off")
        await until(lambda: {"cut off", "counter-fork 120", "counter 120"} <= set(app.effects))
        await runtime.drain(deadline=2)
    async with Runtime(world=world, worker=False, encryption_keys=app.KEYS) as client:
        await (await client.session("agent", id="secret")).send("unread", key="open")


async def finish(world):
    app.hangs.clear()
    app.effects.clear()
    async with Runtime(
        *app.DEFINITIONS, world=world, poll=0.02, encryption_keys=app.KEYS
    ) as runtime:
        await (await runtime.run("child")).signal("go", 7)
        assert await (await runtime.run("parent")).result(60) == (app.VALUE, 7)
        assert (await failure(await runtime.run("cut-off"))).type == "PossiblyRan"
        fork = await runtime.get("fork")
        [request] = await fork.approvals()
        await fork.approve(request.call_id)
        assert "paid 5" in (await (await fork.turn("open")).result(60)).text
        assert await said(fork, "sh cat file") == "kept\n"
        assert (await texts(fork, full=True))[0] == "sh echo kept > file"
        assert ([each.id for each in await fork.ancestry()], (await fork.info()).labels) == (
            ["root"],
            {"team": "a"},
        )
        assert (
            await (await (await runtime.get("secret")).turn("open")).result(60)
        ).text == "re: unread"
        one = await runtime.entity(app.counter, "counter-fork")
        assert ((await one.execute(5)).seq, await one.state()) == (121, 125)
        assert await one.ancestry() == [Ancestor("counter", 120)]
        assert (await (await runtime.entity(app.counter, "counter")).execute(1, key="3")).seq <= 120
        assert await runtime.drain(deadline=60)
        assert await runtime.list(status="blocked") == []
        assert (await runtime.find_damage()).damaged == {}
    assert sorted(set(app.effects) - {"scheduled"}) == ["counter-fork 121", "pay"]
