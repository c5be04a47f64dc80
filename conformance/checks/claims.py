"""Claiming runs and renewing leases."""

from conformance import expect
from conformance.context import DEFINITION, HOUR, UNKNOWN_UID, Context, check, message
from world import MAX_BATCH, Batch, Lease, NotFound, Release


@check
async def claim_leases_a_due_run(ctx: Context) -> None:
    """A claim holds the run for the time asked, under a higher token.

    It shows the run as the lease began.
    """
    old = await ctx.leased(events=2, labels={"team": "ops"}, message=message("first"))
    await ctx.streams.append(old, "out", 0, [b"1"])
    await ctx.queue.release(old, Release(0))
    async with ctx.due_in(old.uid, HOUR, "a claim"):
        claims = await ctx.claim()
    run = await ctx.get(old.uid)
    expect.equal("the leases", [claim.lease for claim in claims], [Lease(run.uid, run.token)])
    expect.that("the token", run.token > old.token, f"above {old.token}", run.token)
    expect.same_run("the run in the claim", claims[0].run, run)
    expect.fields(
        "the run", run, held=True, status="pending", last_seq=2, streams={"out": 1}, acknowledged=0
    )


@check
async def claim_takes_only_due_runs(ctx: Context) -> None:
    """A claim leaves runs that have no wake-up, have a later one, or are held."""
    await ctx.create()
    await ctx.park(await ctx.leased(), HOUR)
    await ctx.leased(message=message("first"))
    due = await ctx.due()
    expect.equal("the first claim", await ctx.claim_uids(), [due.uid])
    expect.equal("the second claim", await ctx.claim_uids(), [])


@check
async def claim_takes_only_named_definitions(ctx: Context) -> None:
    """A claim takes due runs of the named definitions, each once.

    It does so however many others have been due for longer.
    """
    for _ in range(12):
        await ctx.due(definition="other")
    for definition in ("a", "b", "ab"):
        await ctx.due(definition, definition=definition)
    expect.equal("a claim of no definitions", list(await ctx.queue.claim([], 5, HOUR)), [])
    claims = await ctx.queue.claim(["b", "unknown", "a", "b"], 3, HOUR)
    expect.equal("the claimed runs", sorted(claim.run.id for claim in claims), ["a", "b"])


@check
async def claim_fills_its_limit(ctx: Context) -> None:
    """A claim takes `limit` runs in all if so many are due.

    It leases none that it does not return.
    """
    uids = [(await ctx.due(definition="ab"[index % 2])).uid for index in range(7)]
    rounds = [await ctx.queue.claim(["a", "b"], 3, HOUR) for _ in range(4)]
    expect.equal("the sizes of four claims of 3", [len(claims) for claims in rounds], [3, 3, 1, 0])
    expect.equal(
        "the claimed runs",
        sorted(claim.run.uid for claims in rounds for claim in claims),
        sorted(uids),
    )


@check
async def longest_due_first(ctx: Context) -> None:
    """Claims take roughly the longest due first.

    The order of creation and the order of the definitions do not matter.
    """
    runs = [await ctx.create(definition=definition) for definition in "aaaabbbbbbcccc"]
    early = [run.uid for run in runs if run.definition == "b"]
    for uid in early:
        await ctx.queue.send(uid, message("m"))
    await ctx.tick(50)
    for run in runs:
        await ctx.queue.send(run.uid, message("m"))
    claimed = {claim.run.uid for claim in await ctx.queue.claim(["a", "b", "c"], 3, HOUR)}
    expect.equal(
        "how many of 3 claimed runs are among the 6 longest due",
        len(claimed.intersection(early)),
        3,
    )


@check
async def expired_lease_is_due(ctx: Context) -> None:
    """A run whose lease has expired is due, with or without messages, however the lease began."""
    due, idle = await ctx.due(), await ctx.create()
    leases = [claim.lease for claim in await ctx.queue.claim([DEFINITION], 1, 1)]
    leases.append(expect.present("the claim by id", await ctx.queue.claim_run(idle.id, 1)).lease)
    leases.append(await ctx.leased(lease_ms=1))
    await ctx.tick(1)
    expect.fields("a run whose lease has expired", await ctx.get(due.uid), held=True)
    tokens = {claim.lease.uid: claim.lease.token for claim in await ctx.claim()}
    expect.equal("the claimed runs", sorted(tokens), sorted(lease.uid for lease in leases))
    for lease in leases:
        expect.that(
            "the new token",
            tokens[lease.uid] > lease.token,
            f"above {lease.token}",
            tokens[lease.uid],
        )


