"""Forks and deletion in a spread namespace, where no script sees both a fork and its parent.

- A fork first puts a *pin* in its parent's partition, and is then created in its own. A deleted run
  takes no new pin, and is purged when it has none left.
- Purging a fork leaves a *note* in its partition, until its pin is removed.
- A crash can leave a pin with no fork. So a pin proves nothing: a deleted run is readable only
  while its pins lead to an undeleted fork, and each read of it checks that.
- A pin with no fork is removed only once the fork's partition has *ruled it out*. A creation that
  was merely slow is then refused, and starts again.

So creating and deleting each have one commit point, in the run's own partition. All else frees
space, and anybody can do it or repeat it.
"""

import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from backends.redis import scripts
from backends.redis.partitions import Partitions
from backends.redis.scripts import Call, Creation, Script
from backends.redis.shards import Shards
from backends.store import change_topics
from world import WorldError

logger = logging.getLogger("durable_world")

_PAGE = 20
_REMEMBERED_RUNS = 10_000


@dataclass(slots=True)
class _CleanUp:
    """The pins that are to be removed, and the deleted runs whose pins are to be checked."""

    pins: set[str] = field(default_factory=set)
    kept_runs: set[str] = field(default_factory=set)


class Forks:
    """Keeps each deleted run of a spread namespace for just as long as a fork needs it."""

    def __init__(self, shards: Shards, partitions: Partitions) -> None:
        self._shards = shards
        self._partitions = partitions
        self._witnesses: dict[str, str] = {}
        """For a deleted run, the pin of a descendant that was undeleted when it was last seen.

        Without it, reading a line of deleted runs would walk the rest of the line for each.
        """

    async def pin(self, fork: Creation) -> None:
        """Keep the parent for this fork. Raises if the parent is deleted or too short."""
        assert fork.new.parent is not None
        request = {"pin": _pin_of(fork), "seq": fork.new.parent.seq}
        key = self._partitions.of_uid(fork.new.parent.uid)
        await self._shards.call(key, Call(scripts.PIN, request))

    async def unpin(self, fork: Creation) -> None:
        """Remove the pin of a fork that is known not to have been created."""
        await self._try_to_finish(_CleanUp(pins={_pin_of(fork)}))

    async def delete(self, uid: str) -> None:
        clean_up = _CleanUp()
        call = Call(scripts.TIDY, {"delete": uid}, change_topics(uid))
        await self._tidy(self._partitions.of_uid(uid), call, clean_up)
        await self._try_to_finish(clean_up)

    async def is_needed(self, uid: str) -> bool:
        """Return whether an undeleted fork descends from this deleted run."""
        clean_up = _CleanUp()
        is_needed = await self._has_descendant(uid, clean_up)
        await self._try_to_finish(clean_up)
        return is_needed

    async def scrub(self, key: bytes) -> None:
        """Finish every deletion in one partition."""
        clean_up = _CleanUp()
        await self._tidy(key, Call(scripts.TIDY, {}), clean_up)
        await self._finish(clean_up)
        async for uid in self._pages(key, scripts.KEPT_RUNS, {}):
            await self._finish(_CleanUp(kept_runs={uid}))

    async def _has_descendant(self, uid: str, clean_up: _CleanUp) -> bool:
        """Follow the pins of a deleted run until one leads to an undeleted fork.

        Deleted runs take no new pins, so a no is final. Pins with no fork go to `clean_up`.
        """
        failure = None
        parents: dict[str, str] = {}
        deleted = [uid]
        while deleted:
            parent = deleted.pop()
            witness = await self._witness_of(parent)
            if witness is not None:
                self._remember(witness, parent, parents)
                return True
            key = self._partitions.of_uid(parent)
            async for pin in self._pages(key, scripts.PINS, {"uid": parent}):
                try:
                    state = await self._state_of(pin)
                except WorldError as error:
                    # Another fork may settle the question without that shard.
                    failure = error
                    continue
                if state == b"live":
                    self._remember(pin, parent, parents)
                    return True
                if state == b"deleted":
                    parents[_fork_of(pin)] = parent
                    deleted.append(_fork_of(pin))
                else:
                    clean_up.pins.add(pin)
        if failure is not None:
            raise failure
        return False

    async def _witness_of(self, uid: str) -> str | None:
        """Return the remembered pin of a descendant, if that is still undeleted."""
        pin = self._witnesses.get(uid)
        if pin is None:
            return None
        try:
            if await self._ask_fork(scripts.FORK_STATE, pin) == b"live":
                return pin
        except WorldError as error:
            logger.debug("Looking for another fork of the run %s. %s", uid, error)
        self._witnesses.pop(uid, None)
        return None

    def _remember(self, pin: str, uid: str, parents: dict[str, str]) -> None:
        """Remember a witness for a run, and for the ancestors from which it was reached."""
        if len(self._witnesses) > _REMEMBERED_RUNS:
            self._witnesses.clear()
        ancestor: str | None = uid
        while ancestor is not None:
            self._witnesses[ancestor] = pin
            ancestor = parents.get(ancestor)

    async def _state_of(self, pin: str) -> bytes:
        """Return whether the fork is live, deleted or absent. One that is absent stays so."""
        state = await self._ask_fork(scripts.FORK_STATE, pin)
        if state == b"absent":
            return await self._ask_fork(scripts.RULE_OUT, pin)
        return state

    async def _ask_fork(self, script: Script, pin: str) -> bytes:
        key = self._partitions.of_uid(_fork_of(pin))
        state: bytes = await self._shards.call(key, Call(script, {"pin": pin}))
        return state

    async def _pages(
        self, key: bytes, script: Script, request: scripts.Request
    ) -> AsyncIterator[str]:
        request = request | {"limit": _PAGE}
        while True:
            page = await self._shards.call(key, Call(script, request))
            for member in page:
                yield member.decode()
            if len(page) < _PAGE:
                return
            request = request | {"after": page[-1].decode()}

    async def _try_to_finish(self, clean_up: _CleanUp) -> None:
        """Free what can be freed. The operation has taken effect, so this must not fail it."""
        try:
            await self._finish(clean_up)
        except WorldError as error:
            logger.info("A deleted run keeps its space until a later deletion or scrub. %s", error)

    async def _finish(self, clean_up: _CleanUp) -> None:
        """Do all of a clean-up that can be done, and then raise if a shard has failed."""
        failure = None
        tried = set()
        while clean_up.pins or clean_up.kept_runs:
            try:
                if clean_up.pins:
                    pin = clean_up.pins.pop()
                    tried.add(pin)
                    await self._remove(pin, clean_up)
                else:
                    await self._has_descendant(clean_up.kept_runs.pop(), clean_up)
            except WorldError as error:
                failure = error
            clean_up.pins -= tried
        if failure is not None:
            raise failure

    async def _remove(self, pin: str, clean_up: _CleanUp) -> None:
        """Remove a pin, and then the note that asked for that."""
        for uid, step in ((_parent_of(pin), "unpin"), (_fork_of(pin), "unpinned")):
            key = self._partitions.of_uid(uid)
            await self._tidy(key, Call(scripts.TIDY, {step: pin}), clean_up)

    async def _tidy(self, key: bytes, call: Call, clean_up: _CleanUp) -> None:
        has_more = True
        while has_more:
            has_more, kept, notes = await self._shards.call(key, call)
        clean_up.pins.update(note.decode() for note in notes)
        if kept:
            clean_up.kept_runs.add(kept.decode())


def _pin_of(fork: Creation) -> str:
    assert fork.new.parent is not None
    return f"{fork.new.parent.uid}{fork.number:014d}{fork.uid}"


def _parent_of(pin: str) -> str:
    return pin[:32]


def _fork_of(pin: str) -> str:
    return pin[-32:]
