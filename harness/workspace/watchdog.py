"""Run as a script: starts a program, and kills it when a deadline passes or its pipe of deadlines closes.

The worker keeps moving the deadline while it holds the run's lease. So the program ends even if the worker is frozen.
"""

import os
import select
import subprocess
import sys
import time

LEASE_ENDED = 113


def main(pipe: int, deadline: float, command: list[str]) -> int:
    child = subprocess.Popen(command, env={})
    # The worker must see the program's own end of these close.
    os.close(0)
    while child.poll() is None:
        if select.select([pipe], [], [], 0.02)[0]:
            deadline = float((os.read(pipe, 65536).split() or [b"0"])[-1])
        if time.monotonic() > deadline:
            child.kill()
            child.wait()
            return LEASE_ENDED
    return 1 if child.returncode == LEASE_ENDED or child.returncode < 0 else child.returncode


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
