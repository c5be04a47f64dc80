"""An agent: a model, its instructions and its tools.

Changing any of them never blocks a session.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from harness.agent.mcp import MCPServer
from harness.agent.replies import Output
from harness.agent.requests import ApprovalRequest
from harness.agent.session_program import SessionProgram
from harness.agent.tools import Tool
from harness.durations import Duration, optional_seconds
from harness.host import Host
from harness.kin.labels import MAX_REACH
from harness.models import Model
from harness.models.pool import check_model
from harness.replay.journal import Journal
from harness.replay.policy import Policy
from harness.replay.program import Definition, Program, optional_count, stored_name
from harness.workspace.definition import Workspace
from world import Invalid
from world.limits import check_number

Tools = Iterable[Tool[..., Any] | MCPServer]


class Agent(Definition):
    """`model`, `instructions` and `tools` may each be a function of the session's context.

    `model_settings` go into every request, in the provider's own words. A turn fails after
    `max_model_calls`. A model call that meets a rate limit, a server's error, a cut stream or
    `model_timeout` is retried `model_retries` times, after `model_backoff` seconds, doubling.
    `output` is a type that the final reply must be the JSON of. Past `compact_after` tokens, the
    older part of a conversation is summarised.
    """

    kind = "agent"

    def __init__(
        self,
        name: str,
        *,
        model: str | Model | Callable[[Any], str | Model],
        instructions: str | Callable[[Any], str] = "",
        tools: Tools | Callable[[Any], Tools] = (),
        model_settings: Mapping[str, Any] | None = None,
        max_model_calls: int = 50,
        model_retries: int = 8,
        model_backoff: Duration = 0.5,
        model_timeout: Duration = 900.0,
        workspace: Workspace | None = None,
        output: Any = None,
        on_approval: Callable[[ApprovalRequest], object] | None = None,
        approval_timeout: Duration | None = None,
        compact_after: int | None = 120_000,
        token_budget: int | None = None,
        tree_token_budget: int | None = None,
        max_subtasks: int = 50,
        max_subtask_depth: int = 2,
        concurrency: int | None = None,
    ) -> None:
        stored_name(self.kind, name)
        if not _is_function(model):
            check_model(model)
        if not isinstance(instructions, str) and not callable(instructions):
            raise Invalid(
                f"The instructions of the agent {name!r} must be a string or a function of the "
                "context."
            )
        if isinstance(tools, Tool | MCPServer):
            raise Invalid(f"The agent {name!r} takes a list of tools: tools=[{tools.name}].")
        if type(max_model_calls) is not int or max_model_calls < 1:
            raise Invalid(
                f"max_model_calls= must be a whole number from 1 up, not {max_model_calls!r}."
            )
        if on_approval is not None and not callable(on_approval):
            raise Invalid(f"on_approval= takes a function of the request, not {on_approval!r}.")
        check_number("value of max_subtasks=", max_subtasks, 1)
        check_number("value of max_subtask_depth=", max_subtask_depth, 0, MAX_REACH - 1)
        if workspace is not None and not isinstance(workspace, Workspace):
            raise Invalid(f"workspace= takes virtual(...) or sandbox(...), not {workspace!r}.")
        self.name = name
        self.workspace = workspace
        self.output = None if output is None else Output(output)
        self.on_approval = on_approval
        self.approval_timeout = optional_seconds("approval_timeout=", approval_timeout)
        self.compact_after = optional_count("compact_after=", compact_after)
        self.token_budget = optional_count("token_budget=", token_budget)
        self.tree_token_budget = optional_count("tree_token_budget=", tree_token_budget)
        self.max_subtasks = max_subtasks
        self.max_subtask_depth = max_subtask_depth
        self.concurrency = optional_count("concurrency=", concurrency)
        self.model_settings = dict(model_settings or {})
        self.max_model_calls = max_model_calls
        self.model_policy = Policy.checked("safe", model_retries, model_backoff, model_timeout)
        self._model: Any = model
        self._instructions = instructions
        self._tools = tools if callable(tools) else list(tools)
        if not callable(self._tools):
            self._by_name(each for each in self._tools if not isinstance(each, MCPServer))

    def program(self, journal: Journal) -> Program:
        return SessionProgram(journal, self)

    async def prepare(self, host: Host) -> None:
        if not _is_function(self._model):
            await host.models.load(self._model)
        if not callable(self._tools):
            for server in self._tools:
                if isinstance(server, MCPServer):
                    await server.prepare(host)
            for tool in self.tools_for(None).values():
                _ = tool.spec
        if self.workspace is not None:
            await self.workspace.prepare()
        if self.output is not None:
            self.output.instructions  # noqa: B018

    def model_for(self, context: Any) -> str | Model:
        model: str | Model = self._model(context) if _is_function(self._model) else self._model
        return model

    def instructions_for(self, context: Any) -> str:
        instructions = (
            self._instructions(context) if callable(self._instructions) else self._instructions
        )
        if not isinstance(instructions, str):
            raise Invalid(
                "The instructions function must return a string, not a "
                f"{type(instructions).__name__}."
            )
        return (
            instructions
            if self.output is None
            else f"{instructions}\n\n{self.output.instructions}".lstrip()
        )

    def tools_for(self, context: Any) -> dict[str, Tool[..., Any]]:
        return self._by_name(self._tools(context) if callable(self._tools) else self._tools)

    def _ready_tools(self) -> dict[str, Tool[..., Any]]:
        return {} if self.workspace is None else dict(self.workspace.tools)

    def _by_name(self, tools: Tools) -> dict[str, Tool[..., Any]]:
        named: dict[str, Tool[..., Any]] = self._ready_tools()
        for tool in (
            tool
            for each in tools
            for tool in (each.tools if isinstance(each, MCPServer) else [each])
        ):
            if not isinstance(tool, Tool):
                raise Invalid(
                    f"{getattr(tool, '__name__', tool)!r} is not a tool; put @tool on it."
                )
            if named.setdefault(tool.name, tool) is not tool:
                raise Invalid(
                    f"The agent {self.name!r} has two tools named {tool.name!r}; give one another "
                    "name=."
                )
        return named

    def __repr__(self) -> str:
        return f"Agent({self.name!r})"


def _is_function(model: object) -> bool:
    return callable(model) and not isinstance(model, Model)
