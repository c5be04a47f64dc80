"""Cursors for stores that number their runs in the order of creation."""

import re
from collections.abc import Sequence

from backends.refusals import bad_cursor
from world import Run, RunPage, RunQuery

_CURSOR = re.compile("[0-9]{1,18}")


def cursor_ordinal(query: RunQuery) -> int | None:
    """Return the number of the last run on the previous page, or None for the first page.

    Raises `Invalid` for a cursor that `page` cannot have made.
    """
    if query.cursor is None:
        return None
    if not _CURSOR.fullmatch(query.cursor):
        raise bad_cursor(query.cursor)
    return int(query.cursor)


def page(query: RunQuery, matches: Sequence[tuple[int, Run]]) -> RunPage:
    """Make a page from the next `query.limit + 1` matching runs, each paired with its number.

    The extra run is not returned. It only shows that another page follows.
    """
    runs = [run for _, run in matches[: query.limit]]
    if len(matches) <= query.limit:
        return RunPage(runs, None)
    last_number, _ = matches[query.limit - 1]
    return RunPage(runs, str(last_number))
