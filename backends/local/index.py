"""The index for listing, which names the runs that may pass a filter. Each entry is an empty file.

The index only narrows a listing down. The listing still reads each run that it returns, so an entry
too many costs one read. These rules make sure that there is never one too few:

- A held run is a candidate for every filter, through its lease in `queue/held/`. A commit that
  keeps the lease therefore leaves the index alone.
- Any other run has an entry for each of its terms. The entry is synced before the commit that
  creates or releases the run, and removed after the commit that ends its use.
- An entry is named for the lease that added it, so a late removal cannot hit a newer one.
- A listing reads one directory after another, and could miss a run that moves between two. Whoever
  removes the old entry first changes the run's stamp, and a listing looks again until it has once
  seen each stamp stand still.

Each entry is a second name of a note in its run's directory. A delete finds the entries through the
notes, even those of a commit that never happened. Notes are not synced, so after a power cut an
entry can outlive its run until a scrub.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from backends.local import disk
from backends.local.buckets import LEVELS, UID_DIGITS
from backends.local.state import ID_TERM, definition_term, label_term, status_term
from backends.local.trees import Tree
from world import Run, RunQuery

_IDS = "ids"
_NOTE = "index."
_LONGEST_ID = 80
"""An entry's name has room for an id of this many bytes. Every search reads a run with more."""
_LONG = "long"
_STAMP_SIZE = 4
_STAMP_DIGITS = 3
_STAMPS_SIZE = _STAMP_SIZE * 16**_STAMP_DIGITS


def entries(run: Run, terms: Mapping[str, int]) -> list[str]:
    """Return the path within the index of the run's entry for each term and token."""
    found: list[str] = []
    if not terms:
        return found
    place = "/".join([*(run.uid[:length] for length in LEVELS), run.uid])
    for term, token in terms.items():
        name = f"{place}-{token}"
        if term != ID_TERM:
            found.append(f"{disk.hashed(term)}/{name}")
        elif len(run.id.encode()) > _LONGEST_ID:
            found.append(f"{_IDS}/{name}-{_LONG}")
        else:
            found.append(f"{_IDS}/{name}-{run.id.encode().hex()}")
    return found


def can_narrow(query: RunQuery) -> bool:
    """Return whether the query has a filter that the index serves."""
    return bool(_choices(query) or query.id_hint)


def changed_stamps(before: bytes, after: bytes) -> set[int]:
    """Return the offsets of the stamps that differ between two results of `Index.stamps`."""
    if before == after:
        return set()
    return {
        start
        for start in range(0, _STAMPS_SIZE, _STAMP_SIZE)
        if before[start : start + _STAMP_SIZE] != after[start : start + _STAMP_SIZE]
    }


