"""The server's settings that a write concern cannot make up for."""

from pymongo.errors import OperationFailure

from backends.mongodb.collection import Document
from backends.mongodb.space import Space


async def warnings(space: Space) -> list[str]:
    found = []
    engine = (await _ask(space, "serverStatus")).get("storageEngine", {})
    if not engine.get("persistent", True):
        found.append(
            f"MongoDB's storage engine is {engine['name']}, so a restart loses everything; use "
            "wiredTiger."
        )
    if (
        not (await _ask(space, "replSetGetConfig"))
        .get("config", {})
        .get("writeConcernMajorityJournalDefault", True)
    ):
        found.append(
            "MongoDB has writeConcernMajorityJournalDefault off, so a crash of most members can "
            "roll back writes that were read as committed; set it to true in the replica set's "
            "configuration."
        )
    return found


async def _ask(space: Space, command: str) -> Document:
    """Empty if the server has no such thing, or the user may not see it."""

    async def ask() -> Document:
        try:
            return dict(await space.database.client.admin.command(command))
        except OperationFailure:
            return {}

    return await space.requests.send(ask)
