"""The life of a test server, whichever database it is and however it runs."""

import shutil
import socket
import sys
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol, Self

from conformance.servers import account
from conformance.servers.errors import CannotStart

HOST = "127.0.0.1"
START_SECONDS = 60


class Runner(Protocol):
    """Runs a server as a local process or as a container."""

    def start(self) -> None: ...

    def is_running(self) -> bool: ...

    def kill(self) -> None: ...

    def close(self) -> None: ...

    def log(self) -> str: ...


class Server(ABC):
    """A server on a free loopback port.

    Entering starts it with no data; leaving stops it and removes the data.
    """

    port: int
    directory: Path
    _runner: Runner

    @property
    @abstractmethod
    def url(self) -> str: ...

    @abstractmethod
    def prepare(self) -> Runner:
        """Install the server, set up `directory`, and say how to run it on `port`."""

    @abstractmethod
    def is_ready(self) -> bool:
        """Whether it takes requests. `OSError` counts as no."""

    def start(self) -> None:
        """Start again after `kill`, on the same port and data, and wait until it takes requests."""
        if not self._runner.is_running():
            self._runner.start()
        deadline = time.monotonic() + START_SECONDS
        while not self._answers():
            if not self._runner.is_running() or time.monotonic() > deadline:
                raise CannotStart(
                    f"{type(self).__name__} did not start. Its log "
                    f"ends:\n{self._runner.log()[-2000:]}"
                )
            time.sleep(0.02)

    def kill(self) -> None:
        """SIGKILL every process of the server, and wait until they are gone."""
        self._runner.kill()

    def _answers(self) -> bool:
        try:
            return self.is_ready()
        except OSError:
            return False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.directory = account.make_directory(type(self).__name__.lower())
            stack.callback(shutil.rmtree, self.directory, ignore_errors=True)
            self.port = _reserve_port(stack)
            self._runner = self.prepare()
            stack.callback(self._runner.close)
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()


def _reserve_port(stack: ExitStack) -> int:
    reservation = stack.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((HOST, 0))
    port: int = reservation.getsockname()[1]
    # Linux lets the server bind beside a socket that does not listen, and gives the port to nobody
    # else meanwhile.
    if sys.platform != "linux":
        reservation.close()
    return port
