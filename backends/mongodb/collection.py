"""The few things that this backend asks of a collection, in the terms that both drivers share."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, cast

from pymongo import ReturnDocument, UpdateOne
from pymongo.errors import BulkWriteError

from backends.mongodb.errors import DUPLICATE_KEY
from backends.mongodb.requests import Requests

Document = dict[str, Any]


class Update(NamedTuple):
    where: Document
    change: Document | list[Document]


class Collection:
    def __init__(self, driver: Any, requests: Requests) -> None:
        self.driver = driver
        self._send = requests.send

    async def find(
        self, where: Document, fields: Document | None = None, **options: Any
    ) -> list[Document]:
        # By default the first reply stops at 101 documents.
        found = await self._send(
            lambda: self.driver.find(where, fields, batch_size=10_000, **options).to_list(None)
        )
        return cast(list[Document], found)

    async def find_one(self, where: Document, fields: Document | None = None) -> Document | None:
        return await self._one(lambda: self.driver.find_one(where, fields))

    async def change(self, update: Update, fields: Document | None = None) -> Document | None:
        """Update one document, and return it as that left it."""
        return await self._one(
            lambda: self.driver.find_one_and_update(
                *update, fields, return_document=ReturnDocument.AFTER
            )
        )

    async def update(self, *updates: Update) -> int:
        """Apply each to one document, in one round trip. Returns how many matched."""
        if len(updates) == 1:
            result = await self._send(lambda: self.driver.update_one(*updates[0]))
        else:
            result = await self._send(
                lambda: self.driver.bulk_write([UpdateOne(*u) for u in updates], ordered=False)
            )
        return int(result.matched_count)

    async def update_all(self, update: Update) -> int:
        return int((await self._send(lambda: self.driver.update_many(*update))).matched_count)

    async def delete_all(self, where: Document) -> None:
        await self._send(lambda: self.driver.delete_many(where))

    async def insert(self, documents: Sequence[Document]) -> None:
        await self._send(lambda: self.driver.insert_many(documents, ordered=False))

    async def write(self, operations: Sequence[object]) -> None:
        """Apply the driver's operations in order."""
        await self._send(lambda: self.driver.bulk_write(operations))

    async def write_unique(self, operations: Sequence[object]) -> tuple[int, set[int]]:
        """Returns how many matched, and the index of each operation that a unique index refused."""

        async def write() -> tuple[int, set[int]]:
            try:
                return (
                    await self.driver.bulk_write(operations, ordered=False)
                ).matched_count, set()
            except BulkWriteError as error:
                refused = error.details["writeErrors"]
                if error.details["writeConcernErrors"] or any(
                    one["code"] != DUPLICATE_KEY for one in refused
                ):
                    error.details["writeErrors"][:] = [
                        one for one in refused if one["code"] != DUPLICATE_KEY
                    ]
                    raise
                return error.details["nMatched"], {one["index"] for one in refused}

        return await self._send(write)

    async def _one(self, request: Callable[[], Awaitable[Document | None]]) -> Document | None:
        return await self._send(request)
