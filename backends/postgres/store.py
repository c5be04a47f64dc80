"""Each operation of a `Store` as one call of a function in sql/."""

from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack

import asyncpg
import orjson

from backends import paging, refusals
from backends.durability import require_durable
from backends.postgres import groups, listing, schema, wire
from backends.postgres.database import Database, Options
from backends.postgres.listener import PostgresListener
from backends.postgres.transactions import PostgresTransactions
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
    "full_page_writes": (
        "a power loss can corrupt the database, unless its file system writes pages whole"
    ),
}


class PostgresStore(Store):
    """A `Store` in one Postgres schema.

    Each write, and each group of writes, is one call of a stored function, and so one transaction.
    A function returns a refusal as a word, and `again` if a race means that it must be repeated.
    The functions can send a hint, which only shared transactions and 0.1.0 make use of.
    """

    transactions: PostgresTransactions

    def __init__(self, options: Options) -> None:
        self.location = options.location
        self._options = options
        self.transactions = PostgresTransactions(options)

    async def open(self, namespace: str, hints: Hints) -> None:
        self._schema = schema.schema_name(namespace)
        self._database = Database(self._options)
        self._listener = PostgresListener(self._options, self._schema, hints)
        self._notify = self._listener.notifier.notify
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
            self._has_index = await schema.add_listing_index(self._database, self._schema)
            await self._listener.open(self._database)
            await self.transactions.open(self._database, self._schema, self._listener)
            stack.callback(self.transactions.close)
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
        outcomes = await groups.create(self._call, _no_hint, group)
        for new, outcome in zip(group, outcomes, strict=True):
            if isinstance(outcome, Created) and outcome.new:
                self._notify(create_topics(new))
        return outcomes

    async def get(self, id: str) -> Run | None:
        return await self._get("get($1)", id)

    async def get_by_uid(self, uid: str) -> Run | None:
        return await self._get("get_by_uid($1)", uid)

    async def _get(self, call: str, name: str) -> Run | None:
        [(description,)] = await self._call(call, name)
        if description is None:
            return None
        return run_from(description)

    async def list_runs(self, query: RunQuery) -> RunPage:
        sql, arguments = listing.page_query(self._schema, query, self._has_index)
        rows = await self._database.fetch(sql, *arguments, mode="replanned")
        return paging.page(query, [(number, run_from(run)) for number, run in rows])

    async def delete(self, uid: str) -> None:
        await self._call("delete_run($1, NULL)", uid)
        self._notify(change_topics(uid))

    async def append(self, group: Sequence[Batch]) -> Sequence[WorldError | None]:
        outcomes = await self._store_events(group)
        for batch, refusal in zip(group, outcomes, strict=True):
            if refusal is None and (batch.hint or batch.release):
                self._notify(append_topics(batch))
        return outcomes

    async def _store_events(self, group: Sequence[Batch]) -> Sequence[WorldError | None]:
        batch = group[0]
        # A lone batch of a few events has a cheaper function, which does not say why it refuses.
        sql = self._append_plain.get(len(batch.payloads))
        if sql is not None and len(group) == 1 and _is_plain(batch):
            uid, token = batch.lease.uid, batch.lease.token
            [(stored,)] = await self._database.fetch(
                sql, number_of(uid), uid, token, batch.after, *batch.payloads
            )
            if stored:
                return [None]
        return await self._append_group(group)

    async def _append_group(self, group: Sequence[Batch]) -> Sequence[WorldError | None]:
        # Runs are locked in the order of their numbers, so that two groups cannot deadlock.
        numbered = [(number_of(batch.lease.uid), index) for index, batch in enumerate(group)]
        numbers, order = zip(*sorted(numbered), strict=True)
        uids, heads, changes = [], [], []
        payloads: list[bytes] = []
        for member, index in enumerate(order, 1):
            batch = group[index]
            first, count = len(payloads) + 1, len(batch.payloads)
            uids.append(batch.lease.uid)
            heads.append((batch.lease.token, batch.after, batch.acknowledge or 0, first, count))
            payloads += batch.payloads
            if not _is_plain(batch):
                changes.append(wire.change_fields(member, batch))
        changes_json = None
        if changes:
            changes_json = as_json(changes)
        [(refused,)] = await self._call(
            "append($1::text::bigint[], $2, $3::text::bigint[], $4::text::integer[], $5, "
            "$6::text::jsonb)",
            as_array(numbers),
            uids,
            as_array(heads),
            *packed(payloads),
            changes_json,
        )
        outcomes: list[WorldError | None] = [None] * len(group)
        if refused is not None:
            for place, refusal in orjson.loads(refused).items():
                index = order[int(place) - 1]
                outcomes[index] = await self._refused(group[index], refusal)
        return outcomes

    async def _refused(self, batch: Batch, refusal: str) -> WorldError | None:
        """Return the error for a refused batch, or the outcome of sending it again."""
        if refusal == "lease_lost":
            return refusals.lease_lost(batch.lease)
        if refusal == "wrong_seq":
            return refusals.wrong_seq(batch.lease.uid, batch.after)
        if refusal == "past_inbox":
            return refusals.past_inbox(batch.lease.uid)
        [outcome] = await self._append_group([batch])
        return outcome

    async def read_events(self, uid: str, after: int, limit: int) -> Sequence[Event]:
        rows = await self._call_on_run("read_events($1, $2, $3)", uid, after, limit)
        # The first row only shows that the run exists.
        return [Event(*row) for row in rows[1:]]

    async def write(self, group: Sequence[StreamWrite]) -> Sequence[WorldError | None]:
        outcomes = await groups.write(self._call, _no_hint, group)
        for write, refusal in zip(group, outcomes, strict=True):
            if refusal is None:
                self._notify(change_topics(write.lease.uid))
        return outcomes

    async def read_stream(self, uid: str, name: str, after: int, limit: int) -> ChunkPage:
        rows = await self._call_on_run("read_stream($1, $2, $3, $4)", uid, name, after, limit)
        *_, state = rows[0]
        if state == "dropped":
            raise refusals.stream_dropped(uid, name)
        chunks = [Chunk(position, token, payload) for position, token, payload, _ in rows[1:]]
        return ChunkPage(chunks, state == "ended")

    async def close_stream(self, lease: Lease, name: str) -> None:
        await self._end_stream("close_stream($1, $2, $3, NULL)", lease, name)

    async def drop_stream(self, lease: Lease, name: str) -> None:
        await self._end_stream("drop_stream($1, $2, $3, NULL)", lease, name)

    async def _end_stream(self, call: str, lease: Lease, name: str) -> None:
        [(refusal,)] = await self._call(call, lease.uid, lease.token, name)
        error = groups.stream_refusal(refusal, lease, name)
        if error is not None:
            raise error
        self._notify(change_topics(lease.uid))

    async def send(self, uid: str, message: NewMessage) -> Receipt:
        [receipt] = await self._call_on_run(
            "send($1, $2, $3, $4, NULL)", uid, message.key, message.digest, message.payload
        )
        self._notify(send_topics(uid))
        return Receipt(*receipt)

    async def read_inbox(self, uid: str, after: int, limit: int) -> Sequence[Message]:
        rows = await self._call_on_run("read_inbox($1, $2, $3)", uid, after, limit)
        # The first row only shows that the run exists.
        return [Message(*row) for row in rows[1:]]

    async def claim(self, definitions: Sequence[str], limit: int, lease_ms: int) -> Sequence[Claim]:
        rows = await self._call("claim($1, $2, $3)", definitions, limit, lease_ms)
        return [_claim(description) for (description,) in rows]

    async def claim_run(self, id: str, lease_ms: int) -> Claim | None:
        [(description,)] = await self._call_on_run("claim_run($1, $2)", id, lease_ms)
        if description is None:
            return None
        return _claim(description)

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
        [(released,)] = await self._call(
            "release($1, $2, $3, $4, NULL)", lease.uid, lease.token, release.seen, release.delay_ms
        )
        if not released:
            raise refusals.lease_lost(lease)
        self._notify(release_topics(release))

    def _call(self, call: str, *arguments: object) -> Awaitable[Sequence[asyncpg.Record]]:
        return self._database.fetch(f"SELECT * FROM {self._schema}.{call}", *arguments)

    async def _call_on_run(
        self, call: str, run: str, *arguments: object
    ) -> Sequence[asyncpg.Record]:
        """Call a function that takes a run's id or uid first, and gives no row if it is missing."""
        rows = await self._call(call, run, *arguments)
        if not rows:
            raise refusals.no_run(run)
        return rows


def _is_plain(batch: Batch) -> bool:
    """Return whether the batch only adds events."""
    return batch.labels is None and not (
        batch.acknowledge or batch.status or batch.definition or batch.release
    )


def _no_hint(topics: Sequence[str]) -> None:
    """Leave the hint out of a write, as the notifier sends it afterwards."""


def _claim(description: str) -> Claim:
    run = run_from(description)
    return Claim(run, Lease(run.uid, run.token))
