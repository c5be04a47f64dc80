"""The real `opencode acp`, against the strict model server."""

import asyncio
import json
import sys

import pytest

from conformance.servers import npm
from harness import Runtime
from harness.adapters.acp import acp_agent
from harness.models import Message, Text, Usage
from tests.adapters.isolated import asked, eventually, others, results, run_isolated
from tests.support.agents import ACP_AGENT, failure
from tests.support.model_server import KEY, Call, ModelServer, Reply
from tests.support.waiting import written
from world import Invalid

OFF = (
    "AUTOUPDATE MODELS_FETCH DEFAULT_PLUGINS LSP_DOWNLOAD CLAUDE_CODE EXTERNAL_SKILLS "
    "PROJECT_CONFIG"
)


def opencode(home, program, url, **options):
    model = {"tool_call": True, "limit": {"context": 100_000, "output": 4000}}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
    }
    config = {
        "model": "mock/m",
        "enabled_providers": ["mock"],
        "provider": {"mock": provider | {"models": {"m": model}}},
    }
    config |= {"snapshot": False, "lsp": False, "formatter": False, "share": "disabled"}
    config |= {"permission": {"bash": "ask"}, "agent": {"title": {"disable": True}}}
    # Or it would try to install this package.
    seeded, needs = home / ".config/opencode", {"dependencies": {"@opencode-ai/plugin": "1.19.5"}}
    (seeded / "node_modules").mkdir(parents=True, exist_ok=True)
    (seeded / "package.json").write_text(json.dumps(needs))
    (seeded / "package-lock.json").write_text(json.dumps({"packages": {"": needs}}))
    (home / "work").mkdir(exist_ok=True)
    env = {f"OPENCODE_DISABLE_{name}": "1" for name in OFF.split()}
    env |= {
        "HOME": str(home),
        "PATH": "/usr/bin:/bin",
        "OPENCODE_CONFIG_CONTENT": json.dumps(config),
    }
    return acp_agent("coder", [program, "acp"], cwd=home / "work", env=env, **options)


def bash(command):
    return Call("bash", {"command": command, "description": "Run it"})


async def turns(home, program):
    with ModelServer() as server:
        note = home / "work/note"
        server.script(
            Reply("Working.", bash("echo dusk | tee note")),
            Reply("Reading.", Call("read", {"filePath": str(note)})),
        )
        server.script(
            "First reply.",
            Reply("Trying.", bash("touch denied")),
            Reply("Waiting.", bash("touch began; sleep 300")),
        )
        async with Runtime(opencode(home, program, server.url), poll=0.05) as runtime:
            session = await runtime.session("coder")
            turn = await session.send("Begin")
            request = await asked(session, turn)
            assert (request.tool, request.arguments["command"], note.exists()) == (
                "bash",
                "echo dusk | tee note",
                False,
            )
            await session.approve(request.call_id)
            assert (
                "".join([chunk.text async for chunk in turn.stream()])
                == "Working.Reading.First reply."
            )
            reply = await turn.result(60)
            assert (reply.text, reply.usage.output_tokens) == ("First reply.", 5)
            assert [
                call.name for message in await session.messages() for call in message.tool_calls
            ] == [
                "bash",
                "read",
            ]
            assert ["dusk" in result.content for result in await results(session)] == [True, True]
            assert others() == []

            turn = await session.send("Go on")
            await session.deny((await asked(session, turn)).call_id)
            assert (await turn.result(60)).text == ""
            assert "First reply." in json.dumps(server.requests[-1].transcript)
            assert not (home / "work/denied").exists()
            assert "a fork cannot go on" in str(
                await failure(await (await session.fork()).send("Or else"))
            )

            turn = await session.send("Wait")
            await session.approve((await asked(session, turn)).call_id)
            await eventually((home / "work/began").exists)
            await turn.cancel()
            assert "cancelled" in str(
                (await asyncio.gather(turn.result(60), return_exceptions=True))[0]
            )
            assert ("possibly ran" in (await results(session))[-1].content, others()) == (True, [])
        assert (len(server.requests), server.refusals) == (5, [])


