"""Durable agents and workflows on a World."""

from harness import import_names  # noqa: F401

# isort: split
from harness.agents.agent import Agent
from harness.agents.approvals import ApprovalRequest
from harness.agents.chunks import Chunk
from harness.agents.codemode.definition import code_mode
from harness.agents.decorator import ask_user, subtask, tool
from harness.agents.delegation import handoff
from harness.agents.mcp import MCPServer
from harness.agents.replies import Reply
from harness.agents.tools import Tool
from harness.agents.turn_views import CallView, ResponseView, TurnView
from harness.children import Child, spawn
from harness.client.damage import DamageReport
from harness.client.entity import EntityHandle
from harness.client.erasing import Erased
from harness.client.inspection import CallOutput, Inspection, TreeNode
from harness.client.listing import Page
from harness.client.session import HistoryEntry, Session
from harness.client.turn import Turn
from harness.client.workflow_run import WorkflowRun
from harness.engine.attempts import NotRun, Ran, Unknown
from harness.engine.calls import CurrentCall, current_call
from harness.engine.projections import Change, Projection, projection
from harness.entities.definition import Entity
from harness.entities.event_types import event
from harness.entities.reading import EntityEvent
from harness.entities.rules import Executed
from harness.errors import (
    Busy,
    CommandFailed,
    NotReplayable,
    PossiblyRan,
    Refused,
    RunFailed,
    StepFailed,
    TurnFailed,
    Unencodable,
    UnknownEvent,
)
from harness.flow.limits import Budget, Limit
from harness.flow.views import LimitInfo, QueueInfo, Wait
from harness.memory import Memory, Notes
from harness.models import File, Image, Message, Model, Usage
from harness.models.prices import Price
from harness.runs.encryption import new_key
from harness.runs.lifecycle import Status
from harness.runs.storage import outage_limit
from harness.runs.views import Ancestor, Event, InboxMessage, RunInfo
from harness.runtime import Runtime
from harness.schedules import Schedule
from harness.sync.client import SyncClient
from harness.sync.handles import SyncRun, SyncSession, SyncTurn
from harness.workflows.definition import Workflow, workflow
from harness.workflows.primitives import (
    continue_as_new,
    current_context,
    now,
    patched,
    race,
    random,
    sleep,
    uuid,
    wait_for_signal,
)
from harness.workflows.steps import Step, step
from harness.workflows.webhooks import Webhook, webhook
from harness.workspace.applying import FolderChanges
from harness.workspace.definition import Workspace, sandbox, virtual
from harness.workspace.files import Files
from harness.workspace.merging import Merged

__all__ = [
    "Agent",
    "Ancestor",
    "ApprovalRequest",
    "Budget",
    "Busy",
    "CallOutput",
    "CallView",
    "Change",
    "Child",
    "Chunk",
    "CommandFailed",
    "CurrentCall",
    "DamageReport",
    "Entity",
    "EntityEvent",
    "EntityHandle",
    "Erased",
    "Event",
    "Executed",
    "File",
    "Files",
    "FolderChanges",
    "HistoryEntry",
    "Image",
    "InboxMessage",
    "Inspection",
    "Limit",
    "LimitInfo",
    "MCPServer",
    "Memory",
    "Merged",
    "Message",
    "Model",
    "NotReplayable",
    "NotRun",
    "Notes",
    "Page",
    "PossiblyRan",
    "Price",
    "Projection",
    "QueueInfo",
    "Ran",
    "Refused",
    "Reply",
    "ResponseView",
    "RunFailed",
    "RunInfo",
    "Runtime",
    "Schedule",
    "Session",
    "Status",
    "Step",
    "StepFailed",
    "SyncClient",
    "SyncRun",
    "SyncSession",
    "SyncTurn",
    "Tool",
    "TreeNode",
    "Turn",
    "TurnFailed",
    "TurnView",
    "Unencodable",
    "Unknown",
    "UnknownEvent",
    "Usage",
    "Wait",
    "Webhook",
    "Workflow",
    "WorkflowRun",
    "Workspace",
    "ask_user",
    "code_mode",
    "continue_as_new",
    "current_call",
    "current_context",
    "event",
    "handoff",
    "new_key",
    "now",
    "outage_limit",
    "patched",
    "projection",
    "race",
    "random",
    "sandbox",
    "sleep",
    "spawn",
    "step",
    "subtask",
    "tool",
    "uuid",
    "virtual",
    "wait_for_signal",
    "webhook",
    "workflow",
]
