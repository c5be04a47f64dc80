"""Deleting runs, and freeing the space of those that no fork needs.

Each name in `trash/` is a note that a run may need purging. It is made before the commit and
removed last, so that `sweep` can finish what a killed process began.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from backends import transitions
from backends.local import disk, reading
from backends.local.commits import Change, commit
from backends.local.folder import Folder, is_uid
from backends.local.scrubbing import scrub_inbox
from backends.local.state import State
from world import Corrupt

ABANDONED_SECONDS = 60.0
"""When an unfinished operation is cleared away.

If its process was only stopped, it starts again.
"""


def delete(folder: Folder, uid: str) -> None:
    def decide(state: State | None, *_: object) -> Change | None:
        return Change(transitions.deleted(state.run)) if state and not state.run.deleted else None

    if not folder.directory(uid).exists():
        return
    note = _note(folder, uid)
    try:
        commit(folder, uid, decide)
    except Corrupt:
        _condemn(folder, uid)
    _purge(folder, uid, note)


def discard(folder: Folder, uid: str) -> None:
    """Remove what this process staged for a run that it will not create after all."""
    _purge(folder, uid, _abort(folder, uid) or _note(folder, uid))


def _abort(folder: Folder, uid: str) -> Path | None:
    """Stop a creation, and return the note to purge it with.

    None if it has committed or was stopped already.
    """
    note = _note_path(folder, uid)
    try:
        # The creator would commit by renaming the same directory, so only one of the two succeeds.
        (folder.creating / uid).rename(note)
    except FileNotFoundError:
        return None
    # Its log may be incomplete, which must not pass for damage.
    _condemn(folder, uid)
    return note


def sweep(folder: Folder) -> None:
    """Finish the deletions, and undo the creations, that were cut short."""
    for uid in filter(is_uid, disk.names(folder.creating)):
        with suppress(OSError):
            if _is_abandoned(folder.creating / uid):
                _abort(folder, uid)
    for name in disk.names(folder.trash):
        note, uid = folder.trash / name, name.partition(".")[0]
        with suppress(OSError):
            if is_uid(uid) and (reading.is_gone(folder, uid) or _is_abandoned(note)):
                _purge(folder, uid, note)


def _purge(folder: Folder, uid: str | None, note: Path) -> None:
    """Remove the run if it is deleted and has no forks, and then each ancestor of which the same
    holds.
    """
    while uid is not None:
        parent, parent_note = None, note
        directory = folder.directory(uid)
        if reading.is_gone(folder, uid) and directory.exists():
            parent = _unlist(folder, uid)
            if _has_forks(folder, uid):
                scrub_inbox(folder.log(uid, keep=False))
                parent = None
            else:
                if parent is not None:
                    parent_note = _note(folder, parent)
                # Renamed first, so that no stale writer can add a file while it is being emptied.
                remains = _note_path(folder, uid)
                with suppress(FileNotFoundError):
                    directory.rename(remains)
                disk.remove(remains)
                folder.forget(uid)
                disk.prune(directory.parent, folder.runs)
                if parent is not None:
                    (folder.directory(parent) / "forks" / uid).unlink(missing_ok=True)
        disk.remove(note)
        uid, note = parent, parent_note


def _unlist(folder: Folder, uid: str) -> str | None:
    """Free the id and the wake-up of a run that is gone. Returns its parent's uid."""
    log = folder.log(uid)
    try:
        with disk.opened(log.path) as fd, log.lock:
            state = log.refresh(fd)
    except FileNotFoundError:
        return None
    except Corrupt:
        # The log cannot say who points at it, and this is rare enough to look everywhere.
        links = list(folder.ids.glob(f"*/{uid}"))
        forks = (
            other for other in folder.uids(None, reverse=False) if _is_fork(folder, other, uid)
        )
        parent = next(forks, None)
    else:
        links = [folder.id_directory(state.run.id) / uid]
        parent = state.run.parent.uid if state.run.parent else None
        folder.wakes.remove(state.wake)
    for link in links:
        link.unlink(missing_ok=True)
        disk.prune(link.parent, folder.ids)
    return parent


def _is_fork(folder: Folder, parent: str, uid: str) -> bool:
    return (folder.directory(parent) / "forks" / uid).exists()


def _has_forks(folder: Folder, uid: str) -> bool:
    """Forks that are still being created lose the race, so that none is left to keep the run if its
    creator dies.
    """
    forks = reading.forks(folder, uid)
    notes = {
        fork: _abort(folder, fork) for fork in set(forks).intersection(disk.names(folder.creating))
    }
    for fork, note in notes.items():
        if note:
            _purge(folder, fork, note)
    return any(folder.directory(fork).exists() for fork in forks)


def _condemn(folder: Folder, uid: str) -> None:
    with suppress(FileNotFoundError):
        disk.touch(folder.directory(uid) / "deleted")
    disk.sync_paths([folder.directory(uid)])


def _note_path(folder: Folder, uid: str) -> Path:
    return folder.trash / f"{uid}.{os.urandom(4).hex()}"


def _note(folder: Folder, uid: str) -> Path:
    note = _note_path(folder, uid)
    # An empty file needs no block, so runs can be deleted from a full disk.
    disk.touch(note)
    disk.sync_paths([folder.trash])
    return note


def _is_abandoned(path: Path) -> bool:
    return time.time() - path.stat().st_mtime >= ABANDONED_SECONDS
