"""What a commit says, and the fold of a run's commits. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from typing import Any, NamedTuple, TypedDict
from zlib import crc32

import orjson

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
    """The payloads' offset in the stream's file, and their checksum. Other payloads are in the frame."""
    close: str
    drop: str
    wake: str | None
    """The run's entry in the index of due runs."""
    generation: int
    """Entries of this generation or an earlier one, but for `wake`, can never count again."""


def adding(series: str, after: int, token: int, payloads: Sequence[bytes]) -> Commit:
    return {"series": series, "after": after, "token": token, "sizes": [len(payload) for payload in payloads]}


def receiving(message: NewMessage, after: int) -> Commit:
    commit = adding(INBOX, after, 0, [message.payload])
    commit["message"] = (message.key, message.digest)
    return commit


def differences(old: Run | None, new: Run) -> dict[str, Any]:
    if old is None:
        return dict(zip(_PLAIN_FIELDS, _plain_values(new), strict=True))
    values = zip(_PLAIN_FIELDS, _plain_values(old), _plain_values(new), strict=True)
    return {name: value for name, before, value in values if value != before}


class Mark(NamedTuple):
    """A commit to start reading at, for what follows position `after` of a series."""

    after: int
    offset: int
    number: int


@dataclass(slots=True)
class State:
    run: Run
    commits: int = 0
    end: int = 0
    """Where the last commit ends in the log."""
    wake: str | None = None
    generation: int = 0
    closed: set[str] = field(default_factory=set)
    dropped: set[str] = field(default_factory=set)
    marks: dict[str, list[Mark]] = field(default_factory=dict)
    key_hashes: bytearray = field(default_factory=bytearray)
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
            marks = self.marks.setdefault(series, [])
            if not marks or start >= marks[-1].offset + MARK_SPAN:
                marks.append(Mark(commit["after"], start, self.commits))
        if "message" in commit:
            self.key_hashes += _key_hash(commit["message"][0])
        if "chunks" in commit:
            changes["streams"] = {**self.run.streams, commit["series"][1:]: commit["after"] + len(commit["sizes"])}
        if name := commit.get("close"):
            self.closed.add(name)
            changes["streams"] = {name: 0, **self.run.streams}
        if name := commit.get("drop"):
            self.dropped.add(name)
            self.closed.discard(name)
            self.marks.pop(stream_series(name), None)
            changes["streams"] = {other: length for other, length in self.run.streams.items() if other != name}
        if changes:
            self.run = replace(self.run, **changes)

    def candidates(self, key: str) -> Iterator[int]:
        """The inbox positions whose message may have this key."""
        wanted = _key_hash(key)
        found = -1
        while (found := self.key_hashes.find(wanted, found + 1)) >= 0:
            if found % 4 == 0:
                yield found // 4 + 1

    def dump(self) -> bytes:
        marks = {series: [tuple(mark) for mark in marks] for series, marks in self.marks.items()}
        sets = [list(self.closed), list(self.dropped)]
        plain = [self.run, self.commits, self.end, self.wake, self.generation, *sets, marks]
        return orjson.dumps(plain) + b"\n" + self.key_hashes

    @classmethod
    def load(cls, dump: bytes) -> "State":
        plain, _, key_hashes = dump.partition(b"\n")
        run, commits, end, wake, generation, closed, dropped, marks = orjson.loads(plain)
        run = Run(**{**run, "parent": run["parent"] and Parent(**run["parent"])})
        marks = {series: [Mark(*mark) for mark in some] for series, some in marks.items()}
        return cls(run, commits, end, wake, generation, set(closed), set(dropped), marks, bytearray(key_hashes))


def _key_hash(key: str) -> bytes:
    return crc32(key.encode()).to_bytes(4, "little")
