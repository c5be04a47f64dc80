"""Scrubbing a namespace: removing at once all that killed or stopped processes have left.

No file is shared between runs, so a delete or a drop that ends leaves nothing. A scrub finishes
those that did not end. It takes only steps that any process may take or repeat at any time, so it
needs no lock, and a crash in it is no worse than a crash in a delete.
"""

import logging
import threading
import time
from contextlib import suppress

from backends.local import checking, disk, lifecycle, reading
from backends.local.folder import Folder, is_uid
from backends.local.writing import remove_dropped
from world import Corrupt, Unavailable

logger = logging.getLogger("durable_world")

CREATION_SECONDS = 1.0
"""How long a scrub waits for the creations in progress, before it takes them for abandoned."""
_POLL_SECONDS = 0.005


def scrub(folder: Folder, abandoned: threading.Event) -> None:
    """Remove what is left of deleted runs, dropped streams and unfinished creations.

    On the way, restore the entries that the other runs have lost in the indexes.
    """
    _end_creations(folder)
    # Newest first, so that a fork is purged before the parent that it kept.
    for uid in folder.uids(None, reverse=True):
        if abandoned.is_set():
            return
        _scrub_run(folder, uid)
    _scrub_index(folder)
    # This comes last, because other processes may have moved runs there meanwhile.
    _empty_trash(folder)
    disk.sync_paths([folder.runs, folder.trash])
    if folder.root.exists() and not folder.creating.exists():
        raise Unavailable(f"{folder.root} was upgraded. Restart this process, then scrub again.")


def _end_creations(folder: Folder) -> None:
    """Wait for the creations in progress, and abort the rest. A live creator starts again."""
    waiting = set(filter(is_uid, disk.names(folder.creating)))
    deadline = time.monotonic() + CREATION_SECONDS
    while waiting and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        waiting.intersection_update(disk.names(folder.creating))
    for uid in waiting:
        lifecycle.abort(folder, uid)


def _scrub_run(folder: Folder, uid: str) -> None:
    try:
        with folder.reading(uid, keep=False) as (log, _, state):
            is_live = state is not None and not state.run.deleted
            if state is not None and is_live and state.dropped.data:
                remove_dropped(log, state)
        if is_live:
            # A full disk must not keep a scrub from freeing space.
            with suppress(OSError, Unavailable):
                checking.restore(folder, uid)
            return
    except Corrupt as error:
        if not folder.is_marked_deleted(uid):
            logger.warning("Not scrubbed: %s", error)
            return
    # A run that has lost its log reads as gone too, but was not deleted and may be restored.
    has_log = folder.log(uid, keep=False).path.exists()
    if (has_log or folder.is_marked_deleted(uid)) and reading.is_gone(folder, uid):
        lifecycle.discard(folder, uid)


def _scrub_index(folder: Folder) -> None:
    """Remove the entries that were made while their run was purged, or that a purge overlooked."""
    for uid, entry in folder.index.all_entries():
        if is_uid(uid) and not folder.directory(uid).exists():
            folder.index.remove(folder.directory(uid), [entry])


def _empty_trash(folder: Folder) -> None:
    for name in disk.names(folder.trash):
        note = folder.trash / name
        if lifecycle.follow_note(folder, note) and note.exists():
            raise Unavailable(
                f"Cannot remove {note}, which is left of a deleted run. Check its permissions and "
                "the disk, then scrub again."
            )
