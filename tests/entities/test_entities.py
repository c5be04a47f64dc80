import asyncio
from collections import Counter
from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel

from examples.ledger import Deposit, Overdrawn, Posted, Withdraw, account, refund, transfer
from harness import (
    Agent,
    Ancestor,
    CommandFailed,
    Entity,
    Refused,
    UnknownEvent,
    current_call,
    event,
    step,
    workflow,
)
from harness.testing import ScriptedModel, call
from tests.support.agents import failure
from tests.support.spies import crash_after, record_calls
from tests.support.waiting import reaches
from world import Conflict, Invalid, NotFound


async def test_commands_keys_refusals_and_expected_seqs(runtime, durable_world):
    async with runtime(account, world=durable_world) as running:
        ada = await running.entity(account, "ada")
        first = await ada.execute(Deposit(10), key="k", expected_seq=0)
        assert (first.seq, first.events) == (1, [Posted(10)])
        for _ in range(2):
            with pytest.raises(Overdrawn, match="is 10"):
                await ada.execute(Withdraw(11), key="w")
            await ada.execute(Deposit(1))
        assert await ada.execute(Deposit(10), key="k", expected_seq=0) == first
        with pytest.raises(Conflict, match="another command"):
            await ada.execute(Withdraw(10), key="k")
        with pytest.raises(Conflict, match="at seq 3, not 1"):
            await ada.execute(Deposit(1), expected_seq=1)
        assert (await ada.seq(), [await ada.state(at=at) for at in (0, 1, 2, None)]) == (
            3,
            [0, 10, 11, 12],
        )
        with pytest.raises(NotFound):
            await running.entity(account, "bob", create=False)


class Added(BaseModel):
    item: str


@dataclass
class Add:
    items: list[str]


@dataclass
class Cart:
    items: list[str] = field(default_factory=list)


class TooMany(Refused):
    def __init__(self, *, most):
        super().__init__("too many")
        self.most = most


def cart(**options):
    def evolve(state, added):
        state.items.append(added.item)
        if added.item == "bad":
            raise KeyError
        return state

    def decide(state, command):
        assert isinstance(command, Add)
        if len(command.items) > 5:
            raise TooMany(most=5)
        return [Added(item=item) for item in command.items]

    return Entity(
        "cart",
        **{"initial": Cart(), "events": [Added], "evolve": evolve, "decide": decide, **options},
    )


async def test_a_fault_in_the_code_fails_one_command_and_changes_nothing(runtime):
    async with runtime(entity := cart()) as running:
        one = await running.entity(entity, "c")
        with pytest.raises(TooMany) as refused:
            await one.execute(Add(list("abcdef")))
        assert refused.value.most == 5
        with pytest.raises(Invalid, match="does not know the command Deposit"):
            await one.execute(Deposit(1))
        for command in (Add(["a", "bad"]), "text"):
            with pytest.raises(CommandFailed):
                await one.execute(command)
        assert (await one.execute(Add(["b"]))).seq == 1
        assert await one.state() == Cart(["b"])


async def test_every_seq_is_found_through_forks(runtime):
    async with runtime(entity := cart()) as running:
        root = await running.entity(entity, "root")
        for number in range(0, 60, 2):
            await root.execute(Add([str(number), str(number + 1)]))
            await root.execute(Add([]))
        fork = await root.fork(at=20, id="fork")
        assert (await root.fork(at=20, id="fork")).id == "fork"
        await fork.execute(Add(["x"]), expected_seq=20)
        leaf, items = await fork.fork(), [*map(str, range(20)), "x"]
        for seq in range(22):
            assert (await leaf.state(at=seq)).items == items[:seq]
            assert [each.event.item for each in await leaf.events(after=seq, limit=3)] == items[
                seq : seq + 3
            ]
        assert await leaf.ancestry() == [Ancestor("fork", 21), Ancestor("root", 20)]
        assert len((await root.state()).items) == 60
        for at in (3, 61):
            with pytest.raises(Invalid):
                await root.fork(at=at)


async def test_following_gives_old_and_new_events_once(runtime):
    async with runtime(account) as running:
        ada, seen = await running.entity(account, "ada"), []
        await asyncio.gather(*(ada.execute(Deposit(cents)) for cents in (1, 2)))
        async for each in ada.follow(after=1):
            seen.append((each.seq, each.name))
            if each.seq == 4:
                break
            await ada.execute(Deposit(1))
    assert seen == [(2, "posted"), (3, "posted"), (4, "posted")]


