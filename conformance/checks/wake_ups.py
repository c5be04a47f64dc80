"""When a run becomes due: no lost wake-up, and no busy loop."""

from collections.abc import AsyncIterator, Awaitable, Callable

from conformance import expect
from conformance.context import HOUR, Context, check, message
from world import Batch, Lease, Release


async def _releases(
    ctx: Context,
) -> AsyncIterator[tuple[str, Lease, Callable[[Lease, Release], Awaitable[None]]]]:
    """A held run for each way to release one, as the two must agree."""

    async def by_append(lease: Lease, release: Release) -> None:
        await ctx.events.append(
            Batch(lease, (await ctx.get(lease.uid)).last_seq, [b"last"], release=release)
        )

    yield "a release", await ctx.leased(), ctx.queue.release
    yield "a releasing append", await ctx.leased(), by_append


@check
async def send_wakes_whatever_the_status(ctx: Context) -> None:
    """A message makes a run with no wake-up due at once, whatever its status.

    It leaves the status alone.
    """
    for status in ("pending", "completed", "failed", "cancelled", "blocked"):
        run = await ctx.create(status=status)
        async with ctx.due_in(run.uid, 0, f"a message to a {status} run"):
            await ctx.queue.send(run.uid, message("m"))
        expect.fields("the run", await ctx.get(run.uid), status=status, held=False)
        expect.equal("the due runs", await ctx.claim_uids(), [run.uid])


@check
async def send_wakes_a_sleeping_run(ctx: Context) -> None:
    """A message brings a later wake-up forward to now."""
    lease = await ctx.leased()
    await ctx.park(lease, HOUR)
    await ctx.queue.send(lease.uid, message("m"))
    expect.equal("the due runs", await ctx.claim_uids(), [lease.uid])


@check
async def send_keeps_a_due_runs_place(ctx: Context) -> None:
    """A message to a run that is due leaves its due time alone.

    A busy run therefore cannot starve.
    """
    run = await ctx.due()
    await ctx.tick()
    await ctx.queue.send(run.uid, message("m"))
    expect.fields("the run", await ctx.get(run.uid), due_at=run.due_at)


@check
async def send_keeps_the_lease(ctx: Context) -> None:
    """A message to a held run changes nothing of its lease, expired or not."""
    for expired in (False, True):
        lease = await ctx.leased()
        if expired:
            await ctx.expire(lease)
        due_at = (await ctx.get(lease.uid)).due_at
        await ctx.queue.send(lease.uid, message("m"))
        run = await ctx.get(lease.uid)
        expect.fields(
            f"the run (expired={expired})", run, held=True, token=lease.token, due_at=due_at
        )
        expect.equal("the due runs", await ctx.claim_uids(), [lease.uid] if expired else [])


@check
async def repeated_key_wakes_nothing(ctx: Context) -> None:
    """A key that the inbox has had does not wake a parked run.

    Nor does it wake a run that is released afterwards.
    """
    lease = await ctx.leased(message=message("m"))
    await ctx.queue.send(lease.uid, message("m"))
    await ctx.queue.release(lease, Release(1))
    await ctx.queue.send(lease.uid, message("m"))
    expect.fields("the run", await ctx.get(lease.uid), due_at=None)
    expect.equal("the due runs", await ctx.claim_uids(), [])


@check
async def release_without_a_delay_parks(ctx: Context) -> None:
    """A release with no delay leaves the run unheld, with no wake-up.

    That holds even if its lease had expired.
    """
    async for how, lease, release in _releases(ctx):
        await ctx.expire(lease)
        await release(lease, Release(0))
        expect.fields(f"the run after {how}", await ctx.get(lease.uid), held=False, due_at=None)
        expect.equal(f"the due runs after {how}", await ctx.claim_uids(), [])


@check
async def release_sets_the_wake_up(ctx: Context) -> None:
    """A release makes the run due after its delay, on the server's clock.

    A delay of 0 means at once.
    """
    for delay_ms in (0, 2 * HOUR):
        async for how, lease, release in _releases(ctx):
            async with ctx.due_in(lease.uid, delay_ms, f"{how} with a delay of {delay_ms}"):
                await release(lease, Release(0, delay_ms))
            expect.fields(f"the run after {how}", await ctx.get(lease.uid), held=False)
            expect.equal(
                f"the due runs after {how}", await ctx.claim_uids(), [] if delay_ms else [lease.uid]
            )


@check
async def wake_up_comes_and_not_early(ctx: Context) -> None:
    """A sleeping run becomes claimable by time alone, and not before its due time."""
    lease = await ctx.leased()
    await ctx.park(lease, 100)
    due_at = expect.present("due_at", (await ctx.get(lease.uid)).due_at)
    claims = await expect.eventually("that the run is claimed", ctx.claim)
    claimed_at = expect.present("the end of the lease", claims[0].run.due_at) - HOUR
    expect.that("the time of the claim", claimed_at >= due_at - 1, f"{due_at} or later", claimed_at)


@check
async def unseen_message_overrides_the_release(ctx: Context) -> None:
    """A message past the last position seen makes the released run due at once.

    The delay does not matter then.
    """
    for delay_ms in (None, HOUR):
        async for how, lease, release in _releases(ctx):
            for key in ("seen", "unseen"):
                await ctx.queue.send(lease.uid, message(key))
            await release(lease, Release(1, delay_ms))
            expect.equal(
                f"the due runs after {how} with a delay of {delay_ms}",
                await ctx.claim_uids(),
                [lease.uid],
            )


@check
async def seen_message_wakes_nothing(ctx: Context) -> None:
    """A message that the holder has seen does not make the run due.

    That holds even if it is not acknowledged.
    """
    async for how, lease, release in _releases(ctx):
        await ctx.queue.send(lease.uid, message("m"))
        await release(lease, Release(1))
        expect.fields(f"the run after {how}", await ctx.get(lease.uid), due_at=None, acknowledged=0)
        async with ctx.due_in(lease.uid, HOUR, f"{how} with a delay"):
            await release(await ctx.hold(lease.uid), Release(1, HOUR))
        expect.equal(f"the due runs after {how}", await ctx.claim_uids(), [])


@check
async def unseen_message_survives_renewal_and_takeover(ctx: Context) -> None:
    """Only `seen` says what a holder knows of: claiming, renewing and reading the inbox do not."""
    lease = await ctx.take_over(await ctx.leased(message=message("first")))
    await ctx.queue.renew([lease], HOUR)
    await ctx.queue.inbox(lease.uid)
    await ctx.queue.release(lease, Release(0))
    expect.equal("the due runs", await ctx.claim_uids(), [lease.uid])


@check
async def release_replaces_the_earlier_wake_up(ctx: Context) -> None:
    """A run has one wake-up, the one from its latest release."""
    lease = await ctx.leased()
    await ctx.park(lease, 1)
    await ctx.park(await ctx.hold(lease.uid))
    await ctx.tick(1)
    expect.equal("the due runs", await ctx.claim_uids(), [])
