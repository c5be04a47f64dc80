"""A script that starts bubblewrap, and kills the sandbox at a deadline or at a limit.

The worker keeps moving the deadline, through a pipe, while it holds the run's lease. So the sandbox
ends even if the worker is frozen. Its program does not start until the limits and the network are
in place.

Memory, processes and disk are measured from outside, because the kernel has no limit that every
worker can set: a cgroup must be delegated, root is exempt from the limit on processes, and a limit
on address space breaks JavaScript engines, which reserve far more than they use.

The script imports only the standard library.
"""

import json
import os
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

LEASE_ENDED = 113
STOPPED = 137
"""The status that a shell reports for a process that got SIGKILL."""

_MEASURE_EVERY = 0.05


class Plan(NamedTuple):
    """The deadline and limits for one sandbox. The script's first argument is this, as JSON."""

    deadline_pipe: int
    """The descriptor on which the worker sends each new deadline, one to a line."""
    deadline: float
    """The first deadline, by `time.monotonic`."""
    max_memory: int
    max_processes: int
    max_disk: int
    folder: str
    """The folder of the host that holds all that the sandbox can write to disk."""
    connect: list[str]
    """The command that connects the sandbox, given its process id, or empty if none does."""


class LeaseEnded(Exception):
    """The deadline passed."""


class Dismissed(Exception):
    """The worker closed its pipe, because it is done with the program or has died."""


class Stop(Exception):
    """The sandbox must not go on. The message is added to its output."""


class Lease:
    """Follows the deadlines that the worker sends. A wait past the last raises `LeaseEnded`."""

    def __init__(self, pipe: int, deadline: float) -> None:
        self._pipe = pipe
        self._deadline = deadline

    def wait(self, seconds: float, *others: int) -> bool:
        """Wait at most this long, and return whether one of the other descriptors is readable."""
        readable = select.select([self._pipe, *others], [], [], seconds)[0]
        if self._pipe in readable:
            deadlines = os.read(self._pipe, 65536).split()
            if not deadlines:
                raise Dismissed
            self._deadline = float(deadlines[-1])
        if time.monotonic() > self._deadline:
            raise LeaseEnded
        return any(other in readable for other in others)

    def read(self, pipe: int) -> bytes:
        while not self.wait(0.02, pipe):
            pass
        return os.read(pipe, 65536)


class Usage:
    """Measures a sandbox's processes and memory through its own /proc."""

    def __init__(self, root: Path, plan: Plan) -> None:
        self._root = root
        self._plan = plan

    def is_visible(self) -> bool:
        """Return whether bubblewrap has built the sandbox's root. Until then it is the host's."""
        try:
            return (self._root / "proc").stat().st_dev != Path("/proc").stat().st_dev
        except (FileNotFoundError, ProcessLookupError):
            return False

    def check(self) -> None:
        """Raise `Stop` if the sandbox has too many processes or uses too much memory."""
        processes = list((self._root / "proc").glob("[0-9]*"))
        self._check_tasks(len(processes))
        statuses = {process: _numbers(process / "status") for process in processes}
        self._check_tasks(sum(status.get("Threads", 0) for status in statuses.values()))
        if self._memory(statuses, is_exact=False) <= self._plan.max_memory:
            return
        # The quick sum counts a page once for each process that shares it, as after a fork.
        if self._memory(statuses, is_exact=True) > self._plan.max_memory:
            limit = f"{self._plan.max_memory} bytes of memory"
            raise Stop(f"it passed its limit of {limit}, which includes the files in /tmp")

    def _check_tasks(self, count: int) -> None:
        if count > self._plan.max_processes:
            raise Stop(f"it passed its limit of {self._plan.max_processes} processes and threads")

    def _memory(self, statuses: dict[Path, dict[str, int]], *, is_exact: bool) -> int:
        private = 0
        shared = 0
        for process, status in statuses.items():
            shares: dict[str, int] = {}
            if is_exact:
                shares = _numbers(process / "smaps_rollup")
            private += shares.get("Pss_Anon", status.get("RssAnon", 0))
            private += shares.get("SwapPss", status.get("VmSwap", 0))
            shared += shares.get("Pss_Shmem", status.get("RssShmem", 0))
        in_files = 0
        for mount in ("tmp", "dev"):
            usage = os.statvfs(self._root / mount)
            in_files += (usage.f_blocks - usage.f_bfree) * usage.f_frsize
        # A mapped file of /dev/shm is in both figures.
        return private * 1024 + max(shared * 1024, in_files)


