"""How a run is found by its uid, and read from its row."""

from backends.turso.transport import Columns, Row
from world import Corrupt, Parent, Run

SALT_BYTES = 10

RUN = """
    @runs.number, @runs.salt, @runs.id, @runs.definition, @runs.status, @runs.parent, @runs.parent_salt,
    @runs.parent_seq, @runs.created_at, @runs.updated_at, @runs.last_seq, @runs.inbox_length, @runs.acknowledged,
    @runs.token, @runs.held, @runs.due_at, @runs.deleted,
    (SELECT group_concat(l.name || char(31) || l.value, char(31)) FROM @labels l WHERE l.run = @runs.number),
    (SELECT group_concat(s.name || char(31) || s.length, char(31)) FROM @streams s WHERE s.run = @runs.number)
"""
"""What `run_from` reads. No name holds a control character, so one can separate them."""
RUN_COLUMNS: Columns = (
    *(int, str, str, str, str, int | None, str | None),
    *(int | None, int, int, int, int, int),
    *(int, int, int | None, int),
    *(str | None, str | None),
)

IS_RUN = "number = :number AND salt = :salt"
IS_LIVE = f"{IS_RUN} AND deleted = 0"
IS_HELD = f"{IS_RUN} AND held = 1 AND token = :token"
HELD_BY_GIVEN = (
    "@runs.number = given.run AND @runs.salt = given.run_salt AND held = 1 AND @runs.token = "
    "given.lease"
)


def split(uid: str) -> tuple[int, str]:
    """The run's number and salt.

    The salt is random, so a uid means nothing in another namespace or database.
    """
    return int(uid[2 * SALT_BYTES :], 16), uid[: 2 * SALT_BYTES]


def uid_of(number: int, salt: str) -> str:
    return f"{salt}{number:012x}"


def run_from(row: Row) -> Run:
    (
        number,
        salt,
        id,
        definition,
        status,
        parent,
        parent_salt,
        parent_seq,
        created_at,
        updated_at,
    ) = row[:10]
    last_seq, inbox_length, acknowledged, token, held, due_at, deleted, labels, streams = row[10:]
    try:
        return Run(
            id=id,
            uid=uid_of(number, salt),
            definition=definition,
            status=status,
            labels=_pairs(labels),
            parent=None if parent is None else Parent(uid_of(parent, parent_salt), parent_seq),
            created_at=created_at,
            updated_at=updated_at,
            last_seq=last_seq,
            streams={name: int(length) for name, length in _pairs(streams).items()},
            inbox_length=inbox_length,
            acknowledged=acknowledged,
            token=token,
            held=bool(held),
            due_at=due_at,
            deleted=bool(deleted),
        )
    except ValueError:
        raise Corrupt(
            f"The record of the run {id!r} is damaged. Inspect its labels and streams."
        ) from None


def _pairs(joined: str | None) -> dict[str, str]:
    items = joined.split("\x1f") if joined else []
    return dict(zip(items[::2], items[1::2], strict=True))
