import asyncio
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from harness import Agent, TurnFailed, Usage, current_call, tool
from harness.models import ModelError, ModelResponse, Opaque, Text, ToolCall
from harness.testing import ScriptedModel, call
from tests.support.waiting import events_of, forever, logged, reaches, until
from world import Conflict, Invalid, NotFound


def results(request):
    return " | ".join(result.content for result in request.messages[-1].tool_results)


async def reply_of(runtime, agent, **options):
    async with runtime(agent) as running:
        return await (await (await running.session(agent, **options)).send("Go")).result(30)


@tool(replay="safe")
async def add(a: int, b: int = 1) -> int:
    return a + b


async def test_a_turn_with_a_tool(runtime):
    agent = Agent(
        "a",
        model=(model := ScriptedModel(call("add", a=2, b=3), results)),
        instructions="Add.",
        tools=[add],
    )
    async with runtime(agent) as running:
        session = await running.session(agent)
        assert await session.status() == "idle"
        reply = await (await session.send("2 + 3?")).result(30)
        assert (reply.text, reply.usage) == ("5", Usage(1 + 3, 2))
        assert [message.role for message in await session.messages()] == [
            "user",
            "assistant",
            "tool",
            "assistant",
        ]
        assert (await session.events(after=reply.seq - 1))[0].type == "turn_ended"
        assert await session.status() == "idle"
    assert (model.requests[0].instructions, model.requests[0].tools) == ("Add.", [add.spec])


async def test_turns_queue_in_order_and_each_has_its_own_reply(runtime):
    agent = Agent("a", model=ScriptedModel(then=lambda request: request.messages[-1].text.upper()))
    async with runtime(agent) as running:
        session = await running.session(agent)
        turns = [await session.send(text) for text in ("a", "b\0\ud800", "c")]
        replies = await asyncio.gather(*(turn.result(30) for turn in [*turns, *turns]))
        assert [reply.text for reply in replies] == ["A", "B\0\ud800", "C"] * 2
        assert [reply.usage.input_tokens for reply in replies] == [1, 3, 5] * 2


async def test_the_same_key_is_the_same_turn(runtime):
    agent = Agent("a", model=(model := ScriptedModel("first", "second")))
    async with runtime(agent) as running:
        session = await running.session(agent, id="s")
        first = await (await session.send("Hi", key="k" * 200)).result(30)
        await (await session.send("More")).result(30)
        session = await running.session(agent, id="s")
        assert await (await session.send("Hi", key="k" * 200)).result(30) == first
        assert await (await session.turn("k" * 200)).result(30) == first
        with pytest.raises(Conflict):
            await session.send("Other", key="k" * 200)
        with pytest.raises(NotFound):
            await session.turn("unknown")
        with pytest.raises(Invalid, match="some text"):
            await session.send(" ")
    assert len(model.requests) == 2


async def test_parallel_calls_are_journalled_alone(runtime):
    starts = []

    @tool
    async def mail(to: str) -> str:
        starts.append(to)
        return "sent" if to == "quick" else await forever()

    agent = Agent(
        "a",
        model=ScriptedModel([call("mail", to="slow"), call("mail", to="quick")], results),
        tools=[mail],
    )
    async with runtime(agent) as running:
        session = await running.session(agent, id="s")
        await session.send("Go", key="k")
        await logged(session, "result", 2)
        assert [result.is_error for result in (await session.messages())[-1].tool_results] == [
            True,
            False,
        ]
    async with runtime(agent) as running:
        reply = await (await (await running.session(agent, id="s")).turn("k")).result(30)
    assert (reply.text.startswith("This call possibly ran"), reply.text.endswith(" | sent")) == (
        True,
        True,
    )
    assert starts == ["slow", "quick"]


@pytest.mark.parametrize(
    ("asked", "told"),
    [
        (
            call("add", a="two"),
            "InvalidCall: Invalid arguments for add. a: Input should be a valid integer",
        ),
        (call("add", a=1, c=2), "InvalidCall: Invalid arguments for add. c: Extra inputs"),
        (
            ToolCall("x", "add", '{"a": '),
            "InvalidCall: Invalid arguments for add. arguments: Invalid JSON",
        ),
        (call("sum"), "InvalidCall: There is no tool named 'sum'. The tools are: add, odd."),
        (call("odd", how="raise"), "KeyError: 'missing'"),
        (
            call("odd", how="object"),
            "Unencodable: The tool 'odd' ran, but its result cannot be stored",
        ),
        (
            call("odd", how="huge"),
            "Unencodable: The tool 'odd' ran, but its result cannot be stored",
        ),
    ],
)
async def test_errors_go_back_to_the_model(runtime, asked, told):
    ran = []

    @tool(replay="safe")
    def odd(how: str):
        ran.append(how)
        return object() if how == "object" else "x" * 2**26 if how == "huge" else {}["missing"]

    model = ScriptedModel(asked, results)
    assert (await reply_of(runtime, Agent("a", model=model, tools=[add, odd]))).text.startswith(
        told
    )
    assert model.requests[-1].messages[-1].tool_results[0].is_error
    assert len(ran) == (asked.name == "odd")


async def test_repeated_provider_ids_are_separate_calls(runtime):
    model = ScriptedModel(
        [ToolCall("same", "add", '{"a": 1}'), ToolCall("same", "add", '{"a": 2}')], results
    )
    assert (await reply_of(runtime, Agent("a", model=model, tools=[add]))).text == "2 | 3"


