"""A research agent that fans out by forking its own conversation. Try it with:

    durable-world run examples/research.py "Compare the three queues." --session study
    durable-world tree study

It uses a scripted model unless MODEL names a real one, such as anthropic/NAME.
"""

import json
import os

from harness import Agent, subtask, tool
from harness.testing import ScriptedModel, call

NOTES = {
    "north": "fast, but it drops messages",
    "south": "slow and durable",
    "west": "durable and fast, but costly",
}


@tool(replay="safe")
async def read_notes(queue: str) -> str:
    """What is known of a queue: north, south or west."""
    return NOTES[queue]


def script(request):
    last = request.messages[-1]
    if last.text.startswith("Study "):
        return call("read_notes", queue=last.text.removeprefix("Study "))
    if last.role == "user":
        return call("subtask", tasks=[f"Study {queue}" for queue in NOTES])
    if request.messages[-2].tool_calls[0].name == "read_notes":
        return last.tool_results[0].content
    return "\n".join(
        f"{each['task']}: {each['answer']}" for each in json.loads(last.tool_results[0].content)
    )


researcher = Agent(
    "researcher",
    model=os.environ.get("MODEL") or ScriptedModel(then=script),
    instructions="Give each subject to a sub-task of its own, then compare what they found.",
    tools=[subtask, read_notes],
    tree_token_budget=200_000,
)
