"""Agents that call a workflow and each other, hand off, keep notes and fall back.

The model passes the mark of its turn's message to each tool, so that the tool knows which context
and which variables are due to it.
"""

import asyncio
import json
from contextvars import ContextVar

from harness import Agent, Memory, PossiblyRan, current_call, handoff, sleep, step, tool, workflow
from harness.models import Fallback, ModelError, ModelResponse, Text, ToolCall, Usage
from tests.simulation.app import outside
from tests.simulation.model import check_transcript
from tests.simulation.storage import marks_in
from tests.simulation.stories.story import story
from tests.simulation.trace import Promise

REQUEST = ContextVar("request", default=None)
SMALL, LARGE, UNANSWERED, RAISING = 50, 500, 13, 66
"""Amounts. The predicate lets only the small one through."""
TRANSFER = "transfer_to_"

memory = Memory("notes", by="tenant")


def check_surroundings(turn):
    current, message = current_call(), story().messages[turn]
    seen = current.context, current.message_context
    story().require(
        seen == (message.session, message.context),
        Promise.CONTEXT,
        f"a call for {turn} in {current.run_id} has the contexts {seen}",
    )
    story().require(
        REQUEST.get() == turn,
        Promise.CARRIED,
        f"a call for {turn} in {current.run_id} has the variable {REQUEST.get()}",
    )


async def is_large(turn: str, amount: int):
    await outside().take_time()
    check_surroundings(turn)
    if amount == RAISING:
        raise ConnectionError("The policy service is down.")
    return {SMALL: False, LARGE: True, UNANSWERED: None}[amount]


@tool(approval=is_large)
async def wire(turn: str, mark: str, amount: int) -> str:
    check_surroundings(turn)
    story().check_wire(mark, amount, current_call().approved_by)
    return await outside().act(f"wire {mark}", "never")


@step
async def deliver(turn: str, mark: str) -> str:
    check_surroundings(turn)
    story().note_child(mark)
    value = await outside().act(f"deliver {mark}", "never")
    story().answers[mark].append(value)
    return value


@workflow
async def errand(turn: str, mark: str) -> str:
    await sleep(0.2)
    try:
        return await deliver(turn, mark)
    except PossiblyRan:
        return "It possibly ran."


async def page(request):
    await outside().take_time()
    story().on_page(request)


class Planner:
    """A model of one agent, which calls tools at random and checks what it is sent."""

    def __init__(self, name, agent):
        self.name = name
        self._agent = agent

    async def respond(self, request, on_text):
        current, messages = current_call(), request.messages
        check_transcript(outside(), current.run_id, messages)
        asked = [marks_in(each.text) for each in messages if each.role == "user"]
        turn = asked[-1][0]
        check_surroundings(turn)
        if self._agent == "helper":
            story().note_child(asked[-1][1])
        else:
            story().check_history(turn, [marks[0] for marks in asked])
            self._check_who_answers(turn, messages)
        effects = outside().begin(current._call.id, "safe")
        if messages[-1].tool_results:
            pairs = zip(messages[-2].tool_calls, messages[-1].tool_results, strict=True)
            for call, result in pairs:
                story().check_result(turn, call, result)
        await asyncio.sleep(story().rng.random() * 0.1)
        if self.name == "primary" and story().chance(0.25):
            story().failed_turns.add((current.run_id, turn))
            raise ModelError("It is overloaded.", retryable=True)
        text = f"{outside().finish(effects)} {self.name}"
        if self._agent == "helper":
            story().answers[asked[-1][1]].append(text)
        calls = [_call(turn, name) for name in _choose(request)]
        return ModelResponse((Text(text), *calls), Usage(1, 1))

    def _check_who_answers(self, turn, messages):
        run, require = current_call().run_id, story().require
        in_charge, has_standby_answered, transfers = "front", False, {}
        for message in messages:
            if message.role == "user":
                has_standby_answered = False
            elif message.text.endswith("standby"):
                has_standby_answered = True
            transfers |= {call.id: call.name for call in message.tool_calls}
            for result in message.tool_results:
                if transfers[result.call_id].startswith(TRANSFER) and not result.is_error:
                    in_charge = transfers[result.call_id].removeprefix(TRANSFER)
                    has_standby_answered = False
        require(
            in_charge == self._agent,
            Promise.HANDOFF,
            f"{self._agent} answers in {run}, which is with {in_charge}",
        )
        if self.name == "primary":
            detail = f"{run} went back to its first model within {turn}"
            require(not has_standby_answered, Promise.FALLBACK, detail)
        elif self.name == "standby":
            detail = f"{run} asks its second model in {turn}, and the first has not failed"
            require((run, turn) in story().failed_turns, Promise.FALLBACK, detail)


def _choose(request):
    if not story().chance(0.85 if request.messages[-1].role == "user" else 0.3):
        return []
    offered = [spec.name for spec in request.tools if spec.name != "forget"]
    return story().rng.sample(offered, min(len(offered), story().rng.randint(1, 2)))


def _call(turn, name):
    # A note is rightly seen by the forks of its writer, so its mark belongs to no run.
    mark = outside().mark(None if name == "remember" else current_call().run_id)
    arguments = {}
    match name:
        case "wire":
            amount = story().rng.choice([SMALL, LARGE, LARGE, UNANSWERED, RAISING])
            story().amounts[mark] = amount
            arguments = {"turn": turn, "mark": mark, "amount": amount}
        case "errand":
            arguments = {"turn": turn, "mark": mark}
        case "helper":
            arguments = {"task": f"{turn} {mark}"}
        case "remember":
            story().note_owners[mark] = story().messages[turn].tenant
            arguments = {"key": mark, "text": "noted"}
    return ToolCall(mark, name, json.dumps(arguments))


helper = Agent("helper", model=Planner("helper", "helper"), tools=[wire], on_approval=page)
_TOOLS = [wire, errand, helper, *memory.tools]
back = Agent(
    "back", model=Planner("back", "back"), tools=[*_TOOLS, handoff("front")], on_approval=page
)
front = Agent(
    "front",
    model=Fallback(Planner("primary", "front"), Planner("standby", "front")),
    tools=[*_TOOLS, handoff(back)],
    on_approval=page,
)
