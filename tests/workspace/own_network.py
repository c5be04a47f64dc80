"""Run as a script in a new network and mount namespace, where it stands in for the worker's host.

That namespace has no interface but its own loopback, so no packet leaves the test. The script
serves every address there, runs a probe in a sandbox, and prints what the probe reached, one a
line.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

from harness import sandbox

ELSEWHERE = "203.0.113.7"
LINK_LOCAL = "169.254.7.7"
PORT = 8000

PROBE = f"""
import socket, subprocess

def call(name, address, kind=socket.SOCK_STREAM, family=socket.AF_INET, device=None):
    try:
        with socket.socket(family, kind) as client:
            client.settimeout(0.5)
            if device:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
            client.connect(address)
            client.send(name.encode())
    except OSError:
        pass

def resolves(name):
    try:
        return socket.gethostbyname(name) == "{ELSEWHERE}"
    except OSError:
        return False

with socket.create_server(("127.0.0.1", 0)) as own:
    own_loopback = socket.socket().connect_ex(own.getsockname()) == 0
subprocess.run("/usr/sbin/ip route flush type prohibit", shell=True, capture_output=True)
call("abstract socket", "\\0host", family=socket.AF_UNIX)
hosts = {{
    "loopback": "127.0.0.1",
    "any address": "0.0.0.0",
    "link-local": "{LINK_LOCAL}",
    "gateway": "10.0.2.2",
    "name server": "10.0.2.3",
    "another machine": "{ELSEWHERE}",
}}
for name, host in hosts.items():
    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        for device in (None, b"tap0"):
            call(name, (host, {PORT}), kind, device=device)
if resolves("elsewhere.test"):
    print("names")
if own_loopback:
    print("its own loopback")
"""


def report(name):
    """Print what arrives, since a packet can do harm even if no answer gets back."""
    os.write(1, name + b"\n")
    return b""


def report_connections(server):
    while True:
        with server.accept()[0] as connection:
            report(connection.recv(100))


def answer_datagrams(address, answer):
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind(address)

    def serve():
        while True:
            data, sender = server.recvfrom(512)
            server.sendto(answer(data), sender)

    threading.Thread(target=serve, daemon=True).start()


def resolve(query):
    """Answer any question with the one address."""
    question = query[12 : query.index(b"\0", 12) + 5]
    record = bytes.fromhex("c00c 0001 0001 00000001 0004") + socket.inet_aton(ELSEWHERE)
    return query[:2] + bytes.fromhex("8180 0001 0001 0000 0000") + question + record


def set_up_host():
    routes = subprocess.run(["ip", "route", "show", "table", "all"], capture_output=True).stdout
    assert not routes, "This script must run in a network namespace of its own."
    commands = f"link set lo up\naddress add {ELSEWHERE} dev lo\naddress add {LINK_LOCAL} dev lo\n"
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
    Path("resolv.conf").write_text("nameserver 127.0.0.1\n")
    subprocess.run(["mount", "--bind", "resolv.conf", "/etc/resolv.conf"], check=True)
    answer_datagrams(("127.0.0.1", 53), resolve)
    for host in ("127.0.0.1", LINK_LOCAL):
        answer_datagrams((host, PORT), report)
    abstract = socket.create_server("\0host", family=socket.AF_UNIX)
    for server in (socket.create_server(("", PORT)), abstract):
        threading.Thread(target=report_connections, args=[server], daemon=True).start()


async def probe(network):
    workspace = sandbox(network=network, expose=[sys.base_prefix], env={"PROBE": PROBE})
    await workspace.prepare()
    box = workspace.make()
    try:
        command = f'{os.path.realpath(sys.executable)} -c "$PROBE"'
        finished = await box.run(command, timeout=60, max_output=10_000, alive_until=lambda: 1e18)
    finally:
        await box.close()
    report(finished.output.encode())


if __name__ == "__main__":
    if sys.argv[1] == "probe":
        asyncio.run(probe(json.loads(sys.argv[2])))
    else:
        set_up_host()
        as_user = ["unshare", f"--map-user={sys.argv[1]}", f"--map-group={sys.argv[1]}"]
        sys.exit(subprocess.call([*as_user, sys.executable, __file__, "probe", sys.argv[2]]))