async def test_snapshots_bound_loading_until_the_version_changes(runtime, world):
    def counter(step, version):
        return Entity(
            "n",
            initial=0,
            events=[Posted],
            evolve=lambda n, _: n + step,
            decide=lambda *_: Posted(1),
            version=version,
        )

    for entity, total, is_bounded in ((counter(1, 1), 1000, True), (counter(2, 2), 2000, False)):
        async with runtime(entity) as running:
            one = await running.entity(entity, "n")
            for number in range(0, 1000, 50):
                await asyncio.gather(
                    *(one.execute(None, key=str(number + n)) for n in range(50) if is_bounded)
                )
            reads = record_calls(world.events, "read")
            assert await one.state() == total
            assert (sum(len(events) for _, events in reads) < 500) == is_bounded


async def test_version_one_of_an_event_opens_with_version_two_and_unknown_ones_block(
    runtime, durable_world
):
    @event(
        "posted",
        version=2,
        upcast={1: lambda old: {"amount": old["cents"] / 100, "currency": "EUR"}},
    )
    @dataclass
    class Entry:
        amount: float
        currency: str

    def version(*events):
        return Entity(
            "account",
            initial=0,
            events=events,
            evolve=lambda n, e: n + e.amount,
            decide=lambda *_: Entry(1, "NOK"),
        )

    async with runtime(account, world=durable_world) as running:
        await (await running.entity(account, "ada")).execute(Deposit(250))
    async with runtime(forgetful := version(Added), world=durable_world) as running:
        ada = await running.entity(forgetful, "ada")
        with pytest.raises(UnknownEvent, match="'posted' that is not in events="):
            await ada.state()
        waiting = asyncio.create_task(ada.execute(None))
        await reaches(ada, "blocked")
        waiting.cancel()
    async with runtime(second := version(Entry), world=durable_world) as running:
        ada = await running.entity(second, "ada")
        await ada.execute(None)
        assert [each.event for each in await ada.events()] == [
            Entry(2.5, "EUR"),
            Entry(1, "NOK"),
            Entry(1, "NOK"),
        ]
    async with runtime(worker=False, world=durable_world) as client:
        with pytest.raises(UnknownEvent, match="Deploy newer code"):
            await (await client.entity(account, "ada")).state()


@pytest.mark.parametrize("write", range(1, 17))
async def test_a_workflow_and_a_tool_post_once_across_a_crash_at_any_write(runtime, world, write):
    agent = Agent(
        "a", model=ScriptedModel(call("refund", customer="ada", cents=5), "ok"), tools=[refund]
    )
    definitions = (account, transfer, agent)
    async with runtime(account) as running:
        ada, bob = [await running.entity(account, id) for id in ("ada", "bob")]
        await ada.execute(Deposit(100))
        run, session = await running.start("transfer", "ada", "bob", 30), await running.session("a")
        turn = await session.send("refund")

    crashed = crash_after(write, (world.queue, "send"), (world.events, "append"))
    async with runtime(*definitions, concurrency=1):
        await crashed.wait()
    async with runtime(*definitions, concurrency=1) as running:
        assert (await run.result(30), (await turn.result(30)).text) == (True, "ok")
        assert (await ada.state(), await bob.state()) == (75, 30)
        assert await (await running.start(transfer, "ada", "bob", 76)).result(30) is False


async def test_a_rerun_that_sends_another_command_gets_a_conflict_and_no_second_posting(runtime):
    @step(replay="safe", retries=1, backoff=0.001)
    async def post():
        await account.execute("ada", Deposit(10 * current_call().attempt))
        raise OSError

    @workflow
    async def main():
        await post()

    async with runtime(account, main) as running:
        assert "Conflict" in (await failure(await running.start(main))).message
        assert await (await running.entity(account, "ada")).state() == 10


async def test_a_state_that_would_change_its_type_gets_no_snapshot(runtime):
    entity = Entity(
        "n",
        initial=Counter,
        events=[Posted],
        evolve=lambda n, _: n + Counter("a"),
        decide=lambda *_: Posted(1),
    )
    async with runtime(entity) as running:
        one = await running.entity(entity, "n")
        await asyncio.gather(*(one.execute(None) for _ in range(150)))
        assert repr(await one.state()) == "Counter({'a': 150})"


async def test_a_fork_does_not_start_from_a_copy_that_differs_from_its_parents_state(runtime):
    closed = object()

    @dataclass
    class Closed:
        pass

    def decide(state, command):
        if state is closed:
            raise Refused("closed")
        return Closed()

    door = Entity("door", initial=0, events=[Closed], evolve=lambda *_: closed, decide=decide)
    async with runtime(door) as running:
        parent = await running.entity(door, "d")
        await parent.execute("close")
        await reaches(parent, "idle")
        with pytest.raises(Refused):
            await (await parent.fork()).execute("close")
