import pytest

from harness import wait_for_signal, workflow
from tests.support.model_server import ModelServer
from tests.support.waiting import until


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Tests give it their lines with `server.then = in_order(...)`."""
    with ModelServer() as server:
        server.install(monkeypatch, tmp_path)
        yield server
    assert not server.refusals


def in_order(*lines):
    remaining = iter(lines)
    return lambda request: next(remaining)


async def live_and_replayed(runtime, code):
    """What `code` returns in a workflow, having checked that another runtime's replay gets the
    same.
    """
    seen = []

    @workflow
    async def main():
        seen.append(await code())
        await wait_for_signal("go")

    async with runtime(main) as running:
        run = await running.start(main)

        async def has_stopped():
            return seen or (await run.status() == "failed" and await run.result())

        await until(has_stopped, 20)
        await until(lambda: _is_waiting(run), 20)
    async with runtime(main) as running:
        run = await running.run(run.id)
        await run.signal("go")
        await run.result(20)
    assert len(seen) > 1
    assert all(each == seen[0] for each in seen)
    return seen[0]


async def _is_waiting(run):
    return await run.status() == "waiting"
