"""A script that runs one server, and ends it when the test process asks or dies.

Its input is a pipe from the test process: a line of settings, then `kill` or `stop`. The end of the
pipe with no order means that the test process is gone, however it died.
"""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

STOP_SECONDS = 10


def main() -> None:
    with open(0, "rb", buffering=0) as orders:
        settings = json.loads(orders.readline())
        server = subprocess.Popen(
            settings["command"], stdin=subprocess.DEVNULL, **settings["popen"]
        )
        while not select.select([orders], [], [], 0.05)[0]:
            if server.poll() is not None:
                sys.exit(server.returncode)
        order = orders.readline().strip()
    if order != b"kill":
        server.send_signal(settings["stop_signal"])
        with suppress(subprocess.TimeoutExpired):
            server.wait(STOP_SECONDS)
    if server.poll() is None:
        _kill_tree(server.pid)
        server.wait()
    if not order:
        shutil.rmtree(settings["popen"]["cwd"], ignore_errors=True)


def _kill_tree(root: int) -> None:
    """Kill a process and all of its descendants, and wait until they are gone.

    Postgres gives each child a process group of its own, so the children are found by descent. Each
    process is stopped first, so that it starts no more.
    """
    tree: set[int] = set()
    found = {root}
    while found:
        _signal(found, signal.SIGSTOP)
        tree |= found
        found = {pid for pid, parent in _parents().items() if parent in tree} - tree
    _signal(tree, signal.SIGKILL)
    while tree & _parents().keys():
        time.sleep(0.01)


def _signal(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _parents() -> dict[int, int]:
    """Return the parent of each process that is not a zombie."""
    if sys.platform == "linux":
        rows = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, ValueError):
                state, parent, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
                rows.append([process.name.encode(), parent, state])
    else:
        rows = [
            row.split()
            for row in subprocess.check_output(["ps", "-axo", "pid=,ppid=,state="]).splitlines()
        ]
    return {int(pid): int(parent) for pid, parent, state in rows if not state.startswith(b"Z")}


if __name__ == "__main__":
    main()
