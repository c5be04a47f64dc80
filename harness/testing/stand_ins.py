"""Functions that run in place of steps and tools. The user's own definitions are never changed."""

import copy
import gc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from harness.agents.agent import Agent
from harness.agents.tools import BaseTool, Tool
from harness.engine.calls import Call, bound_body
from harness.errors import logger
from harness.log.annotations import annotations_of
from harness.log.classes import Classes
from harness.log.codec import unpack
from harness.testing.remembering import ModelMemory
from harness.workflows.steps import Step
from world import Invalid

HOOK = "on_approval"


class StandIns:
    def __init__(
        self, functions: Mapping[str, Callable[..., Any]], agents: Iterable[Agent], context: object
    ) -> None:
        """Refuses a name that fits nothing: the call that it was meant to keep from running would
        run.
        """
        self._functions = functions
        self._warned: set[str] = set()
        if not isinstance(functions, Mapping) or not all(map(callable, functions.values())):
            raise Invalid("stand_ins= takes a function for each name of a step or a tool.")
        if functions:
            # Workflow code reaches its steps as it runs, so nothing lists them beforehand.
            known = {HOOK, *(each.name for each in gc.get_objects() if type(each) is Step)}
            known.update(name for agent in agents for name in agent.tools_for(context))
            for name in functions:
                if name not in known:
                    raise Invalid(
                        f"There is a stand-in for {name!r}, but no step or tool has that name. "
                        "Nothing ran."
                    )

    def for_agent(self, agent: Agent, memory: ModelMemory) -> Agent:
        double = copy.copy(agent)
        double.model = lambda context: memory.around(agent.name, agent.model_for(context))
        double.tools = lambda context: map(self._for_tool, agent.tools_for(context).values())
        if agent.on_approval is not None:
            double.on_approval = self._functions.get(HOOK, agent.on_approval)
        return double

    def for_call(self, call: Call) -> Call:
        if call.kind != "step" or (function := self._functions.get(call.name)) is None:
            return call
        arguments = unpack(call.arguments, Classes.of(list(annotations_of(function).values())))
        verify = _verify_of(function)
        body = bound_body(function, call.policy, (), arguments)
        return replace(
            call, body=body, verify=verify and bound_body(verify, call.policy, (), arguments)
        )

    def warn_if_real(self, call: Call) -> None:
        if call.kind in ("step", "tool", "hook") and call.name not in {
            *self._functions,
            *self._warned,
        }:
            self._warned.add(call.name)
            logger.warning(
                "The %s %r has no stand-in, so the drill really runs it, many times.",
                call.kind,
                call.name,
            )

    def _for_tool(self, tool: BaseTool) -> BaseTool:
        function = self._functions.get(tool.name)
        if function is None or not isinstance(tool, Tool):
            return tool
        return tool.with_function(function, _verify_of(function))


def _verify_of(function: object) -> Callable[..., Any] | None:
    """The real `verify` knows nothing of what a stand-in did, so only the stand-in's own is asked."""
    if isinstance(function, Step):
        return function.policy.verify
    return function.policy.verify if isinstance(function, Tool) else None