@check
async def tokens_only_rise(ctx: Context) -> None:
    """Each lease has a higher token than any before it.

    That holds across releases, expiry and both kinds of claim.
    """
    lease = await ctx.leased()
    tokens = [lease.token]
    for _ in range(3):
        await ctx.park(lease, 0)
        expect.fields("the released run", await ctx.get(lease.uid), token=lease.token, held=False)
        claimed = (await ctx.claim())[0].lease
        taken = await ctx.take_over(claimed)
        await ctx.park(taken)
        lease = await ctx.hold(lease.uid)
        tokens += claimed.token, taken.token, lease.token
    expect.that("the tokens", tokens == sorted(set(tokens)), "each higher than the last", tokens)


@check
async def claim_run_takes_any_unheld_run(ctx: Context) -> None:
    """A claim by id leases any run that no unexpired lease holds.

    The run may be due, be due later, have no wake-up, or have an expired lease.
    """
    await ctx.due("due")
    await ctx.create("idle")
    await ctx.park(await ctx.leased("sleeping"), 2 * HOUR)
    await ctx.expire(await ctx.leased("expired"))
    for id in ("due", "idle", "sleeping", "expired"):
        before = await ctx.runs.get(id)
        async with ctx.due_in(before.uid, HOUR, f"claiming the {id} run"):
            claim = expect.present(
                f"the claim of the {id} run", await ctx.queue.claim_run(id, HOUR)
            )
        expect.same_run("the run in the claim", claim.run, await ctx.runs.get(id))
        expect.fields(
            "the run in the claim",
            claim.run,
            held=True,
            uid=claim.lease.uid,
            token=claim.lease.token,
        )
        expect.that(
            "the token",
            claim.lease.token > before.token,
            f"above {before.token}",
            claim.lease.token,
        )
    expect.equal("the due runs", await ctx.claim_uids(), [])


@check
async def claim_run_leaves_a_held_run(ctx: Context) -> None:
    """A claim by id returns None for a run that an unexpired lease holds.

    It raises NotFound for a missing run.
    """
    lease = await ctx.leased("a")
    await ctx.queue.send(lease.uid, message("m"))
    async with ctx.unchanged(lease.uid, "a claim of a held run"):
        expect.equal("the claim", await ctx.queue.claim_run("a", HOUR), None)
    for id in ("b", lease.uid):
        with expect.raises(NotFound, f"claiming {id!r}"):
            await ctx.queue.claim_run(id, HOUR)


@check
async def renew_sets_the_end(ctx: Context) -> None:
    """Renewing makes a lease end `lease_ms` from now, be that later or sooner.

    The lease keeps its token.
    """
    lease = await ctx.leased()
    for lease_ms in (3 * HOUR, HOUR // 2):
        async with ctx.due_in(lease.uid, lease_ms, f"renewing for {lease_ms} ms"):
            await ctx.queue.renew([lease], lease_ms)
    expect.fields("the run", await ctx.get(lease.uid), held=True, token=lease.token)


@check
async def renew_revives_an_expired_lease(ctx: Context) -> None:
    """An expired lease that nobody took can be renewed, and then holds the run again."""
    lease = await ctx.leased("a")
    await ctx.expire(lease)
    expect.equal("the renewal", list(await ctx.queue.renew([lease], HOUR)), [0])
    expect.equal("the due runs", await ctx.claim_uids(), [])
    expect.equal("a claim by id", await ctx.queue.claim_run("a", HOUR), None)


@check
async def renew_answers_for_each_lease(ctx: Context) -> None:
    """Renew returns, in order, each run's inbox length, or None for a lost lease.

    It does so even if a run is named twice.
    """
    empty, old, released = (
        await ctx.leased(),
        await ctx.leased(message=message("first")),
        await ctx.leased(),
    )
    new = await ctx.take_over(old)
    await ctx.queue.send(new.uid, message("second"))
    await ctx.events.append(Batch(new, 0, [b"1"], acknowledge=1))
    await ctx.park(released)
    leases = [old, empty, Lease(UNKNOWN_UID, 1), new, released, Lease("no uid", 1), new, old]
    lengths = [None, 0, None, 2, None, None, 2, None]
    async with ctx.due_in(new.uid, 2 * HOUR, "renewing among lost leases"):
        expect.equal("the renewals", list(await ctx.queue.renew(leases, 2 * HOUR)), lengths)
    expect.equal("renewing no leases", list(await ctx.queue.renew([], HOUR)), [])


@check
async def renew_takes_any_number(ctx: Context) -> None:
    """One request renews all of a worker's leases, even more than fit in a batch."""
    first, last = await ctx.leased(), await ctx.leased(message=message("first"))
    lost = [Lease(f"{index:032x}", 1) for index in range(MAX_BATCH)]
    lengths = await ctx.queue.renew([first, *lost, last], HOUR)
    expect.equal("the renewals", list(lengths), [0, *[None] * MAX_BATCH, 1])
