import socket

import pytest

from harness import sandbox
from tests.support.agents import said
from world import Invalid


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


async def test_a_command_reaches_no_host_file_variable_or_listener(
    runtime, coder, kind, tmp_path, monkeypatch, listener
):
    (secret := tmp_path / "secret").write_text("canary")
    monkeypatch.setenv("HOST_SECRET", "canary")
    port = listener.getsockname()[1]
    async with runtime(agent := coder(kind())) as running:
        session = await running.session(agent)
        told = await said(
            session, f"cat {secret}; env; cat /proc/*/environ; echo x > {secret}; echo done"
        )
        await said(
            session, f"curl -m 2 http://127.0.0.1:{port}; echo hi > /dev/tcp/127.0.0.1/{port}"
        )
    assert ("canary" in told, "done" in told, secret.read_text()) == (False, True, "canary")
    with pytest.raises(BlockingIOError):
        listener.accept()


async def test_what_is_allowed_is_reached_and_only_the_workspace_lasts(
    runtime, coder, bubblewrap, tmp_path, listener
):
    (tmp_path / "shown").write_text("visible")
    async with runtime(
        agent := coder(sandbox(network="host", expose=[tmp_path], env={"GIVEN": "yes"}))
    ) as running:
        session = await running.session(agent)
        command = (
            f"cat {tmp_path}/shown; echo $GIVEN; echo hi > "
            f"/dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        )
        assert await said(session, command) == "visibleyes\n"
        listener.accept()[0].close()
        assert (await said(session, f"touch {tmp_path}/x /x /tmp/x")).count("Read-only") == 2
        assert "No such file" in await said(session, "ls /tmp/x")


async def test_without_bubblewrap_a_worker_does_not_start(runtime, coder, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Invalid, match="apt install bubblewrap"):
        await runtime(coder(sandbox())).__aenter__()
