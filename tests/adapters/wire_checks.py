"""What must get through to the model, over each of the APIs that a program speaks."""

import json
import sys
from itertools import groupby
from operator import itemgetter

import pytest

from harness import Runtime, tool
from harness.models import Image
from tests.support.model_server import Call, Reply, messages_api
from tests.support.model_server.images import png
from tests.support.model_server.messages_cache import blocks_of
from tests.support.waiting import events_of


@tool
async def forecast(place: str, days: int = 1) -> str:
    """Forecast the weather."""
    return f"fog at {place} for {days}"


def join_repeated_roles(monkeypatch):
    """Have the model server join consecutive messages of one role, as Anthropic does."""
    check = messages_api.check

    def joining(body, server):
        joined = [
            {
                "role": role,
                "content": [block for each in group for block in blocks_of(each["content"])],
            }
            for role, group in groupby(body["messages"], itemgetter("role"))
        ]
        check({**body, "messages": joined}, server)

    monkeypatch.setattr(messages_api, "check", joining)


class WireChecks:
    """For a `ProgramSuite`."""

    ends_turn_at_a_cut_off_call = False
    """Whether the next prompt then follows the call's error, with no reply between them."""

    def read(self, path):
        raise NotImplementedError

    def serve(self, rig, monkeypatch, **options):
        agent = sys.modules[type(self).__module__].make("coder", **options)
        rig.server.install(monkeypatch, rig.workers.folder)
        return Runtime(agent, world=rig.client.world, poll=0.05)

    @pytest.mark.parametrize("provider", ["anthropic", "openai", "openai-chat"])
    async def test_images_instructions_tools_and_their_failures_reach_the_model(
        self, rig, monkeypatch, provider
    ):
        calls = [
            self.read("/workspace/absent"),
            Call("forecast", {"place": "Skerry"}),
            Call("forecast", {"days": "many"}),
            Call("unheard_of"),
            Call(self.shell_tool, {"wrong": 1}),
            self.shell("echo unique-$((6*7)); exit 3"),
        ]
        rig.server.script(Reply(*calls), "Done.", "Again.")
        image, options = Image(png(3)), {"tools": [forecast], "instructions": "Keep the light."}
        async with self.serve(rig, monkeypatch, model=f"{provider}/m", **options) as runtime:
            session = await runtime.session("coder")
            assert (
                await (await session.send("Look\u2028here", images=[image])).result(120)
            ).text == "Done."
            results = (await session.messages())[-2].tool_results
            assert (await (await session.send("Once more")).result(120)).text == "Again."
        assert [each.is_error for each in results[:3]] == [True, False, True]
        words = "absent", "fog", "days", "unheard_of", "command", "unique-42"
        assert [
            each.content
            for each, word in zip(results, words, strict=True)
            if word not in each.content
        ] == []
        for request in rig.server.requests[1:]:
            sent = json.dumps(request.body)
            wanted = (
                image.base64,
                "Keep the light.",
                "fog at Skerry for 1",
                "unique-42",
                '"required": ["place"]',
            )
            assert [each for each in wanted if each not in sent] == []

    async def test_a_turn_that_ends_badly_does_not_spoil_the_next(self, rig, monkeypatch):
        # A program may leave a refusal out of its history.
        join_repeated_roles(monkeypatch)
        rig.server.script(
            Reply("Cut sh", stop="length"), Reply("I will not.", stop="refusal"), "Fine."
        )
        async with self.serve(rig, monkeypatch) as runtime:
            session = await runtime.session("coder")
            for text in ("One", "Two"):
                await session.send(text)
            assert (await (await session.send("Three")).result(120)).text == "Fine."
        assert len(rig.server.requests) == 3

    @pytest.mark.parametrize("stop", ["server_timeout", "length"])
    async def test_a_reply_that_is_not_complete_runs_no_tool(self, rig, monkeypatch, stop):
        if stop == "length" and self.ends_turn_at_a_cut_off_call:
            join_repeated_roles(monkeypatch)
        rig.server.script(Reply(self.shell("touch made"), stop=stop))
        rig.server.then = "Fine."
        async with self.serve(rig, monkeypatch) as runtime:
            session = await runtime.session("coder")
            await session.send("One")
            assert (await (await session.send("Two")).result(120)).text == "Fine."
            assert list(await session.files()) == []
        assert {event.data["kind"] for event in await events_of(session, "intent")} == {"model"}

    async def test_the_mirror_does_not_grow_with_each_update_of_a_running_tool(
        self, rig, monkeypatch
    ):
        sizes, export = [], self.conversation.export

        async def measured(conversation):
            sizes.append(len(exported := await export(conversation)))
            return exported

        monkeypatch.setattr(self.conversation, "export", measured)
        rig.server.script(
            Reply(self.shell("for n in $(seq 100); do printf '%0199d\\n' $n; sleep 0.02; done")),
            "Done.",
        )
        async with self.serve(rig, monkeypatch) as runtime:
            session = await runtime.session("coder")
            await (await session.send("Go")).result(120)
        assert len(await events_of(session, "mirrored")) == 1
        assert 20_000 < sizes[0] < 80_000
