"""A service in a process of its own, so that contenders share no interpreter, heap or event loop.

A service is an async context manager that yields an async function. Requests and replies are lines
of JSON.
"""

import asyncio
import json
import os
import pkgutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).parent.parent


class Child:
    def __init__(self, service: str, *arguments: object) -> None:
        self._service = service
        self._command = [sys.executable, "-m", "benchmarks.child", service, json.dumps(arguments)]

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(
            self._command,
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
        )
        self.pid = self._process.pid
        try:
            self.reply()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._process:
            self._process.kill()

    def ask(self, *arguments: object) -> Any:
        self.tell(*arguments)
        return self.reply()

    def tell(self, *arguments: object) -> None:
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps(arguments), file=self._process.stdin)

    def reply(self) -> Any:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self._service} failed. Its error is above.")
        return json.loads(line)

    def pause(self) -> None:
        """Until the next request, so that its polling takes nothing from another's turn."""
        self._process.send_signal(signal.SIGSTOP)


async def _serve(service: str, arguments: str) -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)
        async with pkgutil.resolve_name(service)(*json.loads(arguments)) as answer:
            print("null", file=replies)
            while line := await asyncio.to_thread(sys.stdin.readline):
                print(json.dumps(await answer(*json.loads(line))), file=replies)


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
