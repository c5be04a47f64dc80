"""Run as a script inside the sandbox: starts OpenCode's server, which the worker cannot reach, and
relays requests.

A line of standard input is `[path, body]`, with null for a GET. Its answer is a line of `[status,
text]`.
"""

import base64
import http.client
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import threading
from pathlib import Path


def _main(program: str, ripgrep: str | None = None) -> None:
    if ripgrep is not None:
        # Where it would download its own to.
        (folder := Path.home() / ".cache/opencode/bin").mkdir(parents=True)
        (folder / "rg").symlink_to(ripgrep)
    # A sandbox that is allowed the network shares the host's ports.
    password = secrets.token_hex(16)
    server = subprocess.Popen(
        [program, "serve", "--hostname", "127.0.0.1", "--port", "0"],
        env={**os.environ, "OPENCODE_SERVER_PASSWORD": password},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert server.stdout is not None
    port = next(
        (
            int(found[1])
            for line in server.stdout
            if (found := re.search(r"127\.0\.0\.1:(\d+)", line))
        ),
        None,
    )
    if port is None:
        sys.exit(f"Its server exited with {server.wait()}.")
    threading.Thread(
        target=shutil.copyfileobj, args=(server.stdout, sys.stderr), daemon=True
    ).start()
    credentials = base64.b64encode(f"opencode:{password}".encode()).decode()
    headers = {"authorization": f"Basic {credentials}", "content-type": "application/json"}
    for line in sys.stdin:
        path, body = json.loads(line)
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request(
            "GET" if body is None else "POST",
            path,
            None if body is None else json.dumps(body),
            headers,
        )
        response = connection.getresponse()
        sys.stdout.write(json.dumps([response.status, response.read().decode()]) + "\n")
        sys.stdout.flush()
        connection.close()


if __name__ == "__main__":
    _main(*sys.argv[1:])
