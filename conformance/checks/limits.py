"""Everything up to a limit is accepted and taken literally. Everything past one is Invalid."""

import hashlib
import random
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from conformance import expect
from conformance.concurrency import outcome, together
from conformance.context import DEFINITION, HOUR, Context, check, new_run
from world import (
    MAX_BATCH,
    MAX_BATCH_BYTES,
    MAX_LABELS,
    MAX_NAME,
    MAX_NUMBER,
    MAX_PAYLOAD,
    Batch,
    Conflict,
    Invalid,
    Lease,
    LeaseLost,
    NewMessage,
    NotFound,
    Parent,
    Receipt,
    Release,
)


def _longest_name(seed: int) -> str:
    """Four bytes a character, and random, so that it does not compress to fit an index."""
    return "".join(map(chr, random.Random(seed).sample(range(0x20000, 0x2A000), MAX_NAME)))


NAMES = (
    *(
        "a",
        "A",
        "a ",
        " a",
        " ",
        "a.",
        "\u00e9",
        "e\u0301",
        "e",
        "\u00df",
        "ss",
    ),  # a collation or file system merges these
    *(".", "..", "../a", "a/b", "a\\b", "a%2Fb", "CON"),  # paths
    *(
        "%",
        "_",
        "*",
        "?",
        "[a]",
        "a.b",
        "a:b",
        "a,b",
        "a=b",
        "{a}",
        "$a",
    ),  # patterns, separators and operators
    *("'", '"', "\\", "\\u0000", "$1", "NULL", "null", "__proto__"),  # quoting
    *("0", "00", "1e3", "1000"),  # numbers
    *("\u2028", "\ufeff", "\uffff", "\U0001f600", "\U0010ffff"),
    *("x" * MAX_NAME, "x" * (MAX_NAME - 1) + "y", _longest_name(0)),
)
BAD_NAMES: tuple[Any, ...] = (
    "",
    "x" * (MAX_NAME + 1),
    "a\x00b",
    "a\n",
    "\x7f",
    "\x85",
    "\ud800",
    7,
    b"a",
)
PAYLOADS = [
    b"",
    b"\x00",
    b"a\x00b\x00",
    bytes(range(256)),
    b"\xff\xfe",
    b"\r\n",
    b"\\x00",
    b"null",
    b"'\"",
    b" ",
    b"",
]


def _fingerprints(payloads: Iterable[bytes | None]) -> list[tuple[int, str] | None]:
    return [
        None if data is None else (len(data), hashlib.sha256(data).hexdigest()) for data in payloads
    ]


def _largest_payload() -> bytes:
    return random.Random(0).randbytes(MAX_PAYLOAD)


@check
async def awkward_ids(ctx: Context) -> None:
    """Any valid id names a run of its own, literally and case-sensitively."""
    runs = [await ctx.create(id) for id in NAMES]
    expect.equal("the listing", await ctx.listed(limit=7), list(NAMES))
    for id, run in zip(NAMES, runs, strict=True):
        expect.fields(f"the run {id!r}", await ctx.runs.get(id), id=id, uid=run.uid)
        claim = expect.present(f"the claim of {id!r}", await ctx.queue.claim_run(id, HOUR))
        expect.fields(f"the claim of {id!r}", claim.lease, uid=run.uid)


@check
async def awkward_definitions_and_statuses(ctx: Context) -> None:
    """Any valid definition name or status is stored, filtered by and claimed by literally."""
    leases = await together(*(ctx.leased(name) for name in NAMES))
    await together(
        *(
            ctx.events.append(
                Batch(lease, 0, [b"1"], status=name, definition=name, release=Release(0, 0))
            )
            for name, lease in zip(NAMES, leases, strict=True)
        )
    )
    for name in NAMES:
        expect.equal(
            f"runs with the definition {name!r}", await ctx.listed(definitions=[name]), [name]
        )
        expect.equal(f"runs with the status {name!r}", await ctx.listed(statuses=[name]), [name])
        claims = await ctx.queue.claim([name], 5, HOUR)
        got = [(claim.run.id, claim.run.definition, claim.run.status) for claim in claims]
        expect.equal(f"claims of the definition {name!r}", got, [(name, name, name)])


@check
async def awkward_labels(ctx: Context) -> None:
    """Any valid label name and value is stored and filtered by literally.

    The name and the value never run together.
    """
    cases = [{name: "v", "k": name} for name in NAMES]
    cases += [labels for mark in "=:.,/" for labels in ({f"p{mark}q": "r"}, {"p": f"q{mark}r"})]
    await together(*(ctx.create(str(index), labels=labels) for index, labels in enumerate(cases)))
    for index, labels in enumerate(cases):
        expect.fields("the run", await ctx.runs.get(str(index)), labels=labels)
        for name, value in labels.items():
            expect.equal(
                f"runs with {name!r}={value!r}",
                await ctx.listed(labels={name: value}),
                [str(index)],
            )


