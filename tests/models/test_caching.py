"""A growing session hits the prompt cache, and a summary neither writes to it nor takes the agent's
format.
"""

import copy
import json

import pytest

from harness.models import ModelRequest, ToolCall
from harness.models.openai_provider import takes_cache_options
from tests.models.conversation import answered, ask, assistant, error_of, said, user
from tests.support.model_server import Redacted, Reply, Thinking
from tests.support.model_server.messages_cache import markers, prompt

MARKER, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
LONGER = [user("One"), assistant("Yes"), user("Two"), assistant("Yes"), user("Three")]


@pytest.fixture
def claude(models, server):
    server.then = Reply(Thinking("Hm."), Redacted(), "Fine.")
    return models.get("anthropic/m")


def system(count):
    return [
        {"type": "text", "text": f"Rule {number}", "cache_control": MARKER}
        for number in range(count)
    ]


async def test_each_request_reads_all_of_the_one_before(claude, server):
    messages = [user("Hi")]
    many = [ToolCall(f"c{number}", "look", "{}") for number in range(30)]
    for more in ([user("More")], [user("Look")], answered(*many), [user("Thanks")], []):
        response = await ask(claude, *messages, instructions="Be brief.")
        messages += more if len(more) == 2 else [said(response), *more]
    sizes = [len(prompt(request.body)) for request in server.requests]
    expected = [(before, size - before) for before, size in zip([0, *sizes], sizes, strict=False)]
    assert [request.cache for request in server.requests] == expected and server.refusals == []


@pytest.mark.parametrize(("instructions", "shared"), [("Be brief.", 2), ("", 1)])
async def test_another_session_reads_the_tools_and_instructions(
    claude, server, instructions, shared
):
    for text in ("One", "Two"):
        await ask(claude, user(text), instructions=instructions)
    assert server.requests[1].cache == (shared, 1)


async def test_the_marker_can_be_changed_or_removed(claude, server):
    await ask(claude, *LONGER, cache_control=HOUR)
    await ask(claude, *LONGER, cache_control=None)
    assert list(markers(server.requests[0].body).values()) == [HOUR] * 3
    assert "cache_control" not in json.dumps(server.requests[1].body)


async def test_markers_in_the_settings_count_towards_the_limit(claude, server):
    for count in range(1, 5):
        await ask(claude, *LONGER, system=system(count))
    assert [sorted(markers(request.body)) for request in server.requests] == [
        [1, 4, 6],
        [1, 2, 5, 7],
        [1, 2, 3, 8],
        [1, 2, 3, 4],
    ]
    for settings in ({"system": system(5)}, {"system": system(1), "cache_control": HOUR}):
        error = await error_of(claude, *LONGER, **settings)
        assert "cache_control" in str(error) and not error.rejected


async def test_a_deferred_tool_is_not_marked_and_the_settings_are_not_changed(claude, server):
    tools = [
        {"name": name, "input_schema": {"type": "object"}, "defer_loading": name == "b"}
        for name in "ab"
    ]
    before = copy.deepcopy(tools)
    await ask(claude, extra_body={"tools": tools})
    assert ["cache_control" in tool for tool in server.requests[0].body["tools"]] == [
        False,
        True,
        False,
    ]
    assert tools == before


@pytest.mark.parametrize("name", ["openai/gpt-6", "openai-chat/gpt-6"])
async def test_openai_is_sent_cache_fields_only_where_they_are_known_to_be_taken(
    models, server, name
):
    server.then = "Fine."
    await ask(models.get(name), *LONGER)
    await ask(models.get(name), tools=(), purpose="summary")
    assert "cache" not in json.dumps([request.body for request in server.requests])
    names = [
        "gpt-4o",
        "gpt-5",
        "gpt-5.5-pro",
        "o3",
        "gpt-oss-120b",
        "gpt-5.6",
        "gpt-5.10-mini",
        "gpt-6",
    ]
    assert [each for each in names if takes_cache_options("api.openai.com", each)] == names[5:]


FORMAT = {"type": "json_schema", "schema": {"type": "object"}}
CACHED, UNCACHED = (
    {"prompt_cache_options": options} for options in ({"ttl": "30m"}, {"mode": "explicit"})
)
SUMMARY_SETTINGS = {
    "anthropic": (
        {
            "output_config": {"effort": "low", "format": FORMAT},
            "system": system(1),
            "stop_sequences": ["}"],
        },
        {"output_config": {"effort": "low"}},
    ),
    "openai": ({"text": {"format": FORMAT}, "instructions": "Rule 0", **CACHED}, UNCACHED),
    "openai-chat": (
        {"response_format": FORMAT, "stop": ["}"], "guided_regex": "a+", **CACHED},
        UNCACHED,
    ),
}


@pytest.mark.parametrize("is_extra", [False, True])
async def test_a_summary_is_plain_text_and_writes_no_cache(model, provider, server, is_extra):
    server.then = "Fine."
    given, kept = SUMMARY_SETTINGS[provider]
    given = {
        **given,
        "tools": [{"type": "web_search"}],
        "cache_control": HOUR,
        "service_tier": "auto",
    }
    settings = {"extra_body": given} if is_extra else given
    await model.respond(
        ModelRequest("Summarise.", [user("Hi")], (), settings, "summary"), lambda text: None
    )
    body = server.requests[0].body
    sent = {
        name: body[name]
        for name in given
        if name in body and name not in ("system", "instructions")
    }
    assert sent == {**kept, "service_tier": "auto"}
    assert "Summarise." in json.dumps(body) and "cache_control" not in json.dumps(body)
