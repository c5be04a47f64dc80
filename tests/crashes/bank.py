"""A worker that is a client too: it withdraws from one account until it is killed."""

import asyncio
import itertools
import os

from examples.ledger import Overdrawn, Withdraw, account, balances
from harness import Runtime
from tests.support.processes import note


async def main():
    async with Runtime(account, balances, lease=1, poll=0.05) as runtime:
        shared = await runtime.entity(account, "shared")
        for number in itertools.count():
            note("tried", key=(key := f"{os.getpid()}-{number}"))
            try:
                note("acknowledged", key=key, seq=(await shared.execute(Withdraw(7), key=key)).seq)
            except Overdrawn:
                note("refused", key=key)
                await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
