"""Finding the requests that wait for a person, and answering them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from harness.agents.approvals import ApprovalRequest, answer_digest, has_expired, send_answer
from harness.agents.fold import SESSION
from harness.errors import logger
from harness.log.envelope import WrongKey
from harness.log.events import Answered, ApprovalRequested, CancelRequested, Record
from harness.runs.encryption import check_readable
from harness.runs.labels import ASKING, is_under, under
from harness.runs.lifecycle import check_live
from harness.runs.reading import last_entry, last_of, read_current
from harness.runs.storage import Storage
from world import Conflict, Corrupt, Invalid, NotFound, Run, RunQuery, check_name


def asking_with(labels: Mapping[str, str]) -> dict[str, str]:
    """Return the labels of the sessions that have these, and wait for a person.

    Some backends look up only the first label, and few sessions wait, so that one comes first.
    """
    return {ASKING: "yes", **labels}


async def waiting(storage: Storage, sessions: Iterable[Run]) -> list[ApprovalRequest]:
    """Return the requests that wait in these sessions.

    A damaged session is left out, with a warning. A key that opens none of them raises `WrongKey`.
    """
    found: list[ApprovalRequest] = []
    errors: list[Corrupt] = []
    for run in sessions:
        try:
            with suppress(NotFound):
                found += await _waiting_in(storage, check_live(run))
        except Corrupt as error:
            errors.append(error)
            logger.warning("Not listed: the requests of %r. %s", run.id, error)
    if not found and errors and all(isinstance(each, WrongKey) for each in errors):
        raise errors[0]
    return found


async def waiting_under(storage: Storage, run: Run) -> list[ApprovalRequest]:
    """Return the requests that wait in this run and in all the runs that it owns."""
    query = RunQuery(labels={**under(run), ASKING: "yes"})
    asking = [each async for each in storage.all_runs(query)]
    return await _waiting_in(storage, run) + await waiting(storage, asking)


async def _waiting_in(storage: Storage, run: Run) -> list[ApprovalRequest]:
    """Return a session's requests, less those whose answer is in the inbox or whose time is up."""
    if ASKING not in run.labels:
        return []
    run, unread = await read_current(storage, run)
    state = await SESSION.read(storage, run)
    for record in unread:
        if isinstance(record, Answered | CancelRequested):
            SESSION.apply(state, record)
    requests = [each for each in state.requests() if not has_expired(each, storage.now())]
    return [ApprovalRequest.of(run, request) for request in requests]


async def answer(storage: Storage, run: Run, mine: Answered) -> None:
    """Deliver an answer. Raises `Conflict` unless it is the first, or agrees with the first."""
    call_id = mine.id
    if mine.by is not None:
        check_name("value of by=", mine.by)
    run, request = await _find_request(storage, run, call_id)
    if mine.verdict == "approved" and request.is_question:
        raise Invalid(f"{call_id!r} takes answer() or deny().")
    if mine.verdict == "answered" and not request.is_question:
        raise Invalid(f"{call_id!r} takes approve() or deny().")

    is_waiting = any(each.call_id == call_id for each in await _waiting_in(storage, run))
    if not is_waiting and await _first_answer(storage, run, call_id) is None:
        if not has_expired(request, storage.now()):
            raise Conflict(
                f"The request {call_id!r} was cancelled with its turn, and the call did not run."
            )
        await send_answer(storage, run, Answered(call_id, "expired", None, ""))
    receipt = await send_answer(storage, run, mine)
    check_live(await storage.runs.get_by_uid(run.uid))
    if check_readable(receipt.digest) != answer_digest(mine):
        first = await _first_answer(storage, run, call_id)
        assert first is not None
        raise Conflict(f"The request {call_id!r} {_fate(first)}, and that stands.")


async def _find_request(storage: Storage, run: Run, call_id: str) -> tuple[Run, ApprovalRequested]:
    """Return a request with the session that made it, which is `run` or a run that it owns."""
    if not isinstance(call_id, str):
        raise Invalid(f"Name the request by its call_id, not by a {type(call_id).__name__}.")
    unknown = NotFound(
        f"The session {run.id!r} has no request {call_id!r}. approvals() lists those that wait."
    )
    asker = call_id.partition("@")[2]
    if asker and asker != run.id:
        owner = run
        run = check_live(await storage.runs.get(asker))
        if not is_under(run, owner):
            raise unknown
    request = await last_of(storage, run, ApprovalRequested, lambda record: record.id == call_id)
    if request is None:
        raise unknown
    return run, request


async def _first_answer(storage: Storage, run: Run, call_id: str) -> Answered | None:
    def is_about_it(record: Record) -> bool:
        return isinstance(record, Answered | ApprovalRequested) and record.id == call_id

    run, unread = await read_current(storage, run)
    for record in unread:
        if isinstance(record, Answered) and is_about_it(record):
            return record
    entry = await last_entry(storage, run, is_about_it)
    if entry is not None and isinstance(entry.record, Answered):
        return entry.record
    return None


def _fate(answer: Answered) -> str:
    if answer.verdict == "expired":
        return "has expired"
    if answer.edits is not None:
        return f"was approved with edits by {answer.by or 'someone'} first"
    if answer.by:
        return f"was {answer.verdict} by {answer.by} first"
    return f"was {answer.verdict} first"
