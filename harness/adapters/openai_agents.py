"""Agents of the OpenAI Agents SDK in workflows. See docs/frameworks.md.

`Runner` hands each run to a replaceable runner. Ours swaps in journalled copies of the agents, and
so also reaches the runs that guardrails and agents-as-tools start.
"""

import copy
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import agents
from agents import (
    Agent,
    FunctionTool,
    Handoff,
    Model,
    RunConfig,
    RunResult,
    RunResultStreaming,
    Tool,
    UserError,
)
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner
from agents.tool import _DEFAULT_FAILURE_HANDLED_ATTR, _FailureHandlingFunctionToolInvoker
from agents.tool_context import ToolContext

from harness.adapters.framework_calls import Policies, journalled, possibly_ran
from harness.adapters.openai_agents_model import JournalledModel, JournalledProvider
from harness.drivers import Policy, in_workflow
from harness.durations import Duration
from harness.errors import PossiblyRan, Unencodable
from harness.log.annotations import annotations_of
from harness.log.classes import Classes
from harness.log.codec import pack, unpack

__all__ = ["durable"]

_Invoke = Callable[[ToolContext[Any], str], Awaitable[Any]]

_HOSTED = (
    agents.CodeInterpreterTool,
    agents.FileSearchTool,
    agents.HostedMCPTool,
    agents.ImageGenerationTool,
    agents.ProgrammaticToolCallingTool,
    agents.ToolSearchTool,
    agents.WebSearchTool,
)
_ORIGINAL = "_durable_world_original"


@dataclass
class _Scope:
    policies: Policies
    copies: dict[int, Agent[Any]] = field(default_factory=dict)
    """By the `id` of the original, which its copy keeps alive."""


_SCOPE: ContextVar[_Scope | None] = ContextVar("durable_world.openai_agents", default=None)


@contextmanager
def durable(
    *,
    safe: Collection[str] = (),
    model_retries: int = 8,
    model_backoff: Duration = 1.0,
    model_timeout: Duration | None = None,
) -> Iterator[None]:
    """In a workflow, journal the model and function tool calls of each run that `Runner` starts
    inside the block.

    After a crash, the tools named in `safe` run again with the same idempotency key, and the model
    is told that any other possibly ran. These runs are not traced. Outside a workflow it does
    nothing.
    """
    token = _SCOPE.set(_Scope(Policies.checked(safe, model_retries, model_backoff, model_timeout)))
    if not isinstance(runner := get_default_agent_runner(), _Runner):
        set_default_agent_runner(_Runner(runner))
    try:
        yield
    finally:
        _SCOPE.reset(token)


class _Runner(AgentRunner):
    def __init__(self, runner: AgentRunner) -> None:
        self._runner = runner

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        agent, options = _prepared(starting_agent, options)
        return await self._runner.run(agent, input, **options)

    def run_streamed(
        self, starting_agent: Agent[Any], input: Any, **options: Any
    ) -> RunResultStreaming:
        agent, options = _prepared(starting_agent, options)
        return self._runner.run_streamed(agent, input, **options)

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        return self._runner.run_sync(starting_agent, input, **options)


def _prepared(agent: Agent[Any], options: dict[str, Any]) -> tuple[Agent[Any], dict[str, Any]]:
    scope = _SCOPE.get()
    if scope is None or not in_workflow():
        return agent, options
    if options.get("session") is not None:
        raise UserError(
            "A session= would be written again by each replay of the workflow. "
            "Pass result.to_input_list() to the next run instead."
        )
    given = options.get("run_config") or {}
    config = RunConfig(**given) if isinstance(given, dict) else copy.copy(given)
    if config.sandbox is not None:
        raise UserError(
            "The work of a sandbox cannot be journalled. Run this agent inside a @step."
        )
    config.tracing_disabled = True
    config.model_provider = JournalledProvider(config.model_provider, _model_policy)
    if isinstance(config.model, Model):
        config.model = JournalledModel(config.model, _model_policy)
    return _agent(agent, scope), options | {"run_config": config}


def _policies() -> Policies:
    """Looked up at each call, as a result or a paused run can carry our copies out of the block
    that made them.
    """
    if (scope := _SCOPE.get()) is None:
        raise UserError("In a workflow, run this agent inside `with durable():`.")
    return scope.policies


def _model_policy() -> Policy:
    return _policies().model


