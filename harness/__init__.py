"""Durable agents and workflows on a World."""

from harness.agent.agent import Agent
from harness.agent.chunks import Chunk
from harness.agent.mcp import MCPServer
from harness.agent.ready_tools import ask_user, subtask
from harness.agent.replies import Reply
from harness.agent.requests import ApprovalRequest
from harness.agent.tools import Tool, tool
from harness.client.session import Session
from harness.client.turn import Turn
from harness.client.views import Ancestor, Event, RunInfo
from harness.client.workflow_run import WorkflowRun
from harness.entity.definition import Entity
from harness.entity.event_types import event
from harness.entity.handle import EntityHandle
from harness.entity.outcomes import Executed
from harness.entity.reading import EntityEvent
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
from harness.kin.spawning import Child, spawn
from harness.models import Image, Message, Model, Usage
from harness.projection.definition import Change, Projection, projection
from harness.replay.calls import CurrentCall, current_call
from harness.replay.primitives import now, patched, race, random, sleep, uuid, wait_for_signal
from harness.replay.steps import Step, step
from harness.replay.verifying import NotRun, Ran, Unknown
from harness.replay.workflows import Workflow, workflow
from harness.runtime import Runtime
from harness.schedules import Schedule
from harness.status import Status
from harness.workspace.definition import Workspace, sandbox, virtual
from harness.workspace.files import Files
from harness.workspace.merging import Merged

__all__ = [
    "Agent",
    "Ancestor",
    "ApprovalRequest",
    "Busy",
    "Change",
    "Child",
    "Chunk",
    "CommandFailed",
    "CurrentCall",
    "Entity",
    "EntityEvent",
    "EntityHandle",
    "Event",
    "Executed",
    "Files",
    "Image",
    "MCPServer",
    "Merged",
    "Message",
    "Model",
    "NotReplayable",
    "NotRun",
    "PossiblyRan",
    "Projection",
    "Ran",
    "Refused",
    "Reply",
    "RunFailed",
    "RunInfo",
    "Runtime",
    "Schedule",
    "Session",
    "Status",
    "Step",
    "StepFailed",
    "Tool",
    "Turn",
    "TurnFailed",
    "Unencodable",
    "Unknown",
    "UnknownEvent",
    "Usage",
    "Workflow",
    "WorkflowRun",
    "Workspace",
    "ask_user",
    "current_call",
    "event",
    "now",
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
    "workflow",
]
