"""Deciding each open tool call of a response: run it, ask a person, or hand it to sub-tasks."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from harness.agent import budget
from harness.agent.file_work import merge_subtasks
from harness.agent.ready_tools import ask_user, subtask
from harness.agent.requests import ApprovalRequest, as_json
from harness.agent.state import CallState, SessionState, TurnState
from harness.agent.tools import Arguments, Tool
from harness.errors import describe, summarise
from harness.kin.labels import OWNER
from harness.log.codec import digest, pack, unpack
from harness.log.events import Abandoned, ApprovalRequested, Delegated, Failure, Uncertain
from harness.replay.calls import Call, invoke
from harness.replay.family import child_id
from harness.replay.journal import Journal
from harness.replay.policy import Policy
from harness.workspace.desk import Desk
from world import Invalid

if TYPE_CHECKING:
    from harness.agent.agent import Agent

_HOOK_POLICY = Policy("safe", retries=8, timeout=60.0)


class ToolCalls:
    def __init__(self, journal: Journal, agent: "Agent", desk: Desk | None) -> None:
        self._desk = desk
        self._journal = journal
        self._agent = agent

    def advance(self, state: SessionState, turn: TurnState) -> None:
        journal, delegations = self._journal, dict[str, Mapping[str, Any]]()
        desk, is_desk_busy, is_held_up = self._desk, False, False
        for id, call in turn.open_calls.items():
            # Calls that use the files take their turns in the order of the response.
            uses_files = desk is not None and (
                self._is_workspace_tool(call) or call.call.name == subtask.name
            )
            is_delegating = call.call.name == subtask.name and call.subtasks is None
            if uses_files and is_desk_busy and (is_held_up or not (is_delegating and delegations)):
                is_held_up = True
                continue
            was_busy, is_desk_busy = is_desk_busy, is_desk_busy or uses_files
            if journal.is_awaited(id) or call.is_asking:
                continue
            if call.subtasks is not None:
                self._merge(state, id, call)
                is_desk_busy = was_busy or (is_desk_busy and id in turn.open_calls)
                continue
            try:
                tool = self._tool(call)
                arguments = self._arguments(id, call, tool)
                if tool is subtask:
                    delegations[id] = self._within_limits(state, arguments.values, delegations)
                elif self._must_ask(id, call, tool, arguments):
                    self._ask(id, call, tool, arguments)
                elif self._may_start(id, call, tool):
                    made = tool.call(id, arguments.values)
                    if tool.policy.replay == "safe" or tool.policy.verify is not None:
                        made.arguments = arguments.pinned
                    made.shown = partial(str, call.call.arguments)
                    journal.request(
                        desk.wrap(made, state.files) if desk is not None and uses_files else made
                    )
            except Exception as error:
                self._fail(id, error)
                is_desk_busy = was_busy
        share = budget.share(
            self._agent, state, turn, sum(len(each["tasks"]) for each in delegations.values())
        )
        for id, given in delegations.items():
            tasks = {
                child_id(journal.seed, f"{id}:{n}"): text for n, text in enumerate(given["tasks"])
            }
            has_files, forks = (
                desk is not None and desk.workspace.is_durable,
                given.get("fork", True),
            )
            at, merges = (
                journal.log.next_seq if forks or has_files else None,
                has_files and given.get("merge", True),
            )
            journal.record(Delegated(id, pack(tasks), at, share, has_files and not forks, merges))

    def announce(self, state: SessionState) -> None:
        """Run the hook for each request that waits, and for no other."""
        journal, hook, wanted = self._journal, self._agent.on_approval, set()
        for request in state.requests() if hook is not None else ():
            assert hook is not None and state.turn is not None
            if not state.turn.calls[request.call].is_announced:
                wanted.add(id := f"hook:{request.call}")
                if not journal.is_awaited(id):
                    body = partial(_tell, hook, ApprovalRequest.of(journal.tenure.run, request))
                    hook_call = Call(id, "hook", "on_approval", _HOOK_POLICY, body)
                    if request.replaces is not None:
                        hook_call.idempotency_key = digest(request.id)
                    journal.request(hook_call)
        for id in journal.open_calls():
            if id.startswith("hook:") and id not in wanted and not journal.is_stopping(id):
                if journal.is_awaited(id):
                    journal.withdraw(id, interrupt=False)
                else:
                    journal.record(Abandoned(id))

    def cancel(self, turn: TurnState) -> None:
        journal = self._journal
        for id, call in turn.open_calls.items():
            if not journal.has_started(id):
                what = (
                    "Its sub-tasks were cancelled."
                    if call.subtasks
                    else "The turn was cancelled, and it did not run."
                )
                journal.record(Failure(id, "Cancelled", what))
            elif not journal.is_stopping(id):
                try:
                    if not journal.is_awaited(id):
                        # An earlier worker started it. The journal needs the call, to verify it.
                        tool = self._tool(call)
                        journal.request(tool.call(id, self._arguments(id, call, tool).values))
                    journal.withdraw(id)
                except Exception:
                    journal.record(Abandoned(id))

    def _is_workspace_tool(self, call: CallState) -> bool:
        return self._desk is not None and call.call.name in self._desk.workspace.tools

    def _may_start(self, id: str, call: CallState, tool: Tool[..., Any]) -> bool:
        return True

    def _merge(self, state: SessionState, id: str, call: CallState) -> None:
        if call.merges and all(each.reply for each in (call.subtasks or {}).values()):
            if self._desk is None:
                self._fail(
                    id,
                    Invalid("The sub-tasks have ended, but the agent no longer has a workspace."),
                )
            else:
                self._journal.request(
                    merge_subtasks(self._journal.tenure.host.world, self._desk, state, id, call)
                )

    def _tool(self, call: CallState) -> Tool[..., Any]:
        tools = self._agent.tools_for(unpack(self._journal.context))
        if (tool := tools.get(call.call.name)) is None:
            raise Invalid(
                f"There is no tool named {call.call.name!r}. The tools are: "
                f"{', '.join(tools) or 'none'}."
            )
        return tool

    def _arguments(self, id: str, call: CallState, tool: Tool[..., Any]) -> Arguments:
        """What was reviewed, or what the first attempt ran with, stays the same after a deploy."""
        if call.request is not None:
            return tool.resolve(call.call.arguments, call.request.pinned)
        return tool.resolve(call.call.arguments, self._journal.first_arguments(id))

    def _must_ask(
        self, id: str, call: CallState, tool: Tool[..., Any], arguments: Arguments
    ) -> bool:
        if tool is ask_user:
            return True
        if call.request is None:
            return not self._journal.has_started(id) and tool.needs_approval(arguments.values)
        reviewed, shown = call.request.arguments, arguments.shown
        if digest(reviewed) == digest(shown) or as_json(reviewed) == as_json(shown):
            return False
        if self._journal.has_started(id):
            raise Invalid(
                "The tool has changed, and would run with arguments that were not approved."
            )
        return True

    def _ask(self, id: str, call: CallState, tool: Tool[..., Any], arguments: Arguments) -> None:
        journal, run = self._journal, self._journal.tenure.run
        if digest(tool.resolve(call.call.arguments, arguments.pinned).shown) != digest(
            arguments.shown
        ):
            raise Invalid(
                "An argument differs each time it is read and cannot be stored, so nobody can "
                "approve it."
            )
        earlier = None
        if call.request is not None:
            earlier = call.request.id
        name = f"{id}-{digest([journal.seed, id, tool.name, arguments.shown, earlier])[:12]}"
        # A sub-task's request can be answered through any of its owners.
        name += f"@{run.id}" if OWNER in run.labels else ""
        limit = tool.approval_timeout or self._agent.approval_timeout
        expires_at = None if limit is None else journal.log.now() + round(limit * 1000)
        request = ApprovalRequested(
            id, name, tool.name, arguments.shown, expires_at, tool is ask_user
        )
        request.pinned, request.replaces = arguments.pinned, earlier
        journal.record(request, hint=True)

    def _within_limits(
        self,
        state: SessionState,
        arguments: Mapping[str, Any],
        others: Mapping[str, Mapping[str, Any]],
    ) -> Mapping[str, Any]:
        tasks, agent = arguments["tasks"], self._agent
        if state.depth >= agent.max_subtask_depth:
            raise Invalid(f"Sub-tasks go {agent.max_subtask_depth} deep at most. Do this yourself.")
        if not tasks or not all(task.strip() for task in tasks):
            raise Invalid("Give at least one task, and some text for each.")
        if len(tasks) + sum(len(each["tasks"]) for each in others.values()) > agent.max_subtasks:
            raise Invalid(f"One response can start {agent.max_subtasks} sub-tasks at most.")
        pack(tasks)
        return arguments

    def _fail(self, id: str, error: Exception) -> None:
        if self._journal.has_started(id):
            self._journal.record(
                Uncertain(
                    id, f"its worker stopped, and it cannot be run again ({summarise(error)})"
                )
            )
        else:
            name = "InvalidCall" if isinstance(error, Invalid) else type(error).__name__
            self._journal.record(Failure(id, name, describe(error)))


async def _tell(hook: Any, request: ApprovalRequest) -> None:
    await invoke(hook, request)
