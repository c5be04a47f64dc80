"""Token budgets.

A tree's is split among its sub-tasks in advance, so no run has to ask another what is left.
"""

from typing import TYPE_CHECKING

from harness.agent.state import SessionState, TurnState

if TYPE_CHECKING:
    from harness.agent.agent import Agent


def exhausted(agent: "Agent", state: SessionState, turn: TurnState) -> str | None:
    """Why no further model call may start, if none may."""
    if agent.token_budget is not None and state.usage.total_tokens >= agent.token_budget:
        return (
            f"The session has used {state.usage.total_tokens} tokens of its "
            f"token_budget={agent.token_budget}."
        )
    if (left := _left(agent, state, turn)) is not None and left <= 0:
        return "The session and its sub-tasks have used their part of the tree_token_budget."
    return None


def share(agent: "Agent", state: SessionState, turn: TurnState, subtasks: int) -> int | None:
    """What each of this many sub-tasks may use.

    One share is kept back, to make use of their answers.
    """
    left = _left(agent, state, turn)
    return None if left is None else max(0, left) // (subtasks + 1)


def _left(agent: "Agent", state: SessionState, turn: TurnState) -> int | None:
    used = state.usage.total_tokens + state.subtask_usage.total_tokens
    limits = (agent.tree_token_budget, used), (turn.allowance, turn.usage.total_tokens)
    return min((limit - spent for limit, spent in limits if limit is not None), default=None)
