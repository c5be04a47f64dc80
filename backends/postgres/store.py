"""Each operation of a `Store` as one call of a function in sql/."""

import os
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack

import asyncpg
import orjson

from backends import paging, refusals
from backends.durability import require_durable
from backends.postgres import schema
from backends.postgres.database import Database
from backends.postgres.listener import Listener
from backends.postgres.listing import list_query
from backends.postgres.options import Options
from backends.postgres.wire import as_array, as_json, number_of, packed, run_from
from backends.store import (
    Store,
    StreamWrite,
    append_topics,
    change_topics,
    create_topics,
    release_topics,
    send_topics,
)
from world import (
    Batch,
    Chunk,
    ChunkPage,
    Claim,
    Created,
    Event,
    Hints,
    Lease,
    Message,
    NewMessage,
    NewRun,
    Receipt,
    Release,
    Run,
    RunPage,
    RunQuery,
    WorldError,
)

_RISKS = {
    "fsync": "a power loss can lose acknowledged writes and corrupt the database",
    "synchronous_commit": "a crash of the server can lose the last acknowledged writes",
    "full_page_writes": "a power loss can corrupt the database, unless its file system writes pages whole",
}


class PostgresStore(Store):
    def __init__(self, options: Options) -> None:
        self.location = options.location
        self._options = options

    async def open(self, namespace: str, hints: Hints) -> None:
        self._schema = schema.schema_name(namespace)
        self._database = Database(self._options)
        self._listener = Listener(self._options, self._schema, hints)
        self._hint = self._listener.notification
        self._append_plain = {
            count: f"SELECT {self._schema}.append_plain($1, $2, $3, $4, {payloads})"
            for count, payloads in enumerate(("$5", "$5, $6", "$5, $6, $7", "$5, $6, $7, $8"), 1)
        }
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._database.close)
            stack.push_async_callback(self._listener.close)
            await self._database.open()
            risks = await self.warnings()
            require_durable(risks, self.location, allow_data_loss=self._options.allow_data_loss)
            await schema.migrate(self._database, self._schema)
            await self._listener.start(behind_pooler=self._database.behind_pooler)
            self._opened = stack.pop_all()

    async def close(self) -> None:
        await self._opened.aclose()

    async def destroy(self) -> None:
        await schema.destroy(self._database, self._schema)

    async def warnings(self) -> Sequence[str]:
        rows = await self._database.fetch(
            "SELECT name FROM unnest($1::text[]) name WHERE current_setting(name) = 'off'",
            list(_RISKS),
        )
        return [f"Postgres has {name} off, so {_RISKS[name]}; set {name} = on." for (name,) in rows]

    async def create(self, group: Sequence[NewRun]) -> Sequence[Created | WorldError]:
        payloads = bytearray()
        news = [self._new_run(member, new, payloads) for member, new in enumerate(group)]
        parents = [new.parent.uid for new in group if new.parent]
        rows = await self._call(
            "create_runs($1::text::jsonb, $2, $3)", as_json(news), parents, payloads
        )
        outcomes: dict[int, Created | WorldError] = {}
        for member, outcome, detail, now in rows:
            new = group[member]
            if outcome == "new":
                outcomes[member] = _created(new, detail, now)
            elif outcome == "exists":
                outcomes[member] = Created(run_from(detail), new=False)
            elif outcome == "again":
                [outcomes[member]] = await self.create([new])
            else:
                assert new.parent is not None
                outcomes[member] = (
                    refusals.no_parent if outcome == "no_parent" else refusals.past_parent
                )(new.parent)
        return [outcomes[member] for member in range(len(group))]

    def _new_run(self, member: int, new: NewRun, payloads: bytearray) -> dict[str, object]:
        fields: dict[str, object] = {
            "member": member,
            "salt": os.urandom(10).hex(),
            "id": new.id,
            "definition": new.definition,
            "status": new.status,
            "labels": dict(new.labels),
            "lease_ms": new.lease_ms,
        }
        if new.created_at is not None:
            fields["created_at"] = new.created_at
        if parent := new.parent:
            fields.update(parent_uid=parent.uid, parent_seq=parent.seq)
        if message := new.message:
            fields.update(
                key=message.key,
                digest=message.digest,
                start=len(payloads),
                size=len(message.payload),
            )
            payloads += message.payload
        if topics := create_topics(new):
            fields["hint"] = self._hint(topics)
        return fields

    async def get(self, id: str) -> Run | None:
        [(run,)] = await self._call("get($1)", id)
        return None if run is None else run_from(run)

    async def get_by_uid(self, uid: str) -> Run | None:
        [(run,)] = await self._call("get_by_uid($1)", uid)
        return None if run is None else run_from(run)

    async def list_runs(self, query: RunQuery) -> RunPage:
        sql, arguments = list_query(self._schema, query)
        rows = await self._database.fetch(sql, *arguments, mode="replanned")
        return paging.page(query, [(number, run_from(run)) for number, run in rows])

    async def delete(self, uid: str) -> None:
        await self._call("delete_run($1, $2)", uid, self._hint(change_topics(uid)))

    async def append(self, group: Sequence[Batch]) -> Sequence[WorldError | None]:
        batch = group[0]
        if (
            len(group) == 1
            and _is_plain(batch)
            and (sql := self._append_plain.get(len(batch.payloads)))
        ):
            uid, token = batch.lease.uid, batch.lease.token
            [(stored,)] = await self._database.fetch(
                sql, number_of(uid), uid, token, batch.after, *batch.payloads
            )
            if stored:
                return [None]
        return await self._append_group(group)

    async def _append_group(self, group: Sequence[Batch]) -> Sequence[WorldError | None]:
        numbers, order = zip(
            *sorted([(number_of(b.lease.uid), i) for i, b in enumerate(group)]), strict=True
        )
        uids, heads, changes = [], [], []
        payloads: list[bytes] = []
        for index in order:
            batch = group[index]
            uids.append(batch.lease.uid)
            heads.append(
                (
                    batch.lease.token,
                    batch.after,
                    batch.acknowledge or 0,
                    len(payloads) + 1,
                    len(batch.payloads),
                )
            )
            payloads += batch.payloads
            if not _is_plain(batch):
                changes.append(self._change(len(uids), batch))
        [(refused,)] = await self._call(
            "append($1::text::bigint[], $2, $3::text::bigint[], $4::text::integer[], $5, "
            "$6::text::jsonb)",
            as_array(numbers),
            uids,
            as_array(heads),
            *packed(payloads),
            as_json(changes) if changes else None,
        )
        outcomes: list[WorldError | None] = [None] * len(group)
        if refused is not None:
            for member, refusal in orjson.loads(refused).items():
                index = order[int(member) - 1]
                outcomes[index] = await self._refused(group[index], refusal)
        return outcomes

    def _change(self, member: int, batch: Batch) -> dict[str, object]:
        fields = {
            "member": member,
            "status": batch.status,
            "labels": None if batch.labels is None else dict(batch.labels),
            "definition": batch.definition,
            "seen": batch.release and batch.release.seen,
            "delay_ms": batch.release and batch.release.delay_ms,
            "hint": self._hint(append_topics(batch)),
        }
        return {name: value for name, value in fields.items() if value is not None}

    async def _refused(self, batch: Batch, refusal: str) -> WorldError | None:
        if refusal == "lease_lost":
            return refusals.lease_lost(batch.lease)
        if refusal == "wrong_seq":
            return refusals.wrong_seq(batch.lease.uid, batch.after)
        if refusal == "past_inbox":
            return refusals.past_inbox(batch.lease.uid)
        return (await self.append([batch]))[0]

    async def read_events(self, uid: str, after: int, limit: int) -> Sequence[Event]:
        rows = await self._call("read_events($1, $2, $3)", uid, after, limit)
        if not rows:
            raise refusals.no_run(uid)
        return [Event(*row) for row in rows[1:]]

    async def write(self, group: Sequence[StreamWrite]) -> Sequence[WorldError | None]:
        ordered = sorted(group, key=lambda write: number_of(write.lease.uid))
        writes = []
        payloads: list[bytes] = []
        for write in ordered:
            writes.append(
                {
                    "uid": write.lease.uid,
                    "token": write.lease.token,
                    "name": write.name,
                    "after": write.after,
                    "first": len(payloads) + 1,
                    "count": len(write.payloads),
                    "hint": self._hint(change_topics(write.lease.uid)),
                }
            )
            payloads += write.payloads
        rows = await self._call(
            "write_streams($1::text::jsonb, $2::text::integer[], $3)",
            as_json(writes),
            *packed(payloads),
        )
        refused = {
            write.lease.uid: refusal for write, (refusal,) in zip(ordered, rows, strict=True)
        }
        return [
            _stream_refusal(refused[write.lease.uid], write.lease, write.name, write.after)
            for write in group
        ]

    async def read_stream(self, uid: str, name: str, after: int, limit: int) -> ChunkPage:
        rows = await self._call("read_stream($1, $2, $3, $4)", uid, name, after, limit)
        if not rows:
            raise refusals.no_run(uid)
        *_, state = rows[0]
        if state == "dropped":
            raise refusals.stream_dropped(uid, name)
        return ChunkPage(
            [Chunk(position, token, data) for position, token, data, _ in rows[1:]],
            state == "ended",
        )

    async def close_stream(self, lease: Lease, name: str) -> None:
        await self._end_stream("close_stream($1, $2, $3, $4)", lease, name)

    async def drop_stream(self, lease: Lease, name: str) -> None:
        await self._end_stream("drop_stream($1, $2, $3, $4)", lease, name)

    async def _end_stream(self, call: str, lease: Lease, name: str) -> None:
        [(refusal,)] = await self._call(
            call, lease.uid, lease.token, name, self._hint(change_topics(lease.uid))
        )
        if error := _stream_refusal(refusal, lease, name):
            raise error

    async def send(self, uid: str, message: NewMessage) -> Receipt:
        rows = await self._call(
            "send($1, $2, $3, $4, $5)",
            uid,
            message.key,
            message.digest,
            message.payload,
            self._hint(send_topics(uid)),
        )
        if not rows:
            raise refusals.no_run(uid)
        return Receipt(*rows[0])

    async def read_inbox(self, uid: str, after: int, limit: int) -> Sequence[Message]:
        rows = await self._call("read_inbox($1, $2, $3)", uid, after, limit)
        if not rows:
            raise refusals.no_run(uid)
        return [Message(*row) for row in rows[1:]]

    async def claim(self, definitions: Sequence[str], limit: int, lease_ms: int) -> Sequence[Claim]:
        return [
            _claim(run)
            for (run,) in await self._call("claim($1, $2, $3)", definitions, limit, lease_ms)
        ]

    async def claim_run(self, id: str, lease_ms: int) -> Claim | None:
        rows = await self._call("claim_run($1, $2)", id, lease_ms)
        if not rows:
            raise refusals.no_run(id)
        [(run,)] = rows
        return None if run is None else _claim(run)

    async def renew(self, leases: Sequence[Lease], lease_ms: int) -> Sequence[int | None]:
        keys = [f"{lease.uid}{lease.token}" for lease in leases]
        numbers = as_array([number_of(lease.uid) for lease in leases])
        rows = await self._call(
            "renew($1::text::bigint[], $2::text::jsonb, $3)",
            numbers,
            as_json(dict.fromkeys(keys)),
            lease_ms,
        )
        lengths = {row[0]: row[1] for row in rows}
        return [lengths.get(key) for key in keys]

    async def release(self, lease: Lease, release: Release) -> None:
        hint = self._hint(release_topics(release))
        [(released,)] = await self._call(
            "release($1, $2, $3, $4, $5)",
            lease.uid,
            lease.token,
            release.seen,
            release.delay_ms,
            hint,
        )
        if not released:
            raise refusals.lease_lost(lease)

    def _call(self, call: str, *arguments: object) -> Awaitable[Sequence[asyncpg.Record]]:
        return self._database.fetch(f"SELECT * FROM {self._schema}.{call}", *arguments)


