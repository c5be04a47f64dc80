"""A server as a Docker container. Testcontainers' reaper removes it if the test process dies."""

import functools
import importlib
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from conformance.servers.errors import CannotStart
from conformance.servers.server import HOST


@functools.cache
def docker_answers() -> bool:
    """Only an engine on this machine counts, as the server must be on our loopback."""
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
