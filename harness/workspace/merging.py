"""Bringing a fork's changes to its files into a session.

A merge is applied whole or not at all. One that is not applied is held, with its content, until it
is settled.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, get_args

from harness.runs.labels import identity
from harness.runs.reading import lineage
from harness.workspace.content import ContentReader
from harness.workspace.files import seeded_at
from harness.workspace.git_trees import Side, readable_diff
from harness.workspace.manifest import Manifest, Overlay, Unmerged, differences, overlaid
from harness.workspace.paths import is_git
from harness.workspace.protocol import File
from harness.workspace.session import WorkspaceSession
from harness.workspace.versions import Changes, Version, changed_files, combine, compared
from harness.workspace.working_copy import check_limits
from world import MAX_NUMBER, Invalid, Run

OnConflict: TypeAlias = Literal["hold", "markers", "ours", "theirs", "discard"]

_SIDES = ("ours", "theirs")
_SHOWN = 2000
_MAX_SHOWN_DIFFS = 20


@dataclass(frozen=True, slots=True)
class Merged:
    """What came of merging a fork's files into a session."""

    changed: list[str] = field(default_factory=list)
    """The paths that were added, changed or removed. A merge that is held changes none."""
    conflicts: dict[str, str] = field(default_factory=dict)
    """For each path that both sides changed, the start of the fork's diff."""


def check_on_conflict(on_conflict: object) -> None:
    if on_conflict not in get_args(OnConflict):
        raise Invalid(
            f"on_conflict= takes one of {', '.join(get_args(OnConflict))}; not {on_conflict!r}."
        )


@dataclass(frozen=True, slots=True)
class _Offer:
    """A fork's files, beside those that it last had in common with the session."""

    id: str
    identity: str
    seq: int
    base: Version
    theirs: Version


