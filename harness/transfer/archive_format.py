"""The lines of an archive. Each is a JSON object with a `type`, and payloads are in base64.

| Type | Meaning |
|---|---|
| `archive` | The first line has the version, an id, and whether the archive is a backup. |
| `run` | A staged run begins. |
| `event`, `message`, `chunk`, `close` | This is a piece of that run. |
| `end` | The run is complete, and this has the checksum of all its lines. |
| `ready` | A run's source was retired, so the run may be made live. |
"""

import base64
import codecs
import hashlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import orjson

from harness.transfer.transit import Piece, RunRecord
from world import Corrupt, Parent

VERSION = 1


@dataclass(frozen=True, slots=True)
class Header:
    """The first line of an archive."""

    id: str
    is_backup: bool
    """Whether its runs stayed live where they came from."""


@dataclass(frozen=True, slots=True)
class End:
    """The line that completes a staged run."""

    ticket: str
    sha256: str


@dataclass(frozen=True, slots=True)
class Ready:
    """The line that lets a staged run be made live, with `moved` as its next event."""

    ticket: str
    moved: bytes
    messages: list[Piece]
    """The run's unacknowledged messages. Their stored key is "mail"."""


Line = RunRecord | Piece | End | Ready

_RECORD_FIELDS: dict[str, Any] = {
    "uid": str,
    "id": str,
    "definition": str,
    "status": str,
    "labels": dict,
    "created_at": int,
    "last_seq": int,
    "acknowledged": int,
    "due_at": int | None,
    "deleted": bool,
}


def dump_header(header: Header) -> bytes:
    fields = {"type": "archive", "of": "durable-world", "version": VERSION, **asdict(header)}
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)


def parse_header(line: bytes) -> Header:
    version = None
    with suppress(ValueError, KeyError, TypeError):
        fields = orjson.loads(line.removeprefix(codecs.BOM_UTF8))
        if fields["of"] == "durable-world":
            version = fields["version"]
    if version is None:
        raise Corrupt(
            "It is not an archive of `durable-world export`. If it is compressed, unpack it first."
        )
    if version != VERSION:
        raise Corrupt(
            f"It has format {version!r}, and this release reads {VERSION}. Upgrade durable-world."
        )
    if not (isinstance(fields.get("id"), str) and isinstance(fields.get("is_backup"), bool)):
        raise Corrupt("Its first line is damaged.")
    return Header(fields["id"], fields["is_backup"])


def dump(line: Line) -> bytes:
    match line:
        case RunRecord():
            fields = {"type": "run", **asdict(line)}
        case End():
            fields = {"type": "end", **asdict(line)}
        case Ready():
            fields = {"type": "ready", "ticket": line.ticket, "moved": _text(line.moved)}
            fields["mail"] = list(map(_piece_fields, line.messages))
            fields["sha256"] = _sum_of(fields)
        case _:
            fields = _piece_fields(line)
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)


def parse(text: bytes) -> Line:
    """Return any line after the first. Damage raises `Corrupt`, and nothing else."""
    try:
        fields = orjson.loads(text)
        match fields["type"]:
            case "run":
                return _record(fields)
            case "end":
                return End(_typed(fields["ticket"], str), _typed(fields["sha256"], str))
            case "ready":
                if fields.pop("sha256") != _sum_of(fields):
                    raise ValueError("its checksum is wrong")
                messages = list(map(_piece, fields["mail"]))
                return Ready(_typed(fields["ticket"], str), _bytes(fields["moved"]), messages)
        return _piece(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise Corrupt(f"It is damaged ({type(error).__name__}: {str(error)[:100]}).") from None


def record_piece(record: RunRecord) -> Piece:
    """Return the record in a form that a checksum takes."""
    return Piece("event", 0, orjson.dumps(record, option=orjson.OPT_SORT_KEYS))


def _sum_of(fields: dict[str, Any]) -> str:
    return hashlib.sha256(orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)).hexdigest()


def _piece_fields(piece: Piece) -> dict[str, Any]:
    named = {name: text for name, text in (("name", piece.name), ("digest", piece.digest)) if text}
    return {
        "type": piece.kind,
        "position": piece.position,
        **named,
        "payload": _text(piece.payload),
    }


def _record(fields: dict[str, Any]) -> RunRecord:
    parent = fields["parent"]
    known = {name: _typed(fields[name], kind) for name, kind in _RECORD_FIELDS.items()}
    if parent is not None:
        parent = Parent(_typed(parent["uid"], str), _typed(parent["seq"], int))
    return RunRecord(**known, parent=parent)


def _piece(fields: dict[str, Any]) -> Piece:
    if fields["type"] not in ("event", "message", "chunk", "close"):
        raise ValueError("its type is unknown")
    names = _typed(fields.get("name", ""), str), _typed(fields.get("digest", ""), str)
    return Piece(fields["type"], _typed(fields["position"], int), _bytes(fields["payload"]), *names)


def _typed(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError("a field has the wrong type")
    return value


def _text(payload: bytes) -> str:
    return base64.b64encode(payload).decode()


def _bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)
