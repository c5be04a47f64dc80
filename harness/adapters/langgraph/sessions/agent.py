"""`graph_agent`: an agent whose turns a compiled LangGraph graph plays."""

import asyncio
import sys
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NoReturn

from langchain_core.tools import BaseTool
from langgraph.channels import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.pregel import Pregel

from harness import Agent
from harness.adapters.framework_calls import checked_safe
from harness.adapters.langgraph.sessions.checkpointer import NEEDS_HISTORY
from harness.adapters.langgraph.sessions.execution import NO_OTHER_BREAKPOINTS, Graph, GraphOptions
from harness.adapters.langgraph.sessions.interrupts import Interrupts, IsQuestion, Resume
from harness.adapters.langgraph.sessions.memory import ROOT, GraphFold
from harness.adapters.langgraph.sessions.tool_hooks import graphs_in, hook_tool, tools_in
from harness.adapters.langgraph.sessions.turns import GraphTurns
from harness.drivers import AdaptedAgent, Adapter, SessionState, TurnDriverFactory
from harness.models import Message
from world import Invalid

_AGENT_OPTIONS = (
    *("description", "context", "message_context", "output", "max_model_calls", "model_timeout"),
    *("on_approval", "approval_timeout", "token_budget", "tree_token_budget", "concurrency"),
    *("limits", "budget", "prices"),
)

_loops_with_threads: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


def graph_agent(
    name: str,
    graph: Graph,
    *,
    tools: Iterable[BaseTool] = (),
    safe: Collection[str] = (),
    is_question: IsQuestion | None = None,
    resume: Resume | None = None,
    to_input: Callable[[Message], Any] | None = None,
    to_text: Callable[[Any], str] | None = None,
    config: Mapping[str, Any] | Callable[[Any], Any] | None = None,
    **options: Any,
) -> Agent:
    """Return an agent whose sessions run a compiled graph, with its calls in the journal.

    Args:
        name: The name that its sessions are stored under.
        graph: A compiled graph, or what `create_agent` returns. Its checkpointer is not used.
        tools: The tools that the graph calls other than through a `ToolNode`.
        safe: The names of the tools that may run again after a crash.
        is_question: Says of the value of an `interrupt()` whether it asks for text. Any other asks
            for approval.
        resume: Makes what an `interrupt()` returns, from its value and the `Answer`. The default
            is True or False for an approval, and the text for a question.
        to_input: Makes the graph's input from a turn's message. The default is `{"messages": ...}`.
        to_text: Makes a turn's reply from the graph's output. The default is its last message.
        config: LangGraph's config for each execution, or a function of the session's context.
        options: The options of `Agent` that concern contexts, limits, budgets and approvals.
    """
    _check_graph(graph, has_own_input=to_input is not None)
    unknown = options.keys() - _AGENT_OPTIONS
    if unknown:
        raise Invalid(
            f"graph_agent has no option {min(unknown)}=. Of those of Agent, it takes "
            f"{', '.join(_AGENT_OPTIONS)}."
        )
    functions = {
        "is_question": is_question,
        "resume": resume,
        "to_input": to_input,
        "to_text": to_text,
    }
    for option, function in functions.items():
        if not (function is None or callable(function)):
            raise Invalid(f"{option}= takes a function, not {function!r:.100}.")
    if not (config is None or isinstance(config, Mapping) or callable(config)):
        raise Invalid(f"config= takes a dict, or a function that returns one; not {config!r:.100}.")
    known = _checked_tools([*tools_in(graph), *tools], safe)
    for tool in known:
        hook_tool(tool)
    interrupts = Interrupts(is_question, resume)
    given = GraphOptions(graph, frozenset(safe), interrupts, to_input, to_text, config or {})
    return AdaptedAgent(name, _GraphAdapter(given), model=_no_model, model_retries=0, **options)


def _check_graph(graph: object, has_own_input: bool) -> None:
    if not isinstance(graph, Pregel):
        raise Invalid(
            "graph_agent takes a compiled graph, such as builder.compile() or create_agent(...), "
            f"not a {type(graph).__name__}."
        )
    for each in graphs_in(graph):
        if each.interrupt_after_nodes or (each is not graph and each.interrupt_before_nodes):
            raise Invalid(NO_OTHER_BREAKPOINTS)
        channels = each.channels.values()
        if any(isinstance(channel, DeltaChannel | TranscriptChannel) for channel in channels):
            raise Invalid(NEEDS_HISTORY)
    if not has_own_input and "messages" not in graph.channels:
        raise Invalid(
            "The graph's state has no `messages`, so say what it is given for a message: "
            'to_input=lambda message: {"question": message.text}.'
        )


def _checked_tools(tools: list[BaseTool], safe: Collection[str]) -> list[BaseTool]:
    for tool in tools:
        if not isinstance(tool, BaseTool):
            raise Invalid(f"tools= takes LangChain's tools, not {tool!r:.100}.")
    names = sorted({tool.name for tool in tools})
    unknown = checked_safe(safe).difference(names)
    if unknown:
        raise Invalid(
            f"safe= names {min(unknown)!r}, which is not a tool of the graph. Its tools are: "
            f"{', '.join(names) or 'none'}."
        )
    return tools


def _no_model(context: object) -> NoReturn:
    raise Invalid("A graph calls its own models.")


class _GraphAdapter(Adapter):
    """Gives each session of the agent a `GraphTurns`."""

    fold = GraphFold()

    def __init__(self, options: GraphOptions) -> None:
        self._options = options

    def cannot_continue(self, agent: Agent, state: SessionState) -> str | None:
        has_checkpoint = ROOT in state.adapter_state.saved
        has_replies = any(message.role == "assistant" for message in state.messages)
        if has_replies and not has_checkpoint and "messages" not in self._options.graph.channels:
            return "Its graph has no `messages` in which to be given another agent's conversation."
        return None

    @asynccontextmanager
    async def serve(self, agent: Agent) -> AsyncIterator[TurnDriverFactory]:
        loop = asyncio.get_running_loop()
        if loop not in _loops_with_threads:
            # Plain nodes wait for commits in the loop's default threads, and a commit can need
            # such a thread too. With a limit on their number, the two could wait for each other.
            _loops_with_threads.add(loop)
            loop.set_default_executor(ThreadPoolExecutor(sys.maxsize, "graph"))
        yield partial(GraphTurns, self._options)