@check
async def awkward_keys_and_digests(ctx: Context) -> None:
    """Any valid key names a message of its own, and any valid digest comes back as it was."""
    run = await ctx.create()
    for attempt in ("first", "second"):
        for position, name in enumerate(NAMES, 1):
            receipt = await ctx.queue.send(run.uid, NewMessage(name, name, b""))
            expect.equal(f"the {attempt} receipt for {name!r}", receipt, Receipt(position, name))
    stored = [(entry.key, entry.digest) for entry in await ctx.queue.inbox(run.uid)]
    expect.equal("the keys and digests", stored, [(name, name) for name in NAMES])


@check
async def awkward_stream_names(ctx: Context) -> None:
    """Any valid name names a stream of its own, to append to, close and drop."""
    lease = await ctx.leased()
    for name in NAMES:
        await ctx.streams.append(lease, name, 0, [name.encode()])
    expect.fields("the run", await ctx.get(lease.uid), streams=dict.fromkeys(NAMES, 1))
    for name in NAMES:
        page = await ctx.streams.read(lease.uid, name)
        got = [chunk.payload for chunk in page.chunks], page.ended
        expect.equal(f"the stream {name!r}", got, ([name.encode()], False))
        await ctx.streams.close(lease, name)
        await ctx.streams.drop(lease, name)
    expect.fields("the run", await ctx.get(lease.uid), streams={})


@check
async def largest_record(ctx: Context) -> None:
    """A run can have the most labels, with every name at its longest.

    It can get them at its creation or from an append.
    """
    first, second = (
        {_longest_name(n + start): _longest_name(n) for n in range(MAX_LABELS)}
        for start in (100, 200)
    )
    name = _longest_name(0)
    lease = await ctx.leased(
        name, definition=name, status=name, labels=first, message=NewMessage(name, name, b"")
    )
    expect.fields("the run", await ctx.runs.get(name), definition=name, status=name, labels=first)
    await ctx.events.append(Batch(lease, 0, [b"1"], labels=second))
    expect.equal(
        "a listing by all",
        await ctx.listed(definitions=[name], statuses=[name], labels=second),
        [name],
    )


@check
async def awkward_payloads(ctx: Context) -> None:
    """Payloads are opaque, and come back as the same `bytes`.

    An empty message is not an acknowledged one.
    """
    lease = await ctx.leased(message=NewMessage("first", "d", b""))
    await ctx.events.append(Batch(lease, 0, PAYLOADS))
    await ctx.streams.append(lease, "out", 0, PAYLOADS)
    for index, payload in enumerate(PAYLOADS[1:]):
        await ctx.queue.send(lease.uid, NewMessage(str(index), "d", payload))
    stored: dict[str, Iterable[object]] = {
        "log": await ctx.log(lease.uid),
        "stream": await ctx.chunks(lease.uid, "out"),
        "inbox": await ctx.inbox(lease.uid),
    }
    for what, payloads in stored.items():
        expect.equal(f"the {what}", payloads, PAYLOADS)
        expect.equal(f"the types of the payloads in the {what}", set(map(type, payloads)), {bytes})


@check
async def largest_event_and_batch(ctx: Context) -> None:
    """An event of the largest size is accepted, in a batch of the largest size.

    One read returns it all.
    """
    lease, largest = await ctx.leased(), _largest_payload()
    payloads = [largest, largest[MAX_PAYLOAD * 2 - MAX_BATCH_BYTES :]]
    await ctx.events.append(Batch(lease, 0, payloads))
    await ctx.events.append(Batch(lease, 2, [b"next"]))
    expect.equal(
        "the log", _fingerprints(await ctx.log(lease.uid)), _fingerprints([*payloads, b"next"])
    )


@check
async def largest_chunk(ctx: Context) -> None:
    """A chunk of the largest size is accepted."""
    lease, payloads = await ctx.leased(), [b"before", _largest_payload(), b"after"]
    await ctx.streams.append(lease, "out", 0, payloads)
    expect.equal(
        "the stream", _fingerprints(await ctx.chunks(lease.uid, "out")), _fingerprints(payloads)
    )


