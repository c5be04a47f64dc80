"""Creating and deleting runs, and clearing up after a process that died doing either.

A new run is staged and synced where nobody sees it, and one rename then gives it its id.
`staging/UID/` holds a file named UID, and is renamed to the id's directory. A rename replaces a
directory only if that is empty, so one creator wins. Freeing an id removes the file of one uid, so
a late delete cannot hit a newer run.

A delete is a commit. The run's files are then purged, unless a fork needs them. Each name in
`trash/` is a note that a run may need purging. The note is made before the commit and removed last,
so that `sweep` can finish what a killed process began.
"""

import errno
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from backends import refusals, transitions
from backends.local import disk, index, packing, reading
from backends.local.folder import Folder, is_uid, now
from backends.local.log import scrub_inbox
from backends.local.state import Commit, State, differences, receiving, terms_after
from backends.local.writing import Change, commit
from world import Corrupt, Created, Lease, NewRun, Run, Unavailable, WorldError

ABANDONED_SECONDS = 60.0
"""An unfinished operation is cleared away at this age. If it was only stopped, it starts again."""
_TRIES = 20


class _Ready(NamedTuple):
    """A run whose files are written, with its names in the two indexes and what must be synced."""

    run: Run
    wake: str | None
    entries: list[str]
    unsynced: list[Path]


def create_all(folder: Folder, group: Sequence[NewRun]) -> list[Created | WorldError]:
    outcomes: dict[str, Created | WorldError] = {}
    for _ in range(_TRIES):
        waiting = [new for new in group if new.id not in outcomes]
        if not waiting:
            break
        staged: list[Run] = []
        try:
            _try_all(folder, waiting, staged, outcomes)
        finally:
            for run in staged:
                with suppress(OSError):
                    discard(folder, run.uid)
                    # Another process may have purged the run while this one made its entries.
                    if reading.is_gone(folder, run.uid):
                        folder.index.remove(folder.directory(run.uid), _first_entries(folder, run))
    busy = "Other processes keep creating and deleting the run {!r}. Try again."
    return [outcomes.get(new.id) or Unavailable(busy.format(new.id)) for new in group]


def _try_all(
    folder: Folder,
    group: list[NewRun],
    staged: list[Run],
    outcomes: dict[str, Created | WorldError],
) -> None:
    """Try once to create each run, and add to `outcomes`. A run that gets none lost a race.

    The runs that were staged and came to nothing are left in `staged`.
    """
    ready: list[_Ready] = []
    for new in group:
        try:
            existing = _existing(folder, new.id)
            if existing is not None:
                outcomes[new.id] = Created(existing, new=False)
                continue
            run = transitions.created(new, folder.new_uid(), _parent(folder, new), now())
            staged.append(run)
            ready.append(_stage(folder, new, run))
        except FileNotFoundError as error:
            # The parent was purged or this creation was aborted, unless the whole namespace is
            # gone.
            if not folder.creating.exists():
                outcomes[new.id] = disk.contract_error(error, folder.root)
        except (OSError, WorldError) as error:
            outcomes[new.id] = disk.contract_error(error, folder.root)
    disk.sync_paths(path for each in ready for path in each.unsynced)
    named = []
    for run, wake, entries, _ in ready:
        folder.run_tree.synced([folder.run_name(run.uid)])
        folder.wakes.synced(wake)
        folder.index.synced(entries)
        try:
            disk.rename(folder.creating / run.uid, folder.id_directory(run.id))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                outcomes[run.id] = disk.contract_error(error, folder.root)
        else:
            staged.remove(run)
            named.append(run)
    if named:
        disk.sync_paths([folder.ids, folder.creating])
    for run in named:
        folder.log(run.uid).has_id = True
        lease = None
        if run.held:
            lease = Lease(run.uid, run.token)
        outcomes[run.id] = Created(run, new=True, lease=lease)


def _existing(folder: Folder, id: str) -> Run | None:
    """Return the run that has the id. Free the id if a delete did not get that far."""
    uid = folder.uid_of(id)
    if uid is None:
        return None
    run = reading.named_run(folder, uid)
    if run is None:
        disk.unlink(folder.id_directory(id) / uid)
    return run


def _parent(folder: Folder, new: NewRun) -> Run | None:
    if new.parent is None:
        return None
    return reading.undeleted(folder, new.parent.uid)


def _stage(folder: Folder, new: NewRun, run: Run) -> _Ready:
    """Write all that the run needs."""
    claim = folder.creating / run.uid
    claim.mkdir(0o700)
    disk.touch(claim / run.uid)
    log = folder.log(run.uid)
    unsynced = [log.path, log.directory, claim]
    unsynced += folder.run_tree.add(folder.run_name(run.uid), disk.make_directory)
    first = Commit()
    payloads = []
    if new.message is not None:
        first = receiving(new.message, 0)
        payloads = [new.message.payload]
    first["run"] = differences(None, run)
    if run.due_at is not None:
        first["wake"], directories = folder.wakes.add(run, 0)
        unsynced += directories
    entries = _first_entries(folder, run)
    unsynced += folder.index.add(log.directory, entries)
    # A record alone stays plain, so that a person can see whose log this is.
    body = packing.prepare(payloads, may_pack=folder.format.packs_commits and bool(payloads))
    with log.lock:
        log.create(first, body)
    if new.parent is not None:
        unsynced += disk.make_below(
            folder.directory(new.parent.uid), f"forks/{run.uid}", disk.touch
        )
        # A delete commits and then looks for forks. This registers and then looks for a delete, so
        # one sees the other.
        if _parent(folder, new) is None:
            raise refusals.no_parent(new.parent)
    return _Ready(run, first.get("wake"), entries, unsynced)


