"""The query for a page of runs, whose cost must not grow with the runs that it leaves out."""

from backends import paging
from backends.postgres.wire import as_json
from world import RunQuery

_ALL_PAIRS = """
    WITH RECURSIVE pairs AS (
        (SELECT status, definition FROM {schema}.runs WHERE status <> ''
            ORDER BY status, definition LIMIT 1)
        UNION ALL
        SELECT next.* FROM pairs, LATERAL (
            SELECT status, definition FROM {schema}.runs
            WHERE status <> '' AND (status, definition) > (pairs.status, pairs.definition)
            ORDER BY status, definition LIMIT 1
        ) next
    )
    SELECT * FROM pairs WHERE {filters}
"""
"""The statuses and definitions that occur together, found with one descent of the index each."""

_GIVEN_PAIRS = """
    SELECT DISTINCT status, definition
    FROM unnest({statuses}::text[]) status, unnest({definitions}::text[]) definition
"""
_HIGHEST_NUMBER = 2**62


class _Arguments(list[object]):
    """The arguments of one query."""

    def add(self, value: object) -> str:
        """Take a value, and return its placeholder."""
        self.append(value)
        return f"${len(self)}"


def page_query(schema: str, query: RunQuery, has_index: bool) -> tuple[str, list[object]]:
    """Return the SQL and the arguments. `has_index` says whether `runs_by_status` exists."""
    arguments = _Arguments([query.limit + 1])
    direction = "ASC"
    if query.newest_first:
        direction = "DESC"
    names_any = query.statuses is not None or query.definitions is not None
    if has_index and names_any and not query.labels and query.parent_uid is None:
        page = _merged_page(schema, query, direction, arguments)
    else:
        page = _filtered_page(schema, query, direction, arguments)
    sql = f"SELECT number, {schema}.describe(r) FROM ({page}) page ORDER BY number {direction}"
    return sql, arguments


def _filtered_page(schema: str, query: RunQuery, direction: str, arguments: _Arguments) -> str:
    """Name only the filters in use, and leave it to the planner to pick an index for them."""
    conditions = ["NOT deleted", *_by_name(query, arguments), *_by_time(query, arguments)]
    cursor = paging.cursor_ordinal(query)
    if cursor is not None and query.newest_first:
        conditions.append(f"number < {arguments.add(cursor)}")
    elif cursor is not None:
        conditions.append(f"number > {arguments.add(cursor)}")
    if query.parent_uid is not None:
        conditions.append(f"parent_uid = {arguments.add(query.parent_uid)}")
    if query.labels:
        labels = arguments.add(as_json(dict(query.labels)))
        conditions.append(f"labels <> '{{}}' AND labels @> {labels}::text::jsonb")
    return (
        f"SELECT number, r FROM {schema}.runs r WHERE {' AND '.join(conditions)} "
        f"ORDER BY number {direction} LIMIT $1"
    )


def _merged_page(schema: str, query: RunQuery, direction: str, arguments: _Arguments) -> str:
    """Take a page for each pair of a status and a definition from the index, and merge them."""
    if query.statuses is not None and query.definitions is not None:
        pairs = _GIVEN_PAIRS.format(
            statuses=arguments.add(list(query.statuses)),
            definitions=arguments.add(list(query.definitions)),
        )
    else:
        pairs = _ALL_PAIRS.format(schema=schema, filters=" AND ".join(_by_name(query, arguments)))
    past, within, start = ">", "<=", 0
    if query.newest_first:
        past, within, start = "<", ">=", _HIGHEST_NUMBER
    cursor = paging.cursor_ordinal(query)
    if cursor is not None:
        start = cursor
    # If the definition were tested for equality, the primary key would give the order too. The
    # planner would take it whenever most runs are alike, and walk all of them for a rare pair.
    conditions = [
        "status <> '' AND status = pair.status AND NOT deleted",
        f"(definition, number) {past} (pair.definition, {arguments.add(start)}::bigint)",
        f"definition {within} pair.definition",
        *_by_time(query, arguments),
    ]
    numbers = f"""
        SELECT found.number FROM ({pairs}) pair, LATERAL (
            SELECT number FROM {schema}.runs WHERE {" AND ".join(conditions)}
            ORDER BY definition {direction}, number {direction} LIMIT $1
        ) found
        ORDER BY found.number {direction} LIMIT $1
    """
    return f"SELECT number, r FROM {schema}.runs r WHERE number = ANY (ARRAY({numbers}))"


def _by_name(query: RunQuery, arguments: _Arguments) -> list[str]:
    filters = {"definition": query.definitions, "status": query.statuses}
    return [
        f"{column} = ANY ({arguments.add(list(names))}::text[])"
        for column, names in filters.items()
        if names is not None
    ]


def _by_time(query: RunQuery, arguments: _Arguments) -> list[str]:
    filters = {"created_at": query.created_before, "updated_at": query.updated_before}
    return [
        f"{column} < {arguments.add(time)}" for column, time in filters.items() if time is not None
    ]
