"""Scripts of operations that any World can play, with replies that are the same on all of them."""

import secrets
import time
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any, NamedTuple

from conformance.context import HOUR, Context, message
from world import Batch, Lease, NewRun, Parent, Release, Run, WorldError

OPERATIONS = (
    "create",
    "fork",
    "append",
    "write",
    "close",
    "drop",
    "send",
    "claim",
    "hold",
    "expire",
    "release",
    "delete",
)
_DELAYS = (None, 0, HOUR)


class Move(NamedTuple):
    """One step of a script: an operation, its target, and two numbers that vary its arguments."""

    operation: str
    which: int
    """The run or lease to act on, counted back from the latest."""
    a: int
    b: int


class Player:
    """Plays one script on a World.

    Its ids and its definition are its own, so that many scripts can be played in one namespace.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._name = secrets.token_hex(6)
        self._runs: list[Run] = []
        self._leases: list[Lease] = []
        self._count = 0

    async def play(self, move: Move) -> object:
        self._count += 1
        return await _reply(self._play(move))

    async def state(self) -> list[object]:
        """Return all that can be read of the script's runs."""
        ctx = self._ctx
        seen: list[object] = [
            [id.partition("/")[2] for id in await ctx.listed(definitions=[self._name], limit=2)]
        ]
        for run in self._runs:
            reads = (
                self._record(run.uid),
                ctx.log(run.uid),
                ctx.inbox(run.uid),
                self._stream(run.uid, "0"),
            )
            seen.append([await _reply(read) for read in reads])
        return seen

    async def _play(self, move: Move) -> object:
        ctx, (operation, which, a, b) = self._ctx, move
        if operation == "create" or not self._leases:
            return await self._create(a, b, None)
        run, lease = (
            self._runs[-1 - which % len(self._runs)],
            self._leases[-1 - which % len(self._leases)],
        )
        payloads = [b"%d" % self._count] * (1 + a % 2)
        match operation:
            case "fork":
                return await self._create(a, b, Parent(run.uid, b % 2))
            case "append":
                after = (await ctx.get(lease.uid)).last_seq + (a == 5)
                batch = Batch(lease, after, payloads, acknowledge=b % 3 or None, status=f"s{a}")
                if b:
                    batch = replace(batch, labels={"b": str(b)})
                if b == 5:
                    batch = replace(batch, release=Release(a % 2, _DELAYS[a % 3]))
                await ctx.events.append(batch)
                if a == 4:
                    await ctx.events.append(batch)
            case "write":
                after = (await ctx.get(lease.uid)).streams.get(str(b % 2), 0) + (a == 5)
                await ctx.streams.append(lease, str(b % 2), after, payloads)
            case "close" | "drop":
                await getattr(ctx.streams, operation)(lease, str(b % 2))
            case "send":
                return await ctx.queue.send(run.uid, message(str(a % 3)))
            case "claim":
                claims = await ctx.queue.claim([self._name], 100, HOUR)
                leases = sorted(
                    (claim.lease for claim in claims), key=lambda lease: self._index(lease.uid)
                )
                self._leases += leases
                return [self._index(lease.uid) for lease in leases]
            case "hold":
                claim = await ctx.queue.claim_run(run.id, HOUR)
                if claim is not None:
                    self._leases.append(claim.lease)
                    return self._view(claim.run)
            case "expire":
                lengths = list(await ctx.queue.renew([lease], 1))
                await ctx.tick(1)
                return lengths
            case "release":
                length = (await ctx.get(lease.uid)).inbox_length
                await ctx.queue.release(lease, Release(min(a % 3, length), _DELAYS[b % 3]))
            case "delete":
                await ctx.runs.delete(run.uid)
        return None

    async def _create(self, a: int, b: int, parent: Parent | None) -> object:
        new = NewRun(f"{self._name}/{a % 4}", self._name, "new", parent=parent)
        if b % 2:
            new = replace(new, message=message("0"))
        if b < 4 or not self._leases:
            new = replace(new, lease_ms=HOUR)
        created = await self._ctx.runs.create(new)
        if created.new:
            self._runs.append(created.run)
        if created.lease:
            self._leases.append(created.lease)
        return created.new, self._view(created.run)

    async def _record(self, uid: str) -> object:
        return self._view(await self._ctx.get(uid))

    async def _stream(self, uid: str, name: str) -> object:
        page = await self._ctx.streams.read(uid, name)
        return [chunk.payload for chunk in page.chunks], page.ended

    def _view(self, run: Run) -> dict[str, Any]:
        view = {name: getattr(run, name) for name in ("status", "last_seq", "held", "deleted")}
        if not run.deleted:
            view |= {"inbox_length": run.inbox_length, "acknowledged": run.acknowledged}
        return view | {
            "run": self._index(run.uid),
            "parent": run.parent and (self._index(run.parent.uid), run.parent.seq),
            "labels": dict(run.labels),
            "streams": dict(run.streams),
            "due": _when_due(run),
        }

    def _index(self, uid: str) -> int:
        return [run.uid for run in self._runs].index(uid)


def _when_due(run: Run) -> str:
    if run.due_at is None:
        return "never"
    if run.due_at > time.time() * 1000 + HOUR / 2:
        return "later"
    return "now"


async def _reply(operation: Awaitable[object]) -> object:
    try:
        return await operation
    except WorldError as error:
        return next(
            kind.__name__
            for kind in type(error).__mro__
            if kind.__module__ == WorldError.__module__
        )
