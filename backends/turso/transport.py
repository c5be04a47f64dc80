"""All that the backend asks of a database: run these statements as one transaction."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import UnionType
from typing import Any, NamedTuple

from backends.turso.errors import Errors

Value = int | str | bytes | None
Row = tuple[Any, ...]
Columns = tuple[type | UnionType, ...]


class Statement(NamedTuple):
    sql: str
    arguments: Sequence[Value] = ()
    columns: Columns = ()
    """The types in each row that it returns."""

    def fits(self, row: Row) -> bool:
        return len(row) == len(self.columns) and all(map(isinstance, row, self.columns))


class Transport(ABC):
    """Raises the contract's errors only, and sends nothing twice."""

    errors: Errors

    reply_bytes: int | None = None
    """How many bytes of payloads one reply may hold, if there is a limit."""

    @abstractmethod
    async def open(self) -> None:
        """May be called again after `Busy`. `close` follows even if it fails."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def run(self, statements: Sequence[Statement], *, write: bool) -> Sequence[Sequence[Row]]:
        """The rows of each statement. They see one snapshot, and commit together or not at all."""
