"""One node that charges between two interrupts. The first gets edits, and the second a denial.

The job stops while the first waits for its answer, or in the charge.
"""

import asyncio
from functools import partial

from langchain_core.tools import tool
from langgraph.types import interrupt

from harness import PossiblyRan
from harness.adapters.langgraph import graph_agent
from tests.langgraph.graphs import one_node, reply
from tests.support.processes import note
from tests.torture.features.effects import charge, confirm
from tests.torture.features.kind import Kind
from tests.torture.features.verdict import judge_charge, noted
from tests.torture.insisting import insist

ANSWERS = {
    "charge": {"approved": True, "by": "ann", "edits": {"cents": 4}},
    "tip": {"approved": False, "by": "bob", "edits": {}},
}
charge_tool = tool(charge)


def resume(value, answer):
    return {"approved": answer.approved, "by": answer.by, "edits": dict(answer.edits)}


async def review(state):
    job = state["messages"][0].text

    def ask(subject):
        answer = interrupt({"subject": subject, "cents": 40})
        note("resumed", job=job, answer=[subject, answer])

    ask("charge")
    try:
        outcome = await charge_tool.ainvoke({"job": job})
    except PossiblyRan:
        outcome = "It possibly ran."
    ask("tip")
    return reply(await confirm(job, outcome))


class Interrupts(Kind):
    def definitions(self):
        return [graph_agent("reviewed", one_node(review), tools=[charge_tool], resume=resume)]

    async def do(self, client, job):
        session, turn = await client.send("reviewed", job)
        asked = {}
        while await insist(session.open_turns):
            for request in await insist(session.approvals):
                if request.call_id not in asked:
                    asked[request.call_id] = request.arguments["subject"]
                    await client.pass_point(job, 0)
                    await insist(partial(_answer, session, request))
            await asyncio.sleep(0.2)
        return {"result": (await insist(turn.result)).text, "asked": list(asked.values())}

    def judge(self, job, effects, outcome):
        given = noted(effects, "resumed", "answer")
        is_true = all(answer == ANSWERS[subject] for subject, answer in given)
        return judge_charge(effects, outcome) | {
            "not asked once each": outcome["asked"] != list(ANSWERS),
            "resumed with an answer that nobody gave": not is_true,
        }


async def _answer(session, request):
    answer = ANSWERS[request.arguments["subject"]]
    if answer["approved"]:
        await session.approve(request.call_id, arguments=answer["edits"], by=answer["by"])
    else:
        await session.deny(request.call_id, by=answer["by"])
