"""Random scripts, played on the World under test and on the memory World."""

import asyncio
import os
import time
from collections.abc import Callable

from conformance import expect
from conformance.context import Context, check, open_context
from conformance.expect import Violation
from conformance.script import OPERATIONS, Move, Player

SEED_VARIABLE = "DURABLE_WORLD_SEED"
SCRIPTS = 12
SHRINK_SECONDS = 10


@check
async def random_scripts_match_the_memory_world(ctx: Context) -> None:
    """Any sequence of operations behaves as it does on the memory World.

    It gets the same replies, and leaves the same state.
    """
    loop, seed = asyncio.get_running_loop(), int(os.environ.get(SEED_VARIABLE) or 0)
    failures: list[Exception] = []
    stop_at = float("inf")

    def play(script: list[Move]) -> None:
        nonlocal stop_at
        if time.monotonic() > stop_at:
            return
        try:
            asyncio.run_coroutine_threadsafe(_compare(ctx, script, seed), loop).result()
        except Exception as error:
            stop_at = min(stop_at, time.monotonic() + SHRINK_SECONDS)
            failures.append(error)
            raise

    try:
        await asyncio.to_thread(_search, play, seed, failures)
    finally:
        stop_at = 0
    if failures:
        raise failures[-1]


def _search(play: Callable[[list[Move]], None], seed: int, failures: list[Exception]) -> None:
    import hypothesis
    from hypothesis import strategies

    small = strategies.integers(0, 5)
    operations = strategies.sampled_from([*OPERATIONS, "append", "append", "send", "claim"])
    moves = strategies.builds(
        Move, operations, strategies.sampled_from([0, 0, 0, 1, 2]), small, small
    )

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=SCRIPTS,
        database=None,
        deadline=None,
        verbosity=hypothesis.Verbosity.quiet,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
    )
    @hypothesis.given(strategies.lists(moves, min_size=20, max_size=40))
    def search(script: list[Move]) -> None:
        play(script)

    try:
        search()
    except Exception:
        # The last failure is the smallest. Hypothesis's own report may only say that shrinking ran
        # out of time.
        if not failures:
            raise


async def _compare(ctx: Context, script: list[Move], seed: int) -> None:
    async with open_context("memory", {}) as model:
        tested, reference, played = Player(ctx), Player(model), []
        try:
            for move in script:
                played.append(f"{move.operation}{move[1:]}")
                expect.equal(
                    "the reply to the last move",
                    await tested.play(move),
                    await reference.play(move),
                )
            for got, expected in zip(await tested.state(), await reference.state(), strict=True):
                expect.equal("the listing, or a run's record, log, inbox and stream", got, expected)
        except Violation as violation:
            moves = (
                f"The moves (see conformance.script; {SEED_VARIABLE}={seed}): {' '.join(played)}"
            )
            raise Violation(f"{violation}\n{moves}") from None
