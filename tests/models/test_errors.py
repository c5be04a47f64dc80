"""Which failures are retried, which take the input back, and which only fail the turn."""

import json
import time
import traceback
from email.utils import formatdate

import pytest

from harness.models.failures import failure, redact, retry_after
from tests.models.conversation import error_of
from tests.support.model_server import KEY, Cut, Error, Raw, Reply


def verdict(error):
    return {(True, False): "retry", (False, True): "rejected", (False, False): "fail"}[
        error.retryable, error.rejected
    ]


async def test_statuses(model, server):
    expected = dict.fromkeys((408, 409, 429, 500, 502, 503, 529), "retry")
    expected |= dict.fromkeys((400, 413, 422), "rejected") | dict.fromkeys(
        (401, 402, 403, 404), "fail"
    )
    for status in expected:
        server.script(Error(status, f"Reason {status}."))
        error = await error_of(model)
        assert (str(error), verdict(error)) == (f"Reason {status}.", expected[status])
    assert len(server.requests) == len(expected)


async def test_an_exhausted_quota_is_not_retried(model, provider, server):
    code = "enforced_spend_limit_reached" if provider == "anthropic" else "insufficient_quota"
    server.script(Error(429, code=code), Reply(Error(429, code=code)))
    assert [verdict(await error_of(model)) for _ in range(2)] == ["fail", "fail"]


async def test_broken_streams_are_retried(model, server):
    garbage = Raw(b'event: content_block_delta\ndata: {"type": \n\n')
    lines = [
        Cut(),
        Reply(Cut(clean=True)),
        Reply("Hel", Cut()),
        Reply("Hel", Cut(clean=True)),
        Reply("Hel", garbage),
    ]
    lines.append(Error(503, headers={"content-length": 9999, "connection": "close"}))
    for line in lines:
        server.script(line)
        assert verdict(await error_of(model)) == "retry"
    assert len(server.requests) == len(lines)


async def test_an_error_event_is_retried(model, server):
    server.script(Reply("Hel", Error(529, "Overloaded")))
    error = await error_of(model)
    assert (str(error), verdict(error)) == ("Overloaded", "retry")


async def test_an_error_event_about_the_content_is_not(model, server):
    server.script(Reply(Error(400, "Too long.", code="context_length_exceeded")))
    assert verdict(await error_of(model)) == "rejected"


async def test_a_stream_that_ends_as_failed(models, server):
    failed = {
        "type": "response.failed",
        "response": {"error": {"code": "server_error", "message": "Sorry."}},
    }
    server.script(
        Reply(Raw(failed)), Reply(Raw({"choices": [{"delta": {}, "finish_reason": "error"}]}))
    )
    error = await error_of(models.get("openai/m"))
    assert (str(error), verdict(error)) == ("Sorry.", "retry")
    assert verdict(await error_of(models.get("openai-chat/m"))) == "retry"


async def test_a_proxys_own_errors(model, server):
    server.script(
        Error(502, body=b"<h1>Bad Gateway</h1>", headers={"Retry-After": 7}), Error(503, body=b"")
    )
    error = await error_of(model)
    assert (str(error), error.retryable, error.retry_after) == ("<h1>Bad Gateway</h1>", True, 7)
    assert "HTTP 503" in str(await error_of(model))


async def test_the_key_is_in_no_message_or_traceback(model, server):
    server.key = "another"
    error = await error_of(model)
    assert (str(error), verdict(error)) == ("Incorrect API key provided: [key].", "fail")
    assert KEY not in repr(error) + "".join(traceback.format_exception(error))


async def test_a_setting_that_the_api_does_not_know_keeps_the_input(model):
    error = await error_of(model, temprature=1)
    assert "temprature" in str(error) and verdict(error) == "fail"


def test_a_short_key_spares_other_words():
    assert redact("The key x expired at max.", "x") == "The key [key] expired at max."


def test_retry_after():
    assert retry_after({"retry-after": "1.5"}) == 1.5
    assert retry_after({"retry-after": "9", "retry-after-ms": "250"}) == 0.25
    assert retry_after(
        {"retry-after": formatdate(time.time() + 600, usegmt=True)}
    ) == pytest.approx(600, abs=30)
    assert (
        retry_after({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"})
        == retry_after({"retry-after": "-1"})
        == 0
    )
    for value in ("", "soon", "nan", "inf", "Wed, 21 Oct 99999999999 07:28:00 GMT"):
        assert retry_after({"retry-after": value}) is None


def test_whose_fault_a_400_is():
    cases = [
        ("rejected", {"message": "prompt is too long: 210000 tokens > 200000 maximum"}),
        ("rejected", {"message": "input length and `max_tokens` exceed context limit"}),
        (
            "rejected",
            {
                "message": "This model's maximum context length is 8192 tokens.",
                "param": "max_tokens",
            },
        ),
        (
            "rejected",
            {"message": "Invalid 'input[3].output': string too long.", "param": "input[3].output"},
        ),
        ("rejected", {"message": "Output blocked by content filtering policy"}),
        ("fail", {"message": "Your credit balance is too low to access the Anthropic API."}),
        ("fail", {"message": "You have reached your specified API usage limits."}),
        ("fail", {"message": "API key not valid. Please pass a valid API key."}),
        ("fail", {"message": "max_tokens: 900000 > 64000, which is the maximum allowed"}),
        ("fail", {"message": "`temperature` is deprecated for this model."}),
        ("fail", {"message": "Invalid schema for function 'f'.", "param": "tools[0].parameters"}),
        ("fail", {"message": "library/m does not support tools"}),
    ]
    fields = ["model", "messages", "max_tokens", "temperature"]
    assert [
        (verdict(failure({"error": error}, 400, {}, fields)), error) for _, error in cases
    ] == cases


def test_the_message_is_found_in_any_shape():
    bodies = [
        {"error": "No."},
        [{"error": {"message": "No."}}],
        {"detail": "No."},
        {"error": "Bad", "message": "No."},
    ]
    assert [str(failure(body, 400, {}, ["model"])) for body in bodies] == ["No."] * 4
    assert json.loads(str(failure({"why": 1}, 400, {}, ["model"]))) == {"why": 1}
