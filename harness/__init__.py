"""Durable agents and workflows on a World."""

from harness.agent.agent import Agent
from harness.agent.chunks import Chunk
from harness.agent.tools import Tool, tool
from harness.client.session import Reply, Session, Turn
from harness.client.views import Event, RunInfo
from harness.client.workflow_run import WorkflowRun
from harness.errors import NotReplayable, PossiblyRan, RunFailed, StepFailed, TurnFailed, Unencodable
from harness.models import Message, Model, Usage
from harness.replay.calls import CurrentCall, current_call
from harness.replay.primitives import now, patched, race, random, sleep, uuid, wait_for_signal
from harness.replay.steps import Step, step
from harness.replay.workflows import Workflow, workflow
from harness.runtime import Runtime
from harness.status import Status

__all__ = [
    "Agent",
    "Chunk",
    "CurrentCall",
    "Event",
    "Message",
    "Model",
    "NotReplayable",
    "PossiblyRan",
    "Reply",
    "RunFailed",
    "RunInfo",
    "Runtime",
    "Session",
    "Status",
    "Step",
    "StepFailed",
    "Tool",
    "Turn",
    "TurnFailed",
    "Unencodable",
    "Usage",
    "Workflow",
    "WorkflowRun",
    "current_call",
    "now",
    "patched",
    "race",
    "random",
    "sleep",
    "step",
    "tool",
    "uuid",
    "wait_for_signal",
    "workflow",
]