async def worker(home, program):
    await Runtime(
        opencode(home, program, (home / "url").read_text(), approval=False), lease=4, poll=0.05
    ).serve()


async def crash(home, program):
    effects = home / "work/effects"
    with ModelServer(
        Reply("Trying.", bash("echo once >> effects; sleep 3")), "Back again."
    ) as server:
        (home / "url").write_text(server.url)
        arguments = (
            "-m",
            "tests.adapters.isolated",
            "tests.adapters.test_acp",
            "worker",
            home,
            program,
        )
        async with Runtime(worker=False) as client:
            turn = await (session := await client.session("coder")).send("Begin at dusk")
            process = await asyncio.create_subprocess_exec(sys.executable, *arguments)
            await eventually(written(effects))
            process.kill()
            await process.wait()
            await eventually(lambda: not others())
            async with Runtime(opencode(home, program, server.url), poll=0.05):
                assert "the rest of this turn is not known" in str(await failure(turn))
                assert "possibly ran" in (await results(session))[0].content
                assert (await (await session.send("Go on")).result(90)).text == "Back again."
        assert "Begin at dusk" in json.dumps(server.requests[-1].transcript)
        assert (effects.read_text(), len(server.requests), server.refusals) == ("once\n", 2, [])


async def exiting(home):
    command = [sys.executable, "-c", "import sys; input(); sys.exit('Log in first.')"]
    async with Runtime(acp_agent("coder", command, cwd=home)) as runtime:
        assert "Log in first." in str(
            await failure(await (await runtime.session("coder")).send("Begin"))
        )
    with pytest.raises(Invalid, match="Cannot find"):
        async with Runtime(acp_agent("coder", [home / "missing"], cwd=home)):
            pass


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("scenario", [turns, crash])
def test_opencode(scenario, tmp_path, bubblewrap):
    program = (
        npm.install("opencode", "opencode-linux-x64@1.19.5") / "opencode-linux-x64/bin/opencode"
    )
    run_isolated("tests.adapters.test_acp", scenario, tmp_path, program)


@pytest.mark.slow
def test_a_program_that_exits_or_is_missing_is_reported(tmp_path, bubblewrap):
    run_isolated("tests.adapters.test_acp", exiting, tmp_path)


def answering(folder, *additions):
    return acp_agent(
        "coder", [sys.executable, ACP_AGENT, "acp", *map(json.dumps, additions)], cwd=folder
    )


@pytest.mark.parametrize(
    ("said", "counted"),
    [
        ({"usage": {"inputTokens": 7, "outputTokens": 3, "totalTokens": 10}}, (7, 3)),
        ({"usage": {"inputTokens": "many"}}, (0, 0)),
        ({"usage": None}, (0, 0)),
        ({}, (0, 0)),
    ],
)
async def test_tokens_are_counted_if_the_agent_reports_them(world, tmp_path, said, counted):
    async with Runtime(answering(tmp_path, said), world=world) as runtime:
        usage = (await (await (await runtime.session("coder")).send("Go")).result(60)).usage
    assert (usage.input_tokens, usage.output_tokens) == counted


async def test_a_later_prompt_of_a_turn_does_not_count_the_earlier_tokens_again(tmp_path):
    agent = answering(tmp_path, {"usage": {"inputTokens": 7, "outputTokens": 3}}, {})
    async with agent.adapter.serve_links() as make_link:
        link = make_link(None)
        async with link.connect():
            prompts = [Message("user", (Text(text),)) for text in ("Go", "And this")]
            ends = [await link.prompt(prompt) for prompt in prompts]
    assert [end.usage for end in ends] == [Usage(7, 3), Usage()]


@pytest.mark.parametrize(
    "given", [{"command": "opencode acp"}, {"approval": ["bash"]}, {"instructions": "Be brief."}]
)
def test_bad_options_are_refused(given):
    with pytest.raises(Invalid):
        acp_agent("coder", **{"command": ["agent"], "cwd": ".", **given})
