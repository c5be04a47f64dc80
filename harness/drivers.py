"""The driver interface: all that an adapter for another harness or framework builds on.

There are two ways in.

A harness with a loop of its own plays the turns of a session. Implement `Adapter` and `TurnDriver`,
and make an agent with `AdaptedAgent`. The driver reads a `HeldSession`, and requests each model
call and tool call from its journal. `ModelLoop` and `ToolCalls` are built-in parts to reuse.

A framework whose loop is deterministic runs inside a workflow. Put each of its calls through
`journal_call`.
"""

from harness.agents.adapting import AdaptedAgent, Adapter, TurnDriverFactory
from harness.agents.fold import AdapterFold
from harness.agents.held_session import HeldSession, TurnDriver
from harness.agents.model_calls import failure_of, is_model_call, respond
from harness.agents.model_loop import ModelLoop
from harness.agents.state import CallState, SessionState, TurnState
from harness.agents.tool_calls import ToolCalls
from harness.agents.tools import BaseTool, ExternalTool, asks_for_approval
from harness.engine.calls import Call, CallError, Policy
from harness.engine.journal import Journal
from harness.workflows.steps import in_workflow, journal_call

__all__ = [
    "AdaptedAgent",
    "Adapter",
    "AdapterFold",
    "BaseTool",
    "Call",
    "CallError",
    "CallState",
    "ExternalTool",
    "HeldSession",
    "Journal",
    "ModelLoop",
    "Policy",
    "SessionState",
    "ToolCalls",
    "TurnDriver",
    "TurnDriverFactory",
    "TurnState",
    "asks_for_approval",
    "failure_of",
    "in_workflow",
    "is_model_call",
    "journal_call",
    "respond",
]
