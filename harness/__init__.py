"""Durable agents and workflows on a World."""

from harness.agent.agent import Agent
from harness.agent.chunks import Chunk
from harness.agent.ready_tools import ask_user, subtask
from harness.agent.replies import Reply
from harness.agent.requests import ApprovalRequest
from harness.agent.tools import Tool, tool
from harness.client.session import Session
from harness.client.turn import Turn
from harness.client.views import Ancestor, Event, RunInfo
from harness.client.workflow_run import WorkflowRun
from harness.errors import Busy, NotReplayable, PossiblyRan, RunFailed, StepFailed, TurnFailed, Unencodable
from harness.kin.spawning import Child, spawn
from harness.models import Image, Message, Model, Usage
from harness.replay.calls import CurrentCall, current_call
from harness.replay.primitives import now, patched, race, random, sleep, uuid, wait_for_signal
from harness.replay.steps import Step, step
from harness.replay.verifying import NotRun, Ran, Unknown
from harness.replay.workflows import Workflow, workflow
from harness.runtime import Runtime
from harness.schedules import Schedule
from harness.status import Status

__all__ = [
    "Agent",
    "Ancestor",
    "ApprovalRequest",
    "Busy",
    "Child",
    "Chunk",
    "CurrentCall",
    "Event",
    "Image",
    "Message",
    "Model",
    "NotReplayable",
    "NotRun",
    "PossiblyRan",
    "Ran",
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
    "Usage",
    "Workflow",
    "WorkflowRun",
    "ask_user",
    "current_call",
    "now",
    "patched",
    "race",
    "random",
    "sleep",
    "spawn",
    "step",
    "subtask",
    "tool",
    "uuid",
    "wait_for_signal",
    "workflow",
]
