"""The life of a test server, and the two ways to run one: as a process or in a container.

Databases refuse to run as root, so when the tests run as root, a local server runs as `nobody`.
"""

import functools
import importlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from conformance.servers import keeper

HOST = "127.0.0.1"
START_SECONDS = 60

# The developer's own PGPORT, locale and the like must not reach a test server.
_ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LC_ALL": "C"}


class CannotStart(Exception):
    """A test server cannot be installed or started on this machine."""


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
    def url(self) -> str:
        """The URL to connect to, with the password if the server has one."""

    @abstractmethod
    def prepare(self) -> Runner:
        """Install the server, set up `directory`, and say how to run it on `port`."""

    @abstractmethod
    def is_ready(self) -> bool:
        """Return whether the server takes requests. Raising `OSError` counts as no."""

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
            self.directory = make_directory(type(self).__name__.lower())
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


AnyServer = TypeVar("AnyServer", bound=Server)


@contextmanager
def running(server: AnyServer) -> Iterator[AnyServer]:
    """Enter a server in a pytest fixture, and skip the test if the server cannot start.

    In CI it raises instead, because a skip would pass unnoticed there.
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


def run_as_server(command: Sequence[str | Path], directory: Path) -> None:
    """Run a set-up command as the server's user."""
    try:
        done = subprocess.run(
            command,
            cwd=directory,
            env=_ENVIRONMENT,
            capture_output=True,
            text=True,
            **user_arguments(),
        )
    except OSError as error:
        raise CannotStart(
            f"Cannot run {command[0]} as the server's user: {error.strerror}."
        ) from None
    if done.returncode:
        raise CannotStart(f"{command[0]} failed:\n{done.stderr[-2000:]}")


class Process:
    """Runs a server as a local process.

    The server is started by the script `keeper`, which outlives the test process just long enough
    to end the server.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        directory: Path,
        *,
        environment: Mapping[str, str] | None = None,
        stop_signal: int = signal.SIGTERM,
    ) -> None:
        popen = {
            "cwd": str(directory),
            "env": {**_ENVIRONMENT, **(environment or {})},
            **user_arguments(),
        }
        self._settings = json.dumps(
            {"command": list(map(str, command)), "popen": popen, "stop_signal": stop_signal}
        )
        self._log = directory / "server.log"
        self._keeper: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self.close()
        with self._log.open("ab") as log:
            # In a session of its own, the keeper is spared by a signal to the tests' process group.
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        assert self._keeper.stdin is not None
        self._keeper.stdin.write(f"{self._settings}\n".encode())

    def is_running(self) -> bool:
        return self._keeper is not None and self._keeper.poll() is None

    def kill(self) -> None:
        self._end(b"kill\n")

    def close(self) -> None:
        self._end(b"stop\n")

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def _end(self, order: bytes) -> None:
        if self._keeper is not None:
            self._keeper.communicate(order)
            self._keeper = None


@functools.cache
def docker_answers() -> bool:
    """Return whether Docker runs on this machine. A remote engine is not on our loopback."""
    address = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    if (
        os.environ.get("DURABLE_WORLD_NO_DOCKER")
        or not Path(address.removeprefix("unix://")).is_socket()
    ):
        return False
    try:
        with closing(importlib.import_module("docker").from_env(timeout=3)) as client:
            return bool(client.ping())
    except Exception:
        return False


class Container:
    """Runs a server in Docker. Testcontainers' reaper removes it if the test process dies."""

    def __init__(
        self,
        image: str,
        command: Sequence[str],
        *,
        environment: Mapping[str, str],
        inner_port: int,
        port: int,
    ) -> None:
        from testcontainers.core.container import DockerContainer

        container: Any = DockerContainer(image, env=dict(environment)).with_command(list(command))
        # A port that Docker chose would change at each start.
        container.ports[f"{inner_port}/tcp"] = (HOST, port)
        self._container = container
        self._created: Any = None

    def start(self) -> None:
        try:
            if self._created is None:
                self._created = self._container.start().get_wrapped_container()
            else:
                self._created.start()
        except Exception as error:
            raise CannotStart(
                f"Docker failed: {error}. Set DURABLE_WORLD_NO_DOCKER=1 to do without it."
            ) from error

    def is_running(self) -> bool:
        if self._created is None:
            return False
        self._created.reload()
        return bool(self._created.status == "running")

    def kill(self) -> None:
        if self.is_running():
            self._created.kill()
            self._created.wait()

    def close(self) -> None:
        self._container.stop()

    def log(self) -> str:
        return str(self._created.logs().decode(errors="replace"))


def is_root() -> bool:
    return os.geteuid() == 0


def user_arguments() -> dict[str, Any]:
    """Return the arguments of `Popen` that run a program as the server's user."""
    if not is_root():
        return {}
    import pwd  # Only POSIX has it, and this module must import anywhere.

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def make_directory(name: str) -> Path:
    parent = None
    if is_root():  # Root's TMPDIR may lie in its home, which is closed to others.
        parent = "/tmp"
    directory = Path(tempfile.mkdtemp(prefix=f"durable-world-{name}-", dir=parent))
    _hand_over(directory)
    return directory


def write_file(path: Path, text: str) -> Path:
    path.write_text(text)
    _hand_over(path)
    return path


def _hand_over(path: Path) -> None:
    account = user_arguments()
    if account:
        os.chown(path, account["user"], account["group"])
