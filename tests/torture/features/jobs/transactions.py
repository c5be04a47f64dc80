"""Transactional steps, which stop inside the transaction, or between its commit and the log."""

import inspect

from harness import current_call, step, workflow
from harness.workflows.transactions import Receipts
from tests.torture.features.effects import pass_point
from tests.torture.features.kind import Kind

DEBITS = 3


@step(transaction=True)
async def debit(job: str, number: int) -> int:
    done = current_call().connection.execute(f"INSERT INTO debits VALUES ('{job}', {number})")
    if inspect.isawaitable(done):
        await done
        # On SQLite, a wait here would keep the only write lock from all the other jobs.
        await pass_point(job, 1)
    return number


@workflow
async def debits(job: str) -> list:
    return [await debit(job, number) for number in range(DEBITS)]


def stop_between_commit_and_log():
    transact = Receipts._transact

    async def transact_and_stop(*args):
        receipt = await transact(*args)
        for point in (0, 1):
            await pass_point(current_call().run_id, point)
        return receipt

    Receipts._transact = transact_and_stop


class TransactionalSteps(Kind):
    only_on = ("postgres", "sqlite")

    def definitions(self):
        stop_between_commit_and_log()
        return [debits]

    async def prepare(self, client):
        await client.sql("CREATE TABLE debits (job text, number integer)")

    async def do(self, client, job):
        return await client.start("debits", job)

    async def read_back(self, client, job):
        rows = await client.sql(f"SELECT number FROM debits WHERE job = '{job}'")
        return {"rows": sorted(row[0] for row in rows)}

    def judge(self, job, effects, outcome):
        due = list(range(DEBITS))
        return {"rows lost or repeated": outcome["rows"] != due or outcome["result"] != due}
