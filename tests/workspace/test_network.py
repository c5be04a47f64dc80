import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import sandbox
from world import Invalid

SCRIPT = Path(__file__).with_name("own_network.py")
OUTSIDE = {"another machine", "names", "its own loopback"}

needs_slirp4netns = pytest.mark.skipif(
    "CI" not in os.environ and shutil.which("slirp4netns") is None,
    reason="slirp4netns is not installed",
)


def reached(folder, network, uid=0):
    command = ["unshare", "--map-root-user", "--net", "--mount", sys.executable, SCRIPT]
    command += [str(uid), json.dumps(network)]
    env = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(filter(None, done.stdout.splitlines()))


@needs_slirp4netns
@pytest.mark.parametrize("uid", [0, 1000])
def test_the_network_leads_to_other_machines_and_not_into_the_host(tmp_path, bubblewrap, uid):
    assert reached(tmp_path, True, uid) == OUTSIDE


def test_the_hosts_network_is_had_by_asking_for_it(tmp_path, bubblewrap):
    inside = {"loopback", "any address", "link-local", "abstract socket"}
    assert reached(tmp_path, "host") == OUTSIDE | inside


def test_by_default_nothing_is_reached(tmp_path, bubblewrap):
    assert reached(tmp_path, False) == {"its own loopback"}


@pytest.fixture
def programs(tmp_path, monkeypatch, bubblewrap):
    """The only folder on PATH. It has all that a sandbox needs but slirp4netns."""
    for name in ("bwrap", "nsenter"):
        (tmp_path / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


async def test_without_slirp4netns_a_worker_does_not_start(runtime, coder, programs):
    with pytest.raises(Invalid, match="apt install slirp4netns"):
        await runtime(coder(sandbox(network=True))).__aenter__()


async def test_a_network_that_cannot_be_set_up_stops_the_worker(runtime, coder, programs):
    (programs / "slirp4netns").write_text("#!/bin/sh\necho no tun device >&2\nexit 1\n")
    (programs / "slirp4netns").chmod(0o755)
    with pytest.raises(Invalid, match="no tun device"):
        await runtime(coder(sandbox(network=True))).__aenter__()


@pytest.mark.parametrize("network", ["none", "False", "Host", 1, None])
def test_an_unknown_kind_of_network_is_invalid(network):
    with pytest.raises(Invalid, match="network= takes"):
        sandbox(network=network)
