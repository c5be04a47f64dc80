"""Ending what a shell command left running, which could otherwise change files behind the log's
back.
"""

import os
import signal
from collections import defaultdict
from contextlib import suppress
from pathlib import Path


class Strays:
    """Made just before the command starts.

    Orphans stay below `root`, as the sandbox has an init of its own.
    """

    def __init__(self, root: int) -> None:
        self._root = root
        self._known = _descendants(root)

    def end(self) -> None:
        """It does not yield to the event loop, so that the program's next request cannot overtake
        it.
        """
        while found := _descendants(self._root) - self._known:
            self._known |= found
            for pid in found:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def _descendants(root: int) -> set[int]:
    children = defaultdict(list)
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(process.name))
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return set(found)
