"""The lines of an archive. Each is a JSON object with a `type`; payloads are in base64.

archive                              once, first: the version, an id, and whether it is a backup
run, then event | message | chunk | close ..., then end     a staged run, with the checksum of all its lines
ready                                its source was retired, so it may be made live
"""

import base64
import hashlib
from dataclasses import asdict, dataclass
from typing import Any

import orjson

from harness.transfer.parcel import Head, Piece
from world import Corrupt, Parent

VERSION = 1


@dataclass(frozen=True, slots=True)
class Header:
    id: str
    is_backup: bool
    """Its runs stayed live where they came from."""


@dataclass(frozen=True, slots=True)
class End:
    ticket: str
    sha256: str


@dataclass(frozen=True, slots=True)
class Ready:
    ticket: str
    moved: bytes
    mail: list[Piece]


Line = Head | Piece | End | Ready

_HEAD = {
    "uid": str,
    "id": str,
    "definition": str,
    "status": str,
    "labels": dict,
    "created_at": int,
    "last_seq": int,
}
_HEAD_TOO: dict[str, Any] = {"acknowledged": int, "due_at": int | None, "deleted": bool}


def dump_header(header: Header) -> bytes:
    return (
        orjson.dumps(
            {"type": "archive", "of": "durable-world", "version": VERSION, **asdict(header)}
        )
        + b"\n"
    )


def parse_header(line: bytes) -> Header:
    try:
        fields = orjson.loads(line.removeprefix(b"\xef\xbb\xbf"))
        version = fields["version"] if fields["of"] == "durable-world" else None
    except (ValueError, KeyError, TypeError):
        version = None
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
        case Head():
            fields = {"type": "run", **asdict(line)}
        case End():
            fields = {"type": "end", **asdict(line)}
        case Ready():
            fields = {"type": "ready", "ticket": line.ticket, "moved": _text(line.moved)}
            fields["mail"] = list(map(_piece_fields, line.mail))
            fields["sha256"] = _sum_of(fields)
        case _:
            fields = _piece_fields(line)
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)


def parse(text: bytes) -> Line:
    """Raises `Corrupt`, and nothing else."""
    try:
        fields = orjson.loads(text)
        match fields["type"]:
            case "run":
                parent = fields["parent"]
                known = {
                    name: _typed(fields[name], kind) for name, kind in (_HEAD | _HEAD_TOO).items()
                }
                parent = (
                    None
                    if parent is None
                    else Parent(_typed(parent["uid"], str), _typed(parent["seq"], int))
                )
                return Head(**known, parent=parent)
            case "end":
                return End(_typed(fields["ticket"], str), _typed(fields["sha256"], str))
            case "ready":
                if fields.pop("sha256") != _sum_of(fields):
                    raise ValueError("its checksum is wrong")
                return Ready(
                    _typed(fields["ticket"], str),
                    _bytes(fields["moved"]),
                    list(map(_piece, fields["mail"])),
                )
        return _piece(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise Corrupt(f"It is damaged ({type(error).__name__}: {str(error)[:100]}).") from None


def head_piece(head: Head) -> Piece:
    """The record in a form that a checksum takes."""
    return Piece("event", 0, orjson.dumps(head, option=orjson.OPT_SORT_KEYS))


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