@check
async def largest_message(ctx: Context) -> None:
    """A message of the largest size is accepted, and can be acknowledged."""
    lease, largest = await ctx.leased(), _largest_payload()
    await ctx.queue.send(lease.uid, NewMessage("large", "d", largest))
    expect.equal("the inbox", _fingerprints(await ctx.inbox(lease.uid)), _fingerprints([largest]))
    await ctx.events.append(Batch(lease, 0, [b"1"], acknowledge=1))
    expect.equal("the acknowledged inbox", _fingerprints(await ctx.inbox(lease.uid)), [None])


@check
async def longest_batch(ctx: Context) -> None:
    """An append takes the most payloads that a batch can have.

    A read gives as many by default.
    """
    lease = await ctx.leased()
    payloads = [b"%d" % index for index in range(MAX_BATCH + 1)]
    for after, batch in ((0, payloads[:1]), (1, payloads[1:])):
        await ctx.events.append(Batch(lease, after, batch))
        await ctx.streams.append(lease, "out", after, batch)
    expect.equal("a read of the log", await ctx.log(lease.uid), payloads[:MAX_BATCH])
    expect.equal("a read of the stream", await ctx.chunks(lease.uid, "out"), payloads[:MAX_BATCH])
    expect.equal(
        "the rest of the log",
        [event.seq for event in await ctx.events.read(lease.uid, MAX_BATCH)],
        [MAX_BATCH + 1],
    )


@check
async def longest_page_and_claim(ctx: Context) -> None:
    """A page and a claim can each hold as many runs as a batch has payloads."""
    runs = await together(*(ctx.due() for _ in range(MAX_BATCH + 1)))
    expect.equal(
        "the listed ids", sorted(await ctx.listed(limit=MAX_BATCH)), sorted(run.id for run in runs)
    )
    expect.equal(
        "the sizes of two claims", [len(await ctx.claim()), len(await ctx.claim())], [MAX_BATCH, 1]
    )


@check
async def largest_numbers(ctx: Context) -> None:
    """Seqs, positions, tokens, times and durations up to the limit are exact.

    They never overflow.
    """
    lease = await ctx.leased("a", created_at=MAX_NUMBER, lease_ms=MAX_NUMBER)
    uid = lease.uid
    expect.fields("the run", await ctx.get(uid), created_at=MAX_NUMBER)
    expect.equal("runs created before it", await ctx.listed(created_before=MAX_NUMBER), [])
    expect.equal("runs updated before then", await ctx.listed(updated_before=MAX_NUMBER), ["a"])
    page = await ctx.streams.read(uid, "out", MAX_NUMBER)
    reads = [
        *await ctx.events.read(uid, MAX_NUMBER),
        *await ctx.queue.inbox(uid, MAX_NUMBER),
        *page.chunks,
    ]
    expect.equal("reads from the largest position", reads, [])
    with expect.raises(Conflict, "an append after the largest seq"):
        await ctx.events.append(Batch(lease, MAX_NUMBER, [b"x"]))
    with expect.raises(Conflict, "an append after the largest position"):
        await ctx.streams.append(lease, "out", MAX_NUMBER, [b"x"])
    with expect.raises(Invalid, "acknowledging the largest position"):
        await ctx.events.append(Batch(lease, 0, [b"x"], acknowledge=MAX_NUMBER))
    with expect.raises(Invalid, "a fork at the largest seq"):
        await ctx.runs.create(new_run(parent=Parent(uid, MAX_NUMBER)))
    with expect.raises(LeaseLost, "an append under a token that is right in its low 32 bits"):
        await ctx.events.append(Batch(Lease(uid, lease.token + 2**32), 0, [b"x"]))
    async with ctx.due_in(uid, MAX_NUMBER, "the longest renewal"):
        await ctx.queue.renew([lease], MAX_NUMBER)
    async with ctx.due_in(uid, MAX_NUMBER, "the longest delay"):
        await ctx.queue.release(lease, Release(0, MAX_NUMBER))
    async with ctx.due_in(uid, MAX_NUMBER, "the longest claim by id"):
        await ctx.queue.claim_run("a", MAX_NUMBER)
    due = await ctx.due()
    async with ctx.due_in(due.uid, MAX_NUMBER, "the longest claim"):
        await ctx.queue.claim([DEFINITION], 1, MAX_NUMBER)


async def _expect_invalid(
    calls: dict[str, Callable[[Any], Awaitable[object]]], values: Iterable[object]
) -> None:
    for value in values:
        for what, call in calls.items():
            with expect.raises(Invalid, f"{what} = {value!r:.40}"):
                await call(value)


