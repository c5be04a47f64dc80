"""What the checks of the three APIs share."""

import hashlib
import json
import re

from tests.support.model_server.script import Error

NAME = re.compile("[a-zA-Z0-9_-]{1,64}")


class Refused(Exception):
    def __init__(self, error):
        self.error = error


def require(condition, message, *, status=400, **details):
    if not condition:
        raise Refused(Error(status, message, **details))


def only(fields, allowed, where=""):
    for name in fields:
        path = f"{where}.{name}" if where else name
        require(name in allowed.split(), f"{path}: Extra inputs are not permitted", param=path)


def sign(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def parse(payload):
    def refuse(constant):
        raise ValueError(constant)

    try:
        body = json.loads(payload.decode(), parse_constant=refuse)
        json.dumps(body, ensure_ascii=False).encode()
    except ValueError as error:
        raise Refused(Error(400, f"The request body is not valid JSON: {error}")) from None
    return body


def check_text(text, where):
    """Stricter than OpenAI itself, as some of the servers behind its APIs are."""
    require(
        isinstance(text, str) and text.strip(),
        f"{where}: text must contain non-whitespace text",
        param=where,
    )
    require("\0" not in text, f"{where}: text must not contain NUL", param=where)


def check_name(name, where):
    require(
        NAME.fullmatch(name),
        f"{where}.name: String should match pattern '{NAME.pattern}'",
        param=where,
    )


def check_arguments(arguments, where):
    try:
        is_object = isinstance(json.loads(arguments), dict)
    except ValueError:
        is_object = False
    require(is_object, f"{where}.arguments: must be a JSON object", param=where)


def check_schema(schema, where):
    require(
        schema.get("type") == "object",
        f"{where}: the schema must have the type 'object'",
        param=where,
    )


def openai_error(error):
    kind = (
        "server_error"
        if error.status >= 500
        else "requests"
        if error.status == 429
        else "invalid_request_error"
    )
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }
