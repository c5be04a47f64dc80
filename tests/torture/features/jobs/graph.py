"""A LangGraph graph that runs as a session, and calls a tool."""

from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from harness.adapters.langgraph import graph_agent
from tests.langgraph.graphs import calls, model_of
from tests.torture.features.effects import charge, confirm
from tests.torture.features.kind import Kind
from tests.torture.features.verdict import judge_charge

model = model_of(lambda messages: calls("charge", {"job": messages[0].text}))


async def plan(state):
    return {"messages": [await model.ainvoke(state["messages"])]}


async def reply(state):
    first, *_, last = state["messages"]
    return {"messages": [AIMessage(await confirm(first.text, last.text))]}


class Graph(Kind):
    def definitions(self):
        nodes = [("plan", plan), ("tools", ToolNode([tool(charge)])), ("reply", reply)]
        builder = StateGraph(MessagesState).add_edge(START, "plan").add_sequence(nodes)
        return [graph_agent("graph", builder.compile())]

    async def do(self, client, job):
        return await client.ask("graph", job)

    def judge(self, job, effects, outcome):
        return judge_charge(effects, outcome)
