"""Many sessions that stream at once in one worker, each followed by a reader in another process.

The measure fails if a rival can take any lease.
"""

import asyncio
import time
from collections.abc import Callable
from statistics import quantiles

from benchmarks.child import Child
from benchmarks.storage import world_at
from harness import Agent, Runtime, Session
from harness.models import ModelRequest, ModelResponse, Text
from world import World

TOKENS_A_SECOND = 20


class SteadyModel:
    """Waits until as many calls are open as the message says.

    Then each streams the time, as often as it says.
    """

    name = "steady"

    def __init__(self) -> None:
        self._barrier: asyncio.Barrier | None = None

    async def respond(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelResponse:
        sessions, seconds = map(int, request.messages[0].text.split())
        self._barrier = self._barrier or asyncio.Barrier(sessions)
        await self._barrier.wait()
        said, end = "", time.time() + seconds
        while time.time() < end:
            await asyncio.sleep(1 / TOKENS_A_SECOND)
            on_text(token := f"{time.time():.3f} ")
            said += token
        return ModelResponse((Text(said),))


AGENT = Agent("steady", model=SteadyModel())


async def measure(url: str, count: int, seconds: int) -> list[str]:
    delays: list[float] = []
    streaming = asyncio.Event()

    async def follow(session: Session) -> None:
        turn, said = await session.send(f"{count} {seconds}"), ""
        async for chunk in turn.stream():
            streaming.set()
            said += chunk.text
            delays.extend(time.time() - float(token) for token in chunk.text.split())
        if (await turn.result()).text != said:
            raise RuntimeError("A stream differs from its turn's reply.")

    async def rival(world: World) -> None:
        """Once the worker holds every session, only one whose lease has run out can be claimed."""
        await streaming.wait()
        while not (taken := await world.queue.claim([f"agent:{AGENT.name}"], 100, 1000)):
            await asyncio.sleep(0.2)
        raise RuntimeError(f"The worker lost at least {len(taken)} leases.")

    with Child(
        "benchmarks.workers:worker", "benchmarks.streaming:AGENT", "postgres", url, "bench", count
    ) as worker:
        async with (
            Runtime(world=world_at("postgres", url), worker=False) as client,
            asyncio.TaskGroup() as group,
        ):
            sessions = await asyncio.gather(*(client.session(AGENT) for _ in range(count)))
            claiming = group.create_task(rival(client.world))
            await asyncio.wait([group.create_task(follow(session)) for session in sessions])
            claiming.cancel()
        megabytes = worker.ask("megabytes")
    memory = f"{megabytes:.0f} MB ({'met' if megabytes < 250 else 'missed'}: 250)"
    return [
        memory,
        f"{len(delays) / seconds:,.0f}",
        *(f"{quantiles(delays, n=100)[n]:.2f} s" for n in (49, 98)),
    ]