def _agent(agent: Agent[Any], scope: _Scope) -> Agent[Any]:
    if hasattr(agent, _ORIGINAL):
        return agent
    if id(agent) in scope.copies:
        return scope.copies[id(agent)]
    if agent.mcp_servers:
        raise UserError(
            f"The agent {agent.name!r} has mcp_servers, whose connections cannot outlive a worker. "
            "Call the server from a function tool."
        )
    tools = [_tool(tool, agent) for tool in agent.tools]
    # Entered before its handoffs are followed, since they can lead back to it.
    scope.copies[id(agent)] = twin = copy.copy(agent)
    vars(twin).update({_ORIGINAL: agent, "tools": tools})
    if isinstance(agent.model, Model):
        twin.model = JournalledModel(agent.model, _model_policy)
    try:
        twin.handoffs = [
            _agent(each, scope) if isinstance(each, Agent) else _handoff(each, scope)
            for each in agent.handoffs
        ]
    except UserError:
        scope.copies.clear()  # Some are half made, or lead to one that is.
        raise
    return twin


def _handoff(handoff: Handoff[Any, Any], scope: _Scope) -> Handoff[Any, Any]:
    async def invoke(context: agents.RunContextWrapper[Any], arguments: str) -> Agent[Any]:
        return _agent(await handoff.on_invoke_handoff(context, arguments), scope)

    twin = copy.copy(handoff)
    twin.on_invoke_handoff = invoke
    if handoff._agent_ref is not None and isinstance(target := handoff._agent_ref(), Agent):
        twin._agent_ref = weakref.ref(_agent(target, scope))
    return twin


def _tool(tool: Tool, agent: Agent[Any]) -> Tool:
    if isinstance(tool, _HOSTED) or (isinstance(tool, agents.ShellTool) and tool.executor is None):
        return tool
    if not isinstance(tool, FunctionTool):
        raise UserError(
            f"The agent {agent.name!r} has a {type(tool).__name__}, whose calls cannot be "
            "journalled. Do that work in a function tool."
        )
    if tool._is_agent_tool:
        return tool  # Its run comes back to our runner, so each of its calls is journalled.
    twin = copy.copy(tool)
    if isinstance(invoker := twin.on_invoke_tool, _FailureHandlingFunctionToolInvoker):
        # Beneath the SDK's handling of errors, so that the log shows a failure as one.
        invoker._invoke_tool_impl = _journalling(tool, invoker._invoke_tool_impl)
    else:
        twin.on_invoke_tool = _journalling(tool, invoker)
    if (
        tool.timeout_seconds is not None
        and tool.timeout_error_function is None
        and tool.output_json_schema is None
    ):
        # A timeout also passes while no worker runs, so this can be how a crash is told.
        twin.timeout_error_function = lambda context, error: possibly_ran(
            f"it timed out after {tool.timeout_seconds:g} seconds"
        )
    return twin


def _journalling(tool: FunctionTool, invoke: _Invoke) -> _Invoke:
    function = getattr(tool, "__wrapped__", None)
    returns = function and annotations_of(function).get("return")
    outputs = (returns, agents.ToolOutputText, agents.ToolOutputImage, agents.ToolOutputFileContent)
    classes = Classes.of(outputs, function)

    async def call(context: ToolContext[Any], arguments: str) -> Any:
        async def body() -> object:
            output = await invoke(context, arguments)
            return output if tool.output_json_schema is not None else _storable(output, classes)

        if not in_workflow():
            return await invoke(context, arguments)
        name = tool.qualified_name
        key: dict[str, object] = {"id": context.tool_call_id, "arguments": arguments}
        try:
            return await journalled(name, key, _policies().of_tool(name), body, classes=classes)
        except PossiblyRan:
            # Marked as the SDK's own words, which are not held to the tool's output schema.
            setattr(context, _DEFAULT_FAILURE_HANDLED_ATTR, True)
            return possibly_ran()

    # The SDK finds the tool's argument parser among these attributes.
    vars(call).update(getattr(invoke, "__dict__", {}))
    return call


def _storable(output: object, classes: Classes) -> object:
    """The model is shown `str(output)`.

    An output that would read otherwise once stored is stored as that text.
    """
    try:
        return output if str(unpack(pack(output, classes), classes)) == str(output) else str(output)
    except Unencodable:
        return str(output)
