"""What a pytest fixture does about a server that cannot start."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from conformance.servers.errors import CannotStart
from conformance.servers.server import Server

AnyServer = TypeVar("AnyServer", bound=Server)


@contextmanager
def running(server: AnyServer) -> Iterator[AnyServer]:
    """Enter the server.

    If it cannot start, skip the test, except in CI, where a skip would pass unnoticed.
    """
    import pytest

    with ExitStack() as stack:
        try:
            stack.enter_context(server)
        except CannotStart as error:
            if os.environ.get("CI", "").lower() in ("true", "1"):
                raise
            pytest.skip(str(error))
        yield server
