"""The reply parser gives rows of the declared types or an error of the contract, whatever it is
fed.
"""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.turso.hrana import parse_reply
from backends.turso.transport import Errors, Statement
from tests.properties.damage import paths, with_change
from world import Unavailable, WorldError

TOKEN = "s3cret-t0ken"
STATEMENT = Statement("SELECT", (), (int, str, bytes, int | None))
ROW = [
    {"type": "integer", "value": "-9007199254740993"},
    {"type": "text", "value": "é"},
    {"type": "blob", "base64": "AP8"},
    {"type": "null"},
]
BATCH = {
    "step_results": [{"rows": []}, {"rows": [ROW]}, {"rows": []}, None],
    "step_errors": [None] * 4,
}
REPLY = {"baton": None, "results": [{"type": "ok", "response": {"type": "batch", "result": BATCH}}]}
RESULT = ("results", 0, "response", "result")
VALUES = (*RESULT, "step_results", 1, "rows", 0)


def parse(reply, status=200):
    body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
    return parse_reply(status, body, [STATEMENT], write=True, errors=Errors("here", TOKEN))


def changed(path, value):
    return with_change(REPLY, path, value)


def test_values_are_exact():
    assert parse(REPLY) == [[(-9007199254740993, "é", b"\x00\xff", None)]]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ((*RESULT, "step_results", 2), None),  # The commit did not run.
        ((*RESULT, "step_errors"), []),
        (("results",), []),
        (("results", 0, "type"), "maybe"),
        (VALUES, ROW[:3]),
        ((*VALUES, 0), ROW[1]),
        ((*VALUES, 0, "value"), "1_0"),
        ((*VALUES, 0, "value"), "9" * 5000),
        ((*VALUES, 2, "base64"), "A!P8"),
        ((*VALUES, 2, "base64"), "é"),
    ],
)
def test_a_reply_that_is_nearly_right_is_not_believed(path, value):
    with pytest.raises(Unavailable, match="not what Hrana specifies"):
        parse(changed(path, value))


@pytest.mark.parametrize("padding", [0, 195])
@pytest.mark.parametrize("token", [TOKEN, "eyJhbGciOiJFZERTQSJ9.e30.c2ln"])
def test_a_token_that_the_server_repeats_is_not_shown_even_in_part(token, padding):
    with pytest.raises(Unavailable) as caught:
        parse(changed((*RESULT, "step_errors", 1), {"message": " ".rjust(padding, "x") + token}))
    assert token[:4] not in str(caught.value)


WORDS = (
    st.sampled_from(["type", "error", "ok", "message", "code", "rows", "value", "blob", "text"])
    | st.text()
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=6,
)


@settings(max_examples=500, deadline=None, database=None, derandomize=True)
@given(
    st.builds(changed, st.sampled_from(paths(REPLY)), JSON) | JSON | st.binary(),
    st.sampled_from([200, 200, 500]),
)
def test_any_reply_gives_rows_or_an_error_of_the_contract(reply, status):
    try:
        [rows] = parse(reply, status)
    except WorldError:
        return
    assert all(map(STATEMENT.fits, rows))
