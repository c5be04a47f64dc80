"""Keys, base URLs and who closes a client."""

import anthropic
import openai
import pytest

from harness.models import Model
from harness.models.anthropic_messages import AnthropicModel
from harness.models.openai_chat import OpenAIChatModel
from harness.models.openai_responses import OpenAIModel
from tests.models.conversation import ask, error_of, said
from tests.support.model_server import KEY, Error
from world import Invalid

CLASSES = {"anthropic": AnthropicModel, "openai": OpenAIModel, "openai-chat": OpenAIChatModel}


def variable(provider, name):
    return f"{provider.removesuffix('-chat').upper()}_{name}"


async def test_it_is_a_model_named_after_its_provider(model, provider):
    assert isinstance(model, Model) and type(model) is CLASSES[provider]
    assert model.name == f"{provider}/m"
    assert KEY not in repr(model)


def test_a_missing_key_names_its_variable(provider, monkeypatch):
    monkeypatch.delenv(variable(provider, "API_KEY"))
    monkeypatch.delenv(variable(provider, "BASE_URL"))
    with pytest.raises(Invalid, match=variable(provider, "API_KEY")):
        CLASSES[provider]("m")


@pytest.mark.parametrize("provider", ["anthropic", "openai"])
def test_an_empty_key_is_missing_even_with_a_base_url(provider, monkeypatch):
    monkeypatch.setenv(variable(provider, "API_KEY"), "")
    with pytest.raises(Invalid, match=variable(provider, "API_KEY")):
        CLASSES[provider]("m")


def test_a_key_with_a_line_break_is_refused_and_not_shown(provider, monkeypatch):
    monkeypatch.setenv(variable(provider, "API_KEY"), KEY + "\n")
    with pytest.raises(Invalid, match=variable(provider, "API_KEY")) as caught:
        CLASSES[provider]("m")
    assert KEY not in str(caught.value)


def test_a_base_url_needs_a_scheme(provider, server, monkeypatch):
    monkeypatch.setenv(variable(provider, "BASE_URL"), server.url.removeprefix("http://"))
    with pytest.raises(Invalid, match=variable(provider, "BASE_URL")):
        CLASSES[provider]("m")


async def test_a_local_chat_server_needs_no_key(server, models, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    server.key, server.then = None, "Hello"
    assert said(await ask(models.get("openai-chat/org/m"))).text == "Hello"
    assert server.requests[0].body["model"] == "org/m"


async def test_an_anthropic_token_serves_as_a_key(server, models, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    server.script("Hello")
    assert said(await ask(models.get("anthropic/m"))).text == "Hello"


async def test_a_client_that_is_handed_in_does_not_retry_and_stays_open(provider, server):
    server.script(Error(500), "Hello")
    async with (anthropic.AsyncAnthropic if provider == "anthropic" else openai.AsyncOpenAI)(
        max_retries=5
    ) as client:
        model = CLASSES[provider]("m", client=client)
        assert (await error_of(model)).retryable
        assert len(server.requests) == 1
        await model.close()
        assert said(await ask(model)).text == "Hello"


async def test_its_own_client_is_closed(model):
    await model.close()
    assert model._client.is_closed()
