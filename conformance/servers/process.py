"""A server as a local process, under a keeper that outlives the test process just long enough to
end it.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from conformance.servers import account, keeper
from conformance.servers.errors import CannotStart

# The developer's own PGPORT, locale and the like must not reach a test server.
_ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LC_ALL": "C"}


def run(command: Sequence[str | Path], directory: Path) -> None:
    """Run a set-up command as the server's user."""
    try:
        done = subprocess.run(
            command,
            cwd=directory,
            env=_ENVIRONMENT,
            capture_output=True,
            text=True,
            **account.popen_arguments(),
        )
    except OSError as error:
        raise CannotStart(
            f"Cannot run {command[0]} as the server's user: {error.strerror}."
        ) from None
    if done.returncode:
        raise CannotStart(f"{command[0]} failed:\n{done.stderr[-2000:]}")


class Process:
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
            **account.popen_arguments(),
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
