"""Finding and listing runs."""

from bson import DatetimeMS

from backends import paging
from backends.mongodb.collection import Document
from backends.mongodb.documents import DROPPED, LIVE, RECORD, label_list, run_from
from backends.mongodb.space import Space
from world import Run, RunPage, RunQuery


def with_id(space: Space, id: str) -> Document:
    return {"ns": space.name, "id": id, "state": LIVE}


async def describe(space: Space, document: Document) -> Run:
    """The whole record.

    Shelved streams take a second read, so their lengths may be of a later instant.
    """
    if not document.get("shelf_has_lengths"):
        return run_from(document)
    shelved = await space.pieces.find({"run": document["_id"], "state": {"$lt": DROPPED}})
    return run_from(document, {stream["key"]: stream for stream in shelved})


async def get(space: Space, where: Document) -> Run | None:
    document = await space.runs.find_one(where, RECORD)
    return None if document is None else await describe(space, document)


async def list_runs(space: Space, query: RunQuery) -> RunPage:
    last = paging.cursor_ordinal(query)
    filters = {
        "ordinal": None if last is None else {"$lt" if query.newest_first else "$gt": last},
        "definition": None if query.definitions is None else {"$in": list(query.definitions)},
        "status": None if query.statuses is None else {"$in": list(query.statuses)},
        "labels": {"$all": label_list(query.labels)} if query.labels else None,
        "parent_uid": query.parent_uid,
        "created_at": None if query.created_before is None else {"$lt": query.created_before},
        "updated_at": None
        if query.updated_before is None
        else {"$lt": DatetimeMS(query.updated_before)},
    }
    found = await space.runs.find(
        {
            "ns": space.name,
            "state": LIVE,
            **{name: test for name, test in filters.items() if test is not None},
        },
        RECORD,
        sort=[("ordinal", -1 if query.newest_first else 1)],
        limit=query.limit + 1,
        # Each of these gives the order of creation, so the server never sorts.
        hint="forks" if query.parent_uid else "labels" if query.labels else "order",
    )
    return paging.page(
        query, [(int(document["ordinal"]), await describe(space, document)) for document in found]
    )
