"""A session's files as its fold holds them: for each path, where its content is stored."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.workspace.protocol import Kind


class Entry(NamedTuple):
    """What is at one path: its kind, and the SHA-256 hash and the size of its content."""

    kind: Kind
    sha: str = ""
    size: int = 0


FOLDER = Entry("folder")

Place = list[int] | str
"""A generation and a position in that run's stream, or the folder of a drive."""


@dataclass(slots=True)
class Manifest:
    """The paths of a session's files, and where the content of each is stored."""

    entries: dict[str, Entry] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    """The place of all the content that the session has ever had, by hash."""
    merged: dict[str, int] = field(default_factory=dict)
    """Up to which seq each of the last few forks was merged."""
    generation: int = 0
    """How many forks lie between this run and the root of its ancestry.

    Unlike a uid, it survives a move.
    """
    is_seeded: bool = False

    def apply(self, delta: dict[str, Any]) -> None:
        """Apply a delta: its `entries`, where None removes a path, and the `places` of content."""
        self.places.update(delta["places"])
        self.is_seeded = True
        for path, entry in delta["entries"].items():
            if entry is None:
                self.entries.pop(path, None)
            else:
                self.entries[path] = Entry(*entry)
        if "merged" in delta:
            self.merged = dict(list((self.merged | delta["merged"]).items())[-1000:])

    @property
    def weight(self) -> int:
        """About the bytes that it takes in a snapshot."""
        return 130 * len(self.entries) + 80 * len(self.places) + 40 * len(self.merged)


def differences(old: dict[str, Entry], new: dict[str, Entry]) -> dict[str, Entry | None]:
    """Return the entries that differ, by path, which puts a folder ahead of what is in it."""
    return {
        path: new.get(path)
        for path in sorted(old.keys() | new.keys())
        if old.get(path) != new.get(path)
    }
