"""An agent: a model, its instructions and its tools. Changing any of them never blocks a session."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from harness.agent.session_program import SessionProgram
from harness.agent.tools import Tool
from harness.durations import Duration
from harness.host import Host
from harness.models import Model
from harness.models.pool import check_model
from harness.replay.journal import Journal
from harness.replay.policy import Policy
from harness.replay.program import Definition, Program, stored_name
from world import Invalid

Tools = Iterable[Tool[..., Any]]


class Agent(Definition):
    """`model`, `instructions` and `tools` may each be a function of the session's context.

    `model_settings` go into every request, in the provider's own words. A turn fails after `max_model_calls`. A model
    call that meets a rate limit, a server's error, a cut stream or `model_timeout` is retried `model_retries` times,
    after `model_backoff` seconds, doubling.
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
    ) -> None:
        stored_name(self.kind, name)
        if not _is_function(model):
            check_model(model)
        if not isinstance(instructions, str) and not callable(instructions):
            raise Invalid(f"The instructions of the agent {name!r} must be a string or a function of the context.")
        if isinstance(tools, Tool):
            raise Invalid(f"The agent {name!r} takes a list of tools: tools=[{tools.name}].")
        if type(max_model_calls) is not int or max_model_calls < 1:
            raise Invalid(f"max_model_calls= must be a whole number from 1 up, not {max_model_calls!r}.")
        self.name = name
        self.model_settings = dict(model_settings or {})
        self.max_model_calls = max_model_calls
        self.model_policy = Policy.checked("safe", model_retries, model_backoff, model_timeout)
        self._model: Any = model
        self._instructions = instructions
        self._tools = tools if callable(tools) else self._by_name(tools)

    def program(self, journal: Journal) -> Program:
        return SessionProgram(journal, self)

    async def prepare(self, host: Host) -> None:
        if not _is_function(self._model):
            await host.models.load(self._model)
        if not callable(self._tools):
            for tool in self._tools.values():
                _ = tool.spec

    def model_for(self, context: Any) -> str | Model:
        model: str | Model = self._model(context) if _is_function(self._model) else self._model
        return model

    def instructions_for(self, context: Any) -> str:
        instructions = self._instructions(context) if callable(self._instructions) else self._instructions
        if not isinstance(instructions, str):
            raise Invalid(f"The instructions function must return a string, not a {type(instructions).__name__}.")
        return instructions

    def tools_for(self, context: Any) -> dict[str, Tool[..., Any]]:
        return self._by_name(self._tools(context)) if callable(self._tools) else self._tools

    def _by_name(self, tools: Tools) -> dict[str, Tool[..., Any]]:
        named: dict[str, Tool[..., Any]] = {}
        for tool in tools:
            if not isinstance(tool, Tool):
                raise Invalid(f"{getattr(tool, '__name__', tool)!r} is not a tool; put @tool on it.")
            if named.setdefault(tool.name, tool) is not tool:
                raise Invalid(f"The agent {self.name!r} has two tools named {tool.name!r}; give one another name=.")
        return named

    def __repr__(self) -> str:
        return f"Agent({self.name!r})"


def _is_function(model: object) -> bool:
    return callable(model) and not isinstance(model, Model)