class Disk:
    """Measures the sandbox's folder, which is slow, only when its file system has filled up."""

    def __init__(self, plan: Plan, stack: ExitStack) -> None:
        self._plan = plan
        self._most_free = self._free()
        self._measuring: subprocess.Popen[bytes] | None = None
        stack.callback(self._abandon)

    def check(self) -> None:
        """Start or finish a measurement without waiting. Raises `Stop` over the limit."""
        if self._measuring is None:
            free = self._free()
            self._most_free = max(self._most_free, free)
            if self._most_free - free > self._plan.max_disk / 20:
                self._most_free = free
                self._measuring = subprocess.Popen(
                    ["du", "-sk", self._plan.folder],
                    env={},
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
        elif self._measuring.poll() is not None:
            kilobytes = int(self._measuring.communicate()[0].split()[0])
            self._measuring = None
            if kilobytes * 1024 > self._plan.max_disk:
                raise Stop(f"its files passed the limit of {self._plan.max_disk} bytes of disk")

    def _free(self) -> int:
        usage = os.statvfs(self._plan.folder)
        return usage.f_bfree * usage.f_frsize

    def _abandon(self) -> None:
        if self._measuring is not None:
            _kill(self._measuring)


def main(plan: Plan, command: list[str]) -> int:
    """Run the command and return its exit code, or `LEASE_ENDED` or `STOPPED` if it was killed."""
    try:
        with ExitStack() as stack:
            exit_code = _supervise(plan, command, stack)
    except LeaseEnded:
        return LEASE_ENDED
    except Dismissed:
        return STOPPED
    except (Stop, OSError) as reason:
        print(f"\n[The sandbox was stopped: {reason}.]", file=sys.stderr)
        return STOPPED
    if exit_code == LEASE_ENDED or exit_code < 0:
        return 1
    return exit_code


def _supervise(plan: Plan, command: list[str], stack: ExitStack) -> int:
    """Start the sandbox, and watch it until it ends. `stack` gets all that must be killed."""
    lease = Lease(plan.deadline_pipe, plan.deadline)
    disk = Disk(plan, stack)
    info, their_info = os.pipe()
    # bubblewrap holds the program back until a byte is written to the gate.
    their_gate, gate = os.pipe()
    options = ["--info-fd", str(their_info), "--block-fd", str(their_gate)]
    command = [command[0], *options, *command[1:]]
    bubblewrap = subprocess.Popen(command, env={}, pass_fds=[their_info, their_gate])
    stack.callback(_kill, bubblewrap)
    os.close(their_info)
    # The worker must see the program's own end of its input close.
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)

    pid = _first_process(info)
    if pid is None:
        return bubblewrap.wait()
    stack.callback(_kill_sandbox, bubblewrap, pid)
    usage = Usage(Path(f"/proc/{pid}/root"), plan)
    while not usage.is_visible():
        if bubblewrap.poll() is not None:
            return bubblewrap.returncode
        lease.wait(0.001)
    _set_kernel_limits(pid, plan)
    if plan.connect:
        _connect([*plan.connect, str(pid)], lease, stack)
    os.write(gate, b"1")

    measured_at = time.monotonic()
    while bubblewrap.poll() is None:
        lease.wait(0.02)
        if time.monotonic() - measured_at > _MEASURE_EVERY:
            measured_at = time.monotonic()
            disk.check()
            _check_unless_ended(usage, bubblewrap)
    return bubblewrap.returncode


def _check_unless_ended(usage: Usage, bubblewrap: subprocess.Popen[bytes]) -> None:
    """Check the limits. A sandbox that cannot be measured is stopped, unless it is ending."""
    try:
        usage.check()
    except (FileNotFoundError, ProcessLookupError):
        return
    except PermissionError:
        try:
            bubblewrap.wait(1)
        except subprocess.TimeoutExpired:
            raise Stop("its use of memory cannot be measured") from None


def _first_process(info: int) -> int | None:
    """Return the id of the sandbox's first process, or None if bubblewrap could not make one."""
    written = b""
    while data := os.read(info, 65536):
        written += data
        with suppress(ValueError):
            return int(json.loads(written)["child-pid"])
    return None


def _set_kernel_limits(pid: int, plan: Plan) -> None:
    """Set what the kernel can enforce between two measurements. Every process inherits it."""
    import resource  # Only POSIX has it, and this module must import anywhere.

    limits = {resource.RLIMIT_FSIZE: plan.max_disk}
    kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    # An older kernel counts all of the user's processes, and not only those of the sandbox.
    if kernel >= (5, 14):
        # One more may start, so that the next measurement stops the sandbox and says why.
        limits[resource.RLIMIT_NPROC] = plan.max_processes + 1
    for kind, limit in limits.items():
        present = resource.prlimit(pid, kind)[0]
        if present == resource.RLIM_INFINITY or limit < present:
            resource.prlimit(pid, kind, (limit, limit))
    # If the host runs out of memory first, the kernel kills in the sandbox and spares the worker.
    with suppress(PermissionError):
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")


def _connect(command: list[str], lease: Lease, stack: ExitStack) -> None:
    """Start the network script, and wait until it reports that the network is ready."""
    errors = stack.enter_context(os.fdopen(os.memfd_create("errors"), "w+b"))
    pipe = subprocess.PIPE
    helper = subprocess.Popen(command, env={}, stdin=pipe, stdout=pipe, stderr=errors)
    stack.callback(_kill, helper)
    assert helper.stdout is not None
    if not lease.read(helper.stdout.fileno()):
        errors.seek(0)
        said = errors.read().decode(errors="replace").strip()
        raise Stop(f"its network could not be set up ({said})")


def _numbers(path: Path) -> dict[str, int]:
    """Return the numeric fields of a file of /proc, or none if it cannot be read any more."""
    try:
        text = path.read_text(errors="replace")
    except OSError:
        return {}
    return {name: int(value) for name, value in re.findall(r"^(\w+):\s+(\d+)", text, re.MULTILINE)}


def _kill_sandbox(bubblewrap: subprocess.Popen[bytes], pid: int) -> None:
    """Kill the first process, which takes all others with it.

    Killing bubblewrap is not enough: a first process that still waits at the gate would outlive it.
    """
    if bubblewrap.poll() is None:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        bubblewrap.wait()


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


if __name__ == "__main__":
    sys.exit(main(Plan(*json.loads(sys.argv[1])), sys.argv[2:]))
