"""What a commit says, and the state of a run that its commits add up to. There is no I/O here.

A run's log interleaves several series of payloads: its events, its inbox and each of its streams.
The parts of the state that grow with the run are each one array of bytes, so that loading a
checkpoint only copies them.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, NamedTuple, TypedDict
from zlib import crc32

import orjson

from backends.local.disk import hashed
from world import NewMessage, Parent, Run

EVENTS = "events"
INBOX = "inbox"
ID_TERM = "id"
MARK_SPAN = 2**14
"""Each commit of a series starts less than this many bytes after one of the series' marks."""
_PLAIN_FIELDS = [each.name for each in fields(Run) if each.name != "streams"]
_plain_values = attrgetter(*_PLAIN_FIELDS)
_MARK = struct.Struct("<QQQ")


class Mark(NamedTuple):
    """An entry in the sparse index of a series.

    The payloads that follow position `after` begin in commit `number`, at byte `offset` of the log.
    """

    after: int
    offset: int
    number: int


class Marks:
    """The sparse index of one series: a list of `Mark`, packed into bytes."""

    def __init__(self, data: bytes = b"") -> None:
        self.data = bytearray(data)

    def __len__(self) -> int:
        return len(self.data) // _MARK.size

    def __getitem__(self, index: int) -> Mark:
        if not -len(self) <= index < len(self):
            raise IndexError(index)
        return Mark(*_MARK.unpack_from(self.data, index * _MARK.size))

    def append(self, mark: Mark) -> None:
        self.data += _MARK.pack(*mark)

    def is_due(self, offset: int) -> bool:
        """Return whether a commit of the series that starts at this offset needs a mark."""
        if not self.data:
            return True
        last: int = _MARK.unpack_from(self.data, -_MARK.size)[1]
        return offset >= last + MARK_SPAN


class Hashes:
    """A list of hashes of one length, packed into bytes."""

    def __init__(self, data: bytes = b"") -> None:
        self.data = bytearray(data)

    def __contains__(self, wanted: bytes) -> bool:
        return any(self.positions(wanted))

    def append(self, hash: bytes) -> None:
        self.data += hash

    def positions(self, wanted: bytes) -> Iterator[int]:
        """Yield each position in the list, counted from 1, that holds this hash."""
        found = self.data.find(wanted)
        while found >= 0:
            if found % len(wanted) == 0:
                yield found // len(wanted) + 1
            found = self.data.find(wanted, found + 1)


def stream_series(name: str) -> str:
    return f"/{name}"


def status_term(status: str) -> str:
    return _term("status", status)


def definition_term(definition: str) -> str:
    return _term("definition", definition)


def label_term(name: str, value: str) -> str:
    return _term("label", name, value)


def _term(*parts: str) -> str:
    # An f-string would give the name of an enum's member, whereas the log stores its value.
    return "\n".join(parts)


def terms_after(terms: dict[str, int], run: Run) -> dict[str, int]:
    """Return what `State.terms` becomes through a commit that leaves this record."""
    if run.held:
        return terms
    if run.deleted:
        return {}
    current = [ID_TERM, status_term(run.status), definition_term(run.definition)]
    current += (label_term(name, value) for name, value in run.labels.items())
    return {term: terms.get(term, run.token) for term in current}


class Commit(TypedDict, total=False):
    """The metadata of one frame, which is stored as JSON. A commit has only the keys it needs."""

    run: dict[str, Any]
    """The fields of the run's record that change, with their new values."""
    series: str
    """The series that the payloads are added to: the events, the inbox or a stream."""
    after: int
    """The length of that series before this commit."""
    token: int
    """The token of the lease that wrote the payloads, or 0 for a message."""
    sizes: list[int]
    """The length of each payload."""
    message: tuple[str, str]
    """The key and the digest of the message that the commit adds."""
    chunks: tuple[int, int]
    """The offset of the payloads in their stream's file, and their checksum.

    The payloads of events and messages are in the frame itself.
    """
    close: str
    """The name of the stream that the commit closes."""
    drop: str
    """The name of the stream that the commit drops."""
    wake: str | None
    """The name of the run's entry in the index of due runs, or None if it now has none."""
    generation: int
    """No index entry of this generation or an earlier one can count again, except `wake`."""


def adding(series: str, after: int, token: int, payloads: Sequence[bytes]) -> Commit:
    """Return a commit that adds payloads to a series."""
    return {
        "series": series,
        "after": after,
        "token": token,
        "sizes": [len(payload) for payload in payloads],
    }


def receiving(message: NewMessage, after: int) -> Commit:
    """Return a commit that adds a message to the inbox."""
    commit = adding(INBOX, after, 0, [message.payload])
    commit["message"] = (message.key, message.digest)
    return commit


