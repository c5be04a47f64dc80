"""SIGKILL before, inside and after every call. Effects are counted in a file, outside the log."""

import signal

import pytest

from tests.support.waiting import events_of

BOUNDARIES = ["before_intent", "after_intent", "inside", "after_effect", "after_result"]
EFFECT_WITHOUT_RESULT = {"inside", "after_effect"}
INTENT_WITHOUT_RESULT = {"after_intent", *EFFECT_WITHOUT_RESULT}


async def kill_and_replace(workers, point):
    assert await workers.exit_code(workers.start(KILL_AT=point)) == -signal.SIGKILL
    workers.start()


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("victim", ["export", "notify"])
async def test_workflow(client, workers, victim, boundary):
    run = await client.start("publish", "report-v3")
    await run.signal("go", True)
    await kill_and_replace(workers, f"{boundary}:{victim}:1")

    uncertain = victim == "notify" and boundary in INTENT_WITHOUT_RESULT
    assert await run.result(60) == ("check whether it was sent" if uncertain else "sent")
    exports = workers.effects("export")
    assert len(exports) == (2 if victim == "export" and boundary in EFFECT_WITHOUT_RESULT else 1)
    assert len({effect["key"] for effect in exports}) == 1
    sent = [] if (victim, boundary) == ("notify", "after_intent") else ["/exports/report-v3"]
    assert [effect["path"] for effect in workers.effects("notify")] == sent


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize(
    "victim", ["scripted:1", "look_up:1", "scripted:2", "refund:1", "scripted:3"]
)
async def test_agent_turn(client, workers, victim, boundary):
    session = await client.session("support")
    turn = await session.send("Refund o-1")
    await kill_and_replace(workers, f"{boundary}:{victim}")
    reply = await turn.result(60)

    def times(call):
        return 2 if call == victim and boundary in EFFECT_WITHOUT_RESULT else 1

    if victim == "refund:1" and boundary in INTENT_WITHOUT_RESULT:
        assert "possibly ran" in reply.text
    else:
        assert reply.text == "refunded"
    assert len(workers.effects("refund")) == (
        0 if (victim, boundary) == ("refund:1", "after_intent") else 1
    )
    assert len(workers.effects("look_up")) == times("look_up:1")
    assert len({effect["key"] for effect in workers.effects("look_up")}) == 1
    billed = [effect["number"] for effect in workers.effects("scripted")]
    assert billed == [number for number in (1, 2, 3) for _ in range(times(f"scripted:{number}"))]

    shown = []
    async for chunk in turn.stream():
        if chunk.type == "rewind":
            shown.pop()
        elif chunk.type == "text" and shown and isinstance(shown[-1], str):
            shown[-1] += chunk.text
        else:
            shown.append(chunk.text if chunk.type == "text" else (chunk.type, chunk.tool))
    tools = [(mark, tool) for tool in ("look_up", "refund") for mark in ("tool_start", "tool_end")]
    assert shown == ["Let me look.", *tools, reply.text]


async def test_a_takeover_is_in_the_log(client, workers):
    run = await client.start("publish", "report-v3")
    await run.signal("go")
    await kill_and_replace(workers, "inside:notify:1")
    await run.result(60)
    first, second = await events_of(run, "claimed")
    assert (first.data["takeover"], second.data["takeover"]) == (False, True)
    assert first.token < second.token
    assert first.data["worker"] != second.data["worker"]
