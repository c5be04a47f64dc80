"""Tools that the agent loop carries out itself, since they wait for a person or for other runs."""

from harness.agent.tools import tool
from world import Invalid


@tool
def ask_user(question: str) -> str:
    """Ask the user a question, and wait for the answer."""
    raise Invalid("ask_user works only as a tool of an Agent.")


@tool
def subtask(tasks: list[str], fork: bool = True, merge: bool = True) -> str:
    """Hand tasks to copies of yourself, which work in parallel. Returns the answer to each.

    Args: tasks: What each copy is to do, and what it should report. fork: Whether each copy sees
    this conversation so far. If not, its task must say all that it needs. merge: If you have a
    workspace, each copy works on its own copy of it. Whether their changes are merged back.
    """
    raise Invalid("subtask works only as a tool of an Agent. Workflow code has spawn().")
