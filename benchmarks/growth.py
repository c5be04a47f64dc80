"""Whether a turn, and opening a session, cost more as the session grows."""

import time
from statistics import median

from benchmarks import chat
from benchmarks.report import at_most, ms
from benchmarks.storage import world_at
from harness import Runtime, Session

AGENT = chat.agent(compact_after=8000)
"""It compacts about every 13 turns, so a young session has done so too."""

BLOCK = 20
"""Turns that are timed together, so that compactions count."""


async def measure(backend: str, url: str, rounds: int, turns: int, events: int) -> list[str]:
    young_turns, old_turns, short_opens, long_opens = [], [], [], []
    async with Runtime(AGENT, world=world_at(backend, url)) as runtime:
        old = await runtime.session(AGENT, id="long")
        await _hurry(old, turns)
        for _ in range(rounds):
            young = await runtime.session(AGENT)
            await _hurry(young, 49 - BLOCK // 2)
            young_turns.append(await _a_turn(young))
            old_turns.append(await _a_turn(old))
        short = await runtime.session(AGENT, id="short")
        for session, length in ((old, events), (short, 1000)):
            while await _hurry(session, 20) < length:
                pass
        # Both move on between rounds, as the cost of opening depends on the distance from the last
        # snapshot.
        for _ in range(rounds * 3):
            for session, opens in ((short, short_opens), (old, long_opens)):
                await chat.talk(session, 1)
                opens.append(await _opening(backend, url, session.id))
    return [*_compared(young_turns, old_turns, 1.2), *_compared(short_opens, long_opens, 2)]


async def _hurry(session: Session, turns: int) -> int:
    """Queue the turns together, which is quicker than a talk. Gives the length of the log."""
    for start in range(0, turns, BLOCK):
        sent = [await session.send(chat.text()) for _ in range(min(BLOCK, turns - start))]
        reply = await sent[-1].result()
    return reply.seq


async def _a_turn(session: Session) -> float:
    # The first waits for the chunks of the hurried turns to be dropped.
    await chat.talk(session, 1)
    began = time.perf_counter()
    await chat.talk(session, BLOCK)
    return (time.perf_counter() - began) / BLOCK


async def _opening(backend: str, url: str, id: str) -> float:
    """In a new World with no cache.

    `messages` folds the session as a worker does that takes it on.
    """
    async with Runtime(world=world_at(backend, url), worker=False) as runtime:
        await runtime.list(limit=1)
        began = time.perf_counter()
        await (await runtime.session(AGENT, id=id, create=False)).messages()
        return time.perf_counter() - began


def _compared(small: list[float], large: list[float], target: float) -> list[str]:
    return [ms(median(small)), ms(median(large)), at_most(median(large) / median(small), target)]