def _is_plain(batch: Batch) -> bool:
    return batch.labels is None and not (
        batch.hint or batch.acknowledge or batch.status or batch.definition or batch.release
    )


def _created(new: NewRun, uid: str, now: int) -> Created:
    """The row that create_runs inserted. Building it here spares the server describing it."""
    held = new.lease_ms is not None
    run = Run(
        id=new.id,
        uid=uid,
        definition=new.definition,
        status=new.status,
        labels=dict(new.labels),
        parent=new.parent,
        created_at=now if new.created_at is None else new.created_at,
        updated_at=now,
        last_seq=0,
        streams={},
        inbox_length=int(new.message is not None),
        acknowledged=0,
        token=int(held),
        held=held,
        due_at=now + (new.lease_ms or 0) if held or new.message else None,
    )
    return Created(run, new=True, lease=Lease(uid, 1) if held else None)


def _claim(description: str) -> Claim:
    run = run_from(description)
    return Claim(run, Lease(run.uid, run.token))


def _stream_refusal(
    refusal: str | None, lease: Lease, name: str, after: int = 0
) -> WorldError | None:
    match refusal:
        case None:
            return None
        case "lease_lost":
            return refusals.lease_lost(lease)
        case "dropped":
            return refusals.stream_dropped(lease.uid, name)
        case "closed":
            return refusals.stream_closed(lease.uid, name)
    return refusals.wrong_position(lease.uid, name, after)
