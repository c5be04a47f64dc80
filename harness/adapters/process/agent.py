"""An agent whose loop is another program's."""

import asyncio
import importlib.util
import re
from collections.abc import Callable, Iterable
from typing import Any, TypedDict, Unpack

from harness.adapters.process.bridge import visible
from harness.adapters.process.program_kind import ProgramKind
from harness.agent.agent import Agent, Tools
from harness.agent.requests import ApprovalRequest
from harness.agent.tools import Tool
from harness.durations import Duration
from harness.host import Host
from harness.replay.journal import Journal
from harness.replay.program import Program
from harness.workspace.bubblewrap import Bubblewrap
from harness.workspace.definition import Workspace, sandbox
from world import Invalid


class _AgentOptions(TypedDict, total=False):
    instructions: str | Callable[[Any], str]
    tools: Tools | Callable[[Any], Tools]
    max_model_calls: int
    model_retries: int
    model_backoff: Duration
    model_timeout: Duration
    on_approval: Callable[[ApprovalRequest], object] | None
    approval_timeout: Duration | None
    token_budget: int | None
    tree_token_budget: int | None
    max_subtasks: int
    max_subtask_depth: int
    concurrency: int | None


class Options(_AgentOptions, total=False):
    """Those of `Agent`, and: which of the program's tools are `safe`, `never` or need `approval`."""

    workspace: Workspace
    safe: Iterable[str]
    never: Iterable[str]
    approval: Iterable[str]
    any_version: bool


class ProgramAgent(Agent):
    def __init__(
        self, kind: ProgramKind, name: str, model: str, **options: Unpack[Options]
    ) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise Invalid(f"{kind.title} does not take {min(unknown)}=.")
        if not isinstance(model, str) or model.partition("/")[0] not in kind.providers:
            raise Invalid(
                f"{kind.title} takes a model named "
                f"{' or '.join(f'{each}/NAME' for each in kind.providers)}."
            )
        given: dict[str, Any] = {"max_model_calls": 200, "workspace": sandbox(), **options}
        safe, never, self.needs_approval = (
            _builtins(kind, given.pop(key, ())) for key in ("safe", "never", "approval")
        )
        self.safe = {*kind.read_only, *safe} - never
        self.program_kind, self.model_name, self._any_version = (
            kind,
            model,
            given.pop("any_version", False),
        )
        super().__init__(name, model=model, **given)
        if self.workspace is None or self.workspace.is_virtual or self.workspace.approval:
            raise Invalid(f"{kind.title} needs workspace=sandbox(...), and takes approval= itself.")

    def program(self, journal: Journal) -> Program:
        from harness.adapters.process.session_program import ProgramSession

        return ProgramSession(journal, self)

    async def prepare(self, host: Host) -> None:
        if importlib.util.find_spec("aiohttp") is None:
            raise Invalid("An adapter needs its extra: pip install 'durable-world[adapters]'")
        command, kind = self.program_kind.command(), self.program_kind
        await super().prepare(host)
        # The first import takes long enough to lose a short lease.
        for module in ("session_program", "proxy"):
            await asyncio.to_thread(importlib.import_module, f"harness.adapters.process.{module}")
        if not self._any_version and kind.version not in (said := await self._versions(command)):
            raise Invalid(
                f"{kind.title} here is {said[0] if said else 'of an unknown version'}, and only "
                f"{kind.version} is tested. {kind.how_to_install} Or pass any_version=True."
            )

    def _ready_tools(self) -> dict[str, Tool[..., Any]]:
        return {}

    async def _versions(self, command: list[str]) -> list[str]:
        assert self.workspace is not None
        box = self.workspace.make()
        try:
            if not isinstance(box, Bubblewrap):
                raise Invalid(
                    "An adapter runs under bubblewrap, not in another provider's sandbox."
                )
            async with box.process(
                [*command, "--version"], lambda: 1e18, visible(command)
            ) as process:
                said = (await asyncio.wait_for(process.communicate(), 120))[0].decode(
                    errors="replace"
                )
        finally:
            await box.close()
        if process.returncode:
            raise Invalid(
                f"{self.program_kind.title} does not start in the sandbox: {said.strip()[-500:]}"
            )
        return re.findall(r"\d+\.\d+\.\d+", said)


def _builtins(kind: ProgramKind, names: Iterable[str]) -> set[str]:
    if unknown := (given := {names} if isinstance(names, str) else set(names)) - set(kind.builtins):
        raise Invalid(
            f"{kind.title} has no tool {min(unknown)!r}. It has: {', '.join(kind.builtins)}."
        )
    return given
