"""SQL templates.

An operation is one batch of statements, fixed before it is sent, so that no lock is held across a
round trip. Hence:

1. Every statement that writes carries the operation's whole condition, and the one that changes
what the condition reads comes last. A refused member of a group matches no row, and so spares its
neighbours. 2. The SQL is what SQLite and tursodb both run: no recursive queries, WITHOUT ROWID
tables or named arguments, and no JSON functions, as tursodb's do not give every name back as it
was. 3. CROSS JOIN fixes the order of a join, and a partial index's condition is spelled out, so no
plan scans a table.

In a template, `@runs` is the namespace's table, and `:name` is an argument.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

from backends.turso.transport import Columns, Statement, Value

NOW = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)"
"""Milliseconds since the epoch, on the database's clock. unixepoch('subsec') would need SQLite
3.42.
"""

_ARGUMENT = re.compile(r":(\w+)")
_ROWS_A_STATEMENT = 250


class Query:
    def __init__(self, template: str, columns: Columns = ()) -> None:
        self._names = _ARGUMENT.findall(template)
        self._sql = " ".join(_ARGUMENT.sub("?", template).split())
        self._columns = columns

    def __call__(self, **arguments: Value) -> list[Statement]:
        return [Statement(self._sql, [arguments[name] for name in self._names], self._columns)]


class GroupQuery:
    """A statement about many rows, which it reads as the table `given`, with the columns that
    `names` lists.

    The sqlite3 module gives up the interpreter's lock at each statement and at each row that it
    returns, and getting it back from a busy event loop is slow. So a group takes few statements,
    and they return few rows.
    """

    def __init__(self, names: str, template: str, columns: Columns = ()) -> None:
        self._names = names
        self._template = " ".join(template.split())
        self._columns = columns

    def __call__(self, rows: Sequence[Sequence[Value]]) -> list[Statement]:
        parts = (
            rows[start : start + _ROWS_A_STATEMENT]
            for start in range(0, len(rows), _ROWS_A_STATEMENT)
        )
        return [
            Statement(
                _expand(self._template, self._names, len(part)),
                [*chain.from_iterable(part)],
                self._columns,
            )
            for part in parts
        ]


def marks(count: int) -> str:
    return ", ".join("?" * count)


@lru_cache(maxsize=512)
def _expand(template: str, names: str, count: int) -> str:
    columns = [f"column{index} AS {name}" for index, name in enumerate(names.split(), 1)]
    rows = ", ".join([f"({marks(len(columns))})"] * count)
    return template.replace(
        "FROM given", f"FROM (SELECT {', '.join(columns)} FROM (VALUES {rows})) given"
    )
