"""An adapter's own state across snapshots, with the real mirror and no program."""

from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from harness import Agent
from harness.adapters.process.mirror import MirrorFold
from harness.agents.fold import SESSION, SessionFold
from harness.drivers import AdaptedAgent, Adapter, Call, Policy, TurnDriver, events, pack, respond
from harness.engine import folding
from harness.models import ModelRequest
from harness.runs.reading import read_log
from harness.runs.storage import Storage
from harness.testing import ScriptedModel
from tests.support.agents import echo, said
from tests.support.logs import whole_history

MIRRORING = SessionFold(MirrorFold())


class Turns(TurnDriver):
    """Records what a program's driver does. Only a turn whose prompt is "save" is mirrored."""

    def __init__(self, session):
        self.session = session

    async def advance(self, turn):
        session, state = self.session, self.session.state
        mirror = state.adapter_state
        if not mirror.is_prompted:
            session.journal.record(events.Prompted())
        if turn.answer is None:
            self._ask(state.next_model_call)
            return False
        if mirror.turns[-1].prompt.text == "save":
            session.journal.record(events.Mirrored("sha", pack({}), pack(["skipped"])))
        await session.complete_turn(turn)
        return True

    def _ask(self, id):
        session = self.session
        request = ModelRequest("", session.state.transcript())

        async def body():
            data = await respond(session.agent.model, request, session.chunks, id)
            return {**data, "wire": f"wire of {id}"}

        if not session.journal.is_awaited(id):
            session.journal.request(Call(id, "model", "m", Policy("safe"), body))


class Mirroring(Adapter):
    fold = MirrorFold()

    def __init__(self):
        self.loaded = []
        """The mirror of each session, as it was when a worker had loaded it."""

    @asynccontextmanager
    async def serve(self, agent):
        def make_driver(session):
            self.loaded.append(MIRRORING.copy(session.state).adapter_state)
            return Turns(session)

        yield make_driver


@pytest.fixture
def agent(monkeypatch):
    monkeypatch.setattr(folding, "SNAPSHOT_EVERY", 20)
    # A state that seems this light gets its snapshot as soon as the events are enough.
    monkeypatch.setattr(SessionFold, "weigh", lambda fold, state: 1)
    return AdaptedAgent("adapted", Mirroring(), model=ScriptedModel(then=echo))


async def talk(session, count):
    for number in range(count):
        await said(session, f"turn {number}")


async def read(world, session):
    """Return the session's run, its snapshots, and the mirror that all its records fold into."""
    run = await world.runs.get(session.id)
    state = MIRRORING.initial()
    for record in await whole_history(world, run):
        MIRRORING.apply(state, record)
    records = [entry.record for entry in await read_log(Storage(world), run)]
    snapshots = [record for record in records if isinstance(record, events.Snapshot)]
    return run, snapshots, state.adapter_state


async def loaded_by_a_new_worker(runtime, agent, session):
    agent.adapter.loaded.clear()
    async with runtime(agent):
        assert await said(session, "cold") == "re: cold"
    return agent.adapter.loaded[0]


async def test_the_mirror_survives_a_snapshot(runtime, world, agent):
    async with runtime(agent) as running:
        session = await running.session(agent)
        await said(session, "save")
        await talk(session, 30)
    run, snapshots, mirror = await read(world, session)
    assert (mirror.saved, mirror.skipped, len(mirror.turns)) == (["sha"], {"skipped"}, 30)

    stored = MIRRORING.restore(snapshots[-1]).adapter_state
    assert (stored.saved, stored.skipped) == (["sha"], {"skipped"})
    assert stored.turns == mirror.turns[: len(stored.turns)]
    assert (stored.turns[0].prompt.text, stored.turns[0].responses) == (
        "turn 0",
        ["wire of model:2"],
    )

    _, tail = await folding.read_tail(Storage(world), run, run.last_seq, MIRRORING)
    assert not any(isinstance(record, events.Mirrored) for record in tail)
    assert await loaded_by_a_new_worker(runtime, agent, session) == mirror


async def test_a_snapshot_of_an_ordinary_agent_is_passed_over(runtime, world, agent):
    ordinary = Agent("ordinary", model=ScriptedModel(then=echo))
    async with runtime(agent, ordinary) as running:
        session = await running.session(agent)
        await said(session, "save")
        await said(session, "not saved")
        middle = await session.fork(agent=ordinary)
        await talk(middle, 30)
    _, snapshots, _ = await read(world, middle)
    assert SESSION.restore(snapshots[-1]) is not None
    assert MIRRORING.restore(snapshots[-1]) is None

    fork = await middle.fork(agent=agent)
    mirror = await loaded_by_a_new_worker(runtime, agent, fork)
    assert (mirror.saved, mirror.skipped) == (["sha"], {"skipped"})
    assert [turn.prompt.text for turn in mirror.turns] == ["not saved"]


async def test_only_an_adapter_of_the_same_version_reads_its_state(runtime, world, agent):
    async with runtime(agent) as running:
        session = await running.session(agent)
        await talk(session, 30)
    _, snapshots, _ = await read(world, session)
    newer = MirrorFold()
    newer.version = "another"
    assert SessionFold(newer).restore(snapshots[-1]) is None
    without_mirror = replace(MIRRORING.restore(snapshots[-1]), adapter_state=None)
    assert SESSION.restore(snapshots[-1]) == without_mirror
