import random
from contextlib import suppress
from itertools import accumulate

from examples.ledger import Deposit, Overdrawn, Withdraw, account, query
from harness import Runtime
from tests.support.waiting import until


async def test_withdrawals_race_while_their_processes_are_killed(
    client, workers, durable_world, monkeypatch
):
    monkeypatch.chdir(workers.folder)
    async with Runtime(account, world=durable_world) as opening:
        await (await opening.entity(account, "shared")).execute(Deposit(500))
    chance, running = random.Random(), [workers.start("tests.crashes.bank") for _ in range(3)]
    for progress in sorted(chance.sample(range(1, 55), 5)):
        await workers.effect("acknowledged", progress)
        running.pop(chance.randrange(3)).kill()
        running.append(workers.start("tests.crashes.bank"))
    await until(
        lambda: (
            {each.pid for each in running} <= {each["pid"] for each in workers.effects("refused")}
        )
    )

    shared = await client.entity(account, "shared")
    events = await shared.events()
    assert (min(accumulate(each.event.cents for each in events)), len(events)) == (
        500 % 7,
        1 + 500 // 7,
    )
    seqs = {}
    for tried in workers.effects("tried"):
        with suppress(Overdrawn):
            seqs[tried["key"]] = (await shared.execute(Withdraw(7), key=tried["key"])).seq
    assert sorted(seqs.values()) == list(range(2, len(events) + 1))
    assert {
        each["key"]: each["seq"] for each in workers.effects("acknowledged")
    }.items() <= seqs.items()
    expected = [(await shared.state(), len(events))]
    await until(lambda: query("SELECT cents, seq FROM balances") == expected)
