import pytest

from harness import Runtime


@pytest.fixture
async def client(durable_world):
    async with Runtime(world=durable_world, worker=False, poll=0.05) as runtime:
        yield runtime