async def test_the_cap_on_model_calls_fails_the_turn_and_not_the_session(runtime):
    model = ScriptedModel(*[call("add", a=1)] * 3, "Done")
    agent = Agent("a", model=model, tools=[add], max_model_calls=3)
    async with runtime(agent) as running:
        session = await running.session(agent)
        turn = await session.send("Go")
        with pytest.raises(TurnFailed, match="max_model_calls=3"):
            await turn.result(30)
        assert [chunk.type async for chunk in turn.stream()] == ["tool_start", "tool_end"] * 3
        assert (await (await session.send("And?")).result(30)).text == "Done"


async def test_a_rate_limit_is_waited_out_with_no_worker(runtime, clock):
    def limited(request):
        return (
            ModelError("Slow down", retryable=True, retry_after=600)
            if current_call().attempt == 1
            else "Hello"
        )

    agent = Agent("a", model=ScriptedModel(limited))
    async with runtime(agent) as running:
        session = await running.session(agent, id="s")
        await session.send("Hi", key="k")
        await reaches(session, "waiting")
    clock.skip(601)
    async with runtime(agent) as running:
        assert (
            await (await (await running.session(agent, id="s")).turn("k")).result(30)
        ).text == "Hello"


async def test_input_that_the_provider_rejects_does_not_poison_the_session(runtime):
    @tool
    async def dump() -> str:
        return "x" * 50_000

    def picky(request):
        if len(str(request.messages)) > 20_000:
            return ModelError("Too long", rejected=True)
        return call("dump") if request.messages[-1].text == "Dump" else "Fine"

    agent = Agent("a", model=ScriptedModel(then=picky), tools=[dump])
    async with runtime(agent) as running:
        session = await running.session(agent)
        for text in ("y" * 50_000, "Dump"):
            with pytest.raises(TurnFailed, match="Too long"):
                await (await session.send(text)).result(30)
        assert (await (await session.send("Hi")).result(30)).text == "Fine"
        assert len((await events_of(session, "input"))[0].data["text"]) == 50_000


async def test_model_instructions_and_tools_may_depend_on_the_context(runtime):
    model = ScriptedModel(
        then=lambda request: f"{request.instructions} {[spec.name for spec in request.tools]}"
    )
    agent = Agent(
        "a",
        model=lambda context: model,
        instructions=lambda context: context["tenant"],
        tools=lambda context: [add] if context["tenant"] == "acme" else [],
    )
    assert (
        await reply_of(runtime, agent, id="s", context={"tenant": "acme"})
    ).text == "acme ['add']"
    assert (await reply_of(runtime, agent, id="s")).text == "acme ['add']"
    assert (await reply_of(runtime, agent, context={"tenant": "other"})).text == "other []"
    with pytest.raises(Conflict, match="another context"):
        await reply_of(runtime, agent, id="s", context={"tenant": "other"})
    with pytest.raises(TurnFailed, match="tenant"):
        await reply_of(runtime, agent, context={})


async def test_changing_the_agent_in_mid_turn_never_blocks(runtime):
    started = []

    @tool(replay="safe")
    async def old() -> None:
        started.append(1)
        await forever()

    async with runtime(
        agent := Agent("a", model=ScriptedModel(call("old")), tools=[old])
    ) as running:
        await (await running.session(agent, id="s")).send("Go", key="k")
        await until(lambda: started)
    async with runtime(
        agent := Agent("a", model=ScriptedModel(then=results), instructions="New")
    ) as running:
        assert (
            "possibly ran"
            in (await (await (await running.session(agent, id="s")).turn("k")).result(30)).text
        )


async def test_opaque_blocks_come_back_intact(runtime):
    parts = (
        Opaque(
            "scripted", {"type": "thinking", "thinking": "", "signature": "s", "$odd": ["$list"]}
        ),
        Text("Hi"),
    )
    agent = Agent("a", model=(model := ScriptedModel(ModelResponse(parts), "Again")))
    for _ in range(2):
        await reply_of(runtime, agent, id="s")
    assert model.requests[-1].messages[1].parts == parts


class Address(BaseModel):
    city: str


def test_the_schema_comes_from_the_signature_and_docstring():
    @tool
    def ship(
        to: Address,
        schema: Literal["air", "sea"],
        kilos: Annotated[int, Field(gt=0)] = 1,
        n: int = Field(2),
    ):
        """Ship a parcel.

        Args:
            schema: How it travels.
        """

    properties = ship.spec.parameters["properties"]
    assert (ship.spec.description, ship.spec.parameters["required"]) == (
        "Ship a parcel.",
        ["to", "schema"],
    )
    assert properties["schema"] == {
        "description": "How it travels.",
        "enum": ["air", "sea"],
        "type": "string",
    }
    assert properties["kilos"] == {"default": 1, "exclusiveMinimum": 0, "type": "integer"}
    assert ship.resolve('{"to": {"city": "Oslo"}, "schema": "air"}', None).values == {
        "to": Address(city="Oslo"),
        "schema": "air",
        "kilos": 1,
        "n": 2,
    }


def needs_a_lock(lock: asyncio.Lock):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Agent("a", model="gpt"), "anthropic/NAME"),
        (lambda: Agent("a", model=ScriptedModel(), tools=[print]), "put @tool on it"),
        (lambda: Agent("a", model=ScriptedModel(), tools=add), "list of tools"),
        (
            lambda: Agent("a", model=ScriptedModel(), tools=[add, tool(name="add")(results)]),
            "two tools",
        ),
        (lambda: tool(lambda: None), "refuse the tool name"),
        (lambda: tool(name="t")(lambda *args: None), "by name"),
        (lambda: tool(needs_a_lock).spec, "no JSON Schema"),
    ],
)
def test_wrong_definitions(make, message):
    with pytest.raises(Invalid, match=message):
        make()
