"""The bodies of Hrana's `POST /v2/pipeline`, with no I/O.

Whatever a reply holds, it gives rows or a `WorldError`.
"""

import base64
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import orjson

from backends.turso.errors import Errors
from backends.turso.transport import Row, Statement, Value
from world import WorldError

T = TypeVar("T")

_INTEGER = re.compile("-?[0-9]{1,19}")


class _Malformed(Exception):
    pass


def encode_request(statements: Sequence[Statement], *, write: bool, close: bool) -> bytes:
    """A new stream that runs one transaction: each step only if the one before succeeded, and else
    a rollback.
    """
    steps: list[dict[str, object]] = []
    for sql, arguments, _ in _steps(statements, write):
        step: dict[str, object] = {
            "stmt": {"sql": sql, "args": [*map(_encode, arguments)], "want_rows": True}
        }
        if steps:
            step["condition"] = {"type": "ok", "step": len(steps) - 1}
        steps.append(step)
    if len(steps) > 1:
        failed = {"type": "not", "cond": {"type": "ok", "step": len(steps) - 1}}
        steps.append(
            {"stmt": {"sql": "ROLLBACK", "args": [], "want_rows": False}, "condition": failed}
        )
    requests: list[object] = [{"type": "batch", "batch": {"steps": steps}}]
    if close:
        requests.append({"type": "close"})
    return orjson.dumps({"baton": None, "requests": requests})


def parse_reply(
    status: int, body: bytes, statements: Sequence[Statement], *, write: bool, errors: Errors
) -> list[list[Row]]:
    """The rows of each statement, of its declared types, and only if the reply shows that the
    commit succeeded.
    """
    if status != 200:
        raise errors.from_status(status, _complaint(body))
    steps = _steps(statements, write)
    try:
        results = _results(orjson.loads(body), steps, errors)
    except (_Malformed, orjson.JSONDecodeError):
        raise errors.malformed() from None
    return results if len(steps) == 1 else results[1:-1]


def _steps(statements: Sequence[Statement], write: bool) -> Sequence[Statement]:
    if len(statements) == 1 and not write:
        return statements
    return [Statement("BEGIN IMMEDIATE" if write else "BEGIN"), *statements, Statement("COMMIT")]


def _encode(value: Value) -> dict[str, str]:
    if value is None:
        return {"type": "null"}
    if isinstance(value, bytes):
        return {"type": "blob", "base64": base64.b64encode(value).decode()}
    if isinstance(value, str):
        return {"type": "text", "value": value}
    return {"type": "integer", "value": f"{value:d}"}


def _results(reply: object, steps: Sequence[Statement], errors: Errors) -> list[list[Row]]:
    # The answer to `close` is not read: the transaction's fate is settled before it.
    answer = next(iter(_field(reply, "results", list)), None)
    kind = _field(answer, "type", str)
    if kind == "error":
        raise _error(_field(answer, "error", dict), errors)
    batch = _field(_field(answer, "response", dict), "result", dict)
    results, failures = _field(batch, "step_results", list), _field(batch, "step_errors", list)
    if kind != "ok" or not len(results) == len(failures) == len(steps) + (len(steps) > 1):
        raise _Malformed
    for failure in failures:
        if failure is not None:
            raise _error(failure, errors)
    return [_rows(result, step) for result, step in zip(results, steps, strict=False)]


def _rows(result: object, statement: Statement) -> list[Row]:
    rows = [tuple(map(_decode, _typed(row, list))) for row in _field(result, "rows", list)]
    if not all(map(statement.fits, rows)):
        raise _Malformed
    return rows


def _decode(value: object) -> Value:
    match _field(value, "type", str):
        case "null":
            return None
        case "text":
            return _field(value, "value", str)
        case "integer" if _INTEGER.fullmatch(digits := _field(value, "value", str)):
            return int(digits)
        case "blob":
            text = _field(value, "base64", str)
            try:
                # Servers leave the padding out.
                return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
            except ValueError:
                raise _Malformed from None
    raise _Malformed


def _error(error: Any, errors: Errors) -> WorldError:
    message = _field(error, "message", str)
    code = error.get("code")
    return errors.from_database(code if isinstance(code, str) else "", message)


def _complaint(body: bytes) -> str:
    """What the body of an HTTP error says, unless it is a proxy's page."""
    try:
        found = orjson.loads(body)
    except orjson.JSONDecodeError:
        return "" if body.lstrip().startswith(b"<") else body.decode(errors="replace")
    said = (found.get("message") or found.get("error")) if isinstance(found, dict) else None
    return said if isinstance(said, str) else ""


def _field(record: object, name: str, kind: type[T]) -> T:
    return _typed(_typed(record, dict).get(name), kind)


def _typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise _Malformed
    return value
