"""Commands from workflows, steps and tools, keyed so that a repeat after a crash is the same
command.
"""

from typing import TYPE_CHECKING, Any

from harness.entity.handle import EntityHandle, open_run
from harness.entity.outcomes import Executed, outcome
from harness.kin import effects
from harness.kin.labels import address
from harness.log.codec import digest, pack_call, unpack
from harness.log.events import Command, Decided
from harness.log.patience import FOREVER
from harness.replay.calls import CURRENT, CurrentCall
from harness.replay.loop import refuse_workflow_code
from harness.replay.workflow_program import running_workflow
from world import NotFound, check_name
from world.limits import check_number

if TYPE_CHECKING:
    from harness.entity.definition import Entity


async def execute(
    entity: "Entity[Any, Any, Any]",
    id: str,
    command: object,
    expected_seq: int | None,
    key: str | None,
) -> Executed[Any]:
    check_name("entity's id", id)
    check_name("key", "-" if key is None else key)
    check_number("expected seq", 0 if expected_seq is None else expected_seq)
    packed = entity.pack_command(command)
    known = {
        "entity": entity.name,
        "id": id,
        "command": pack_call(command),
        "expected_seq": expected_seq,
    }
    if (program := running_workflow()) is None:
        # Not by the command itself: one that differs on a rerun must be a conflict, not a second
        # command.
        call, identity = _current(), digest([entity.name, id, key])
        call._occurrences[identity] = call._occurrences.get(identity, 0) + 1
        own = digest([call.idempotency_key, identity, call._occurrences[identity]])
        return await (await _handle(call, entity, id, create=True)).execute(
            command, key=own, expected_seq=expected_seq
        )
    journal = program.journal

    async def send(token: str) -> None:
        host, key = journal.tenure.host, digest([journal.seed, token])
        run = await open_run(host, entity.name, id, {}, patience=FOREVER)
        await effects.post(
            host,
            run,
            key,
            Command(key, packed, expected_seq, [*address(journal.tenure.run), token]),
        )

    replied = await program.reply((await program.message("execute", known, send))[0])
    fields = unpack(replied.value) or {"seq": 0, "events": None, "details": None}
    decided = Decided("", error=replied.error, message=replied.message, **fields)
    return outcome(entity.events, entity.refusals, id, decided)


async def state(entity: "Entity[Any, Any, Any]", id: str) -> Any:
    refuse_workflow_code()
    try:
        return await (await _handle(_current(), entity, id, create=False)).state()
    except NotFound:
        return entity.initial()


def _current() -> CurrentCall:
    if (call := CURRENT.get(None)) is None:
        raise RuntimeError(
            "This works only in a workflow, a step or a tool. Elsewhere, use runtime.entity()."
        )
    return call


async def _handle(
    call: CurrentCall, entity: "Entity[Any, Any, Any]", id: str, *, create: bool
) -> EntityHandle[Any, Any, Any]:
    return EntityHandle(
        call._host, await open_run(call._host, entity.name, id, {}, create=create), entity
    )
