"""Cursors for stores that number their runs in the order of creation."""

import re
from collections.abc import Sequence

from backends.refusals import bad_cursor
from world import Run, RunPage, RunQuery

_CURSOR = re.compile("[0-9]{1,18}")


def cursor_ordinal(query: RunQuery) -> int | None:
    """The number of the last run on the previous page."""
    if query.cursor is None:
        return None
    if not _CURSOR.fullmatch(query.cursor):
        raise bad_cursor(query.cursor)
    return int(query.cursor)


def page(query: RunQuery, matches: Sequence[tuple[int, Run]]) -> RunPage:
    """Make a page of up to `query.limit + 1` numbered runs.

    The extra one only shows that more follow.
    """
    shown = matches[: query.limit]
    return RunPage(
        [run for _, run in shown], str(shown[-1][0]) if len(matches) > query.limit else None
    )
