"""A script for the sandbox: it starts OpenCode's server, and relays the worker's requests to it.

The worker cannot reach that server itself. Each line of standard input is `[path, body]`, with a
null body for a GET. The answer is a line of `[status, text]`.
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


def _read_port(server: "subprocess.Popen[str]") -> int:
    assert server.stdout is not None
    for line in server.stdout:
        found = re.search(r"127\.0\.0\.1:(\d+)", line)
        if found:
            return int(found[1])
    sys.exit(f"Its server exited with {server.wait()}.")


def _main(program: str, ripgrep: str | None = None) -> None:
    if ripgrep is not None:
        # OpenCode would download its own copy to this folder.
        folder = Path.home() / ".cache/opencode/bin"
        folder.mkdir(parents=True)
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
    port = _read_port(server)
    threading.Thread(
        target=shutil.copyfileobj, args=(server.stdout, sys.stderr), daemon=True
    ).start()
    credentials = base64.b64encode(f"opencode:{password}".encode()).decode()
    headers = {"authorization": f"Basic {credentials}", "content-type": "application/json"}
    for line in sys.stdin:
        path, body = json.loads(line)
        connection = http.client.HTTPConnection("127.0.0.1", port)
        if body is None:
            connection.request("GET", path, None, headers)
        else:
            connection.request("POST", path, json.dumps(body), headers)
        response = connection.getresponse()
        sys.stdout.write(json.dumps([response.status, response.read().decode()]) + "\n")
        sys.stdout.flush()
        connection.close()


if __name__ == "__main__":
    _main(*sys.argv[1:])
