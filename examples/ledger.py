"""A ledger: accounts as entities, a transfer as a workflow, balances in SQLite, and an agent that
posts refunds.

Run it with `python examples/ledger.py`, and then `durable-world show ada`.
"""

import asyncio
import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass

from harness import Agent, Change, Entity, Refused, Runtime, event, projection, tool, workflow
from harness.testing import ScriptedModel, call


@dataclass
class Deposit:
    cents: int


@dataclass
class Withdraw:
    cents: int


@event("posted")
@dataclass
class Posted:
    cents: int


class Overdrawn(Refused):
    pass


def decide(balance: int, command: Deposit | Withdraw) -> list[Posted]:
    if command.cents <= 0:
        raise Refused("An amount is above zero.")
    if isinstance(command, Deposit):
        return [Posted(command.cents)]
    if command.cents > balance:
        raise Overdrawn(f"The balance is {balance}.")
    return [Posted(-command.cents)]


def evolve(balance: int, posted: Posted) -> int:
    return balance + posted.cents


account = Entity("account", initial=0, events=[Posted], evolve=evolve, decide=decide)


@workflow
async def transfer(source: str, target: str, cents: int) -> bool:
    try:
        await account.execute(source, Withdraw(cents))
    except Overdrawn:
        return False
    await account.execute(target, Deposit(cents))
    return True


def query(sql: str, *values: object) -> list[tuple]:
    with closing(sqlite3.connect("balances.db", timeout=30)) as database, database:
        database.execute(
            "CREATE TABLE IF NOT EXISTS balances (id TEXT PRIMARY KEY, cents INTEGER, seq INTEGER)"
        )
        return database.execute(sql, values).fetchall()


@projection(account)
def balances(change: Change) -> None:
    # The seq is stored with the sum, so an event that comes twice counts once.
    query(
        "INSERT INTO balances VALUES (?1, ?2, ?3) "
        "ON CONFLICT DO UPDATE SET cents = cents + ?2, seq = ?3 WHERE seq < ?3",
        *(change.run_id, change.event.cents, change.seq),
    )


@tool(replay="safe")
async def refund(customer: str, cents: int) -> str:
    """Credit a customer's account."""
    await account.execute(customer, Deposit(cents))
    return f"The balance is {await account.state(customer)}."


script = ScriptedModel(call("refund", customer="ada", cents=500), "I have refunded 5.00.")
support = Agent("support", model=os.environ.get("MODEL") or script, tools=[refund])


async def main() -> None:
    async with Runtime(account, transfer, balances, support) as runtime:
        await (await runtime.entity(account, "ada")).execute(Deposit(10_000), key="opening")
        for id, cents in (("rent", 7_000), ("holiday", 7_000)):
            print(id, await (await runtime.start(transfer, "ada", "bob", cents, id=id)).result())
        session = await runtime.session(support, id="ticket-9")
        print((await (await session.send("Refund ada 5.00.", key="first")).result()).text)
        await runtime.drain()
    print(query("SELECT id, cents FROM balances ORDER BY id"))


if __name__ == "__main__":
    asyncio.run(main())