class Index:
    """The directory `index/` of a namespace. `home` is always the directory of a run."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._tree = Tree(directory)

    def is_complete(self) -> bool:
        """Return whether the index covers every run. One that does not must not be used."""
        return (self.directory / "complete").exists()

    def mark_complete(self) -> None:
        disk.make_directory(self.directory)
        disk.touch(self.directory / "complete")

    def has(self, entry: str) -> bool:
        return (self.directory / entry).exists()

    def add(self, home: Path, new: Iterable[str]) -> list[Path]:
        """Make the entries that are not there yet, and return the directories to sync."""
        unsynced = []
        note = None
        for entry in new:
            note = _make_note(home, entry, note)
            link = partial(_link, note)
            try:
                unsynced += self._tree.add(entry, link)
            except FileNotFoundError:
                # This needs no sync. If a power cut takes the whole index, it is only rebuilt.
                disk.make_directory(self.directory)
                unsynced += self._tree.add(entry, link)
        return unsynced

    def synced(self, added: Iterable[str]) -> None:
        """Note that what `add` returned is synced, which spares the next entries some syncs."""
        self._tree.synced(added)

    def remove(self, home: Path, old: Iterable[str]) -> None:
        for entry in old:
            path = self.directory / entry
            disk.unlink(path)
            disk.prune(path.parent, self.directory)
            disk.unlink(_note(home, entry))

    def remove_all(self, home: Path) -> None:
        """Remove every entry of a run that is gone."""
        self.remove(home, _noted(home))

    def remove_unused(self, home: Path, used: Iterable[str], token: int) -> None:
        """Remove the other entries up to this token, once its lease has ended with these in use."""
        unused = [entry for entry in set(_noted(home)).difference(used) if _token(entry) <= token]
        if unused:
            self.stamp(home.name)
            self.remove(home, unused)

    def stamp(self, uid: str) -> None:
        """Tell the listings in progress that an entry of this run is about to go."""
        with disk.opened(self.directory / "stamps", os.O_WRONLY | os.O_CREAT) as fd:
            disk.write_at(fd, os.urandom(_STAMP_SIZE), stamp_of(uid))

    def reserve_stamps(self) -> None:
        """Give the stamps their blocks, so that a full disk does not refuse one."""
        with disk.opened(self.directory / "stamps", os.O_WRONLY | os.O_CREAT) as fd:
            disk.write_at(fd, os.urandom(_STAMPS_SIZE), 0)

    def stamps(self) -> bytes:
        found = b""
        with suppress(FileNotFoundError), disk.opened(self.directory / "stamps") as fd:
            found = disk.read_at(fd, _STAMPS_SIZE, 0)
        return found.ljust(_STAMPS_SIZE, b"\0")

    def matching(self, query: RunQuery, above: Sequence[str]) -> set[str]:
        """Return what may pass the query's filters, in the directory that `above` leads to.

        That is uids at the last level, and names of directories at the others.
        """
        selections = self._selections(query, above)
        names = next(selections)
        while names:
            selection = next(selections, None)
            if selection is None:
                break
            names &= selection
        return names

    def all_entries(self) -> Iterator[tuple[str, str]]:
        """Yield every entry, after the uid of its run."""
        for tree in set(disk.names(self.directory)) - {"complete", "stamps"}:
            for top in disk.names(self.directory / tree):
                for leaf in disk.names(self.directory / tree / top):
                    for name in disk.names(self.directory / tree / top / leaf):
                        yield name[:UID_DIGITS], f"{tree}/{top}/{leaf}/{name}"

    def _selections(self, query: RunQuery, above: Sequence[str]) -> Iterator[set[str]]:
        """Yield the names that pass each filter, starting with those that tend to pass few."""
        for terms in _choices(query):
            directories = (self.directory.joinpath(disk.hashed(term), *above) for term in terms)
            yield {name[:UID_DIGITS] for each in directories for name in disk.names(each)}
        if query.id_hint:
            part = query.id_hint.encode(errors="surrogatepass").hex()
            names = disk.names(self.directory.joinpath(_IDS, *above))
            if len(above) == len(LEVELS):
                names = [name for name in names if _may_contain(name, part)]
            yield {name[:UID_DIGITS] for name in names}


def _may_contain(entry: str, part: str) -> bool:
    return part in entry.rpartition("-")[2] or entry.endswith(_LONG)


def _choices(query: RunQuery) -> list[list[str]]:
    """Return the query's filters as lists of terms. A run must have one term of each list."""
    choices = [[label_term(name, value)] for name, value in query.labels.items()]
    if query.statuses is not None:
        choices.append(list(map(status_term, query.statuses)))
    if query.definitions is not None:
        choices.append(list(map(definition_term, query.definitions)))
    return choices


def _note(home: Path, entry: str) -> Path:
    return home / (_NOTE + entry.replace("/", "."))


def _make_note(home: Path, entry: str, other: Path | None) -> Path:
    """Make the entry's note, as a second name of another if possible, which saves an inode."""
    note = _note(home, entry)
    if other is not None:
        with suppress(OSError):
            disk.link(other, note)
            return note
    with suppress(FileNotFoundError):  # The run was purged, and needs no entry.
        disk.touch(note)
    return note


def _noted(home: Path) -> list[str]:
    notes = (name for name in disk.names(home) if name.startswith(_NOTE))
    return [note.removeprefix(_NOTE).replace(".", "/") for note in notes]


def _link(note: Path, entry: Path) -> None:
    try:
        disk.link(note, entry)
    except FileNotFoundError:
        # A note goes only when no commit can need its entry any more.
        if note.exists():
            raise


def _token(entry: str) -> int:
    return int(entry.split("-")[1])


def stamp_of(uid: str) -> int:
    """Return the offset of the run's stamp, which it shares with other runs."""
    return int(uid[-_STAMP_DIGITS:], 16) * _STAMP_SIZE
