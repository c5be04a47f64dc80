"""Listing runs through the index that leads to the fewest runs that do not match."""

from bson import DatetimeMS

from backends import paging
from backends.mongodb import pieces
from backends.mongodb.client import Document
from backends.mongodb.documents import LIVE, RECORD, label_list
from backends.mongodb.namespace import Namespace
from world import RunPage, RunQuery

COMMON = 1000
"""A label that this many runs have is common, and its runs are counted no further."""
_MOST_RANGES = 200
"""The server merges up to this many ranges of an index in order. With more, it sorts them whole."""


async def list_runs(namespace: Namespace, query: RunQuery) -> RunPage:
    where = {"ns": namespace.name, "state": LIVE, **_filters(query)}
    direction, past = 1, "$gt"
    if query.newest_first:
        direction, past = -1, "$lt"
    last = paging.cursor_ordinal(query)
    if last is not None:
        where["ordinal"] = {past: last}
    index = _index_for(namespace, query)
    if query.labels:
        labels = label_list(query.labels)
        if index == "labels":
            labels = await _rare_first(namespace, labels)
        where["labels"] = {"$all": labels}
    found = await namespace.runs.find(
        where, RECORD, sort=[("ordinal", direction)], limit=query.limit + 1, hint=index
    )
    matches = [(int(each["ordinal"]), await pieces.describe(namespace, each)) for each in found]
    return paging.page(query, matches)


async def _rare_first(namespace: Namespace, labels: list[str]) -> list[str]:
    """Put a label that few runs have first, because the server looks up only the first label."""
    rare = labels[-1]
    for label in labels[:-1]:
        where = {"ns": namespace.name, "state": LIVE, "labels": label}
        if await namespace.runs.count(where, "labels", COMMON) < COMMON:
            rare = label
            break
    return [rare, *(label for label in labels if label != rare)]


def _filters(query: RunQuery) -> Document:
    filters: Document = {}
    if query.definitions is not None:
        filters["definition"] = {"$in": list(query.definitions)}
    if query.statuses is not None:
        filters["status"] = {"$in": list(query.statuses)}
    if query.parent_uid is not None:
        filters["parent_uid"] = query.parent_uid
    if query.created_before is not None:
        filters["created_at"] = {"$lt": query.created_before}
    if query.updated_before is not None:
        filters["updated_at"] = {"$lt": DatetimeMS(query.updated_before)}
    return filters


def _index_for(namespace: Namespace, query: RunQuery) -> str:
    """Return the name of an index in the order of creation, so that the server never sorts."""
    if query.parent_uid:
        return "forks"
    if query.labels:
        return "labels"
    if not namespace.has_filter_indexes:
        return "order"
    definitions, statuses = len(query.definitions or ()), len(query.statuses or ())
    for index, ranges in (
        ("definition_status", definitions * statuses),
        ("status", statuses),
        ("definition", definitions),
    ):
        if 0 < ranges <= _MOST_RANGES:
            return index
    return "order"