def _first_entries(folder: Folder, run: Run) -> list[str]:
    if not folder.format.has_index:
        return []
    return index.entries(run, terms_after({}, run))


def delete(folder: Folder, uid: str) -> None:
    def decide(state: State | None, *_: object) -> Change | None:
        if state is None or state.run.deleted:
            return None
        return Change(transitions.deleted(state.run))

    if not folder.directory(uid).exists():
        return
    note = _note(folder, uid)
    try:
        commit(folder, uid, decide)
    except Corrupt:
        _mark_deleted(folder, uid)
    _purge(folder, uid, note)


def discard(folder: Folder, uid: str) -> None:
    """Remove the files of a run that is gone, or that this process will not create after all."""
    _purge(folder, uid, abort(folder, uid) or _note(folder, uid))


def abort(folder: Folder, uid: str) -> Path | None:
    """Stop a creation, and return the note to purge it with.

    Return None if the creation has committed, or was stopped already.
    """
    note = _note_path(folder, uid)
    try:
        # The creator would commit by renaming the same directory, so only one of the two succeeds.
        disk.rename(folder.creating / uid, note)
    except FileNotFoundError:
        return None
    # Its log may be incomplete, which must not pass for damage.
    _mark_deleted(folder, uid)
    return note


def sweep(folder: Folder) -> None:
    """Finish the deletions, and undo the creations, that were cut short."""
    for uid in filter(is_uid, disk.names(folder.creating)):
        with suppress(OSError):
            if _is_abandoned(folder.creating / uid):
                abort(folder, uid)
    for name in disk.names(folder.trash):
        with suppress(OSError):
            follow_note(folder, folder.trash / name)


def follow_note(folder: Folder, note: Path) -> bool:
    """Purge the run that a note in `trash/` names, and return whether the note is done with.

    A recent note of an undeleted run is not, because its delete may still commit.
    """
    uid = note.name.partition(".")[0]
    if not is_uid(uid):
        return False
    if (note / uid).exists():
        # The note is an aborted creation, and whoever aborted it may have died before this step.
        _mark_deleted(folder, uid)
    if not reading.is_gone(folder, uid) and not _is_abandoned(note):
        return False
    _purge(folder, uid, note)
    return True


def _purge(folder: Folder, uid: str | None, note: Path) -> None:
    """Remove the run if it is deleted and has no forks, and then likewise each of its ancestors."""
    while uid is not None:
        parent, parent_note = None, note
        directory = folder.directory(uid)
        if reading.is_gone(folder, uid) and directory.exists():
            folder.index.remove_all(directory)
            parent = _unindex(folder, uid)
            if _has_forks(folder, uid):
                scrub_inbox(folder.log(uid, keep=False))
                parent = None
            else:
                if parent is not None:
                    parent_note = _note(folder, parent)
                # It is renamed first, so that no stale writer adds a file while it is emptied.
                remains = _note_path(folder, uid)
                with suppress(FileNotFoundError):
                    disk.rename(directory, remains)
                disk.remove(remains)
                folder.forget(uid)
                disk.prune(directory.parent, folder.runs)
                if parent is not None:
                    disk.unlink(folder.directory(parent) / "forks" / uid)
        disk.remove(note)
        uid, note = parent, parent_note


def _unindex(folder: Folder, uid: str) -> str | None:
    """Free the id and the wake-up of a run that is gone, and return its parent's uid."""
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
        parent = None
        if state.run.parent is not None:
            parent = state.run.parent.uid
        folder.wakes.remove(state.wake)
    for link in links:
        disk.unlink(link)
        disk.prune(link.parent, folder.ids)
    return parent


def _is_fork(folder: Folder, parent: str, uid: str) -> bool:
    return (folder.directory(parent) / "forks" / uid).exists()


def _has_forks(folder: Folder, uid: str) -> bool:
    """Return whether the run has forks, after aborting those that are still being created.

    Otherwise a fork whose creator dies would keep the run's files for ever.
    """
    forks = reading.forks(folder, uid)
    notes = {
        fork: abort(folder, fork) for fork in set(forks).intersection(disk.names(folder.creating))
    }
    for fork, note in notes.items():
        if note:
            _purge(folder, fork, note)
    return any(folder.directory(fork).exists() for fork in forks)


def _mark_deleted(folder: Folder, uid: str) -> None:
    """Record a deletion beside the log, for a run whose log cannot take a commit."""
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
    try:
        return time.time() - path.stat().st_mtime >= ABANDONED_SECONDS
    except FileNotFoundError:
        return False
