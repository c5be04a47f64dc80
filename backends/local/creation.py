"""Creating runs. All of a run is staged and synced unseen, and one rename then gives it its id.

`creating/UID/` holds a file named UID, and is renamed to the id's directory. A rename replaces a
directory only if that is empty, so one creator wins. Freeing an id removes the file of one uid, so
a late delete cannot hit a newer run.
"""

import errno
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from backends import refusals, transitions
from backends.local import deletion, disk, reading
from backends.local.folder import Folder, now
from backends.local.state import Commit, differences, receiving
from world import Created, Lease, NewRun, Run, Unavailable, WorldError

_TRIES = 20


def create_all(folder: Folder, group: Sequence[NewRun]) -> list[Created | WorldError]:
    outcomes: dict[str, Created | WorldError] = {}
    for _ in range(_TRIES):
        if not (waiting := [new for new in group if new.id not in outcomes]):
            break
        staged: list[str] = []
        try:
            _try_all(folder, waiting, staged, outcomes)
        finally:
            for uid in staged:
                with suppress(OSError):
                    deletion.discard(folder, uid)
    busy = "Other processes keep creating and deleting the run {!r}. Try again."
    return [outcomes.get(new.id) or Unavailable(busy.format(new.id)) for new in group]


def _try_all(
    folder: Folder,
    group: list[NewRun],
    staged: list[str],
    outcomes: dict[str, Created | WorldError],
) -> None:
    """Leaves in `staged` the uids that came to nothing. A run that gets no outcome lost a race."""
    runs = []
    unsynced: list[Path] = []
    for new in group:
        try:
            if existing := _existing(folder, new.id):
                outcomes[new.id] = Created(existing, new=False)
                continue
            run = transitions.created(new, folder.new_uid(), _parent(folder, new), now())
            staged.append(run.uid)
            unsynced += _stage(folder, new, run)
            runs.append(run)
        except FileNotFoundError as error:
            # The parent was purged or this creation was aborted, unless the whole namespace is
            # gone.
            if not folder.creating.exists():
                outcomes[new.id] = disk.contract_error(error, folder.root)
        except (OSError, WorldError) as error:
            outcomes[new.id] = disk.contract_error(error, folder.root)
    disk.sync_paths(unsynced)
    named = []
    for run in runs:
        try:
            (folder.creating / run.uid).rename(folder.id_directory(run.id))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                outcomes[run.id] = disk.contract_error(error, folder.root)
        else:
            staged.remove(run.uid)
            named.append(run)
    if named:
        disk.sync_paths([folder.ids, folder.creating])
    for run in named:
        folder.log(run.uid).has_id = True
        outcomes[run.id] = Created(
            run, new=True, lease=Lease(run.uid, run.token) if run.held else None
        )


def _existing(folder: Folder, id: str) -> Run | None:
    """The run that has the id. Frees the id if a delete did not get that far."""
    if (uid := folder.uid_of(id)) is None:
        return None
    if run := reading.holder(folder, uid):
        return run
    (folder.id_directory(id) / uid).unlink(missing_ok=True)
    return None


def _parent(folder: Folder, new: NewRun) -> Run | None:
    return reading.undeleted(folder, new.parent.uid) if new.parent else None


def _stage(folder: Folder, new: NewRun, run: Run) -> list[Path]:
    """Write all that the run needs, and return what must be synced."""
    claim = folder.creating / run.uid
    claim.mkdir(0o700)
    disk.touch(claim / run.uid)
    log = folder.log(run.uid)
    unsynced = [log.path, log.directory, claim]
    unsynced += disk.make_below(folder.runs, folder.run_name(run.uid), disk.make_directory)
    commit = receiving(new.message, 0) if new.message else Commit()
    commit["run"] = differences(None, run)
    if run.due_at is not None:
        commit["wake"], directories = folder.wakes.add(run, 0)
        unsynced += directories
    with log.lock:
        log.create(commit, [new.message.payload] if new.message else [])
    if new.parent is not None:
        unsynced += disk.make_below(
            folder.directory(new.parent.uid), f"forks/{run.uid}", disk.touch
        )
        # A delete commits and then looks for forks. This registers and then looks for a delete, so
        # one sees the other.
        if _parent(folder, new) is None:
            raise refusals.no_parent(new.parent)
    return unsynced
