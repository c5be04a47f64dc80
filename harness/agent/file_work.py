"""What a session does to its files besides its tools' calls: seeding them, and merging forks into
them.
"""

import json
from dataclasses import asdict
from functools import partial
from typing import Any

from harness.agent import results
from harness.agent.state import CallState, SessionState
from harness.errors import describe
from harness.log.codec import unpack
from harness.replay.calls import Call
from harness.replay.policy import Policy
from harness.status import Status
from harness.workspace.desk import Desk
from harness.workspace.merging import Merger
from harness.workspace.protocol import WorkspaceError
from world import Invalid, NotFound, World

_POLICY = Policy("safe")


def merge_subtasks(world: World, desk: Desk, state: SessionState, id: str, call: CallState) -> Call:
    async def body() -> object:
        merger, entries = Merger(world, desk, state.files), []
        for child, subtask in (call.subtasks or {}).items():
            entries.append(entry := results.entry_of(subtask))
            if subtask.reply is not None and subtask.reply.status == Status.COMPLETED:
                try:
                    merged = await merger.add(child, unpack(subtask.reply.value)["seq"])
                    entry |= {
                        "merged": merged.changed,
                        **({"conflicts": merged.conflicts} if merged.conflicts else {}),
                    }
                except (Invalid, NotFound, WorkspaceError) as error:
                    entry["not_merged"] = describe(error)
        return {"text": json.dumps(entries, ensure_ascii=False), "files": await merger.delta()}

    return Call(id, "tool", "subtask", _POLICY, body)


def merge_fork(
    world: World, desk: Desk | None, state: SessionState, id: str, source: list[Any]
) -> Call:
    return Call(id, "merge", "merge", _POLICY, partial(_merge_fork, world, desk, state, *source))


async def _merge_fork(
    world: World, desk: Desk | None, state: SessionState, id: str, seq: int | None
) -> object:
    if desk is None or not desk.workspace.is_durable:
        raise Invalid("The session's agent has no durable workspace to merge into.")
    merger = Merger(world, desk, state.files)
    return {"text": json.dumps(asdict(await merger.add(id, seq))), "files": await merger.delta()}
