"""Fixtures that give a World of each backend, in a namespace of the test's own."""

import uuid

import pytest

from backends import open_world
from harness import Runtime
from tests.support.clock import SkippingClock
from tests.support.processes import Workers

DURABLE = ["local", "postgres", "mongodb", "redis", "turso"]


def variables_for(backend, request):
    """The environment that selects a backend."""
    variables = {"WORKFLOW_TARGET_WORLD": backend, "WORKFLOW_NAMESPACE": f"t{uuid.uuid4().hex}"}
    if backend == "local":
        variables["WORKFLOW_LOCAL_DATA_DIR"] = str(request.getfixturevalue("tmp_path") / "data")
    elif backend == "postgres":
        variables["WORKFLOW_POSTGRES_URL"] = request.getfixturevalue("postgres_url")
    elif backend == "mongodb":
        variables["WORKFLOW_MONGODB_URI"] = request.getfixturevalue("mongodb_url")
    elif backend == "redis":
        variables["WORKFLOW_REDIS_URI"] = request.getfixturevalue("redis_url")
    elif backend == "turso":
        variables["WORKFLOW_TURSO_DATABASE_URL"] = request.getfixturevalue("turso_url")
    return variables


@pytest.fixture(params=DURABLE)
def variables(request, monkeypatch):
    variables = variables_for(request.param, request)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


@pytest.fixture
async def durable_world(variables):
    async with open_world() as world:
        yield world


@pytest.fixture
def workers(tmp_path, variables):
    workers = Workers(tmp_path, variables)
    yield workers
    workers.close()


@pytest.fixture
def clock():
    return SkippingClock()


@pytest.fixture
async def world(clock):
    async with open_world("memory", clock=clock) as world:
        yield world


@pytest.fixture
def runtime(world, clock):
    """Makes runtimes on one memory World.

    Leaving one cuts its calls off, which is all that a crash does to a log.
    """

    def make(*definitions, **options):
        return Runtime(
            *definitions, **{"world": world, "clock": clock, "poll": 0.02, "grace": 0, **options}
        )

    return make


@pytest.fixture
async def client(durable_world):
    async with Runtime(world=durable_world, worker=False, poll=0.05) as runtime:
        yield runtime
