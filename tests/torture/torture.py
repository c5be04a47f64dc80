"""Sessions are sent in waves, and a fault strikes each wave while it is being worked on."""

import asyncio
import time
from collections import Counter
from contextlib import suppress

from harness import TurnFailed
from tests.support.waiting import until
from tests.torture.app import LEASE, RATE, RUNNING
from tests.torture.insisting import insist
from tests.torture.rig import open_rig
from tests.torture.verdict import judge, judge_limits
from world import Conflict, NotFound

WAVE = 25
TURNS = 2
TENANTS = ["acme", None, "bolt", None, "acme", None, "core", "dyne", None]
"""Sessions get these in turn. One with no tenant has no limits."""
QUIET_SECONDS = 30
"""Work that shows no effect for this long, with the faults over, is stranded."""


async def torture(
    backend, folder, sessions, seed, *, enter_server=lambda server: server, app="tests.torture.app"
):
    """Raises `TimeoutError` past its bound of two minutes and half a second a session."""
    async with (
        asyncio.timeout(120 + sessions / 2),
        open_rig(backend, folder, seed, enter_server, app) as rig,
    ):
        return await _Torture(rig).run(sessions)


class _Torture:
    def __init__(self, rig):
        self._rig = rig
        self._fleet = rig.fleet
        self._client = rig.client
        self._tasks = rig.tasks
        self._chance = rig.chance
        self._report = rig.report
        self._turns = {}
        """By message, once it is acknowledged."""
        self._refused = []

    async def run(self, sessions):
        began, deck = time.monotonic(), []
        kinds = self._rig.faults
        waves = min(sessions, max(4, len(kinds), sessions // WAVE))
        for wave in range(waves):
            deck = deck or self._chance.sample(kinds, len(kinds))
            ids = [f"s{number}" for number in range(wave, sessions, waves)]
            before = len(self._fleet.effects())
            senders = [self._tasks.create_task(self._converse(id)) for id in ids]
            await deck.pop()(await self._at_work(set(ids), before))
            await asyncio.wait(senders)
        await until(lambda: not self._fleet.stopped)
        stranded = await self._settle()
        self._report.figures = {"sessions": sessions, "seconds": round(time.monotonic() - began)}
        return self._conclude(await self._replies(stranded), stranded)

    async def _converse(self, id):
        agent, options = "clerk", {}
        if tenant := TENANTS[int(id[1:]) % len(TENANTS)]:
            agent, options = "teller", {"labels": {"tenant": tenant}, "context": tenant}
        try:
            session = await insist(lambda: self._client.session(agent, id=id, **options))
            for message in (f"{id}.{turn}" for turn in range(TURNS)):
                self._turns[message] = await insist(
                    lambda text=message: session.send(text, key=text)
                )
        except (NotFound, Conflict) as error:
            self._refused.append(f"{id}: {error}")

    async def _at_work(self, ids, before):
        """The worker that has just begun a call, once a random share of the wave's calls have
        begun.
        """
        wanted = self._chance.randint(1, 3 * len(ids))

        def busy():
            calls = [
                effect for effect in self._fleet.effects()[before:] if effect.get("run") in ids
            ]
            return (
                len(calls) >= wanted
                and calls[-1]["pid"] in self._fleet.serving()
                and calls[-1]["pid"]
            )

        with suppress(TimeoutError):
            return await until(busy, 5 * LEASE)
        return min(await until(self._fleet.serving))

    async def _settle(self):
        """The ids of the sessions that are still open when all else has gone quiet."""
        count, since = 0, time.monotonic()
        while True:
            if count != (count := len(self._fleet.effects())):
                since = time.monotonic()
            else:
                runs = await insist(lambda: self._client.list(limit=None))
                unfinished = {run.id for run in runs if run.status != "idle"}
                if not unfinished or time.monotonic() > since + QUIET_SECONDS:
                    return unfinished
            await asyncio.sleep(0.3)

    async def _replies(self, stranded):
        replies, slots = {}, asyncio.Semaphore(20)

        async def fetch(message, turn):
            async with slots:
                with suppress(TurnFailed, NotFound, TimeoutError):
                    replies[message] = (
                        await turn.result(1 if message.split(".")[0] in stranded else 20)
                    ).text

        await asyncio.gather(*(fetch(*each) for each in self._turns.items()))
        return replies

    def _conclude(self, replies, stranded):
        report, effects = self._report, self._fleet.effects()
        starts = Counter(effect["name"] for effect in effects)
        calls = Counter(
            name for name, _ in {(each["name"], each["key"]) for each in effects if "key" in each}
        )
        report.figures |= {
            "acknowledged messages": len(self._turns),
            "`never` calls possibly ran": sum("possibly ran" in text for text in replies.values()),
            "`safe` calls run again": starts["safe"] - calls["safe"],
            "model calls cut off and made again": starts["model"] - calls["model"],
            "workers that could not start in an outage": self._fleet.failed_starts,
        }
        report.offenders = judge(effects, self._turns, replies, stranded)
        breaches, peaks = judge_limits(effects, self._fleet.absences, RUNNING, RATE)
        report.figures |= peaks
        report.offenders |= breaches | {
            "sessions lost": self._refused,
            "workers that died unaided": self._fleet.deaths,
        }
        return report
