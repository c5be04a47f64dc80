"""People send files to an agent, whose tool returns one too, and whose output has a type."""

import json
from collections import defaultdict
from dataclasses import dataclass

from harness import Agent, File, TurnFailed, current_call, tool
from harness.log.events import Input
from harness.models import ModelResponse, Text, ToolCall, Usage
from harness.models.files import files_in
from tests.simulation.app import outside
from tests.simulation.clients import insist
from tests.simulation.storage import marks_in
from tests.simulation.stories.story import Story, story
from tests.simulation.trace import Promise

SECRET = "confidential"
"""Every message, file and reply has this word."""
MAX_REPLIES = 3
MISFIT = f"It is {SECRET}."


@dataclass
class Verdict:
    turn: str
    proof: str


def document(name):
    return File(b"%PDF-\xff\x00" + f"{SECRET} {name}".encode(), name=f"{name}.pdf")


@tool(replay="safe")
async def fetch(mark: str) -> list:
    story().note_body(mark)
    return [await outside().act(f"fetch {mark}", "safe"), document(f"annex {mark}")]


class Assessor:
    """It fetches an annex, gives as many wrong replies as the story says, and then a right one."""

    name = "assessor"

    def takes_file(self, file):
        return True

    async def respond(self, request, on_text):
        mark = current_call().message_context
        story().note_body(mark)
        story().check_request(mark, request)
        on_text(SECRET)
        value = await outside().act(current_call()._call.id, "safe")
        first = max(index for index, each in enumerate(request.messages) if mark in each.text)
        replies = sum(each.role == "assistant" for each in request.messages[first:])
        parts = (Text(MISFIT + value),)
        if replies == 0:
            parts = (Text(value), ToolCall(value, "fetch", json.dumps({"mark": mark})))
        elif replies > story().misfits[mark]:
            story().verdicts[mark].append(Verdict(mark, value))
            parts = (Text(json.dumps({"turn": mark, "proof": value})),)
        return ModelResponse(parts, story().usage(value))


assessor = Agent("assessor", model=Assessor(), tools=[fetch], output=Verdict)


class Documents(Story):
    served = (assessor,)

    def begin(self):
        self.misfits = {}
        """How many replies that do not fit the model gives in each turn."""
        self.verdicts = defaultdict(list)
        self._sent = defaultdict(list)
        for number in range(2):
            self.clients.spawn(f"case-{number}", self._submit)

    def note_body(self, mark):
        """Note that a call of this turn starts."""

    def usage(self, value):
        """Return the usage of the model call that ends with this value."""
        return Usage(1, 1)

    async def _submit(self, id):
        session = await insist(self.runtime.session, assessor, id=id)
        for _ in range(2):
            mark = self.outside.mark(id)
            self.misfits[mark] = self.rng.choice([0, 0, 1, 2, MAX_REPLIES])
            self._sent[id].append(mark)
            options = {"key": mark, "context": mark, "files": [document(mark)]}
            turn = await insist(session.send, f"{SECRET} {mark}", **options)
            self.clients.acknowledge(id, Input, f"turn='{mark}'")
            self.clients.spawn(id, self._await_verdict, turn)
            await self.clients.think()

    def check_request(self, mark, request):
        sent = self._sent[current_call().run_id]
        due = []
        for each in sent[: sent.index(mark) + 1]:
            due += [document(each), document(f"annex {each}")]
        if mark in marks_in(request.messages[-1].text):
            due.pop()
        given = files_in(request.messages)
        self.require(given == due, Promise.ATTACHMENT, f"{mark} is given {given}, and not {due}")
        fields = list((request.output_schema or {}).get("properties", ()))
        self.require(fields == ["turn", "proof"], Promise.OUTPUT, f"{mark} asks for {fields}")

    async def _await_verdict(self, id, turn):
        is_hopeless = self.misfits[turn.id] >= MAX_REPLIES
        try:
            output = (await insist(turn.result)).output
        except TurnFailed as error:
            self.count("invalid output")
            is_due = is_hopeless and error.type == "InvalidOutput"
            self.require(is_due, Promise.OUTPUT, f"{turn.id} of {id} failed: {error}")
        else:
            is_due = not is_hopeless and output in self.verdicts[turn.id]
            self.require(is_due, Promise.OUTPUT, f"{turn.id} of {id} has the output {output}")
