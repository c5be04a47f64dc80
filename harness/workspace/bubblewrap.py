"""The sandbox behind `sandbox()`: real programs, confined by bubblewrap to a temporary folder.

The worker does not start bubblewrap itself. It starts the script `watchdog`, which enforces the
limits and the lease from outside, and which runs the script `network` if one is wanted.
"""

import asyncio
import json
import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.errors import PossiblyRan
from harness.workspace import network, watchdog
from harness.workspace.folder import Folder
from harness.workspace.output import Clipped
from harness.workspace.protocol import ROOT, File, Finished, Stat
from world import Invalid
from world.limits import check_number

_PYTHON = (sys.executable, "-I", "-S")
_RESOLVER = "/etc/resolv.conf"
_PREFIX = "durable-world-sandbox-"
_SYSTEM = (
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc/alternatives",
    "/etc/ld.so.cache",
)
_FOR_NETWORK = ("/etc/hosts", "/etc/nsswitch.conf", "/etc/ssl/certs", "/etc/pki/tls/certs")
_ENVIRONMENT = {
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    # Python would use stale bytecode after an edit that keeps the size, within the same second.
    "PYTHONDONTWRITEBYTECODE": "1",
}


@dataclass(frozen=True, slots=True)
class Confinement:
    """What a sandbox's commands may reach and use. The fields are the options of `sandbox()`."""

    network: bool | Literal["host"]
    expose: Sequence[str]
    env: Mapping[str, str]
    max_memory: int
    max_processes: int
    max_disk: int

    def __post_init__(self) -> None:
        if not isinstance(self.network, bool) and self.network != "host":
            raise Invalid(f'network= takes False, True or "host", not {self.network!r}.')
        check_number("value of max_memory=", self.max_memory, 1)
        check_number("value of max_processes=", self.max_processes, 2)
        check_number("value of max_disk=", self.max_disk, 1)

    def command(self, home: Path, more: Sequence[str], argv: Sequence[str]) -> list[str]:
        """Return the command that runs `argv` on the files in `home`, with `more` bwrap options."""
        program = shutil.which("bwrap")
        if program is None:
            raise Invalid(
                "sandbox() needs bubblewrap, on Linux, and never runs commands without it. "
                "Install it, as with `apt install bubblewrap`, or use virtual()."
            )
        options = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        options += ["--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        for path in _SYSTEM:
            options += "--ro-bind-try", path, path
        if self.network:
            for path in _FOR_NETWORK:
                options += "--ro-bind-try", path, path
        if self.network == "host":
            options += "--share-net", "--ro-bind-try", _RESOLVER, _RESOLVER
        for path in self.expose:
            options += "--ro-bind", path, path
        if self.network is True:
            options += "--ro-bind", str(home / "resolv.conf"), _RESOLVER
        for name, value in {**_ENVIRONMENT, **self.env}.items():
            options += "--setenv", name, value
        options += "--bind", str(home / "workspace"), ROOT, *more
        return [program, *options, "--remount-ro", "/", "--chdir", ROOT, "--", *argv]

    def plan(self, home: Path, deadline_pipe: int, deadline: float) -> watchdog.Plan:
        """Return the watchdog's instructions for one command."""
        connect = []
        if self.network is True:
            connect = [*_PYTHON, network.__file__, *map(_network_program, network.PROGRAMS)]
        limits = self.max_memory, self.max_processes, self.max_disk
        return watchdog.Plan(deadline_pipe, deadline, *limits, str(home), connect)


def _network_program(name: str) -> str:
    # Some systems keep `ip` where only root's PATH looks.
    program = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if program is None:
        raise Invalid(
            f"sandbox(network=True) needs {name}, to keep commands from this host's loopback and "
            f"link-local addresses. Install it, as with `apt install {network.PROGRAMS[name]}`. "
            'Only if commands may reach those too, pass network="host".'
        )
    return program


class Bubblewrap:
    """A `Sandbox` that runs real programs under bubblewrap, on a temporary folder of the host.

    If the worker is killed, its programs end too. The folder stays until a worker next starts.
    """

    def __init__(self, confinement: Confinement) -> None:
        _require_linux()
        import fcntl  # Only POSIX has it, and this module must import anywhere.

        self._confinement = confinement
        self.home = Path(tempfile.mkdtemp(prefix=_PREFIX))
        # The lock is held while the folder is in use, so an unlocked folder is an abandoned one.
        self._lock = os.open(self.home, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        (self.home / "workspace").mkdir()
        self._folder = Folder(self.home / "workspace", is_ours=True)
        if confinement.network is True:
            (self.home / "resolv.conf").write_text(network.resolver_settings())

    async def run(
        self, command: str, *, timeout: float, max_output: int, alive_until: Callable[[], float]
    ) -> Finished:
        output = Clipped(max_output)
        async with self.process(["/bin/bash", "-c", command], alive_until) as process:
            assert process.stdin is not None and process.stdout is not None
            process.stdin.close()
            try:
                async with asyncio.timeout(timeout):
                    while not process.stdout.at_eof():
                        output.add(await process.stdout.read(2**16))
                        await asyncio.sleep(0)
                    await process.wait()
            except TimeoutError:
                return Finished(None, str(output))
        if self.ended_with_lease(process):
            raise PossiblyRan("it was stopped, as its worker could not renew its lease")
        return Finished(process.returncode, str(output))

    @asynccontextmanager
    async def process(
        self,
        argv: Sequence[str],
        alive_until: Callable[[], float],
        options: Sequence[str] = (),
        errors: int = asyncio.subprocess.STDOUT,
    ) -> AsyncIterator[asyncio.subprocess.Process]:
        """Start a confined program, with more bubblewrap `options` and its stderr sent to `errors`.

        The program and all that it starts are killed when the block ends, or when the lease does.
        """
        command = self._confinement.command(self.home, options, argv)
        pipe = asyncio.subprocess.PIPE
        theirs, ours = os.pipe()
        try:
            plan = self._confinement.plan(self.home, theirs, alive_until())
            watched = *_PYTHON, watchdog.__file__, json.dumps(plan), *command
            process = await asyncio.create_subprocess_exec(
                *watched,
                stdin=pipe,
                stdout=pipe,
                stderr=errors,
                pass_fds=[theirs],
                start_new_session=True,
                limit=2**26,
            )
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        sending = asyncio.create_task(_send_deadlines(ours, alive_until))
        try:
            yield process
        finally:
            sending.cancel()
            os.close(ours)
            # The pipes close when the last process inside has gone.
            await process.communicate()

    @staticmethod
    def ended_with_lease(process: asyncio.subprocess.Process) -> bool:
        """Return whether a program from `process` was killed because its lease ran out."""
        return process.returncode == watchdog.LEASE_ENDED

    async def scan(self, skip: Callable[[str, bool], bool]) -> Mapping[str, Stat]:
        return await asyncio.to_thread(self._folder.scan, skip)

    async def read(self, path: str, limit: int) -> File | None:
        return await asyncio.to_thread(self._folder.read, path, limit)

    async def write(self, changes: Mapping[str, File | None]) -> None:
        await asyncio.to_thread(self._folder.write, changes)

    async def close(self) -> None:
        try:
            await asyncio.to_thread(_remove, self.home)
        finally:
            os.close(self._lock)


async def check(confinement: Confinement) -> None:
    """Raise `Invalid` if programs cannot be confined here, and remove killed workers' folders."""
    _require_linux()
    await asyncio.to_thread(_remove_abandoned)
    box = Bubblewrap(confinement)
    try:
        finished = await box.run("true", timeout=60, max_output=1000, alive_until=lambda: 1e18)
    finally:
        await box.close()
    if finished.exit_code != 0:
        raise Invalid(
            f"bubblewrap cannot confine a command here: {finished.output.strip()} It needs user "
            "namespaces, which a container or AppArmor may forbid, each path in expose=, and for "
            "network=True the use of /dev/net/tun. Allow them, or use virtual()."
        )


def _require_linux() -> None:
    if sys.platform != "linux":
        raise Invalid(
            "sandbox(), and the agents that run in it, need bubblewrap, which only Linux has. "
            "Use virtual(), or run the worker on Linux or in WSL."
        )


async def _send_deadlines(pipe: int, alive_until: Callable[[], float]) -> None:
    """Keep telling the watchdog when the lease ends. It kills the sandbox at that time."""
    os.set_blocking(pipe, False)
    while True:
        with suppress(OSError):
            os.write(pipe, f"{alive_until()}\n".encode())
        await asyncio.sleep(0.05)


def _remove(home: Path) -> None:
    # A scan gives back the permissions that a command may have taken away.
    with suppress(OSError):
        Folder(home, is_ours=True).scan(lambda path, is_folder: False)
    shutil.rmtree(home, ignore_errors=True)


def _remove_abandoned() -> None:
    import fcntl

    for workspace in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/workspace"):
        with suppress(OSError):
            lock = os.open(workspace.parent, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(lock).st_uid == os.geteuid():
                    _remove(workspace.parent)
            finally:
                os.close(lock)
