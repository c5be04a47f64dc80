"""Turso's own engine, `tursodb`, as a Hrana server."""

import http.client
import platform
import sys
from contextlib import closing

from conformance.servers import npm
from conformance.servers.server import HOST, CannotStart, Process, Runner, Server

VERSION = "0.7.0"

_BUILDS = {
    ("linux", "x86_64"): "linux-x64-gnu",
    ("linux", "aarch64"): "linux-arm64-gnu",
    ("darwin", "arm64"): "darwin-arm64",
    ("darwin", "x86_64"): "darwin-x64",
}


class Turso(Server):
    """A throwaway `tursodb` server. It has no authentication, and serves one request at a time."""

    @property
    def url(self) -> str:
        # tursodb has no streams, and fails a whole request that asks to close one.
        return f"http://{HOST}:{self.port}?close=0"

    def prepare(self) -> Runner:
        build = _BUILDS.get((sys.platform, platform.machine()))
        if build is None:
            raise CannotStart(
                f"No build of tursodb is known for {sys.platform} on {platform.machine()}."
            )
        program = npm.unpack(f"@tursodatabase/cli-{build}", VERSION) / "tursodb"
        return Process([program, "data.db", "--sync-server", f"{HOST}:{self.port}"], self.directory)

    def is_ready(self) -> bool:
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=2)) as connection:
            connection.request(
                "POST", "/v2/pipeline", b'{"requests": []}', {"Content-Type": "application/json"}
            )
            return connection.getresponse().status == 200