@check
async def bad_names_are_invalid(ctx: Context) -> None:
    """A name that is empty, too long or not a string is Invalid.

    So is one that holds a control character or a lone surrogate.
    """
    lease = await ctx.leased()
    calls: dict[str, Callable[[Any], Awaitable[object]]] = {
        "get with id": ctx.runs.get,
        "claim_run with id": lambda name: ctx.queue.claim_run(name, HOUR),
        "claim with definition": lambda name: ctx.queue.claim([name], 1, HOUR),
        "streams.append with name": lambda name: ctx.streams.append(lease, name, 0, [b"x"]),
        "streams.read with name": lambda name: ctx.streams.read(lease.uid, name),
        "streams.close with name": lambda name: ctx.streams.close(lease, name),
        "streams.drop with name": lambda name: ctx.streams.drop(lease, name),
    }
    async with ctx.unchanged(lease.uid, "requests with bad names"):
        await _expect_invalid(calls, BAD_NAMES)


@check
async def bad_uids_are_refused(ctx: Context) -> None:
    """A uid that is not even a valid name is Invalid or names no run.

    It never raises a driver's error.
    """
    for uid in (name for name in BAD_NAMES if isinstance(name, str)):
        calls: dict[str, Awaitable[object]] = {
            "get_by_uid": ctx.get(uid),
            "events.read": ctx.events.read(uid),
            "streams.read": ctx.streams.read(uid, "out"),
            "inbox": ctx.queue.inbox(uid),
            "send": ctx.queue.send(uid, NewMessage("m", "d", b"")),
            "events.append": ctx.events.append(Batch(Lease(uid, 1), 0, [b"x"])),
            "release": ctx.queue.release(Lease(uid, 1), Release(0)),
        }
        refusals = (Invalid, NotFound, LeaseLost)
        outcomes = await together(*(outcome(call, *refusals) for call in calls.values()))
        for what, got in zip(calls, outcomes, strict=True):
            expect.that(f"{what} with the uid {uid!r:.40}", got in refusals, "a refusal", got)


@check
async def bad_numbers_are_invalid(ctx: Context) -> None:
    """A position, limit or lease length that is out of range, or no whole number, is Invalid."""
    lease, due = await ctx.leased(), await ctx.due()
    uid = lease.uid
    positions: dict[str, Callable[[Any], Awaitable[object]]] = {
        "events.read with after": lambda after: ctx.events.read(uid, after),
        "inbox with after": lambda after: ctx.queue.inbox(uid, after),
        "streams.read with after": lambda after: ctx.streams.read(uid, "out", after),
        "streams.append with after": lambda after: ctx.streams.append(lease, "out", after, [b"x"]),
    }
    limits: dict[str, Callable[[Any], Awaitable[object]]] = {
        "events.read with limit": lambda limit: ctx.events.read(uid, 0, limit),
        "inbox with limit": lambda limit: ctx.queue.inbox(uid, 0, limit),
        "streams.read with limit": lambda limit: ctx.streams.read(uid, "out", 0, limit),
        "claim with limit": lambda limit: ctx.queue.claim([DEFINITION], limit, HOUR),
    }
    lengths: dict[str, Callable[[Any], Awaitable[object]]] = {
        "claim with lease_ms": lambda lease_ms: ctx.queue.claim([DEFINITION], 1, lease_ms),
        "claim_run with lease_ms": lambda lease_ms: ctx.queue.claim_run(due.id, lease_ms),
        "renew with lease_ms": lambda lease_ms: ctx.queue.renew([lease], lease_ms),
    }
    async with (
        ctx.unchanged(uid, "requests with bad numbers"),
        ctx.unchanged(due.uid, "claims with bad numbers"),
    ):
        await _expect_invalid(positions, (-1, MAX_NUMBER + 1, 0.5, "0"))
        await _expect_invalid(limits, (-1, 0, MAX_BATCH + 1, 1.5))
        await _expect_invalid(lengths, (-1, 0, MAX_NUMBER + 1, 1.5))


@check
async def bad_chunks_are_invalid(ctx: Context) -> None:
    """An append of no chunks, too many, too many bytes, or what is not bytes, is Invalid.

    It stores none of them.
    """
    lease = await ctx.leased()
    cases: dict[str, list[Any]] = {
        "no chunks": [],
        "too many chunks": [b"x"] * (MAX_BATCH + 1),
        "a chunk that is too large": [b"x", bytes(MAX_PAYLOAD + 1)],
        "too many bytes": [bytes(MAX_BATCH_BYTES // 128)] * 128 + [b"x"],
        "a string": [b"x", "text"],
    }
    async with ctx.unchanged(lease.uid, "appends of bad chunks"):
        for what, payloads in cases.items():
            with expect.raises(Invalid, f"an append of {what}"):
                await ctx.streams.append(lease, "out", 0, payloads)
