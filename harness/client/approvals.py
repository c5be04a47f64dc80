"""Finding the requests that wait for a person, and answering them."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from harness.agent.fold import SESSION
from harness.agent.requests import ApprovalRequest, gist, send_answer
from harness.client.listing import all_runs
from harness.client.whereabouts import check_live
from harness.host import Host, logger
from harness.kin.labels import ASKING, is_under
from harness.log.codec import Packed
from harness.log.encryption import check_readable
from harness.log.envelope import WrongKey
from harness.log.events import Answered, ApprovalRequested, CancelRequested
from harness.log.patience import patiently
from harness.log.reader import last_entry, last_of, read_current
from world import Conflict, Corrupt, Invalid, NotFound, Run, RunQuery, check_name


async def waiting(
    host: Host, labels: Mapping[str, str], statuses: list[str] | None = None
) -> list[ApprovalRequest]:
    """A damaged session is left out with a warning.

    A key that opens none of them is the caller's to mend.
    """
    found: list[ApprovalRequest] = []
    errors: list[Corrupt] = []
    async for run in all_runs(
        host.world, RunQuery(statuses=statuses, labels={**labels, ASKING: "yes"})
    ):
        try:
            with suppress(NotFound):
                found += await waiting_in(host, check_live(run))
        except Corrupt as error:
            errors.append(error)
            logger.warning("Not listed: the requests of %r. %s", run.id, error)
    if not found and errors and all(isinstance(each, WrongKey) for each in errors):
        raise errors[0]
    return found


async def waiting_in(host: Host, run: Run) -> list[ApprovalRequest]:
    """Less those whose answer is in the inbox, or whose time is up."""
    if ASKING not in run.labels:
        return []
    run, mail = await read_current(host.world, run)
    state = await SESSION.read(host.world, run)
    for record in mail:
        if isinstance(record, Answered | CancelRequested):
            SESSION.apply(state, record)
    return [
        ApprovalRequest.of(run, request)
        for request in state.requests()
        if not _is_late(host, request)
    ]


async def answer(
    host: Host, run: Run, call_id: str, verdict: str, by: str | None, text: Packed
) -> None:
    if not isinstance(call_id, str):
        raise Invalid(f"Name the request by its call_id, not by a {type(call_id).__name__}.")
    if by is not None:
        check_name("value of by=", by)
    unknown = NotFound(
        f"The session {run.id!r} has no request {call_id!r}. approvals() lists those that wait."
    )
    if (asker := call_id.partition("@")[2]) and asker != run.id:
        owner, run = run, await patiently(partial(host.world.runs.get, asker))
        if not is_under(check_live(run), owner):
            raise unknown
    request = await last_of(host.world, run, ApprovalRequested, lambda record: record.id == call_id)
    if request is None:
        raise unknown
    if verdict != "denied" and request.is_question != (verdict == "answered"):
        raise Invalid(
            f"{call_id!r} takes {'answer()' if request.is_question else 'approve()'} or deny()."
        )
    mine = Answered(call_id, verdict, by, text)
    if not any(
        each.call_id == call_id for each in await waiting_in(host, run)
    ) and not await _winner(host, run, call_id):
        if not _is_late(host, request):
            raise Conflict(
                f"The request {call_id!r} was cancelled with its turn, and the call did not run."
            )
        await send_answer(host, run, Answered(call_id, "expired", None, ""))
    receipt = await send_answer(host, run, mine)
    check_live(await patiently(partial(host.world.runs.get_by_uid, run.uid)))
    if check_readable(receipt.digest) != gist(mine):
        winner = await _winner(host, run, call_id)
        assert winner is not None
        who = f" by {winner.by}" if winner.by else ""
        fate = "has expired" if winner.verdict == "expired" else f"was {winner.verdict}{who} first"
        raise Conflict(f"The request {call_id!r} {fate}, and that stands.")


async def _winner(host: Host, run: Run, call_id: str) -> Answered | None:
    run, mail = await read_current(host.world, run)
    for record in mail:
        if isinstance(record, Answered) and record.id == call_id:
            return record
    kinds = Answered, ApprovalRequested
    entry = await last_entry(
        host.world, run, lambda record: isinstance(record, kinds) and record.id == call_id
    )
    return entry.record if entry is not None and isinstance(entry.record, Answered) else None


def _is_late(host: Host, request: ApprovalRequested) -> bool:
    return request.expires_at is not None and request.expires_at <= host.now()
