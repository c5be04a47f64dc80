"""The file in which a trial's workers write down their effects and the points that they pass."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Record:
    """Lines of JSON that several processes append. A line survives its writer's SIGKILL."""

    path: Path

    def add(self, kind: str, **fields: object) -> None:
        line = json.dumps({"kind": kind, **fields, "pid": os.getpid(), "at": time.time()}) + "\n"
        with self.path.open("ab", buffering=0) as file:
            file.write(line.encode())

    def find(self, kind: str, **fields: object) -> list[dict[str, Any]]:
        """Return the lines of this kind that have these fields, the oldest first."""
        wanted = {"kind": kind, **fields}
        # What follows the last line break is empty, or is still being written.
        whole_lines = self.path.read_text().split("\n")[:-1]
        entries = [json.loads(line) for line in whole_lines]
        return [entry for entry in entries if wanted.items() <= entry.items()]
