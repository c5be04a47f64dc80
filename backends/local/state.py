"""What a commit says, and the fold of a run's commits. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, TypedDict
from zlib import crc32

import orjson

from backends.local.disk import hashed
from backends.local.tables import Hashes, Mark, Marks
from world import NewMessage, Parent, Run

EVENTS = "events"
INBOX = "inbox"

MARK_SPAN = 2**14
"""Each commit of a series starts less than this many bytes after one of the series' marks."""

_PLAIN_FIELDS = [each.name for each in fields(Run) if each.name != "streams"]
_plain_values = attrgetter(*_PLAIN_FIELDS)


def stream_series(name: str) -> str:
    return f"/{name}"


class Commit(TypedDict, total=False):
    run: dict[str, Any]
    """The fields of the record that change."""
    series: str
    """What the payloads are added to: the events, the inbox or a stream."""
    after: int
    token: int
    sizes: list[int]
    message: tuple[str, str]
    """Its key and digest."""
    chunks: tuple[int, int]
    """The payloads' offset in the stream's file, and their checksum.

    Other payloads are in the frame.
    """
    close: str
    drop: str
    wake: str | None
    """The run's entry in the index of due runs."""
    generation: int
    """Entries of this generation or an earlier one, but for `wake`, can never count again."""


def adding(series: str, after: int, token: int, payloads: Sequence[bytes]) -> Commit:
    return {
        "series": series,
        "after": after,
        "token": token,
        "sizes": [len(payload) for payload in payloads],
    }


def receiving(message: NewMessage, after: int) -> Commit:
    commit = adding(INBOX, after, 0, [message.payload])
    commit["message"] = (message.key, message.digest)
    return commit


def differences(old: Run | None, new: Run) -> dict[str, Any]:
    if old is None:
        return dict(zip(_PLAIN_FIELDS, _plain_values(new), strict=True))
    values = zip(_PLAIN_FIELDS, _plain_values(old), _plain_values(new), strict=True)
    return {name: value for name, before, value in values if value != before}


@dataclass(slots=True)
class State:
    run: Run
    commits: int = 0
    end: int = 0
    """Where the last commit ends in the log."""
    wake: str | None = None
    generation: int = 0
    closed: set[str] = field(default_factory=set)
    dropped: Hashes = field(default_factory=Hashes)
    """The hashes that those streams' files were named by."""
    marks: dict[str, Marks] = field(default_factory=dict)
    keys: Hashes = field(default_factory=Hashes)
    """Four bytes for each message, in order."""

    @classmethod
    def before(cls, first: Commit) -> "State":
        """The state to apply a log's first commit to."""
        parent = first["run"]["parent"]
        return cls(Run(**{**first["run"], "streams": {}, "parent": parent and Parent(**parent)}))

    def apply(self, commit: Commit, start: int, end: int) -> None:
        changes = dict(commit.get("run", ())) if self.commits else {}
        self.commits += 1
        self.end = end
        self.wake = commit.get("wake", self.wake)
        self.generation = commit.get("generation", self.generation)
        if series := commit.get("series"):
            marks = self.marks.setdefault(series, Marks())
            if not marks or start >= marks[-1].offset + MARK_SPAN:
                marks.append(Mark(commit["after"], start, self.commits))
        if "message" in commit:
            self.keys.append(_key_hash(commit["message"][0]))
        if "chunks" in commit:
            changes["streams"] = {
                **self.run.streams,
                commit["series"][1:]: commit["after"] + len(commit["sizes"]),
            }
        if name := commit.get("close"):
            self.closed.add(name)
            changes["streams"] = {name: 0, **self.run.streams}
        if name := commit.get("drop"):
            self.dropped.append(_stream_hash(name))
            self.closed.discard(name)
            self.marks.pop(stream_series(name), None)
            changes["streams"] = {
                other: length for other, length in self.run.streams.items() if other != name
            }
        if changes:
            self.run = replace(self.run, **changes)

    def candidates(self, key: str) -> Iterator[int]:
        """The inbox positions whose message may have this key."""
        return self.keys.places(_key_hash(key))

    def is_dropped(self, name: str) -> bool:
        return name not in self.run.streams and _stream_hash(name) in self.dropped

    def dump(self) -> bytes:
        tables = [self.dropped.data, self.keys.data, *(marks.data for marks in self.marks.values())]
        plain = [
            self.run,
            self.commits,
            self.end,
            self.wake,
            self.generation,
            list(self.closed),
            list(self.marks),
        ]
        return b"".join([orjson.dumps([*plain, list(map(len, tables))]), b"\n", *tables])

    @classmethod
    def load(cls, dump: bytes) -> "State":
        plain = dump[: dump.index(b"\n") + 1]
        run, commits, end, wake, generation, closed, series, sizes = orjson.loads(plain)
        run = Run(**{**run, "parent": run["parent"] and Parent(**run["parent"])})
        dropped, keys, *tables = (
            dump[start:stop] for start, stop in pairwise(accumulate(sizes, initial=len(plain)))
        )
        marks = dict(zip(series, map(Marks, tables), strict=True))
        return cls(
            run, commits, end, wake, generation, set(closed), Hashes(dropped), marks, Hashes(keys)
        )


def _stream_hash(name: str) -> bytes:
    return bytes.fromhex(hashed(name))


def _key_hash(key: str) -> bytes:
    return crc32(key.encode()).to_bytes(4, "little")