class Merger:
    """Merges any number of forks into one delta of a manifest, each on top of those before it.

    `files_at` returns the manifest that a session had at a seq. If a method raises, nothing of that
    fork is merged.
    """

    def __init__(
        self,
        target: WorkspaceSession,
        manifest: Manifest,
        files_at: Callable[[Run, int], Awaitable[Manifest]],
    ) -> None:
        self.inherited: list[str] = []
        """The forks whose merges the latest fork was holding, and this session now holds."""
        self._target = target
        self._storage = target.held.storage
        self._manifest = manifest
        self._files_at = files_at
        self._ours = Version(manifest.entries, target.reader(manifest))
        self._changes: Changes = {}
        self._merged: dict[str, int] = {}
        self._unmerged: dict[str, Unmerged | None] = {}
        self._held_content: list[File] = []

    async def add(self, id: str, seq: int | None, on_conflict: OnConflict = "hold") -> Merged:
        """Merge a fork's files as of `seq`, or as of now."""
        offer, manifest = await self._offer_of(id, seq)
        merged = await self._merge(offer, on_conflict)
        if on_conflict != "discard":
            await self._inherit(offer, manifest)
        return merged

    async def hold(self, id: str) -> list[str]:
        """Hold a fork's changes without trying to merge them, and return their paths."""
        offer, manifest = await self._offer_of(id, None)
        paths = changed_files(offer.base, offer.theirs)
        if paths:
            await self._hold(offer, [])
        await self._inherit(offer, manifest)
        return paths

    async def settle(self, id: str, on_conflict: OnConflict) -> Merged:
        """Merge what is held of a fork, which need no longer exist."""
        held = self._manifest.unmerged.get(id)
        if held is None:
            waiting = ", ".join(self._manifest.unmerged) or "none"
            raise Invalid(f"No merge of {id!r} is held. Those that are held: {waiting}.")
        base = replace(self._ours, entries=overlaid(self._ours.entries, held.base))
        theirs = replace(base, entries=overlaid(base.entries, held.theirs))
        return await self._merge(_Offer(id, held.identity, held.seq, base, theirs), on_conflict)

    async def delta(self) -> dict[str, Any]:
        """Store the merged and the held content, and return the delta for the manifest."""
        writer = self._target.writer
        delta = await writer.store(self._manifest, self._changes.items())
        delta["places"] |= await writer.store_content(self._manifest, self._held_content)
        unmerged = {id: each and each.stored for id, each in self._unmerged.items()}
        return {**delta, "merged": self._merged, "unmerged": unmerged}

    async def _merge(self, offer: _Offer, on_conflict: OnConflict) -> Merged:
        merged = Merged()
        if on_conflict != "discard":
            prefer: Side | None = None
            if on_conflict in ("ours", "theirs"):
                prefer = on_conflict
            combined = await combine(offer.base, self._ours, offer.theirs, _SIDES, prefer)
            merged.conflicts.update(await _diffs_of(offer, combined.conflicts))
            if combined.conflicts and on_conflict == "hold":
                await self._hold(offer, combined.conflicts)
                return merged
            result = self._ours.with_changes(combined.changes)
            sizes = {path: entry.size for path, entry in result.entries.items()}
            check_limits(self._target.workspace, sizes)
            merged.changed.extend(changed_files(self._ours, result))
            self._ours = result
            self._changes |= combined.changes
        self._merged[offer.identity] = offer.seq
        if offer.id in self._manifest.unmerged:
            self._unmerged[offer.id] = None
        return merged

    async def _hold(self, offer: _Offer, conflicts: list[str]) -> None:
        theirs = _outside_git(differences(offer.base.entries, offer.theirs.entries))
        ours = _outside_git(differences(offer.base.entries, self._ours.entries))
        base = {path: offer.base.entries.get(path) for path in (*theirs, *ours)}
        await self._keep_content(offer.base, base)
        await self._keep_content(offer.theirs, theirs)
        self._unmerged[offer.id] = Unmerged(offer.identity, offer.seq, conflicts, base, theirs)

    async def _inherit(self, offer: _Offer, manifest: Manifest) -> None:
        """Take over the merges that the fork left unsettled, which nobody else would see."""
        self.inherited = []
        for id, held in manifest.unmerged.items():
            is_known = id in self._manifest.unmerged or held.identity in self._manifest.merged
            if not is_known:
                await self._keep_content(offer.theirs, held.base, held.theirs)
                self._unmerged[id] = held
                self.inherited.append(id)

    async def _keep_content(self, source: Version, *overlays: Overlay) -> None:
        for overlay in overlays:
            missing = {
                path: entry
                for path, entry in overlay.items()
                if entry is not None and entry.sha not in self._manifest.places
            }
            self._held_content += (await replace(source, entries=missing).tree(missing)).values()

    async def _offer_of(self, id: str, seq: int | None) -> tuple[_Offer, Manifest]:
        run = await self._storage.runs.get(id)
        if seq is None:
            seq = run.last_seq
        theirs = await self._files_at(run, seq)
        owner, base = await self._base(run, theirs)
        if not theirs.is_seeded:
            # It has yet to run, so it has changed nothing.
            base = theirs
        earlier = Version(base.entries, ContentReader(self._storage, owner, base.places))
        later = Version(theirs.entries, ContentReader(self._storage, run, theirs.places))
        return _Offer(id, identity(run), seq, earlier, later), theirs

    async def _base(self, run: Run, theirs: Manifest) -> tuple[Run, Manifest]:
        """Return the files that both sides last had in common, and the session that had them."""
        storage, target = self._storage, self._target.held.run
        our_line = [each async for each in lineage(storage, target, MAX_NUMBER)]
        their_line = [each async for each in lineage(storage, run, MAX_NUMBER)]
        our_seqs = {each.uid: seq for each, seq in our_line}
        shared = [(each, seq) for each, seq in their_line if each.uid in our_seqs]
        if not shared or run.uid == target.uid:
            raise Invalid(
                f"{run.id!r} shares no ancestor with {target.id!r}, so it cannot be merged into it."
            )
        common, parted_at = shared[0][0], min(shared[0][1], our_seqs[shared[0][0].uid])
        pulled = _last_merged(their_line, self._manifest, common, parted_at)
        pushed = _last_merged(our_line, theirs, common, parted_at)
        if pushed is not None:
            base = await self._files_at(*pushed)
            # Of merges in both directions, the later one has the earlier in it.
            if pulled is None or base.merged.get(identity(pulled[0]), -1) >= pulled[1]:
                return pushed[0], base
        if pulled is not None:
            return pulled[0], await self._files_at(*pulled)
        owner, base = common, await self._files_at(common, parted_at)
        # If they parted before the first turn, each was seeded by itself.
        for each, _ in reversed(their_line[: their_line.index(shared[0]) + 1]):
            if not base.is_seeded:
                owner, base = each, await self._files_at(each, await seeded_at(storage, each))
        return owner, base


def _last_merged(
    line: list[tuple[Run, int]], into: Manifest, common: Run, parted_at: int
) -> tuple[Run, int] | None:
    """Return the latest point of one side's ancestry that the other side has merged, if any."""
    for run, until in line:
        seq = min(into.merged.get(identity(run), -1), until)
        if run.uid == common.uid:
            return (run, seq) if seq > parted_at else None
        if seq >= 0:
            return run, seq
    return None


def _outside_git(overlay: Overlay) -> Overlay:
    return {path: entry for path, entry in overlay.items() if not is_git(path)}


async def _diffs_of(offer: _Offer, paths: list[str]) -> dict[str, str]:
    diffs = dict.fromkeys(paths, "")
    for path in paths[:_MAX_SHOWN_DIFFS]:
        diffs[path] = (await compared(offer.base, offer.theirs, readable_diff, [path]))[:_SHOWN]
    return diffs
