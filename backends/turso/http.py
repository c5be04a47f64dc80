"""A server, through Hrana over HTTP.

A transaction is one request on a stream of its own, so no baton is kept.
"""

import io
from collections.abc import Sequence

import aiohttp

from backends.turso import hrana
from backends.turso.address import ServerAddress
from backends.turso.errors import Errors
from backends.turso.transport import Row, Statement, Transport
from world import Invalid

_CONNECTIONS = 16


class HttpTransport(Transport):
    # sqld refuses to send more than 10 MB unless told otherwise, and base64 adds a third.
    reply_bytes = 6 * 2**20

    def __init__(self, address: ServerAddress) -> None:
        self.errors = Errors(address.url, address.token)
        self._address = address

    async def open(self) -> None:
        headers = {"Content-Type": "application/json"}
        if self._address.token:
            headers["Authorization"] = f"Bearer {self._address.token}"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
            headers=headers,
            timeout=aiohttp.ClientTimeout(total=None),
        )

    async def close(self) -> None:
        await self._session.close()

    async def run(self, statements: Sequence[Statement], *, write: bool) -> Sequence[Sequence[Row]]:
        request = hrana.encode_request(statements, write=write, close=self._address.close_streams)
        # aiohttp sends a file in pieces, so that a large body does not hold up the event loop.
        data = request if len(request) < 2**19 else io.BytesIO(request)
        try:
            async with self._session.post(
                f"{self._address.url}/v2/pipeline", data=data, allow_redirects=False
            ) as reply:
                body = await reply.read()
        except (aiohttp.InvalidURL, UnicodeError):
            raise Invalid(f"Cannot use the address {self._address.url}. Check its host.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise self.errors.from_network(error) from None
        return hrana.parse_reply(reply.status, body, statements, write=write, errors=self.errors)