def differences(old: Run | None, new: Run) -> dict[str, Any]:
    """Return the fields of the record that a commit must store to turn `old` into `new`."""
    if old is None:
        return dict(zip(_PLAIN_FIELDS, _plain_values(new), strict=True))
    values = zip(_PLAIN_FIELDS, _plain_values(old), _plain_values(new), strict=True)
    return {name: value for name, before, value in values if value != before}


@dataclass(slots=True)
class State:
    """All that a run's commits add up to, apart from their payloads."""

    run: Run
    commits: int = 0
    end: int = 0
    """The offset in the log at which the last commit ends."""
    wake: str | None = None
    generation: int = 0
    closed: set[str] = field(default_factory=set)
    dropped: Hashes = field(default_factory=Hashes)
    """The hashed names of the streams that were dropped."""
    marks: dict[str, Marks] = field(default_factory=dict)
    keys: Hashes = field(default_factory=Hashes)
    """A hash of four bytes for the key of each message, in the order of the inbox."""
    terms: dict[str, int] = field(default_factory=dict)
    """What the index for listing has the run under, as of the last time that it was not held.

    Each term has the token of the lease whose end added it.
    """

    @classmethod
    def before(cls, first: Commit) -> "State":
        """Return the state to apply a log's first commit to."""
        return cls(_load_run({**first["run"], "streams": {}}))

    def apply(self, commit: Commit, start: int, end: int) -> None:
        """Fold in the commit that lies between these offsets of the log."""
        changes: dict[str, Any] = {}
        if self.commits:  # `before` has taken the record from the first commit.
            changes.update(commit.get("run", ()))
        streams = self.run.streams
        if "chunks" in commit:
            length = commit["after"] + len(commit["sizes"])
            changes["streams"] = {**streams, commit["series"][1:]: length}
        if "close" in commit:
            changes["streams"] = {commit["close"]: 0, **streams}
        if "drop" in commit:
            changes["streams"] = {
                name: length for name, length in streams.items() if name != commit["drop"]
            }
        run = self.run
        if changes:
            run = replace(run, **changes)
        self.advance(commit, start, end, run)

    def advance(self, commit: Commit, start: int, end: int, run: Run) -> None:
        """Fold in a commit, given the record that it leads to. Its writer has that already."""
        self.commits += 1
        self.end = end
        self.wake = commit.get("wake", self.wake)
        self.generation = commit.get("generation", self.generation)
        if "series" in commit:
            marks = self.marks.get(commit["series"])
            if marks is None:
                marks = self.marks[commit["series"]] = Marks()
            if marks.is_due(start):
                marks.append(Mark(commit["after"], start, self.commits))
        if "message" in commit:
            self.keys.append(_key_hash(commit["message"][0]))
        if "close" in commit:
            self.closed.add(commit["close"])
        if "drop" in commit:
            name = commit["drop"]
            self.dropped.append(_stream_hash(name))
            self.closed.discard(name)
            self.marks.pop(stream_series(name), None)
        if self.commits == 1 or run.held != self.run.held:
            self.terms = terms_after(self.terms, run)
        self.run = run

    def candidates(self, key: str) -> Iterator[int]:
        """Yield the inbox positions whose message may have this key."""
        return self.keys.positions(_key_hash(key))

    def is_dropped(self, name: str) -> bool:
        return name not in self.run.streams and _stream_hash(name) in self.dropped

    def dump(self) -> bytes:
        """Encode the state for a checkpoint, as one line of JSON and then the packed lists."""
        tables = [self.dropped.data, self.keys.data, *(marks.data for marks in self.marks.values())]
        plain = [
            self.run,
            self.commits,
            self.end,
            self.wake,
            self.generation,
            list(self.closed),
            list(self.marks),
            self.terms,
        ]
        return b"".join([orjson.dumps([*plain, list(map(len, tables))]), b"\n", *tables])

    @classmethod
    def load(cls, dump: bytes) -> "State":
        plain = dump[: dump.index(b"\n") + 1]
        run, commits, end, wake, generation, closed, series, terms, sizes = orjson.loads(plain)
        run = _load_run(run)
        dropped, keys, *tables = (
            dump[start:stop] for start, stop in pairwise(accumulate(sizes, initial=len(plain)))
        )
        marks = dict(zip(series, map(Marks, tables), strict=True))
        return cls(
            run,
            commits,
            end,
            wake,
            generation,
            set(closed),
            Hashes(dropped),
            marks,
            Hashes(keys),
            terms,
        )


def run_of(state: State | None) -> Run | None:
    if state is None:
        return None
    return state.run


def _load_run(values: dict[str, Any]) -> Run:
    if values["parent"] is not None:
        values["parent"] = Parent(**values["parent"])
    return Run(**values)


def _stream_hash(name: str) -> bytes:
    return bytes.fromhex(hashed(name))


def _key_hash(key: str) -> bytes:
    return crc32(key.encode()).to_bytes(4, "little")
