"""The query for a page of runs.

It holds only the filters in use, so that the planner can pick an index for them.
"""

from backends import paging
from backends.postgres.wire import as_json
from world import RunQuery


def list_query(schema: str, query: RunQuery) -> tuple[str, list[object]]:
    filters = {
        "number < $" if query.newest_first else "number > $": paging.cursor_ordinal(query),
        "definition = ANY ($::text[])": None
        if query.definitions is None
        else list(query.definitions),
        "status = ANY ($::text[])": None if query.statuses is None else list(query.statuses),
        "labels <> '{}' AND labels @> $::text::jsonb": as_json(dict(query.labels))
        if query.labels
        else None,
        "parent_uid = $": query.parent_uid,
        "created_at < $": query.created_before,
        "updated_at < $": query.updated_before,
    }
    conditions = ["NOT deleted"]
    arguments: list[object] = [query.limit + 1]
    for condition, argument in filters.items():
        if argument is not None:
            arguments.append(argument)
            conditions.append(condition.replace("$", f"${len(arguments)}"))
    order = "number DESC" if query.newest_first else "number"
    page = (
        f"SELECT number, r FROM {schema}.runs r WHERE {' AND '.join(conditions)} ORDER BY {order} "
        "LIMIT $1"
    )
    return f"SELECT number, {schema}.describe(r) FROM ({page}) page ORDER BY {order}", arguments
